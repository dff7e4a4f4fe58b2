"""A matplotlib figure that is laid out from the top down, and grows to hold what is put on it."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal

import matplotlib
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure as MatplotlibFigure
from matplotlib.lines import Line2D
from matplotlib.transforms import Affine2D, Bbox

from trialweave.report.figures import Figure
from trialweave.report.figures.lettering import families, legible, wrapped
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

Align = Literal["left", "center", "right"]
CAPTION = "caption"  # begins the id of each text that the page sets by itself

_MARGIN, _TITLE = 12, 14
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
            "major.size": 4 * POINT,
            "major.pad": 3 * POINT,
        }.items()
    },
    "svg.fonttype": "none",  # text stays text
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


class Sheet:
    """Places are in pixels from the plot's top left. Make and use one within `house_style`."""

    def __init__(self, plot: Figure, width: int) -> None:
        self.width = width
        self.figure = MatplotlibFigure(dpi=DPI)
        self._scale = Affine2D()
        self.pixels = self._scale + self.figure.transFigure
        self._panels: dict[Axes, Bbox] = {}
        self.height = plot.draw(self) + 2
        self._fit(0, self.height)

    def caption(self, title: str, caution: str, notes: Sequence[str]) -> None:
        """Puts above and below the plot what a reader needs who has nothing else."""
        heading = wrapped(title, self.width, _TITLE, bold=True)
        cautions = wrapped(caution, self.width) if caution else []
        top = -LEADING * len(heading + cautions) - 15
        first = len(self.figure.texts)
        self.lines(0, self.lines(0, top, heading, size=_TITLE, bold=True) + 3, cautions, ink=ORANGE)
        bottom = self.height + 2
        for note in notes:
            bottom = self.note(bottom + 3, note)
        for index, text in enumerate(self.figure.texts[first:]):
            text.set_gid(f"{CAPTION}-{index}")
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
            self.figure.text(
                x,
                y + 0.35 * size,
                text,
                color=ink,
                horizontalalignment=align,
                family=families(text),
                size=size * POINT,
                weight="bold" if bold else "normal",
                transform=self.pixels,
                # Widths are sums of letters', and each ligature would embed its font again.
                fontfeatures=("-kern", "-liga"),
            )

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
