"""Estimates and their intervals on one axis."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from statistics import median_high

from trialweave.report.figures.axes import Axis
from trialweave.report.figures.marks import Mark, Shape
from trialweave.report.figures.rows import Column, Row, RowPlot
from trialweave.report.formats import capitalised
from trialweave.report.measures import Estimated, Interval, Measure


def mark_of(estimate: Estimated, shape: Shape = "square", size: float = 7) -> Mark:
    return Mark(shape, estimate.estimate, (estimate.lower, estimate.upper), size)


def estimate_column(measure: Measure, change: str | None) -> Column:
    """`change` names an estimate that is not an effect but a change in one."""
    return Column(f"{'Estimate' if change else capitalised(measure.name)} (95%\xa0CI)")


def axis_title(measure: Measure, change: str | None) -> str:
    unit = f", {measure.unit}" if measure.unit else ""
    return (change or capitalised(measure.name)) + unit + " (log scale)" * measure.ratio


def in_view(many: Collection[Estimated], summaries: Iterable[Interval] = ()) -> list[float]:
    """The values that set the axis. Very wide intervals are clipped, or they would squeeze the
    informative ones into a dot."""
    typical = median_high(each.upper - each.lower for each in many)
    values = []
    for each in many:
        width = each.upper - each.lower
        if width <= 1.5 * typical:
            values += [each.lower, each.upper]
        elif width <= 4 * typical:
            values.append(each.estimate)
    low, high = min(values), max(values)
    reach = (high - low) / 2
    ends = [end for each in summaries for end in (each.lower, each.upper)]
    return values + [min(max(end, low - reach), high + reach) for end in ends]


def interval_plot(
    heading: str,
    estimates: Mapping[str, Estimated],
    measure: Measure,
    *,
    notes: Mapping[str, Sequence[str]] | None = None,
    predicted: Sequence[float] = (),
    main: str | None = None,
    change: str | None = None,
) -> RowPlot:
    """`notes` are more columns, by heading. The row labelled `main` stands out."""
    notes, every = dict(notes or {}), list(estimates.values())
    decimals = max(map(measure.precision, every))
    if predicted:
        notes["Predicted"] = [measure.value(each, decimals) for each in predicted]
    rows = [
        Row(
            label,
            [*(cells[index] for cells in notes.values()), measure.cell(each, decimals)],
            [
                mark_of(each, "diamond" if label == main else "square"),
                *(Mark("ring", at) for at in predicted[index : index + 1]),
            ],
            bold=label == main,
        )
        for index, (label, each) in enumerate(estimates.items())
    ]
    columns = [Column(note, before=True, optional=True) for note in notes]
    axis = Axis.covering([*in_view(every, every if len(every) < 10 else ()), *predicted], measure)
    return RowPlot(
        heading,
        [*columns, estimate_column(measure, change)],
        rows,
        axis,
        axis_title(measure, change),
        guides=[estimates[main].estimate] if main else (),
        sides=None if change else measure.sides,
        key=[("square", "Observed, with 95% CI"), ("ring", "Predicted")] if predicted else (),
    )


def tree_plot(leaves: Sequence[tuple[Sequence[str], Estimated]], measure: Measure) -> RowPlot:
    """Each leaf is its conditions from the root down, and its effect."""
    plot = interval_plot("Group", {str(i): each for i, (_, each) in enumerate(leaves)}, measure)

    def branches(below: list[tuple[Sequence[str], Row]], depth: int) -> Iterable[Row]:
        for first in dict.fromkeys(path[0] for path, _ in below):
            group = [(path, row) for path, row in below if path[0] == first]
            if len(group) > 1 and all(path[1:] for path, _ in group):
                yield Row(first, depth=depth)
                yield from branches([(path[1:], row) for path, row in group], depth + 1)
            else:
                yield from (replace(r, label=" and ".join(path), depth=depth) for path, r in group)

    paths = [(path, row) for (path, _), row in zip(leaves, plot.rows, strict=True)]
    flat = replace(plot, rows=[replace(row, label=" and ".join(path)) for path, row in paths])
    return replace(plot, rows=[Row("Everyone"), *branches(paths, 1)], numbers=flat.table())
