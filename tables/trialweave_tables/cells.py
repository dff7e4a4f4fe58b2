"""What one cell means: its text, its number, and whether it is missing."""

import math
import re
import unicodedata
from collections.abc import Collection, Iterable
from datetime import datetime, time, timedelta
from functools import lru_cache

Value = str | int | float | bool

MISSING = frozenset({"", "na", "n/a", "#n/a", "#null!", "<na>", "nan", "."})

INVISIBLE = "\u200b\u200e\u200f\u2060\ufeff"

_INVISIBLE = dict.fromkeys(map(ord, INVISIBLE))
_MINUS = dict.fromkeys(map(ord, "\u2212\u2013\u2010\u2011"), "-")
_FULL_WIDTH = {code + 0xFEE0: code for code in range(ord("!"), ord("~") + 1)}
_UNGROUPED = re.compile(r"-?[1-9]\d\d")
_PADDED = re.compile(r"-?[1-9]\d{0,2}[.,]\d\d0")
_TRUTH = {"true": 1.0, "false": 0.0}


def _notation(mark: str, grouping: str) -> re.Pattern[str]:
    # Groups of two before the last are the Indian style, as in 12,34,567.
    groups = r"(?:\d{3}(?:\1\d{3})*|(?:\d\d\1)+\d{3})"
    whole = rf"(?:\d+|[1-9]\d{{0,2}}([{grouping} '’]){groups})"
    return re.compile(rf"[+-]?(?:{whole}(?:[{mark}]\d*)?|[{mark}]\d+)(?:e[+-]?\d+)?")


_NOTATIONS = {".": _notation(".", ","), ",": _notation(",", ".")}


def tidy(text: str) -> str:
    """Text without stray spaces or invisible marks, and with one spelling of each accent."""
    if not text.isascii():
        text = unicodedata.normalize("NFC", text).translate(_INVISIBLE)
    return " ".join(text.split())


def fold(text: str) -> str:
    text = tidy(text)
    return (text if text.isascii() else text.translate(_FULL_WIDTH)).casefold()


@lru_cache(maxsize=4096)
def fold_name(name: str) -> str:
    """Of a column: R and most databases put a point or an underscore where a sheet has a space."""
    return fold(name).replace("_", " ").replace(".", " ")


def text_of(cell: object) -> str:
    if isinstance(cell, str):
        return tidy(cell)
    if isinstance(cell, bool):
        return str(cell).lower()
    if isinstance(cell, float) and cell.is_integer():
        return str(int(cell))
    if isinstance(cell, datetime) and cell.time() == time():
        return str(cell.date())
    return "" if cell is None else str(cell)


def is_missing(cell: object) -> bool:
    # Only a database's NULL is missing: in lower case, "null" is also a genotype.
    return cell == "NULL" or fold(text_of(cell)) in MISSING


def readings(text: str) -> dict[str, float]:
    """The number that a text spells under each decimal mark that fits it."""
    text = fold(text).translate(_MINUS)
    if text in _TRUTH:
        return dict.fromkeys(_NOTATIONS, _TRUTH[text])
    found = {}
    for mark, notation in _NOTATIONS.items():
        if match := notation.fullmatch(text):
            ungrouped = text.replace(match[1], "") if match[1] else text
            found[mark] = float(ungrouped.replace(",", "."))
    return found


def number_of(cell: object, mark: str | None) -> float:
    """NaN unless the cell spells one number. `mark` settles the likes of 1,234."""
    if isinstance(cell, float):
        return cell
    if isinstance(cell, timedelta):
        return cell / timedelta(days=1)
    if not isinstance(cell, str):
        cell, mark = text_of(cell), "."
    found = readings(cell)
    if len(set(found.values())) == 1:
        return next(iter(found.values()))
    return found.get(mark or "", math.nan)


def marks_shown(texts: Collection[str | None]) -> set[str]:
    """The decimal marks that some cell proves, as 1,5 does and 1,500 does not."""

    def is_shown(mark: str, other: str) -> bool:
        marked = (text for text in texts if text and (mark in text or text.count(other) > 1))
        return any(readings(text).keys() == {mark} for text in marked)

    return {mark for mark, other in [(".", ","), (",", ".")] if is_shown(mark, other)}


def _marks_by_grouping(texts: Collection[str]) -> set[str]:
    """Beside 950, 1,200 is no decimal: a format would pad the one, or else trim the other."""
    if not any(map(_UNGROUPED.fullmatch, texts)):
        return set()
    return {"," if "." in text else "." for text in texts if _PADDED.fullmatch(text)}


def shared_mark(columns: Iterable[Iterable[object]]) -> str | None:
    """The decimal mark of a file, from a sample of the columns that hold only numbers."""
    proven: set[str] = set()
    for column in columns:
        texts = {cell for cell in column if isinstance(cell, str)}
        if not any(sign in "".join(texts) for sign in {".", ","} - proven):
            continue
        marks = marks_shown(texts) or _marks_by_grouping(texts)
        if marks - proven and all(is_missing(text) or readings(text) for text in texts):
            proven |= marks
    return proven.pop() if len(proven) == 1 else None
