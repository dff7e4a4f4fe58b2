"""A sheet drawn once, as a list of shapes and lines of text that any format can be written from."""

from collections.abc import Callable
from typing import Any

from matplotlib.backend_bases import GraphicsContextBase, RendererBase
from matplotlib.scale import LogTransform
from matplotlib.transforms import (
    Bbox,
    BboxTransform,
    IdentityTransform,
    Transform,
    TransformedBbox,
    blended_transform_factory,
)

from trialweave.report.figures.panel import Panel, apart
from trialweave.report.figures.sheet import Sheet
from trialweave.report.figures.style import LEADING, POINT, SMALL, TICK, TINT


def _recorded(method: str) -> Callable[..., None]:
    def record(self: "Drawing", gc: GraphicsContextBase, *shape: Any, **options: Any) -> None:
        # Artists go on changing their context and transforms after a call.
        style = GraphicsContextBase()
        style.copy_properties(gc)
        fixed = [each.frozen() if isinstance(each, Transform) else each for each in shape]
        self.shapes.append((method, style, fixed, options))

    return record


def flatten(panel: Panel, sheet: Sheet) -> None:
    """Into the sheet's own lines and lettering."""
    (left, bottom), (right, top) = panel.box.get_points()
    scaled = blended_transform_factory(
        *(LogTransform(10) if each.log else IdentityTransform() for each in (panel.x, panel.y))
    )
    ends = scaled.transform([(panel.x.start, panel.y.start), (panel.x.end, panel.y.end)])
    to_pixels = scaled + BboxTransform(Bbox(ends), panel.box)
    across = [to_pixels.transform((x, panel.y.start))[0] for x, _ in panel.x.ticks]
    up = [to_pixels.transform((panel.x.start, y))[1] for y, _ in panel.y.ticks]
    if panel.grid:
        rules = apart([(left, right)] * len(up)), apart((y, y) for y in up)
        sheet.line(*rules, color=TINT, zorder=0)
    # Not `box`, which is upside down, and so would have a negative height in SVG.
    inside = TransformedBbox(Bbox.from_extents(left, top, right, bottom), sheet.pixels)
    for mark in panel.marks(to_pixels + sheet.pixels):
        mark.set_clip_box(inside)
        mark.set_zorder(mark.get_zorder() / 10)  # under the sheet's own lines
        sheet.figure.add_artist(mark)
    strokes = [[(left, left, right), (top if up else bottom, bottom, bottom)]]
    strokes += [[(x, x), (bottom, bottom + TICK)] for x in across]
    strokes += [[(left, left - TICK), (y, y)] for y in up]
    sheet.line(*map(apart, zip(*strokes, strict=True)))
    for x, (_, label) in zip(across, panel.x.ticks, strict=True):
        sheet.lines(x, bottom + TICK + 9 - LEADING / 2, label.split("\n"), "center", size=SMALL)
    for y, (_, label) in zip(up, panel.y.ticks, strict=True):
        sheet.text(left - TICK - 3, y, label, "right", size=SMALL)
    sheet.lines(*panel.title, "center")


class Drawing(RendererBase):
    """Places are in points from the bottom left. Make one within `house_style`."""

    def __init__(self, sheet: Sheet) -> None:
        super().__init__()
        for panel in sheet.panels:
            flatten(panel, sheet)
        extent = sheet.extent
        self.width, self.height = extent.width * POINT, extent.height * POINT
        # The plot without its caption and margins, from the top left.
        self.view = [each * POINT for each in (-extent.x0, -extent.y0, sheet.width, sheet.height)]
        self.shapes: list[tuple[str, GraphicsContextBase, list[Any], dict[str, Any]]] = []
        self.lines = [
            each._replace(
                x=(each.x - extent.x0) * POINT,
                y=(extent.y1 - each.y) * POINT,
                size=each.size * POINT,
            )
            for each in sheet.lettering
        ]
        sheet.figure.set(dpi=72, frameon=False)
        sheet.figure.draw(self)

    def replay(self, renderer: RendererBase) -> None:
        """The shapes alone."""
        for method, style, shape, options in self.shapes:
            gc = renderer.new_gc()
            GraphicsContextBase.copy_properties(gc, style)
            getattr(renderer, method)(gc, *shape, **options)

    draw_path = _recorded("draw_path")
    draw_markers = _recorded("draw_markers")
    draw_path_collection = _recorded("draw_path_collection")

    def get_canvas_width_height(self) -> tuple[float, float]:
        return self.width, self.height

    def flipy(self) -> bool:
        return False
