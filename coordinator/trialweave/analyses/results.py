"""What every analysis returns."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, Self

import numpy as np
from scipy.special import stdtr, stdtrit

from trialweave.analyses.risks import Prognosis
from trialweave.analyses.steps import Failure
from trialweave_protocol.cohorts import CohortDefinition
from trialweave_protocol.errors import Code
from trialweave_protocol.operations.standing import SURELY_SOMEONE, Standing
from trialweave_protocol.permits import Permit
from trialweave_protocol.record import Record
from trialweave_protocol.wire import Wire


def critical_value(df: float | None = None) -> float:
    """For a 95% interval; with no degrees of freedom given, the normal one."""
    return float(stdtrit(math.inf if df is None else df, 0.975))


class Interval(Wire):
    lower: float
    upper: float


class Estimate(Interval):
    estimate: float
    se: float
    p: float
    df: float | None = None

    @classmethod
    def of(cls, estimate: float, variance: float, df: float | None = None, **fields: Any) -> Self:
        se = math.sqrt(variance)
        margin = critical_value(df) * se
        return cls(
            estimate=estimate,
            se=se,
            lower=estimate - margin,
            upper=estimate + margin,
            p=2 * stdtr(math.inf if df is None else df, -abs(estimate) / se),
            df=df,
            **fields,
        )


Band = tuple[int, int]  # the lowest and highest count that a blurred one is likely to stand for


class TrialResult(Wire):
    n: int
    treated: int | None = None
    lost_treated: Band | None = None
    lost_control: Band | None = None
    estimates: Mapping[str, Estimate] = {}

    @classmethod
    def of(
        cls, standing: Standing, rows: CohortDefinition, dropouts: Sequence[int] = (), **fields: Any
    ) -> Self:
        """`dropouts` lack the outcome and are analysed all the same, by arm."""
        overview, guarded = standing.cohorts[rows.digest()], standing.policy != "open"
        analysed = overview.analysed(guarded)
        if rows.treatment is None:
            return cls(n=sum(analysed), **fields)
        if dropouts:
            analysed = tuple(n + more for n, more in zip(analysed, dropouts, strict=True))
        gone = [max(n, 0) - kept for n, kept in zip(overview.people, analysed, strict=True)]
        lost = [more + count for more, count in zip(gone, overview.lost, strict=True)]
        control, treated = (_band(count, guarded) for count in lost[:2])
        sizes = {"n": sum(analysed), "treated": analysed[1]}
        return cls(**sizes, lost_control=control, lost_treated=treated, **fields)


def _band(count: int, blurred: bool) -> Band:
    margin = blurred * SURELY_SOMEONE // 2
    return max(count - margin, 0), max(count + margin, 0)


class ShiftedArm(Wire):
    """The overall effect, were one arm's missing outcomes not as the analysis assumes."""

    missing: float  # the share of the arm, with the trials weighted as in the effect
    shift: float | None = None  # at which the 95% interval meets no effect; None if it never does
    shifts: tuple[float, ...]
    estimates: tuple[float, ...]  # at each of the shifts


class TippingPoint(Wire):
    scale: Literal["outcome", "log-odds"]  # of the shifts
    outcome_sd: float | None = None  # within an arm of a typical trial
    arms: dict[str, ShiftedArm]  # `treated` and `control`, where they lost people


class Failed(Wire):
    method: str
    status: Literal["failed"] = "failed"
    error: str
    sites_left_out: dict[str, str] = {}
    warnings: list[str] = []


