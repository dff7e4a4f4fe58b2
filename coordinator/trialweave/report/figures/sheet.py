"""A matplotlib figure that is laid out from the top down, and grows to hold what is put on it."""

import logging
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import matplotlib
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure as MatplotlibFigure
from matplotlib.lines import Line2D
from matplotlib.ticker import FixedFormatter, NullLocator
from matplotlib.transforms import Affine2D, Bbox

from trialweave.report.figures.lettering import Align, Line, families, legible, wrapped
from trialweave.report.figures.style import (
    DPI,
    FONTS,
    INK,
    LEADING,
    ORANGE,
    POINT,
    QUIET,
    SIZE,
    SMALL,
    TINT,
)

_MARGIN, _TITLE, _TICK = 12, 14, 4
_STYLE: dict[Any, Any] = {
    "font.sans-serif": FONTS,
    "font.size": SIZE * POINT,
    "text.color": INK,
    "text.parse_math": False,  # a label with two dollar signs is not a formula
    "lines.linewidth": POINT,
    "lines.solid_capstyle": "butt",
    "lines.dashed_pattern": (3, 3),
    "patch.linewidth": POINT,
    "grid.color": TINT,
    "axes.axisbelow": True,
    "axes.edgecolor": QUIET,
    "axes.facecolor": "none",
    "axes.labelcolor": INK,
    "axes.linewidth": POINT,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titley": 1,  # which spares every drawing a search for the title's place
    **{
        f"{tick}.{key}": value
        for tick in ("xtick", "ytick")
        for key, value in {
            "color": QUIET,
            "labelcolor": INK,
            "labelsize": SMALL * POINT,
            "major.size": _TICK * POINT,
            "major.pad": 3 * POINT,
        }.items()
    },
    "pdf.fonttype": 42,  # TrueType, since journals refuse Type 3
}


@contextmanager
def house_style() -> Iterator[None]:
    """Whatever the user's own matplotlib settings are, and leaving them as they were."""
    # It would warn of each fallback font that has no face of exactly the weight asked for.
    fonts = logging.getLogger("matplotlib.font_manager")
    level = fonts.level
    fonts.setLevel(logging.ERROR)
    try:
        with matplotlib.rc_context():
            matplotlib.rcdefaults()
            matplotlib.rcParams.update(_STYLE | {"font.family": families()})
            yield
    finally:
        fonts.setLevel(level)


class Drawable(Protocol):
    def draw(self, sheet: "Sheet") -> float: ...


