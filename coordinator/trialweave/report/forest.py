"""What a forest plot holds. templates/figures.html draws it."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from statistics import median_high
from typing import Any, Literal

from trialweave.analyses.results import Estimate, Interval
from trialweave.report.account import Account, extra
from trialweave.report.axes import Axis
from trialweave.report.formats import number, p_clause, percent, significant

# Sides of a trial's square, in pixels. Its area follows its weight.
_SMALLEST_SQUARE, _PLAIN_SQUARE, _LARGEST_SQUARE = 3, 7, 13


@dataclass(frozen=True)
class Line:
    kind: Literal["trial", "pooled", "common", "prediction"]
    label: str
    interval: Interval | None  # None for a trial that has no estimate of this term
    point: str = ""
    span: str = ""
    n: int | None = None
    weight: str = ""
    square: float = _PLAIN_SQUARE


@dataclass(frozen=True)
class Forest:
    key: str
    title: str
    axis: Axis
    trials: list[Line]
    summaries: list[Line]
    heterogeneity: str

    @property
    def caption(self) -> str:
        measure, lines = self.axis.measure, self.trials + self.summaries
        ends = [end for x in lines if x.interval for end in (x.interval.lower, x.interval.upper)]
        sentences = [
            f"The axis is the {measure.name}"
            + (", on a log scale" if measure.ratio else "")
            + (f", in {measure.unit}" if measure.unit else "")
            + f"; the solid line marks {1 if measure.ratio else 0}.",
            ""
            if all(map(self.axis.holds, ends))
            else "An arrow marks an interval that runs off it.",
            "The thick bar is the 95% prediction interval." * (lines[-1].kind == "prediction"),
            self.heterogeneity,
        ]
        return " ".join(filter(None, sentences))


def forests(account: Account) -> list[Forest]:
    """One for each estimate that any trial has too."""
    trials = account.result.trials.values()
    keys = [key for key in account.result.estimates if any(key in t.estimates for t in trials)]
    return [_forest(account, key) for key in sorted(keys, key=lambda key: key != account.headline)]


def _forest(account: Account, key: str) -> Forest:
    measure, pooled = account.measure, account.result.estimates[key]
    trials, weights = account.result.trials, account.weights(key)
    own = {name: trial.estimates[key] for name, trial in trials.items() if key in trial.estimates}
    # One number of decimals for the whole column, set by the most precise trial.
    decimals = max(map(measure.precision, own.values()))
    heaviest = max(weights.values(), default=0)

    def line(kind: Any, label: str, interval: Interval, **fields: Any) -> Line:
        places = decimals if kind == "trial" else max(decimals, measure.decimals(pooled))
        point = measure.point(interval, places) if isinstance(interval, Estimate) else ""
        return Line(kind, label, interval, point, measure.span(interval, places), **fields)

    def trial_line(name: str) -> Line:
        if name not in own:
            return Line("trial", name, None, n=trials[name].n)
        fields: dict[str, Any] = {}
        if heaviest and name in weights:
            side = _LARGEST_SQUARE * math.sqrt(max(weights[name], 0) / heaviest)
            fields["square"] = round(max(side, _SMALLEST_SQUARE), 1)
            fields["weight"] = percent(weights[name], 1)
        return line("trial", name, own[name], n=trials[name].n, **fields)

    people = account.result.n
    if extra(pooled, "weights"):
        # Only an estimate made from the trials' own loses the people of those that have none.
        people -= sum(trials[name].n for name in trials.keys() - own.keys())
    summaries = [line("pooled", "Pooled", pooled, n=people)]
    if common := extra(pooled, "common"):
        summaries.append(line("common", "Common effect", common))
    if prediction := extra(pooled, "prediction"):
        summaries.append(line("prediction", "In a new trial", prediction))
    in_view = _in_view(own.values(), [each.interval for each in summaries if each.interval])
    return Forest(
        key,
        account.label(key),
        Axis.covering([pooled.estimate, *in_view], measure),
        [trial_line(name) for name in trials],
        summaries,
        _heterogeneity(account, pooled) if len(own) > 1 else "",
    )


def _in_view(trials: Collection[Estimate], summaries: Collection[Interval]) -> list[float]:
    """The values that set the axis. Very wide intervals are clipped, or they would squeeze the
    informative ones into a dot."""
    typical = median_high(each.upper - each.lower for each in trials)
    values = []
    for each in trials:
        width = each.upper - each.lower
        if width <= 1.5 * typical:
            values += [each.lower, each.upper]
        elif width <= 4 * typical:
            values.append(each.estimate)
    low, high = min(values), max(values)
    reach = (high - low) / 2
    ends = [end for each in summaries for end in (each.lower, each.upper)]
    return values + [min(max(end, low - reach), high + reach) for end in ends]


def _heterogeneity(account: Account, pooled: Estimate) -> str:
    parts = []
    if (tau2 := extra(pooled, "tau2")) is not None:
        measure = account.measure
        tau = number(math.sqrt(tau2) * measure.factor, measure.decimals(pooled))
        scale = f"{tau} on the log scale" if measure.ratio else measure.with_unit(tau)
        parts.append(f"standard deviation (τ) {scale}")
    if (i2 := extra(pooled, "i2")) is not None:
        parts.append(f"I² = {percent(i2)}")
    if (p := extra(pooled, "q_p")) is not None:
        parts.append(f"Q = {significant(extra(pooled, 'q'))}, {p_clause(p)}")
    return f"Between trials: {'; '.join(parts)}." if parts else ""
