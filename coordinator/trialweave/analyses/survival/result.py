"""Survival curves, as an analysis returns them."""

from trialweave.analyses.results import Estimate
from trialweave_protocol.wire import Wire


class Curve(Wire):
    """A chance at each of the times, with pointwise 95% limits."""

    estimate: list[float]
    se: list[float]
    lower: list[float]
    upper: list[float]


class Period(Wire):
    start: float  # which is not in it
    end: float | None = None  # None for all later follow-up
    log_hazard_ratio: Estimate | None = None  # None where an arm has too few events


class Constancy(Wire):
    """Wald's chi-squared test that the periods' hazard ratios are equal."""

    statistic: float
    df: int
    p: float


class ArmCurves(Wire):
    n: int
    at_risk: list[int]
    survival: Curve  # free of the event, and of any competing one
    incidence: Curve | None = None  # these two, where there are competing events
    competing: Curve | None = None


class Comparison(Wire):
    """One arm against the first. A difference is None where neither arm varies."""

    survival_difference: list[Estimate | None]
    cumulative_incidence_difference: list[Estimate | None] = []
    periods: list[Period] = []
    proportional_hazards: Constancy | None = None


class SurvivalCurves(Wire):
    times: list[float]
    unit: str | None = None
    trials: int
    blurred: bool
    arms: dict[str, ArmCurves]  # the control first
    comparisons: dict[str, Comparison]  # by the later arm

    def chance(self, time: float, measure: str, arm: str | None = None) -> float | None:
        """Of the kind that the measure compares, by default in the control arm."""
        curves = self.arms.get(arm or next(iter(self.arms)))
        if curves is None or time not in self.times:
            return None
        place = self.times.index(time)
        if measure == "survival-difference":
            return curves.survival.estimate[place]
        if curves.incidence:
            return curves.incidence.estimate[place]
        return 1 - curves.survival.estimate[place]
