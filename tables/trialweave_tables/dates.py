"""The dates that statistical programs store as counts."""

import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Any

import pandas as pd

_1960, _DAY, _SECOND = datetime(1960, 1, 1), timedelta(days=1), timedelta(seconds=1)
_A_TIME = "a time of day, or a length of time in seconds"
# What a number counts under each display format. pyreadstat's own list lacks many, and takes
# DTDATE's seconds for days.
_FORMATS: dict[str, dict[str, tuple[datetime, timedelta] | str]] = {
    "SAS": {
        r"datetime|dateampm|mdyampm|dt(date|monyy|wkdatx|year|yyqc)|nldatm\w*|\w{3}dfdt"
        r"|(e|b|is)8601(d[ntxz]|lx)": (_1960, _SECOND),
        r"date|(ddmmyy|mmddyy|yymmdd|mmyy|yymm|yyqr?)[bcdnps]?|monyy|yymon|julian|nldate\w*"
        r"|(week|word)dat[ex]|week[uvw]|(e|b|is)8601da|\w{3}df(dd|de|dn|dwn|mn|my|wdx|wkx)"
        r"|day|month|year|qtrr?|weekday|downame|monname|minguo|nengo": (_1960, _DAY),
        r"time(ampm)?|tod|hhmm|mmss|hour|nltim\w*|(e|b|is)8601(t[mxz]|lz)": _A_TIME,
    },
    "Stata": {
        r"%-?tc[hms:.]+": "a time of day",
        r"%-?tc.*": (_1960, _SECOND / 1000),
        r"%-?t?d.*": (_1960, _DAY),
        r"%-?t[wmqhb].*": "a count of weeks, months, quarters, half-years or business days",
    },
    "SPSS": {
        r"[aejs]?date|datetime|ymdhms|qyr|moyr|wkyr": (datetime(1582, 10, 14), _SECOND),
        r"[dm]?time": _A_TIME,
    },
}


def unit_of(program: str, display: str) -> tuple[datetime, timedelta] | str:
    """A date's origin and unit. Otherwise, what is stored if it is no plain number, or ""."""
    name = display.lower().rstrip("0123456789.")
    return next((u for names, u in _FORMATS[program].items() if re.fullmatch(names, name)), "")


def as_dates(counts: pd.Series, origin: datetime, unit: timedelta, zone: Any = UTC) -> pd.Series:
    def moment(count: Any) -> Any:
        # A count beyond the calendar stays a number, and is refused where a date is needed.
        with suppress(OverflowError, TypeError, OSError):
            count = origin + count * unit
            return count.astimezone(zone).replace(tzinfo=None) if origin.tzinfo else count
        return count

    codes, distinct = pd.factorize(counts)
    return pd.Series([*map(moment, distinct.tolist()), None], dtype=object).take(codes)
