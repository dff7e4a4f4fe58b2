"""A network's arms on a circle, joined where trials compare them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from trialweave.report.figures import Figure
from trialweave.report.figures.lettering import wrapped
from trialweave.report.figures.style import BLUE, LEADING, POINT, QUIET, RULE, SMALL, WHITE, WIDE
from trialweave.report.formats import number
from trialweave.report.tables import Table

if TYPE_CHECKING:
    from trialweave.report.figures.sheet import Sheet

_SMALLEST, _LARGEST = 7, 24  # an arm's disc, across
_MOST_NUMBERED = 20  # lines; on more, the counts would hide each other
_MOST_LINES = 3  # of a name


@dataclass(frozen=True)
class NetworkPlot(Figure):
    sizes: Mapping[str, int]  # by arm
    links: Mapping[tuple[str, str], int]  # trials

    def table(self) -> Table:
        rows = [[*pair, number(count)] for pair, count in self.links.items()]
        return Table(["Arm", "Against", "Trials"], rows)

    def draw(self, sheet: "Sheet") -> float:
        count, width = len(self.sizes), sheet.width
        across = 150 if width == WIDE else 70
        tall = max(across, 5 * count)  # many names need the height, since they do not wrap
        middle, top = width / 2, _LARGEST + LEADING * (_MOST_LINES if count < 12 else 1) / 2
        # Half a step round, so that no arm is at the very top, where its name would have no side.
        turns = [2 * math.pi * (place + 0.5) / (count + count % 2) for place in range(count)]
        places = {
            arm: (middle - across * math.sin(turn), top + tall * (1 - math.cos(turn)))
            for arm, turn in zip(self.sizes, turns, strict=True)
        }
        rise = min(y for _, y in places.values()) - top
        places = {arm: (x, y - rise) for arm, (x, y) in places.items()}
        most = max(self.links.values())
        for (one, other), trials in self.links.items():
            (x0, y0), (x1, y1) = places[one], places[other]
            thickness = (1 + 5 * (trials - 1) / max(most - 1, 4)) * POINT
            sheet.line([x0, x1], [y0, y1], color=RULE, linewidth=thickness * 1.5, zorder=1)
            if len(self.links) <= _MOST_NUMBERED:
                # Off the middle, where lines across the circle would meet.
                x, y = 0.58 * x0 + 0.42 * x1, 0.58 * y0 + 0.42 * y1
                sheet.line([x], [y], marker="o", color=WHITE, markersize=14 * POINT, zorder=2)
                sheet.text(x, y, str(trials), "center", size=SMALL, ink=QUIET)
        for arm, (x, y) in places.items():
            disc = max(_LARGEST * math.sqrt(self.sizes[arm] / max(self.sizes.values())), _SMALLEST)
            sheet.line([x], [y], marker="o", color=BLUE, markersize=disc * POINT, zorder=2)
            left, gap = x < middle, disc / 2 + 6
            lines = wrapped(arm, min(x, width - x) - gap)
            start = x - gap if left else x + gap
            sheet.lines(start, y - LEADING * len(lines) / 2, lines, "right" if left else "left")
        return max(y for _, y in places.values()) + top
