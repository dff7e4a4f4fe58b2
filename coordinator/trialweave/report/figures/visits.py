"""The effect at each visit of a repeated outcome."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from trialweave.report.figures import Figure
from trialweave.report.figures.axes import TICKS_HEIGHT, Axis, Scale
from trialweave.report.figures.intervals import axis_title
from trialweave.report.figures.lettering import text_width, wrapped
from trialweave.report.figures.style import BLUE, LEADING, POINT, QUIET, SMALL
from trialweave.report.measures import Estimated, Measure
from trialweave.report.tables import Table

if TYPE_CHECKING:
    from trialweave.report.figures.sheet import Sheet

_HEIGHT, _GAP = 200, 16


@dataclass(frozen=True)
class VisitPlot(Figure):
    visits: Mapping[str, Estimated | None]  # evenly spaced, since a visit's name is no time
    chosen: str
    measure: Measure

    def table(self) -> Table:
        return Table.of(
            ["Visit", self.measure.heading, "95% CI lower", "95% CI upper"],
            (
                [visit, *(self.measure.value(v, 3) for v in (e.estimate, e.lower, e.upper))]
                for visit, e in self.visits.items()
                if e
            ),
        )

    def draw(self, sheet: "Sheet") -> float:
        known = {place: each for place, each in enumerate(self.visits.values()) if each}
        effects = Axis.covering(
            [v for e in known.values() for v in (e.lower, e.upper)], self.measure
        )
        title = f"{axis_title(self.measure, None)}, with 95% limits"
        top = sheet.lines(0, 0, wrapped(title, sheet.width, bold=True), bold=True) + 18
        left = max(text_width(label, SMALL) for _, label in effects.ticks) + 12
        right, bottom, names = sheet.width - _GAP, top + _HEIGHT, list(self.visits)

        # Where the names would touch, only some are written, counting from the chosen visit.
        slot, chosen = (right - left) / len(names), names.index(self.chosen)
        every = math.ceil(min(max(text_width(name, SMALL) for name in names) + 6, 70) / slot)
        named = range(chosen % every, len(names), every)
        labels = ["\n".join(wrapped(names[place], every * slot - 4, SMALL)) for place in named]
        across = Scale(-0.5, len(names) - 0.5, [*zip(named, labels, strict=True)])
        panel = sheet.panel(left, right, top, bottom, across, effects.scale(), grid=True)

        middle, lower, upper = (
            [effects.shown(getattr(each, end)) for each in known.values()]
            for end in ("estimate", "lower", "upper")
        )
        panel.level(effects.shown(0), color=QUIET, linestyle="--", label="no effect")
        panel.uprights(known, lower, upper, color=BLUE, linewidth=1.5 * POINT, label="interval")
        style: dict[str, Any] = {
            "color": BLUE,
            "markersize": 8 * POINT,
            "markeredgewidth": 1.5 * POINT,
        }
        panel.line([*known], middle, marker="o", markerfacecolor="white", label="effect", **style)
        if chosen in known:
            at = [chosen], [effects.shown(known[chosen].estimate)]
            panel.points(*at, "o", label="overall", **style)
        below = bottom + TICKS_HEIGHT + LEADING * max(label.count("\n") for label in labels)
        return sheet.axis_title(panel, (left + right) / 2, below, ["Visit"])
