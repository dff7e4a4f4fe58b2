"""A sheet drawn once, as a list of shapes and lines of text that any format can be written from."""

from collections.abc import Callable
from typing import Any

from matplotlib.backend_bases import GraphicsContextBase, RendererBase
from matplotlib.transforms import Transform

from trialweave.report.figures.sheet import Sheet
from trialweave.report.figures.style import POINT


def _recorded(method: str) -> Callable[..., None]:
    def record(self: "Drawing", gc: GraphicsContextBase, *shape: Any, **options: Any) -> None:
        # Artists go on changing their context and transforms after a call.
        style = GraphicsContextBase()
        style.copy_properties(gc)
        fixed = [each.frozen() if isinstance(each, Transform) else each for each in shape]
        self.shapes.append((method, style, fixed, options))

    return record


class Drawing(RendererBase):
    """Places are in points from the bottom left. Make one within `house_style`."""

    def __init__(self, sheet: Sheet) -> None:
        super().__init__()
        for panel in sheet.panels:
            panel.flatten(sheet)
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
