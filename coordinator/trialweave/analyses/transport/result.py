"""What transport returns."""

from collections.abc import Mapping

from trialweave.analyses.results import DifferenceResult, Estimate, Interval, TrialResult
from trialweave.analyses.survival.result import SurvivalCurves
from trialweave_protocol.wire import Wire


class Ratio(Interval):
    """The treated mean over the control mean. Its interval is symmetric on the log scale."""

    estimate: float


class ArmsEstimate(Estimate):
    """A difference, with the two means behind it."""

    treated: float
    control: float
    treated_se: float | None = None
    control_se: float | None = None
    ratio: Ratio | None = None
    tau2: float | None = None


class TransportedTrial(TrialResult):
    estimates: Mapping[str, ArmsEstimate]
    effective_size: int
    weight: float  # its share in the combined estimates
    effective_treated: int | None = None
    effective_control: int | None = None
    # If not, its own estimates lean on its regression, and are no part of the test of agreement.
    reaches_target: bool = True
    learners: dict[str, float] | None = None  # each one's share, on average over the trials


class Baseline(Wire):
    """One term's mean, in its own units, or its share. Differences are target less trials."""

    trials: float
    target: float
    standardised_difference: float
    trials_sd: float | None = None  # of a number
    target_sd: float | None = None
    weighted: float | None = None  # the trials' mean after weighting
    weighted_difference: float | None = None  # standardised


class Overlap(Wire):
    """Shares of people by participation score: the log of target density over trial density.

    There is one more bin than edges, since the first and the last are open-ended.
    """

    edges: list[float]
    trials: list[float]
    target: list[float]
    outside: float  # the share of the target that scores above the trials' people
    tipton: float  # 1 where the two distributions are alike, 0 where they are apart


class Agreement(Wire):
    """A chi-squared test that several doubly robust estimates are of one effect."""

    q: float
    df: int
    p: float
    verdict: str


class Sensitivity(Wire):
    """An unmeasured modifier biases the estimate by its slope times its imbalance.

    The slope is the change in the effect per standard deviation of the modifier, and the imbalance
    is its standardised difference between the target and the weighted trials.
    """

    bias_to_null: float  # that would move the doubly robust estimate to 0
    bias_to_interval: float  # that would bring 0 into its interval; 0 if it is there already
    imbalances: list[float]
    slopes_to_null: list[float]  # at each of those imbalances
    benchmarks: dict[str, float]  # the bias that leaving out each measured term would cause


class Subgroup(Wire):
    n: int
    n_target: int
    effective_size: int
    estimates: Mapping[str, ArmsEstimate]
    sites_left_out: dict[str, str] = {}


class Result(DifferenceResult):
    estimates: Mapping[str, ArmsEstimate]
    trials: Mapping[str, TransportedTrial]
    target: str  # in words
    n_target: int
    effective_size: int
    baseline: dict[str, Baseline]
    together: bool = False  # whether the trials were carried as one. 0.1.0 carried each by itself
    survival: SurvivalCurves | None = None
    overlap: Overlap | None = None  # a published table has no scores
    agreement: Agreement | None = None  # of the trials, where there are several
    # The doubly robust estimate with the variance between trials in its interval.
    random_effects: ArmsEstimate | None = None
    sensitivity: Sensitivity | None = None
    subgroups: dict[str, Subgroup] = {}  # by level, as in SEX[M]
    subgroup_agreement: dict[str, Agreement] = {}  # by covariate
    membership: dict[str, float] | None = None  # the coefficients behind logistic weights
