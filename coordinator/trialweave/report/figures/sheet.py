"""A matplotlib figure that is laid out from the top down, and grows to hold what is put on it."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import matplotlib
from matplotlib.figure import Figure as MatplotlibFigure
from matplotlib.lines import Line2D
from matplotlib.transforms import Affine2D, Bbox

from trialweave.report.figures.axes import Scale
from trialweave.report.figures.lettering import Align, Line, families, legible, wrapped
from trialweave.report.figures.panel import Panel, filled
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
    TICK,
    TINT,
)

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
    **{
        f"{tick}.{key}": value
        for tick in ("xtick", "ytick")
        for key, value in {
            "color": QUIET,
            "labelcolor": INK,
            "labelsize": SMALL * POINT,
            "major.size": TICK * POINT,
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
        self.panels: list[Panel] = []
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

    def panel(
        self,
        left: float,
        right: float,
        top: float,
        bottom: float,
        x: Scale,
        y: Scale,
        grid: bool = False,
    ) -> Panel:
        self.panels.append(Panel(Bbox.from_extents(left, bottom, right, top), x, y, grid))
        return self.panels[-1]

    def axis_title(self, panel: Panel, x: float, top: float, lines: Sequence[str]) -> float:
        """Centred under the panel. Returns the height below it."""
        panel.title = x, top, lines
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
        """With matplotlib's own axes and texts, which the report's files can do without."""
        for panel in self.panels:
            self._add_axes(panel)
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

    def _add_axes(self, panel: Panel) -> None:
        place = panel.box.transformed(self.pixels - self.figure.transFigure)
        axes = self.figure.add_axes(place.bounds, autoscale_on=False)
        axes.set(
            xscale="log" if panel.x.log else "linear", yscale="log" if panel.y.log else "linear"
        )
        axes.minorticks_off()
        for axis, scale in (axes.xaxis, panel.x), (axes.yaxis, panel.y):
            labels = [label for _, label in scale.ticks]
            axis.set_ticks([at for at, _ in scale.ticks], labels, family=families("".join(labels)))
        axes.set(xlim=panel.x[:2], ylim=panel.y[:2])
        axes.yaxis.set_visible(bool(panel.y.ticks))
        axes.spines["left"].set_visible(bool(panel.y.ticks))
        axes.tick_params(axis="y", gridOn=panel.grid)
        x, top, lines = panel.title
        axes.set_xlabel("\n".join(lines), family=families("".join(lines)))
        axes.xaxis.set_label_coords(x, top + 2, self.pixels)
        for mark in panel.marks(axes.transData):
            axes.add_artist(mark)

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
        self.figure.add_artist(filled(corners, fill, edge, zorder=-1, transform=self.pixels))
