"""How alike two groups of people are: the love plot, and the overlap of their scores."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from trialweave.report.figures import Figure
from trialweave.report.figures.axes import Axis
from trialweave.report.figures.drawing import (
    BLUE,
    LEADING,
    ORANGE,
    PALE_ORANGE,
    QUIET,
    SMALL,
    WHITE,
    Drawing,
    text_width,
    wrapped,
)
from trialweave.report.figures.marks import Mark
from trialweave.report.figures.rows import Column, Row, RowPlot
from trialweave.report.formats import number, percent, significant
from trialweave.report.measures import Measure
from trialweave.report.tables import Table

NOTABLE_DIFFERENCE = 0.1  # in standard deviations, by convention
_TALLEST_BAR = 90


def love_plot(differences: Mapping[str, tuple[float, float | None]], contrast: str) -> RowPlot:
    """Each term's standardised difference before weighting, and after it where that is known."""
    rows = [
        Row(
            term,
            [number(before, 2), "" if after is None else number(after, 2)],
            [Mark("ring", before), *([] if after is None else [Mark("dot", after)])],
        )
        for term, (before, after) in differences.items()
    ]
    widest = max(2 * NOTABLE_DIFFERENCE, *(abs(mark.at) for row in rows for mark in row.marks))
    weighted = any(after is not None for _, after in differences.values())
    return RowPlot(
        "Covariate",
        [Column("Before" if weighted else "Difference"), Column("After")],
        rows,
        Axis.covering([-widest, widest], Measure("standardised difference")),
        f"{contrast}, in standard deviations",
        guides=[-NOTABLE_DIFFERENCE, NOTABLE_DIFFERENCE],
        key=[("ring", "Before weighting"), ("dot", "After weighting")] if weighted else (),
        note=f"Dashed lines mark ±{NOTABLE_DIFFERENCE}.",
    )


@dataclass(frozen=True)
class OverlapPlot(Figure):
    """Two histograms back to back. Bins are drawn equally wide, whatever their edges."""

    edges: Sequence[float]  # one more than the bins, or one fewer if the end bins are open
    shares: Mapping[str, Sequence[float]]  # of each of two groups, by bin
    axis_title: str
    note: str = ""

    @property
    def _labels(self) -> list[str]:
        labels: list[str] = [significant(edge) for edge in self.edges]
        bins = len(next(iter(self.shares.values())))
        return labels if len(labels) > bins else ["", *labels, ""]

    def table(self) -> Table:
        labels = self._labels
        bins = zip(labels, labels[1:], *self.shares.values(), strict=False)
        return Table.of(
            ["From", "To", *self.shares],
            ([low, high, *(percent(each, 1) for each in shares)] for low, high, *shares in bins),
        )

    def draw(self, width: int) -> Drawing:
        drawing, labels = Drawing(width), self._labels
        (first, above), (second, below) = self.shares.items()
        left, step = 12, (width - 24) / len(above)
        scale = _TALLEST_BAR / max(*above, *below)
        top = drawing.lines(0, 0, wrapped(f"{first}, % of people", width, bold=True), bold=True)
        middle = top + LEADING + scale * max(above) + 2
        for shares, sign, fill, edge in (above, -1, BLUE, WHITE), (below, 1, PALE_ORANGE, ORANGE):
            for index, share in enumerate(shares):
                if share:
                    x, end = left + index * step, middle + sign * scale * share
                    drawing.box(x + 1, min(middle, end), step - 2, scale * share, fill, edge)
                    text = "<1" if share < 0.005 else number(100 * share)
                    drawing.text(x + step / 2, end + sign * 9, text, "middle", size=SMALL)
        drawing.line(left, middle, width - left, middle, QUIET)
        name = wrapped(f"{second}, % of people", width, bold=True)
        y = drawing.lines(0, middle + scale * max(below) + LEADING + 2, name, bold=True) + 6
        drawing.line(left, y, width - left, y, QUIET)
        stride = 1 + int((max(text_width(label, SMALL) for label in labels) + 5) // step)
        for index, label in enumerate(labels):
            x = left + index * step
            drawing.line(x, y, x, y + 4 * bool(label), QUIET)
            if (index - len(labels) // 2) % stride == 0:
                drawing.text(x, y + 13, label, "middle", size=SMALL)
        y = drawing.lines(width / 2, y + 22, wrapped(self.axis_title, width - 8), "middle")
        note = wrapped(self.note, width - 4, SMALL) if self.note else []
        drawing.height = drawing.lines(0, y + 4, note, size=SMALL, colour=QUIET) + 2
        return drawing
