"""Numbers and lists as people read them, the same in the summary and on the page."""

import math
from collections.abc import Sequence
from typing import Self

from trialweave.analyses.results import Band


class Shown(str):
    """Rounded text that keeps its numbers, so that a CSV file can have them in full."""

    numbers: dict[str, float]

    def __new__(cls, text: str, value: float | None = None, /, **parts: float) -> Self:
        shown = super().__new__(cls, text)
        shown.numbers = parts if value is None else {"": value, **parts}
        return shown


def capitalised(text: str) -> str:
    return text[:1].upper() + text[1:]


def decimals_for(margin: float) -> int:
    """Enough decimals to show two digits of an interval's half-width."""
    if not 0 < margin < math.inf:
        return 2
    return max(1 - math.floor(math.log10(margin)), 0)


def number(value: float, decimals: int = 0) -> Shown:
    extreme = abs(value) >= 1e9 or decimals > 8
    return Shown(f"{value:z.3g}" if extreme else f"{value:z,.{decimals}f}", value)


def about(count: Shown) -> Shown:
    """Marked as blurred."""
    return Shown(f"≈{count}", count.numbers[""])


def significant(value: float, digits: int = 3) -> Shown:
    """Whole numbers keep all their digits, no zeros trail the point, and a year has no comma."""
    text: str = number(value, decimals_for(abs(value) / 10 ** (digits - 2)))
    if abs(value) < 10_000:
        text = text.replace(",", "")
    return Shown(text.rstrip("0").rstrip(".") if "." in text and "e" not in text else text, value)


def time_in(time: float, unit: str | None) -> str:
    """`1 year`, `5 years`, or `time 5` where the plan gives no unit."""
    if not unit:
        return f"time {significant(time, 6)}"
    singular = unit.removesuffix("s")
    if singular.casefold() in ("minute", "hour", "day", "week", "month", "year"):
        unit = singular + "s" * (time != 1)
    return f"{significant(time, 6)} {unit}"


def percent(share: float, decimals: int = 0) -> Shown:
    return Shown(f"{share:z.{decimals}%}", share)


def p_value(p: float) -> Shown:
    if p < 0.001:
        return Shown("<0.001", p)
    # A third decimal keeps 0.046 and 0.054 apart.
    return number(p, 3 if p < 0.1 else 2)


def p_clause(p: float) -> str:
    text = p_value(p)
    return f"p < {text[1:]}" if text.startswith("<") else f"p = {text}"


def band(bounds: Band | None) -> str:
    if bounds is None:
        return ""
    low, high = bounds
    return Shown(f"{low:,}" if low == high else f"{low:,} to {high:,}", lower=low, upper=high)


def counted(count: int, singular: str, plural: str | None = None) -> str:
    return f"{count:,} {singular if count == 1 else plural or singular + 's'}"


def listed(names: Sequence[str], conjunction: str = "and") -> str:
    *others, last = names
    # "a, b and b and c" would not show where a name ends.
    if len(others) > 1 and any(f" {conjunction} " in name for name in names):
        return f"{'; '.join(others)}; {conjunction} {last}"
    return f"{', '.join(others)} {conjunction} {last}" if others else last
