"""What an observational site learns from its own rows, in which treatment was not randomised."""

from pydantic import Field, NonNegativeFloat, NonNegativeInt

from trialweave_protocol.axes import Share
from trialweave_protocol.bases import Basis
from trialweave_protocol.models import PortableModel
from trialweave_protocol.operations.surfaces import OnAxes
from trialweave_protocol.wire import Array, Wire

BANDS = 10
MOST_HIDDEN_UNITS = 8


class Overlap(Wire):
    """Each arm's shares in equal bands of the cross-fitted chance of treatment, from 0 to 1."""

    treated: tuple[Share, ...]
    control: tuple[Share, ...]
    effective_size: NonNegativeInt  # of a trial with equal arms that would tell as much


class Balance(Wire):
    """Treated less control, in standard deviations, before and after overlap weighting."""

    before: float
    after: float


class Network(Wire):
    """An arm's mean outcome is its head, applied to 1 and tanh(terms @ loadings)."""

    loadings: Array
    control: Array
    treated: Array


class ObservationalModels(Wire):
    """With one arm, or with arms that do not overlap, there is no `difference`."""

    prognosis: PortableModel  # the mean outcome, at the site's own share of treated people
    noise: NonNegativeFloat  # the residual variance
    difference: PortableModel | None = None  # between the arms, given the moderators
    propensity: PortableModel | None = None  # in log odds
    inputs: Basis | None = None  # the network's terms
    network: Network | None = None
    overlap: Overlap | None = None
    balance: dict[str, Balance] = {}


class FitObservational(OnAxes[ObservationalModels]):
    operation = "fit-observational"
    answer = ObservationalModels
    discloses = (
        "Small models of the outcome and of the difference between the arms, and where the "
        "estimator needs one, of the chance of treatment or a small network. Each has at most one "
        "coefficient per 10 people, with secret noise. The residual variance, to two digits; each "
        "arm's rough shares in ten bands of the chance of treatment; the coarsened difference "
        "between the arms in each covariate, before and after weighting."
    )

    propensity: bool = False
    hidden_units: int = Field(default=0, ge=0, le=MOST_HIDDEN_UNITS)
