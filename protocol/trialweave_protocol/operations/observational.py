"""What each source of a fusion learns from its own rows, before the two are compared."""

from typing import Annotated

from pydantic import Field, NonNegativeInt

from trialweave_protocol.captions import Caption
from trialweave_protocol.cohorts import CohortDefinition
from trialweave_protocol.models import PortableModel
from trialweave_protocol.operations.base import BlurredEstimates, BlurredMeans
from trialweave_protocol.operations.describe import OnAxes
from trialweave_protocol.wire import Wire

BANDS = 10
MOST_HIDDEN_UNITS = 8
MOST_TERMS = 50  # in a model
MOST_PROPOSED = 7


class Arm(Wire):
    """A person's weight is their cross-fitted chance of the other arm."""

    bands: Annotated[tuple[int, ...], Caption("People, by tenth of the chance of treatment")]
    plain: Annotated[BlurredMeans, Caption("Plain", lambda rows, _: rows.terms)]
    weighted: Annotated[
        BlurredMeans, Caption("Weighted", lambda rows, _: ["the weight", *rows.terms])
    ]


class Network(Wire):
    """An arm's mean outcome is its head, applied to 1 and the tanh of each hidden unit."""

    hidden: tuple[PortableModel, ...] = Field(min_length=1, max_length=MOST_HIDDEN_UNITS)
    heads: BlurredEstimates  # the controls', then the treated people's


class ObservationalModels(Wire):
    """With one arm, or with arms that do not overlap, there is no `difference`."""

    # The mean outcome, at the site's own share of treated people.
    prognosis: Annotated[PortableModel, Caption("Model of the outcome")]
    residuals: BlurredMeans
    # The sum of the squared weights.
    information: Annotated[tuple[int], Caption("Sum of the squared weights")] = (0,)
    arms: tuple[Arm, ...] = ()
    # Between the arms, given the moderators.
    difference: Annotated[PortableModel | None, Caption("Model of the difference between arms")] = (
        None
    )
    propensity: Annotated[PortableModel | None, Caption("Model of the log odds of treatment")] = (
        None
    )
    network: Network | None = None

    @property
    def effective_size(self) -> int:
        """Of a trial with equal arms that would tell as much."""
        return 4 * max(self.information[0], 0)


class FitObservational(OnAxes[ObservationalModels]):
    operation = "fit-observational"
    briefly = "Small models of the outcome, and of who was treated"
    answer = ObservationalModels
    derived = ("axes", "sizes", "two_arms", "hidden_units")
    portion = 0.5
    discloses = (
        "Small blurred models of the outcome, of the chance of treatment and of the difference "
        "between the arms, and where the estimator needs one, a small network. Their terms are "
        "chosen on outcomes with secret noise. The blurred spread of the residuals; each arm's "
        "blurred numbers in ten bands of the chance of treatment, and its blurred means of the "
        "covariates, before and after weighting."
    )

    network: bool = False
    hidden_units: int = Field(ge=0, le=MOST_HIDDEN_UNITS)
    sizes: tuple[NonNegativeInt, ...]  # of the arms, as released
    two_arms: bool  # whether both are large enough to be described

    @classmethod
    def most_descriptive(cls, rows: CohortDefinition) -> int:
        return 1 + MOST_TERMS + 2 * (BANDS + 2 + 4 * len(rows.terms))

    @classmethod
    def most_about_outcome(cls, rows: CohortDefinition, room: int) -> int:
        inputs = 1 + sum(1 + (levels or 1) for levels in rows.levels)
        return min(room, 2 * MOST_TERMS + 4 + MOST_HIDDEN_UNITS * (inputs + 2))


class Proposal(Wire):
    effect: PortableModel | None = None


class ProposeModifiers(OnAxes[Proposal]):
    operation = "propose-modifiers"
    briefly = "Up to six ways in which the effect seems to vary"
    answer = Proposal
    portion = 0.1
    discloses = (
        "From a trial of 100 people or more, up to six terms by which the effect seems to vary, "
        "chosen on outcomes with secret noise, and their blurred coefficients."
    )

    moderators: NonNegativeInt  # how many of the leading covariates are

    @classmethod
    def most_about_outcome(cls, rows: CohortDefinition, room: int) -> int:
        return min(room, MOST_PROPOSED)
