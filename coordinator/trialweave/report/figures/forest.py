"""The forest plot: each trial's estimate, and what they come to together."""

import math
from collections.abc import Mapping

from trialweave.analyses.results import AnalysisResult, Estimate, TrialResult
from trialweave.report.figures.axes import Axis
from trialweave.report.figures.intervals import axis_title, estimate_column, in_view, mark_of
from trialweave.report.figures.marks import Mark, Shape
from trialweave.report.figures.rows import Column, Row, RowPlot
from trialweave.report.formats import Shown, about, number, p_clause, percent, significant
from trialweave.report.measures import Measure
from trialweave.report.parts import extra

# Sides of a trial's square, in pixels. Its area follows its weight.
_SMALLEST_SQUARE, _LARGEST_SQUARE = 3, 13


def forest_plot(
    result: AnalysisResult,
    key: str,
    measure: Measure,
    weights: Mapping[str, float],
    change: str | None = None,
) -> RowPlot:
    pooled, trials = result.estimates[key], result.trials
    own = {name: trial.estimates[key] for name, trial in trials.items() if key in trial.estimates}
    # One number of decimals for the whole column, set by the most precise trial.
    decimals = max(map(measure.precision, own.values()))
    heaviest = max(weights.values(), default=0)

    counted = change is None and any(
        extra(t, "events_treated") is not None for t in trials.values()
    )

    def sizes(name: str) -> list[str]:
        if counted and extra(trials[name], "events_treated") is not None:
            return _events_by_arm(trials[name])
        return [number(trials[name].n) if trials[name].n else "", *[""] * (2 * counted)]

    def trial_row(name: str) -> Row:
        if name not in own:
            return Row(name, [*sizes(name), "no estimate", ""])
        mark, weight = mark_of(own[name]), ""
        if heaviest and name in weights:
            side = _LARGEST_SQUARE * math.sqrt(max(weights[name], 0) / heaviest)
            mark = mark_of(own[name], size=max(side, _SMALLEST_SQUARE))
            weight = percent(weights[name], 1)
        cell = measure.cell(own[name], decimals)
        if extra(trials[name], "blurred_effect") or (
            change and extra(trials[name], "blurred_events")
        ):
            cell = Shown(f"≈{cell}", **cell.numbers)
        return Row(name, [*sizes(name), cell, weight], [mark])

    rows, people = [trial_row(name) for name in trials], result.n
    gap = [""] * (2 * counted)
    if small := extra(result, "small_trials"):
        label = f"{small} too small for a row"
        rows.append(Row(label, ["", *gap, "in the pooled estimate", ""]))
    blurred = any(extra(each, "blurred_effect") for each in trials.values())
    if extra(pooled, "weights") and not (blurred or extra(result, "from_scores")):
        # Only an estimate made from the trials' own loses the people of those that have none.
        people -= sum(trials[name].n for name in trials.keys() - own.keys())
    places = max(decimals, measure.decimals(pooled))
    cells = [number(people) if people else "", *gap, measure.cell(pooled, places), ""]
    rows.append(Row("Pooled", cells, [mark_of(pooled, "diamond")], bold=True))
    marks: list[tuple[Shape, str]] = [("square", "Trial"), ("diamond", "Pooled")]
    if common := extra(pooled, "common"):
        cells = ["", *gap, measure.cell(common, places), ""]
        rows.append(Row("Common effect", cells, [mark_of(common, "hollow diamond")]))
    if prediction := extra(pooled, "prediction"):
        band = Mark("band", ends=(prediction.lower, prediction.upper))
        rows.append(Row("In a new trial", ["", *gap, measure.span(prediction, places), ""], [band]))
        marks.append(("band", "95% prediction interval"))
    summaries = filter(None, [pooled, common, prediction])
    return RowPlot(
        "Trial",
        [
            Column("n", before=True, optional=True),
            *[Column(arm, before=True, optional=True) for arm in measure.arms if counted],
            estimate_column(measure, change),
            Column("Weight", optional=True),
        ],
        rows,
        Axis.covering([pooled.estimate, *in_view(own.values(), summaries)], measure),
        axis_title(measure, change),
        guides=[pooled.estimate],
        sides=None if change else measure.sides,
        key=marks,
        note=_heterogeneity(pooled, measure) if len(own) > 1 else "",
    )


def _events_by_arm(trial: TrialResult) -> list[str]:
    """Its size, and each arm's events out of its people."""
    treated, cells = trial.treated or 0, [number(trial.n)]
    for arm, people in ("treated", treated), ("control", trial.n - treated):
        time = extra(trial, f"exposure_{arm}")
        events = number(extra(trial, f"events_{arm}"))
        shown = about(events) if extra(trial, "blurred_events") else events
        text = f"{shown}/{number(people) if time is None else significant(time, 3)}"
        among = {"people": people} if time is None else {"exposure": time}
        cells.append(Shown(text, events=events.numbers[""], **among))
    return list(cells)


def _heterogeneity(pooled: Estimate, measure: Measure) -> str:
    def tau(variance: float) -> str:
        return number(math.sqrt(variance) * measure.factor, measure.decimals(pooled))

    parts = []
    if (tau2 := extra(pooled, "tau2")) is not None:
        size = f"{tau(tau2)} on the log scale" if measure.ratio else measure.with_unit(tau(tau2))
        if limits := extra(pooled, "tau2_interval"):
            size += f" (95% CI {tau(limits.lower)} to {tau(limits.upper)})"
        parts.append(f"τ = {size}")
    if (i2 := extra(pooled, "i2")) is not None:
        parts.append(f"I² = {percent(i2)}")
    if (p := extra(pooled, "q_p")) is not None:
        parts.append(f"Q = {significant(extra(pooled, 'q'))}, {p_clause(p)}")
    return f"Between trials: {'; '.join(parts)}." if parts else ""
