"""Is there any heterogeneity, and can it be trusted: the diagnostics as results.json holds them."""

from trialweave.analyses.results import Estimate, Interval
from trialweave_protocol.wire import Wire


class Curve(Wire):
    """The modelled effect as one covariate moves, averaged over the others, with a 95% band."""

    at: list[float] | list[str]  # values of a number, or a category's levels
    effect: list[float]
    lower: list[float]
    upper: list[float]


class Leaf(Wire):
    conditions: list[str]  # from the tree's root down
    effect: Estimate


class Tree(Wire):
    leaves: list[Leaf]
    explained: float  # the share of the modelled effect's variation


class Group(Wire):
    predicted: float  # the mean of the score that ranked them
    effect: Estimate
    control: float | None = None  # the mean outcome without treatment


class Groups(Wire):
    """Quarters of each trial, from the lowest score to the highest."""

    groups: list[Group]
    difference: Estimate  # the last group's effect less the first's
    n: int  # people who were ranked
    trials: int


class HeldOutTrial(Wire):
    predicted: float  # the average effect, by the other trials
    observed: Estimate
    difference: Estimate | None = None  # between its last and first groups, in 0.1.0's results


class Calibration(Wire):
    """Of observed effects against those that were predicted without them."""

    slope: Estimate | None = None  # within trials: 1 if well calibrated, 0 if it ranks nobody
    quarters: Groups | None = None  # of the hierarchical learner, cross-validated, as is its slope
    trials: dict[str, HeldOutTrial]


class Diagnostics(Wire):
    projection: dict[str, Estimate] = {}  # by term, per `scale` units or against the first level
    importance: dict[str, float] = {}  # shares of the modelled variation, the largest first
    curves: dict[str, Curve] = {}
    tree: Tree | None = None
    ranked_by: str | None = None  # "local-models", "sketches" or, in one trial, "earlier-parts"
    by_predicted_effect: Groups | None = None
    by_baseline: Groups | None = None
    calibration: Calibration | None = None
    new_setting: Interval | None = None  # a 95% prediction interval for its average effect
