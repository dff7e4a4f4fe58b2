"""Numbers and lists as people read them, the same in the summary and on the page."""

import math
from collections.abc import Sequence

from trialweave_protocol.operations.base import Band


def decimals_for(margin: float) -> int:
    """Enough decimals to show two digits of an interval's half-width."""
    if not 0 < margin < math.inf:
        return 2
    return max(1 - math.floor(math.log10(margin)), 0)


def number(value: float, decimals: int) -> str:
    if abs(value) >= 1e9 or decimals > 8:
        return f"{value:z.3g}"
    return f"{value:z,.{decimals}f}"


def significant(value: float, digits: int = 3) -> str:
    """Whole numbers keep all their digits, and no zeros trail the point."""
    text = number(value, decimals_for(abs(value) / 10 ** (digits - 2)))
    return text.rstrip("0").rstrip(".") if "." in text and "e" not in text else text


def percent(share: float, decimals: int = 0) -> str:
    return f"{share:z.{decimals}%}"


def p_value(p: float) -> str:
    if p < 0.001:
        return "<0.001"
    # A third decimal keeps 0.046 and 0.054 apart.
    return number(p, 3 if p < 0.1 else 2)


def p_clause(p: float) -> str:
    text = p_value(p)
    return f"p < {text[1:]}" if text.startswith("<") else f"p = {text}"


def band(bounds: Band | None) -> str:
    if bounds is None:
        return ""
    low, high = bounds
    return f"{low:,}" if low == high else f"{low:,} to {high:,}"


def counted(count: int, singular: str, plural: str | None = None) -> str:
    return f"{count:,} {singular if count == 1 else plural or singular + 's'}"


def listed(names: Sequence[str], conjunction: str = "and") -> str:
    *others, last = names
    return f"{', '.join(others)} {conjunction} {last}" if others else last