class Sheet:
    """Places are in pixels from the plot's top left. Make and use one within `house_style`."""

    def __init__(self, plot: Drawable, width: int) -> None:
        self.width = width
        self.figure = MatplotlibFigure(dpi=DPI)
        self._scale = Affine2D()
        self.pixels = self._scale + self.figure.transFigure
        self.lettering: list[Line] = []
        self._panels: dict[Axes, Bbox] = {}
        self.height = plot.draw(self) + 2
        self._fit(0, self.height)

    def caption(self, title: str, caution: str, notes: Sequence[str]) -> None:
        """Puts above and below the plot what a reader needs who has nothing else."""
        heading = wrapped(title, self.width, _TITLE, bold=True)
        cautions = wrapped(caution, self.width) if caution else []
        top = -LEADING * len(heading + cautions) - 15
        first = len(self.lettering)
        self.lines(0, self.lines(0, top, heading, size=_TITLE, bold=True) + 3, cautions, ink=ORANGE)
        bottom = self.height + 2
        for note in notes:
            bottom = self.note(bottom + 3, note)
        self.lettering[first:] = [line._replace(caption=True) for line in self.lettering[first:]]
        self._fit(top, bottom)

    def _fit(self, top: float, bottom: float) -> None:
        self.extent = Bbox.from_extents(0, top, self.width, bottom).padded(_MARGIN)
        width, height = self.extent.size
        self.figure.set_size_inches(width / DPI, height / DPI)
        self._scale.clear().translate(_MARGIN, -self.extent.y1).scale(1 / width, -1 / height)
        for axes, box in self._panels.items():
            axes.set_position(box.transformed(self._scale))

    def axes(self, left: float, right: float, top: float, bottom: float) -> Axes:
        axes = self.figure.add_axes((0, 0, 1, 1), autoscale_on=False)
        # Fixed places, which matplotlib would otherwise find by measuring every tick's label.
        axes.xaxis.set_label_coords((left + right) / 2, bottom + 24, self.pixels)
        axes.yaxis.set_label_coords(0, (top + bottom) / 2, self.pixels)
        self._panels[axes] = Bbox.from_extents(left, bottom, right, top)
        return axes

    def axis_title(self, axes: Axes, x: float, top: float, lines: Sequence[str]) -> float:
        """Centred under the axes. Returns the height below it."""
        axes.set_xlabel("\n".join(lines), family=families("".join(lines)))
        axes.xaxis.set_label_coords(x, top + 2, self.pixels)
        return top + LEADING * len(lines)

    def text(
        self,
        x: float,
        y: float,
        text: str,
        align: Align = "left",
        *,
        size: float = SIZE,
        bold: bool = False,
        ink: str = INK,
    ) -> None:
        """One line, whose middle is at `y`."""
        if text := legible(text):
            self.lettering.append(Line(x, y + 0.35 * size, text, align, size, bold, ink))

    def editable(self) -> MatplotlibFigure:
        """With the lettering as matplotlib's own texts, which the report's files can do without."""
        for line in self.lettering:
            self.figure.text(
                line.x,
                line.y,
                line.text,
                color=line.ink,
                horizontalalignment=line.align,
                family=families(line.text),
                size=line.size * POINT,
                weight="bold" if line.bold else "normal",
                transform=self.pixels,
                fontfeatures=("-kern", "-liga"),  # since widths are sums of letters'
            )
        return self.figure

    def settle_ticks(self) -> None:
        """Turns plain ticks into lines and lettering, since matplotlib's are slow to make."""
        for axes, box in self._panels.items():
            axis, shown = axes.xaxis, axes.xaxis.get_tick_params()
            labels, plain = axis.get_major_formatter(), shown["labelbottom"] and not shown["gridOn"]
            if not (isinstance(labels, FixedFormatter) and axis.get_visible() and plain):
                continue
            to_pixels = axes.get_xaxis_transform() - self.pixels
            places = to_pixels.transform([(each, 0) for each in axis.get_majorticklocs()])[:, 0]
            xs = [x for place in places for x in (place, place, math.nan)]
            self.line(xs, [box.y0, box.y0 + _TICK, math.nan] * len(places))
            for x, label in zip(places, labels.seq, strict=True):
                self.text(x, box.y0 + _TICK + 9, label, "center", size=SMALL)
            axis.set_major_locator(NullLocator())

    def lines(
        self, x: float, top: float, lines: Sequence[str], align: Align = "left", **font: Any
    ) -> float:
        """Returns the height below them."""
        for index, line in enumerate(lines):
            self.text(x, top + LEADING * (index + 0.5), line, align, **font)
        return top + LEADING * len(lines)

    def note(self, top: float, text: str) -> float:
        lines = wrapped(text, self.width - 4, SMALL) if text else []
        return self.lines(0, top, lines, size=SMALL, ink=QUIET)

    def line(self, xs: Sequence[float], ys: Sequence[float], **style: Any) -> None:
        style.setdefault("color", QUIET)
        self.figure.add_artist(Line2D(xs, ys, transform=self.pixels, **style))

    def boxes(
        self, boxes: Iterable[tuple[float, float, float, float]], fill: str, edge: str = "none"
    ) -> None:
        """Each by its left, right, top and bottom, behind everything else."""
        corners = [[(a, c), (b, c), (b, d), (a, d)] for a, b, c, d in boxes]
        shapes = PolyCollection(corners, facecolor=fill, edgecolor=edge, zorder=-1)
        shapes.set_transform(self.pixels)
        self.figure.add_artist(shapes)
