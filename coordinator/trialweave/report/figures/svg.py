"""A drawing as an SVG file and as an element of the page. The XML writer escapes all text."""

import io
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

import matplotlib
from matplotlib.backends.backend_svg import RendererSVG

from trialweave.report.figures.drawing import Drawing
from trialweave.report.figures.lettering import Line, families, legible
from trialweave.report.figures.style import FONTS, WHITE

_SPACES = {"xmlns": "http://www.w3.org/2000/svg", "xmlns:xlink": "http://www.w3.org/1999/xlink"}
_XLINK = "{http://www.w3.org/1999/xlink}href"
_NO_METADATA = dict.fromkeys(["Creator", "Date", "Format", "Type"])
_ANCHORS = {"left": "start", "center": "middle", "right": "end"}


class Svg:
    def __init__(self, drawing: Drawing, name: str, title: str) -> None:
        """`name` keeps its ids apart from those of the page's other figures."""
        self._drawing, self._title, text = drawing, legible(title), io.StringIO()
        matplotlib.rcParams["svg.hashsalt"] = name
        renderer = RendererSVG(drawing.width, drawing.height, text, metadata=_NO_METADATA)
        drawing.replay(renderer)
        renderer.finalize()
        self._shapes = ElementTree.fromstring(text.getvalue())
        for element in self._shapes.iter():
            element.tag, element.tail = element.tag.rpartition("}")[2], None
            if _XLINK in element.attrib:
                element.set("xlink:href", element.attrib.pop(_XLINK))

    def file(self) -> bytes:
        svg = Element("svg", self._shapes.attrib | _SPACES)
        SubElement(svg, "title").text = self._title
        SubElement(svg, "rect", width="100%", height="100%", fill=WHITE)
        svg.extend(self._shapes)
        for line in self._drawing.lines:
            *own, generic = families(line.text)
            names = [f"'{name}'" for name in dict.fromkeys([*own, *FONTS])]
            self._text(svg, line).set("font-family", ", ".join([*names, generic]))
        return ElementTree.tostring(svg, encoding="utf-8", xml_declaration=True)

    def inline(self) -> str:
        """The plot alone, since the page has its own caption and font and sets the size."""
        view = " ".join(f"{each:g}" for each in self._drawing.view)
        svg = Element("svg", {"viewBox": view, "role": "img", "aria-label": self._title})
        svg.extend(each for each in self._shapes if each.find("style") is None)
        for line in self._drawing.lines:
            if not line.caption:
                self._text(svg, line)
        return ElementTree.tostring(svg, encoding="unicode", short_empty_elements=False)

    def _text(self, svg: Element, line: Line) -> Element:
        x, y = f"{line.x:.2f}", f"{self._drawing.height - line.y:.2f}"
        style = {"font-size": f"{line.size:g}", "fill": line.ink}
        style |= {"font-weight": "bold"} if line.bold else {}
        style |= {"text-anchor": _ANCHORS[line.align]} if line.align != "left" else {}
        element = SubElement(svg, "text", style, x=x, y=y)
        element.text = legible(line.text)
        return element
