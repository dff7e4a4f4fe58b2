"""The funnel plot: each trial's estimate against its standard error."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from trialweave.analyses.meta.asymmetry import Funnel
from trialweave.analyses.results import critical_value
from trialweave.report.figures import Figure
from trialweave.report.figures.axes import TICKS_HEIGHT, Axis
from trialweave.report.figures.intervals import axis_title
from trialweave.report.figures.lettering import text_width, wrapped
from trialweave.report.figures.style import BLUE, POINT, QUIET, SMALL, TINT, WIDE
from trialweave.report.formats import number, p_clause
from trialweave.report.measures import Measure
from trialweave.report.parts import Part
from trialweave.report.tables import Table

if TYPE_CHECKING:
    from trialweave.report.figures.sheet import Sheet

_WORTH_SEEING = 0.1  # the usual level for so weak a test


def funnel_parts(funnel: Funnel | None, measure: Measure, note: str = "") -> Iterator[Part]:
    if funnel is None:
        return
    by = "1/√n" if funnel.predictor == "size" else "their standard errors (Egger's test)"
    test = "The trials are too alike in size for a test of asymmetry."
    if funnel.slope:
        test = f"Asymmetry, by regressing the estimates on {by}: {p_clause(funnel.slope.p)}."
    caption = (
        f"{note}If trials differed only by chance, 95% would lie in the shaded funnel. {test} "
        "Asymmetry can come from unpublished trials, or from small trials that really differ."
    )
    closed = not (funnel.slope and funnel.slope.p < _WORTH_SEEING)
    yield Part("Funnel plot", FunnelPlot(funnel, measure), caption, closed)


@dataclass(frozen=True)
class FunnelPlot(Figure):
    funnel: Funnel
    measure: Measure

    @property
    def _errors(self) -> str:
        return "Standard error" + " of the logarithm" * self.measure.ratio

    def table(self) -> Table:
        rows = [
            [name, self.measure.value(value, 3), number(se * self.measure.factor, 3)]
            for name, (value, se) in self.funnel.points.items()
        ]
        return Table(["Trial", self.measure.heading, self._errors], rows)

    def draw(self, sheet: "Sheet") -> float:
        values, errors = zip(*self.funnel.points.values(), strict=True)
        centre, widest, factor = self.funnel.centre, 1.05 * max(errors), self.measure.factor
        ends = [centre + side * critical_value() * widest for side in (-1, 1)]
        effects = Axis.covering([*values, *ends], self.measure)
        down = Axis(0, widest * factor, Measure(self._errors))
        top = sheet.lines(0, 0, [self._errors]) + 10
        left = max(text_width(label, SMALL) for _, label in down.ticks) + 12
        right, bottom = sheet.width - 12, top + (260 if sheet.width == WIDE else 200)
        across, falling = effects.across(left, right, sheet.width), down.scale()
        panel = sheet.panel(
            left, right, top, bottom, across, falling._replace(start=down.high, end=0)
        )
        corners = zip(map(effects.shown, [centre, *ends]), [0, down.high, down.high], strict=True)
        panel.shapes([list(corners)], TINT, label="funnel")
        middle = [effects.shown(centre)] * 2, [0, down.high]
        panel.line(*middle, color=QUIET, linestyle="--", label="centre")
        places = [*map(effects.shown, values)], [se * factor for se in errors]
        panel.points(*places, "o", color=BLUE, markersize=6 * POINT, alpha=0.75, label="trials")
        title = wrapped(axis_title(self.measure, None), right - left)
        return sheet.axis_title(panel, (left + right) / 2, bottom + TICKS_HEIGHT, title)
