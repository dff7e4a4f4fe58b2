"""How alike two groups of people are: the love plot, and the overlap of their scores."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from trialweave.report.figures import Figure
from trialweave.report.figures.axes import TICKS_HEIGHT, Axis, Scale, thinned
from trialweave.report.figures.lettering import legible, wrapped
from trialweave.report.figures.marks import Mark
from trialweave.report.figures.rows import Column, Row, RowPlot
from trialweave.report.figures.style import BLUE, LEADING, ORANGE, PALE_ORANGE, QUIET, SMALL, WHITE
from trialweave.report.formats import number, percent, significant
from trialweave.report.measures import Measure
from trialweave.report.tables import Table

if TYPE_CHECKING:
    from trialweave.report.figures.sheet import Sheet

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

    def draw(self, sheet: "Sheet") -> float:
        width, labels = sheet.width, [*map(legible, self._labels)]
        (first, above), (second, below) = self.shares.items()
        names = [wrapped(f"{name}, % of people", width, bold=True) for name in (first, second)]
        left, step = 12, (width - 24) / len(above)
        scale = _TALLEST_BAR / max(*above, *below)
        top = sheet.lines(0, 0, names[0], bold=True)
        middle = top + LEADING + scale * max(above) + 2
        bottom = sheet.lines(0, middle + scale * max(below) + LEADING + 2, names[1], bold=True) + 6
        places = [left + index * step for index in range(len(labels))]
        across = Scale(
            0, len(above), [*enumerate(thinned(labels, places, len(labels) // 2, width))]
        )
        up, half = Scale((middle - bottom) / scale, (middle - top) / scale), 0.5 - 1 / step
        panel = sheet.panel(left, width - left, top, bottom, across, up)
        for name, sign, fill, edge in (first, 1, BLUE, WHITE), (second, -1, PALE_ORANGE, ORANGE):
            shares = {index + 0.5: share for index, share in enumerate(self.shares[name]) if share}
            bars = [
                [(x - half, 0), (x - half, sign * share), (x + half, sign * share), (x + half, 0)]
                for x, share in shares.items()
            ]
            panel.shapes(bars, fill, edge, label=name)
            for x, share in shares.items():
                text = "<1" if share < 0.005 else number(100 * share)
                y = middle - sign * (scale * share + 9)
                sheet.text(left + x * step, y, text, "center", size=SMALL)
        panel.level(0, color=QUIET)
        title = wrapped(self.axis_title, width - 8)
        y = sheet.axis_title(panel, width / 2, bottom + TICKS_HEIGHT, title)
        return sheet.note(y + 4, self.note)
