"""A drawing as a PDF, with real text in embedded TrueType fonts.

Matplotlib shapes each line and cuts down each font afresh for every file, which would double
the cost of a report. Latin text needs no shaping, so it is set in a font that is cut down once.
"""

import io
import warnings
from functools import cache
from typing import Any, NamedTuple

from fontTools import subset
from matplotlib.backends.backend_pdf import Name, PdfFile, Reference, RendererPdf
from matplotlib.font_manager import FontProperties, findfont

from trialweave.report.figures.drawing import Drawing
from trialweave.report.figures.lettering import Line, families, legible

_SIGNS = "−–—‘’“”…≈≤≥←→√τχΣ"
_LETTERS = [*range(0x100), *map(ord, _SIGNS)]  # by their codes in the PDF
_TO_UNICODE = """/CIDInit /ProcSet findresource begin 12 dict begin begincmap
/CIDSystemInfo << /Registry (Adobe) /Ordering (UCS) /Supplement 0 >> def
/CMapName /Adobe-Identity-UCS def /CMapType 2 def
1 begincodespacerange <0000> <ffff> endcodespacerange
2 beginbfrange <0000> <00ff> <0000> <0100> <{last:04x}> [{others}] endbfrange
endcmap CMapName currentdict /CMap defineresource pop end end"""


class _Font(NamedTuple):
    name: Name
    codes: dict[str, int]  # of the letters that it has
    glyphs: list[int]  # by code
    widths: list[int]
    descriptor: dict[str, Any]
    program: bytes


@cache
def _latin(bold: bool) -> _Font:
    path = findfont(FontProperties(family=families(), weight="bold" if bold else "normal"))
    options = subset.Options(hinting=False, layout_features=[], font_number=path.face_index)
    options.drop_tables += ["GSUB", "GPOS", "GDEF", "kern", "FFTM"]
    with subset.load_font(str(path), options) as font:
        cutter, program = subset.Subsetter(options), io.BytesIO()
        cutter.populate(unicodes=_LETTERS)
        cutter.subset(font)
        font.save(program)
        # A font whose outlines are not TrueType's is left to matplotlib.
        known, head = font.getBestCmap() if "glyf" in font else {}, font["head"]
        names, scale = [known.get(each, ".notdef") for each in _LETTERS], 1000 / head.unitsPerEm
        name = Name(f"LATINS+{font['name'].getDebugName(6)}")
        return _Font(
            name,
            {chr(each): code for code, each in enumerate(_LETTERS) if each in known},
            [font.getGlyphID(each) for each in names],
            [round(font["hmtx"][each][0] * scale) for each in names],
            {
                "Type": Name("FontDescriptor"),
                "FontName": name,
                "FontBBox": [
                    round(e * scale) for e in (head.xMin, head.yMin, head.xMax, head.yMax)
                ],
                "Ascent": round(font["hhea"].ascent * scale),
                "Descent": round(font["hhea"].descent * scale),
                **{"Flags": 32, "CapHeight": 700, "ItalicAngle": 0, "StemV": 0},
            },
            program.getvalue(),
        )


class _File(PdfFile):
    def writeObject(self, object: Reference, contents: Any) -> None:
        if object is self.fontObject:
            contents |= {Name(f"L{bold:d}"): self._embed(_latin(bold)) for bold in (False, True)}
        super().writeObject(object, contents)  # type: ignore[no-untyped-call]

    def _stream(self, content: bytes, **entries: Any) -> Reference:
        self.outputStream(reference := self.reserveObject(), content, extra=entries)
        return reference

    def _object(self, contents: dict[str, Any]) -> Reference:
        self.writeObject(reference := self.reserveObject(), contents)
        return reference

    def _embed(self, font: _Font) -> Reference:
        others = [f"<{ord(letter):04x}>" for letter in _SIGNS]
        letters = _TO_UNICODE.format(last=0xFF + len(others), others=" ".join(others))
        program = self._stream(font.program, Length1=len(font.program))
        shared = {"Type": Name("Font"), "BaseFont": font.name}
        outlines = shared | {
            "Subtype": Name("CIDFontType2"),
            "CIDSystemInfo": {"Registry": "Adobe", "Ordering": "Identity", "Supplement": 0},
            "FontDescriptor": self._object(font.descriptor | {"FontFile2": program}),
            "CIDToGIDMap": self._stream(b"".join(each.to_bytes(2) for each in font.glyphs)),
            "W": [0, font.widths],
        }
        whole = {
            "Subtype": Name("Type0"),
            "Encoding": Name("Identity-H"),
            "DescendantFonts": [self._object(outlines)],
            "ToUnicode": self._stream(letters.encode()),
        }
        return self._object(shared | whole)


def pdf_file(drawing: Drawing, title: str) -> bytes:
    """Call it within `house_style`."""
    content, width, height = io.BytesIO(), drawing.width / 72, drawing.height / 72
    file = _File(content, metadata={"Title": legible(title), "CreationDate": None})
    file.newPage(width, height)
    renderer = RendererPdf(file, 72, height, width)
    drawing.replay(renderer)
    with warnings.catch_warnings():
        # A letter that no installed font has is drawn as a box, which says as much.
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        for line in drawing.lines:
            _write(renderer, line)
        renderer.finalize()
        file.finalize()
    file.close()
    return content.getvalue()


def _write(renderer: RendererPdf, line: Line) -> None:
    gc, codes = renderer.new_gc(), _latin(line.bold).codes
    gc.set_foreground(line.ink)
    if not codes.keys() >= set(line.text):
        weight = "bold" if line.bold else "normal"
        font = FontProperties(family=families(line.text), size=line.size, weight=weight)
        renderer.draw_text(gc, line.left, line.y, line.text, font, 0)
        return
    renderer.check_gc(gc, gc.get_rgb())
    place = f"{line.left:.3f} {line.y:.3f}"
    text = "".join(f"{codes[letter]:04x}" for letter in line.text)
    renderer.file.write(f"BT /L{line.bold:d} {line.size:g} Tf {place} Td <{text}> Tj ET\n".encode())
