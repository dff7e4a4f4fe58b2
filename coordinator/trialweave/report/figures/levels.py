"""An ordinal outcome's levels as one stacked bar for each arm, as stroke trials show them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING

from trialweave.analyses.meta.levels import Distribution
from trialweave.report.figures import Figure
from trialweave.report.figures.axes import TICKS_HEIGHT, Axis, Scale
from trialweave.report.figures.intervals import interval_plot
from trialweave.report.figures.lettering import legible, text_width, wrapped
from trialweave.report.figures.style import INK, LEADING, QUIET, SMALL, WHITE
from trialweave.report.formats import number, p_clause, percent
from trialweave.report.measures import Measure
from trialweave.report.parts import Part
from trialweave.report.tables import Table
from trialweave.report.words import Words

if TYPE_CHECKING:
    from trialweave.report.figures.sheet import Sheet

_PERCENT = Axis(0, 1, Measure("share", factor=100))
_PALEST, _DARKEST = (0xE6, 0xEF, 0xF7), (0x08, 0x3B, 0x66)
_BAR, _BETWEEN, _SWATCH = 30, 22, 11


def _shade(depth: float) -> str:
    """One hue that darkens with the level, so that the order survives in grey."""
    mixed = (round(a + depth * (b - a)) for a, b in zip(_PALEST, _DARKEST, strict=True))
    return "#" + "".join(f"{each:02x}" for each in mixed)


@dataclass(frozen=True)
class LevelBars(Figure):
    levels: Sequence[str]
    arms: Mapping[str, Sequence[float]]  # each one's shares

    def table(self) -> Table:
        shares = ([percent(share, 1) for share in own] for own in self.arms.values())
        return Table(["Level", *self.arms], list(map(list, zip(self.levels, *shares, strict=True))))

    def draw(self, sheet: "Sheet") -> float:
        depths = [place / (len(self.levels) - 1) for place in range(len(self.levels))]
        room = min(max(text_width(legible(arm)) for arm in self.arms) + 2, 0.25 * sheet.width)
        left, right = room + 12, sheet.width - 10
        top = y = self._draw_key(sheet, depths) + 10
        before: list[float] = []
        for arm, shares in self.arms.items():
            lines = wrapped(arm, room)
            height = max(_BAR, LEADING * len(lines))
            sheet.lines(0, y + (height - LEADING * len(lines)) / 2, lines)
            edges = [left + (right - left) * each for each in accumulate(shares, initial=0.0)]
            for (start, end), share, depth in zip(pairwise(edges), shares, depths, strict=True):
                sheet.boxes([(start, end, y, y + height)], _shade(depth), WHITE)
                if text_width(text := number(100 * share, 1), SMALL) < end - start - 4:
                    ink = WHITE if depth > 0.55 else INK
                    sheet.text(
                        (start + end) / 2, y + height / 2, text, "center", size=SMALL, ink=ink
                    )
            for upper, lower in zip(before[1:-1], edges[1:-1], strict=False):
                sheet.line([upper, lower], [y - _BETWEEN, y])
            before, y = edges, y + height + _BETWEEN
        bottom = y - _BETWEEN + 6
        across = _PERCENT.across(left, right, sheet.width)
        panel = sheet.panel(left, right, top, bottom, across, Scale(0, 1))
        return sheet.axis_title(panel, (left + right) / 2, bottom + TICKS_HEIGHT, ["People, %"]) + 4

    def _draw_key(self, sheet: "Sheet", depths: Sequence[float]) -> float:
        x = y = 0.0
        for level, depth in zip(self.levels, depths, strict=True):
            lines = wrapped(level, sheet.width - 2 * _SWATCH, SMALL)
            extent = _SWATCH + 5 + max(text_width(line, SMALL) for line in lines)
            if x and x + extent > sheet.width:
                x, y = 0, y + LEADING
            sheet.boxes([(x, x + _SWATCH, y + 2, y + 2 + _SWATCH)], _shade(depth), QUIET)
            y = sheet.lines(x + _SWATCH + 5, y, lines, size=SMALL) - LEADING
            x += extent + 16 + sheet.width * (len(lines) > 1)
        return y + LEADING


def level_parts(levels: Distribution, words: Words, measure: Measure) -> Iterator[Part]:
    names = dict(zip(levels.names, map(words.outcome_level, levels.names), strict=True))
    controls, treated = map(number, levels.people)
    arms = {
        f"{words.treated} (n = {treated})": levels.treated,
        f"{words.control} (n = {controls})": levels.control,
    }
    caption = (
        f"Levels of {words.outcome}, rising from the left, among the people who have it. Each "
        "trial has the same weight in both bars."
    ) + " Each level's count has noise of about one person, for privacy." * levels.blurred
    yield Part("Levels in each arm", LevelBars(list(names.values()), arms), caption)
    if levels.cuts:
        last = levels.names[-1]
        cuts = {names[n] + " or higher" * (n != last): each for n, each in levels.cuts.items()}
        caption = (
            "Mantel–Haenszel odds ratios, unadjusted and with one effect for all trials. "
            "Proportional odds takes them to be equal"
            + (
                ""
                if levels.proportional_p is None
                else f" (test: {p_clause(levels.proportional_p)})"
            )
            + "."
            + " A cut with next to nobody on one side has none." * (len(cuts) < len(names) - 1)
        )
        yield Part("The odds ratio at each cut", interval_plot("Level", cuts, measure), caption)
