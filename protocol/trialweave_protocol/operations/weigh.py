"""A trial's part in transport: its outcome models, and its rows weighted to a target."""

from pydantic import Field

from trialweave_protocol.operations.base import Participants, Request
from trialweave_protocol.wire import Array, Wire

MOST_FOLDS = 20


class ArmModels(Wire):
    """A regression per arm: the intercept, then a coefficient per term of the rows."""

    logistic: bool
    treated: Array
    control: Array
    withheld: tuple[str, ...] = ()  # terms whose coefficients are fixed at 0


class FitArms(Request[ArmModels]):
    operation = "fit-arms"
    answer = ArmModels
    discloses = "The coefficients of one regression of the outcome on the covariates in each arm."

    folds: int = Field(ge=1, le=MOST_FOLDS)


class Contrast(Wire):
    treated: float
    control: float
    variance: float  # of the difference, from this trial's sampling alone
    slopes: Array  # of the difference on the target's means, which carry the target's error


class Weighing(Wire):
    participants: Participants
    unadjusted: Contrast
    weighted: Contrast
    residual: Contrast  # against the arm models: what the doubly robust estimate adds to them
    imputation_variance: float
    effective_size: int


class Weigh(Request[Weighing]):
    operation = "weigh"
    answer = Weighing
    discloses = (
        "The number of people analysed in each arm, with losses as a band; each arm's mean "
        "outcome, plain and weighted to the target; variances and slopes of their differences; "
        "the weights' effective sample size. No weight leaves."
    )

    folds: int = Field(ge=1, le=MOST_FOLDS)
    target_means: Array
