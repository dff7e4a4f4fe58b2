"""The days between two columns of dates."""

import re
from contextlib import suppress
from datetime import date, datetime

import numpy as np
import pandas as pd

from trialweave_protocol.wire import Flags, Floats
from trialweave_tables.cells import fold, is_missing, number_of, text_of
from trialweave_tables.table import View

_TIME = r"([ t:,]+\d\d?:\d\d.*)?"
_ISO = re.compile(rf"(\d{{4}})[-/.]?(\d\d)[-/.]?(\d\d){_TIME}")
_IN_DIGITS = re.compile(r"\d\d?([-/.])\d\d?\1\d{2,4}( .*)?")
_NAMED_MONTH = re.compile(
    rf"(\d\d?\w{{0,2}}\W*[a-z]{{3,9}}\W*\d{{4}}|[a-z]{{3,9}}\W+\d\d?\w{{0,2}}\W+\d{{4}}){_TIME}"
)

_MOST_SERIAL = 80_000
_MOST_YEARS = 120
# Databases stand in for an unknown date with the likes of 1900-01-01 and 9999-12-31.
_REAL_DAYS = range(date(1900, 1, 2).toordinal(), date(2099, 1, 1).toordinal())
_CORRECT = "Correct it, or list it under the variable's `missing` in site.toml."
_NOT_A_DATE = (
    "is not a date that can be read in one way only. Correct it, or say how dates are written "
    'under [data], such as date_format = "%d/%m/%Y".'
)
_TOO_LARGE = "is too large for a count of days, and may count seconds. Format the column as dates."


def days_between(first: View, last: View, pattern: str | None) -> Floats:
    """NaN where either is missing. `pattern` is as for `strptime`."""
    (end, end_counted), (start, start_counted) = _days(last, pattern), _days(first, pattern)
    days, other = end - start, repr(first.column.name)
    known = ~np.isnan(days)
    years = end_counted & (abs(end - 2000) < 100) & (abs(start - 2000) < 100)
    if "%y" in (pattern or ""):
        reversed_ = "Years 00 to 68 are read as 2000 to 2068: save the years with four digits."
    else:
        reversed_ = f"Check that `since` is the earlier date. {_CORRECT}"
    # A bare count may start from 1900, 1904 or 1960, so it is taken only from another.
    faults = {
        f"and {other} are a date and a bare count of days. Format both columns as dates, and "
        "save again.": known & (end_counted != start_counted),
        f"and {other} look like years, not dates. Save their difference as a column.": known
        & years[known].all(),
        f"is before {other}, so the duration is negative. {reversed_}": days < 0,
        f"is over {_MOST_YEARS} years after {other}. {_CORRECT}": days > _MOST_YEARS * 365.25,
    }
    for complaint, faulty in faults.items():
        if faulty.any():
            raise last.error(faulty, complaint)
    return days


def _days(view: View, pattern: str | None) -> tuple[Floats, Flags]:
    """Each row's day, and whether it is a bare count of days."""
    view.require_plain()
    codes, cells = view.distinct()
    days, counted = np.full(len(cells), np.nan), np.zeros(len(cells), dtype=bool)
    for index, cell in enumerate(cells):
        if (day := day_of(cell, pattern)) is not None:
            if day not in _REAL_DAYS:
                raise view.error(codes == index, f"is no real date. {_CORRECT}")
            days[index] = day
        elif abs(count := number_of(cell, None)) < _MOST_SERIAL:
            days[index], counted[index] = count // 1, True
        elif not is_missing(cell):
            raise view.error(codes == index, _NOT_A_DATE if np.isnan(count) else _TOO_LARGE)
    return days[codes], counted[codes]


def looks_like_a_date(text: str) -> bool:
    return any(pattern.fullmatch(fold(text)) for pattern in (_ISO, _NAMED_MONTH, _IN_DIGITS))


def day_of(cell: object, pattern: str | None) -> int | None:
    """The day of a date, or None if it could be several, or is none.

    `pattern` is as for `strptime`, and settles the likes of 01/02/2024.
    """
    if isinstance(cell, date):
        return cell.toordinal()
    text = fold(text_of(cell))
    with suppress(ValueError, re.error):
        return datetime.strptime(text, pattern or "%Y-%m-%d").toordinal()
    with suppress(ValueError):
        if iso := _ISO.fullmatch(text):
            return date(*map(int, iso.groups()[:3])).toordinal()
        if named := _NAMED_MONTH.fullmatch(text):
            return pd.Timestamp(named[1]).toordinal()
    return None
