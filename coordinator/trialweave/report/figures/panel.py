"""Marks between two axes. Only a figure to restyle gets matplotlib's, which are slow to make."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from matplotlib.artist import Artist
from matplotlib.collections import PathCollection
from matplotlib.lines import Line2D
from matplotlib.patches import PathPatch
from matplotlib.path import Path
from matplotlib.transforms import (
    Bbox,
    IdentityTransform,
    Transform,
)

from trialweave.report.figures.axes import Scale

Outline = Sequence[tuple[float, float]]
_SQUARE = Path([(-0.5, -0.5), (0.5, -0.5), (0.5, 0.5), (-0.5, 0.5), (-0.5, -0.5)], closed=True)


def filled(outlines: Iterable[Outline], fill: str, edge: str = "none", **style: Any) -> PathPatch:
    path = Path.make_compound_path(*(Path([*each, each[0]], closed=True) for each in outlines))
    return PathPatch(path, facecolor=fill, edgecolor=edge, joinstyle="round", **style)


def apart(segments: Iterable[Sequence[float]]) -> list[float]:
    """One coordinate of a line that is broken between the segments."""
    return [value for segment in segments for value in (*segment, math.nan)]


@dataclass
class Panel:
    """Places are values as people read them. Styles are matplotlib's."""

    box: Bbox  # in the sheet's pixels
    x: Scale
    y: Scale  # with no ticks, it is not shown
    grid: bool = False
    title: tuple[float, float, Sequence[str]] = (0, 0, ())  # its middle, its top and its lines
    _marks: list[Artist] = field(default_factory=list)

    def line(self, xs: Sequence[float], ys: Sequence[float], **style: Any) -> None:
        self._marks.append(Line2D(xs, ys, **style))

    def points(self, xs: Sequence[float], ys: Sequence[float], marker: str, **style: Any) -> None:
        self.line(xs, ys, marker=marker, linestyle="none", **style)

    def level(self, y: float, **style: Any) -> None:
        self.line([self.x.start, self.x.end], [y, y], **style)

    def uprights(
        self, xs: Iterable[float], lower: Iterable[float], upper: Iterable[float], **style: Any
    ) -> None:
        self.line(apart((x, x) for x in xs), apart(zip(lower, upper, strict=True)), **style)

    def squares(self, middles: Outline, areas: Sequence[float], **style: Any) -> None:
        own = {"linewidths": 0, "transform": IdentityTransform()}
        self._marks.append(PathCollection([_SQUARE], areas, offsets=middles, **own, **style))

    def shapes(self, outlines: Iterable[Outline], *inks: str, **style: Any) -> None:
        self._marks.append(filled(outlines, *inks, **style))

    def band(
        self,
        xs: Sequence[float],
        lower: Sequence[float],
        upper: Sequence[float],
        ink: str,
        **style: Any,
    ) -> None:
        outline = zip([*xs, *xs[::-1]], [*lower, *upper[::-1]], strict=True)
        self.shapes([list(outline)], ink, label="interval", **style)

    def marks(self, values: Transform) -> list[Artist]:
        """Placed by this transform."""
        for mark in self._marks:
            if isinstance(mark, PathCollection):
                mark.set_offset_transform(values)
            else:
                mark.set_transform(values)
        return self._marks
