"""The day that a cell names, however it is stored or spelt."""

import re
from contextlib import suppress
from datetime import date, datetime

import pandas as pd

from trialweave_tables.cells import fold, number_of, text_of

_MOST_SERIAL = 80_000
_ISO = re.compile(r"(\d{4})[-/.]?(\d\d)[-/.]?(\d\d)([ t]\d\d?:\d\d.*)?")
_IN_DIGITS = re.compile(r"\d\d?([-/.])\d\d?\1\d{2,4}( .*)?")
_NAMED_MONTH = re.compile(r"\d\d?\w{0,2}\W*[a-z]{3,9}\W*\d{4}|[a-z]{3,9}\W+\d\d?\w{0,2}\W+\d{4}")


def looks_like_a_date(text: str) -> bool:
    return any(pattern.fullmatch(fold(text)) for pattern in (_ISO, _NAMED_MONTH, _IN_DIGITS))


def serial_of(cell: object) -> int | None:
    """The day of a cell that holds a bare count of days, from whatever origin."""
    number = number_of(cell, None)
    return int(number // 1) if abs(number) < _MOST_SERIAL else None


def day_of(cell: object, pattern: str | None) -> int | None:
    """The day of a date, or None if it could be several, or is none.

    `pattern` is as for `strptime`, and settles the likes of 01/02/2024.
    """
    text = fold(text_of(cell))
    try:
        if pattern and not isinstance(cell, date):
            with suppress(ValueError, re.error):
                return datetime.strptime(text, pattern).toordinal()
        if iso := _ISO.fullmatch(text):
            return date(*map(int, iso.groups()[:3])).toordinal()
        return pd.Timestamp(text).toordinal() if _NAMED_MONTH.fullmatch(text) else None
    except ValueError:
        return None