class AnalysisResult(Wire):
    method: str
    status: Literal["ok"] = "ok"
    measure: str
    n: int
    sites_used: list[str]
    sites_pooled: list[str] = []  # with a trial so small that it is only in masked sums
    sites_left_out: dict[str, str]
    warnings: list[str]
    estimates: Mapping[str, Estimate]
    trials: Mapping[str, TrialResult]
    tipping_point: TippingPoint | None = None

    def prognosis(self, trial: str | None) -> Prognosis | None:
        """From which each arm's risk follows, at a trial or in a new setting, if it is known."""
        return None

    def controls(self) -> Mapping[str, tuple[int, int]]:
        """Of a binary outcome, the control arm's events and people in each trial that gave them."""
        return {}

    def control_risk(self, trial: str | None) -> float | None:
        """The average in that trial or else in all, which stands in where no model gives one."""
        known = {name: each for name, each in self.controls().items() if each[1] > 0}
        if not known:
            return None
        events, people = known[trial] if trial in known else np.sum([*known.values()], axis=0)
        return float(np.clip(events / people, 0, 1))


class DifferenceResult(AnalysisResult):
    """Of a method that takes each person's outcome as one number."""

    horizon: float | None = None
    # Beside `n`, about how many of the trials' people lack the outcome, and count all the same.
    n_without_outcome: int = 0
    control_events: dict[str, tuple[int, int]] = {}  # and people, by trial

    def controls(self) -> Mapping[str, tuple[int, int]]:
        return self.control_events


def scale_fields(record: Record, permit: Permit) -> dict[str, Any]:
    rows, trials = permit.rows, record.roster.answering(permit)
    binary = rows.scale.measure == "risk-difference"
    return {
        "horizon": rows.model.horizon,
        "n_without_outcome": record.roster.stood_in_for(rows, trials),
        "control_events": {
            name: (each.events[0], each.people[0])
            for name, each in trials.items()
            if binary and each.events
        },
    }


def grouped(notes: Iterable[tuple[str, str]]) -> list[str]:
    """One line for each note, naming the trials that it is about."""
    trials = defaultdict(list)
    for trial, note in notes:
        trials[note].append(trial)
    return [f"{note}: {', '.join(names)}" for note, names in trials.items()]


def nobody_left(left_out: Mapping[str, str], advice: str = "") -> Failure:
    reasons = "; ".join(grouped(left_out.items())) or "the plan names none"
    if Code.SHORT_FOLLOW_UP.meaning in left_out.values():
        advice = "Choose an earlier `horizon`."
    return Failure(f"No trial could take part ({reasons}). {advice}".strip(), left_out)


def naming_short_follow_up(result: AnalysisResult) -> AnalysisResult:
    why = Code.SHORT_FOLLOW_UP.meaning
    notes = grouped(
        (n, f"Left out, as {why}") for n, r in result.sites_left_out.items() if r == why
    )
    return result.model_copy(update={"warnings": [*result.warnings, *notes]})


def has_other_arms(rows: CohortDefinition) -> bool:
    """Whether two arms are compared out of several, so that a trial with one may have others."""
    return bool(rows.treatment and rows.treatment.ignore) and not rows.networked


def naming_one_armed(result: AnalysisResult, record: Record) -> AnalysisResult:
    """Such a trial may inform the outcome's model, but a slip in its codes is as likely."""
    roster = record.roster
    permits = [e for e in record.permits if e.rows.treatment and not e.rows.observational]
    trials = [
        (name, each)
        for permit in permits
        for name, each in roster.overviews(permit.rows, permit.sites).items()
        if name not in result.sites_left_out
    ]
    names = {
        name
        for name, each in trials
        if each.exact and np.count_nonzero(each.people) == 1 and sum(each.people) >= SURELY_SOMEONE
    }
    if not names:
        return result
    arms = "only one of the two arms" if has_other_arms(permits[0].rows) else "one arm only"
    note = f"These have {arms}, and so add no comparison: {', '.join(sorted(names))}"
    # It is not for their size that they have no row.
    small = roster.sites_of(name for name, each in trials if not (each.large or name in names))
    apart = set(roster.sites_of(names)) - set(small)
    pooled = [site for site in result.sites_pooled if site not in apart]
    return result.model_copy(update={"warnings": [*result.warnings, note], "sites_pooled": pooled})
