"""Marks between two axes. Only a figure to restyle gets matplotlib's, which are slow to make."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from matplotlib.artist import Artist
from matplotlib.collections import PathCollection
from matplotlib.lines import Line2D
from matplotlib.patches import PathPatch
from matplotlib.path import Path
from matplotlib.scale import LogTransform
from matplotlib.transforms import (
    Bbox,
    BboxTransform,
    IdentityTransform,
    Transform,
    TransformedBbox,
    blended_transform_factory,
)

from trialweave.report.figures.axes import Scale
from trialweave.report.figures.lettering import families
from trialweave.report.figures.style import LEADING, SMALL, TICK, TINT

if TYPE_CHECKING:
    from trialweave.report.figures.sheet import Sheet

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

    def flatten(self, sheet: "Sheet") -> None:
        """Into the sheet's own lines and lettering."""
        (left, bottom), (right, top) = self.box.get_points()
        scaled = blended_transform_factory(
            *(LogTransform(10) if each.log else IdentityTransform() for each in (self.x, self.y))
        )
        ends = scaled.transform([(self.x.start, self.y.start), (self.x.end, self.y.end)])
        to_pixels = scaled + BboxTransform(Bbox(ends), self.box)
        across = [to_pixels.transform((x, self.y.start))[0] for x, _ in self.x.ticks]
        up = [to_pixels.transform((self.x.start, y))[1] for y, _ in self.y.ticks]
        if self.grid:
            rules = apart([(left, right)] * len(up)), apart((y, y) for y in up)
            sheet.line(*rules, color=TINT, zorder=0)
        # Not `box`, which is upside down, and so would have a negative height in SVG.
        inside = TransformedBbox(Bbox.from_extents(left, top, right, bottom), sheet.pixels)
        for mark in self._marks:
            mark.set_clip_box(inside)
            mark.set_zorder(mark.get_zorder() / 10)  # under the sheet's own lines
            sheet.figure.add_artist(_placed(mark, to_pixels + sheet.pixels))
        strokes = [[(left, left, right), (top if up else bottom, bottom, bottom)]]
        strokes += [[(x, x), (bottom, bottom + TICK)] for x in across]
        strokes += [[(left, left - TICK), (y, y)] for y in up]
        sheet.line(*map(apart, zip(*strokes, strict=True)))
        for x, (_, label) in zip(across, self.x.ticks, strict=True):
            sheet.lines(x, bottom + TICK + 9 - LEADING / 2, label.split("\n"), "center", size=SMALL)
        for y, (_, label) in zip(up, self.y.ticks, strict=True):
            sheet.text(left - TICK - 3, y, label, "right", size=SMALL)
        sheet.lines(*self.title, "center")

    def add_as_axes(self, sheet: "Sheet") -> None:
        place = self.box.transformed(sheet.pixels - sheet.figure.transFigure)
        axes = sheet.figure.add_axes(place.bounds, autoscale_on=False)
        axes.set(xscale="log" if self.x.log else "linear", yscale="log" if self.y.log else "linear")
        axes.minorticks_off()
        for axis, scale in (axes.xaxis, self.x), (axes.yaxis, self.y):
            labels = [label for _, label in scale.ticks]
            axis.set_ticks([at for at, _ in scale.ticks], labels, family=families("".join(labels)))
        axes.set(xlim=self.x[:2], ylim=self.y[:2])
        axes.yaxis.set_visible(bool(self.y.ticks))
        axes.spines["left"].set_visible(bool(self.y.ticks))
        axes.tick_params(axis="y", gridOn=self.grid)
        x, top, lines = self.title
        axes.set_xlabel("\n".join(lines), family=families("".join(lines)))
        axes.xaxis.set_label_coords(x, top + 2, sheet.pixels)
        for mark in self._marks:
            axes.add_artist(_placed(mark, axes.transData))


def _placed(mark: Artist, values: Transform) -> Artist:
    if isinstance(mark, PathCollection):
        mark.set_offset_transform(values)
    else:
        mark.set_transform(values)
    return mark
