"""Which fonts a text needs, how wide it is in them, and where its lines break."""

import re
from functools import cache, lru_cache
from typing import Literal, NamedTuple

from trialweave.report.figures.style import FONTS, SIZE
from trialweave.report.formats import Shown
from trialweave_protocol.text import printable

_NOT_XML = re.compile("[\ud800-\udfff\ufffe\uffff]")


Align = Literal["left", "center", "right"]


class Line(NamedTuple):
    """Of text, whose baseline is at `y`."""

    x: float
    y: float
    text: str
    align: Align
    size: float
    bold: bool
    ink: str
    caption: bool = False  # which the page sets by itself

    @property
    def left(self) -> float:
        before = {"left": 0, "center": 0.5, "right": 1}[self.align]
        return self.x - before * text_width(self.text, self.size, self.bold)


class _Letter(NamedTuple):
    family: str
    ems: float


def legible(text: str) -> str:
    """On one line, with true minus signs in numbers and nothing that XML forbids."""
    if isinstance(text, Shown):
        return text.replace("-", "−")
    return _NOT_XML.sub("\ufffd", printable(text)).replace("\n", " ")


@cache
def _installed() -> list[str]:
    """The families, ours first."""
    from matplotlib.font_manager import fontManager

    # Matplotlib's last resort claims every letter, and draws a box for it.
    names = {name for name in fontManager.get_font_names() if not name.startswith("Last Resort")}
    return [*(name for name in FONTS if name in names), *sorted(names - set(FONTS))]


@cache
def _letter(letter: str, bold: bool) -> _Letter:
    from matplotlib.font_manager import FontProperties, findfont, get_font
    from matplotlib.ft2font import LoadFlags

    for family in _installed():
        # Only our own families are sure to have a bold face.
        weight = "bold" if bold and family in FONTS else "normal"
        font = get_font(findfont(FontProperties(family=[family], weight=weight)))
        if font.scalable and font.get_char_index(ord(letter)):
            font.set_size(1, 72)
            glyph = font.load_char(ord(letter), LoadFlags.NO_HINTING)
            return _Letter(family, glyph.linearHoriAdvance / 2**16)
    return _Letter(_installed()[0], 1.15)  # the width of that box


def families(text: str = "") -> list[str]:
    """The usual font, then any that the text's other letters need, then the reader's own."""
    needed = (_letter(letter, False).family for letter in text if not letter.isascii())
    return list(dict.fromkeys([_installed()[0], *needed, "sans-serif"]))


@lru_cache(maxsize=4096)
def text_width(text: str, size: float = SIZE, bold: bool = False) -> float:
    return size * sum(_letter(letter, bold).ems for letter in text)


def wrapped(text: str, room: float, size: float = SIZE, bold: bool = False) -> list[str]:
    """Lines that fit. Nothing is cut short, since two labels may differ only at the end."""
    lines = [""]
    for word in filter(None, legible(text).split(" ")):
        joined = f"{lines[-1]} {word}".lstrip()
        if text_width(joined, size, bold) <= room:
            lines[-1] = joined
            continue
        lines += [""] * bool(lines[-1])
        for letter in word:
            if lines[-1] and text_width(lines[-1] + letter, size, bold) > room:
                lines.append("")
            lines[-1] += letter
    return lines
