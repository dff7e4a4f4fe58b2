"""Dates are read right in whatever form they are stored, or refused with the cause."""

from datetime import date, datetime, timedelta

import numpy as np
import openpyxl
import pandas as pd
import pyreadstat
import pytest
from numpy.testing import assert_array_equal
from openpyxl.utils.datetime import CALENDAR_MAC_1904

from trialweave_protocol.errors import InputError
from trialweave_site.cohort.durations import days_between
from trialweave_tables import read_table

WRITERS = {"xpt": pyreadstat.write_xport, "dta": pyreadstat.write_dta, "sav": pyreadstat.write_sav}
SAS_DAY = (date(2024, 3, 3) - date(1960, 1, 1)).days
SPSS_SECOND = (date(2024, 3, 3) - date(1582, 10, 14)).days * 86400
STORED = [
    ("xpt", "DATE9. YYMMDD10. E8601DA. WORDDATE18. MONYY7. NLDATE20. EURDFDE9. YYMMDDN8.", SAS_DAY),
    ("xpt", "DATETIME22.3 E8601DN10. DTDATE9. NLDATM30. E8601DZ. DTMONYY7.", SAS_DAY * 86400 + 9),
    ("dta", "%td %tdDD/NN/CCYY %-td %dM_d,_CY", SAS_DAY),
    ("dta", "%tc %tC %tcDDmonCCYY_HH:MM", SAS_DAY * 86_400_000 + 9),
    ("sav", "DATE11 ADATE10 EDATE10 SDATE10 DATETIME20 MOYR8 QYR8", SPSS_SECOND),
]


def days(table, pattern=None):
    return days_between(table.view("start"), table.view("end"), pattern)


def stored(folder, suffix, display, count):
    frame = pd.DataFrame({"start": "2024-02-01", "end": [count, np.nan]})
    WRITERS[suffix](frame, folder / f"a.{suffix}", variable_format={"end": display})
    return read_table(folder / f"a.{suffix}")


@pytest.mark.parametrize(("suffix", "displays", "count"), STORED)
def test_each_display_format_of_a_date(tmp_path, suffix, displays, count):
    for display in displays.split():
        assert_array_equal(days(stored(tmp_path, suffix, display, count)), [31, np.nan], display)


@pytest.mark.parametrize(
    ("suffix", "display", "count", "cause"),
    [
        ("dta", "%tm", 770, "stored as a count of weeks, months"),
        ("dta", "%tqCCYY!qq", 256, "stored as a count of weeks, months"),
        ("xpt", "TIME8.", 3600, "stored as a time of day"),
        ("sav", "DTIME11", 90000, "length of time in seconds"),
        ("xpt", "BEST12.", 2e9, "may count seconds"),
        ("xpt", "DATE9.", 2e9, "may count seconds"),
    ],
)
def test_what_is_no_day_is_refused_with_the_cause(tmp_path, suffix, display, count, cause):
    with pytest.raises(InputError, match=cause):
        days(stored(tmp_path, suffix, display, count))


@pytest.mark.parametrize("saved", [False, True])
def test_the_units_and_zones_of_pandas(tmp_path, saved):
    def table(**columns):
        frame = pd.DataFrame({"start": pd.to_datetime(["2024-02-01", None]), **columns})
        frame.to_parquet(tmp_path / "a.parquet")
        return read_table(tmp_path / "a.parquet" if saved else frame)

    end = pd.Series(pd.to_datetime(["2024-03-03 00:30", None]))
    for form in *map(end.dt.as_unit, ["s", "ns"]), end.dt.tz_localize("Asia/Tokyo"), end.dt.date:
        assert_array_equal(days(table(end=form)), [31, np.nan])
    for unit in "s", "ns":
        lengths = pd.to_timedelta(["36h", None]).as_unit(unit)
        assert_array_equal(table(end=lengths).numbers("end"), [1.5, np.nan])
    with pytest.raises(InputError, match=r"is not a date|a count of periods"):
        days(table(end=end.dt.to_period("M")))


def test_a_workbook_that_counts_from_1904(tmp_path):
    book = openpyxl.Workbook()
    book.epoch = CALENDAR_MAC_1904
    book.active.append(["start", "end", "stay"])
    book.active.append(["2024-02-01", datetime(2024, 3, 3, 9, 30), timedelta(hours=36)])
    book.save(tmp_path / "a.xlsx")
    table = read_table(tmp_path / "a.xlsx")
    assert (days(table)[0], table.numbers("stay")[0]) == (31, 1.5)


@pytest.mark.parametrize("end", ["03MAR2024:09:30:00", "03mar2024 09:30:00", "2024-03-03T23:00Z"])
def test_exports_of_a_date_and_time(end):
    assert days(read_table(pd.DataFrame({"start": ["2024-02-01"], "end": [end]}))).tolist() == [31]


@pytest.mark.parametrize(
    ("start", "end", "pattern", "cause"),
    [
        ("15/06/50", "15/06/20", "%d/%m/%y", "negative. Years 00 to 68"),
        ("2024-03-02", "2024-03-01", None, "is before 'start', so the duration is negative"),
        ("2024-03-01", "9999-12-31", None, "is no real date"),
        ("1900-01-01", "1995-03-01", None, "is no real date"),
        ("0024-03-01", "2024-03-01", None, "is no real date"),
        (0, 45352, None, "is over 120 years after 'start'"),
        (1950, 2020, None, "look like years"),
    ],
)
def test_a_negative_or_absurd_duration_is_refused(start, end, pattern, cause):
    with pytest.raises(InputError, match=f"row 1: .*{cause}"):
        days(read_table(pd.DataFrame({"start": [start], "end": [end]})), pattern)
