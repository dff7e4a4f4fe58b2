"""A sheet as SVG, as PDF, and as an element of the page."""

import io
import re
import warnings
from copy import deepcopy
from typing import Any
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import matplotlib
from matplotlib.backends.backend_pdf import PdfFile, RendererPdf
from matplotlib.backends.backend_svg import RendererSVG
from matplotlib.font_manager import FontProperties

from trialweave.report.figures.lettering import legible, text_width
from trialweave.report.figures.sheet import CAPTION, Sheet
from trialweave.report.figures.style import DPI, POINT

_XLINK = "{http://www.w3.org/1999/xlink}href"
_NO_METADATA = dict.fromkeys(["Creator", "Date", "Format", "Type"])
_FAMILY = re.compile("font-family: [^;]*(; |$)")


class _Measured:
    """Takes widths from the layout. Shaping each text again to measure it takes half the time
    of a whole drawing."""

    def get_text_width_height_descent(
        self, s: str, prop: FontProperties, ismath: object
    ) -> tuple[float, float, float]:
        size = prop.get_size_in_points()
        return text_width(s, size, prop.get_weight() == "bold"), 0.93 * size, 0.21 * size


class _Svg(_Measured, RendererSVG):
    pass


class _Pdf(_Measured, RendererPdf):
    pass


def svg_of(sheet: Sheet, name: str, title: str) -> Element:
    """`name` keeps its ids apart from those of the page's other figures."""
    text = io.StringIO()
    matplotlib.rcParams["svg.hashsalt"] = name
    width, height = sheet.extent.width * POINT, sheet.extent.height * POINT
    _draw(sheet, _Svg(width, height, text, metadata=_NO_METADATA)).finalize()
    svg = ElementTree.fromstring(text.getvalue())
    for element in svg.iter():
        element.tag = element.tag.rpartition("}")[2]
    svg.insert(0, Element("title"))
    svg[0].text = legible(title)
    return svg


def svg_file(svg: Element) -> bytes:
    whole = Element("svg", svg.attrib, xmlns="http://www.w3.org/2000/svg")
    whole.extend(svg)
    ElementTree.register_namespace("xlink", _XLINK[1:].partition("}")[0])
    return ElementTree.tostring(whole, encoding="utf-8", xml_declaration=True)


def svg_inline(svg: Element, sheet: Sheet) -> str:
    """The plot alone, since the page has its own caption and font and sets the size."""
    view = -sheet.extent.x0, -sheet.extent.y0, sheet.width, sheet.height
    inline = Element("svg", viewBox=" ".join(f"{each * POINT:g}" for each in view), role="img")
    inline.set("aria-label", svg[0].text or "")

    def keep(parent: Element) -> None:
        for element in parent:
            if element.get("id", "").startswith(CAPTION) or element.find("style") is not None:
                continue
            if element.tag == "g" and set(element.attrib) <= {"id"}:
                keep(element)  # a group's id would recur in every figure
            elif element.tag != "title":
                inline.append(deepcopy(element))

    keep(svg)
    inline.remove(inline[0])  # the white background, which reaches beyond the plot
    for element in inline.iter():
        element.tail = None
        if _XLINK in element.attrib:
            element.set("href", element.attrib.pop(_XLINK))
        if element.tag == "text":
            element.set("style", _FAMILY.sub("", element.attrib["style"]))
            if element.attrib["transform"].startswith("rotate(-0 "):
                del element.attrib["transform"]
    return ElementTree.tostring(inline, encoding="unicode", short_empty_elements=False)


def pdf_file(sheet: Sheet, title: str) -> bytes:
    content, width, height = io.BytesIO(), sheet.extent.width / DPI, sheet.extent.height / DPI
    file = PdfFile(content, metadata={"Title": legible(title), "CreationDate": None})
    file.newPage(width, height)
    with warnings.catch_warnings():
        # A letter that no installed font has is drawn as a box, which says as much.
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        _draw(sheet, _Pdf(file, 72, height, width)).finalize()
        file.finalize()
    file.close()
    return content.getvalue()


def _draw(sheet: Sheet, renderer: Any) -> Any:
    sheet.figure.set_dpi(72)  # vector formats count in points
    sheet.figure.draw(renderer)
    return renderer
