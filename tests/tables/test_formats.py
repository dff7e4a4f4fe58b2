import json
import subprocess
import sys

import numpy as np
import openpyxl
import pandas as pd
import pyreadstat
import pytest
from numpy.testing import assert_array_equal

from trialweave_protocol.errors import InputError
from trialweave_tables import SUFFIXES, read_table

REAL = ["adsl.xpt", "adtte.xpt", "adqscibc.xpt", "nhefs.dta", "nsw_mixtape.dta", "electric.sav"]
WRITERS = {
    ".xpt": pyreadstat.write_xport,
    ".dta": pyreadstat.write_dta,
    ".sav": pyreadstat.write_sav,
    ".xlsx": lambda frame, path: frame.to_excel(path, index=False),
    ".parquet": lambda frame, path: pytest.importorskip("pyarrow") and frame.to_parquet(path),
}


@pytest.mark.parametrize("name", REAL)
def test_real_files_match_haven(shared_data, name):
    reference = json.loads((shared_data / "formats/reference.json").read_text())["files"][name]
    table = read_table(shared_data / "formats" / name)
    assert (len(table), table.columns) == (reference["rows"], tuple(reference["columns"]))
    for column, summary in reference["columns"].items():
        present = [label for label in table.labels(column) if label]
        assert len(table) - len(present) == summary["missing"], column
        assert len(set(present)) == summary["distinct"], column
        if summary.get("mean") is not None:
            assert np.nanmean(table.numbers(column)) == pytest.approx(summary["mean"], rel=1e-12)
        if summary["type"] == "date":
            assert [min(present), max(present)] == summary["range"]


def test_the_cdisc_pilot_joins_and_has_its_events(shared_data):
    subjects, times = (read_table(shared_data / "formats" / name) for name in REAL[:2])
    events = subjects.join(times, "USUBJID").classify("CNSR", [[1], [0]], unlisted="")
    assert (len(events), events.sum()) == (254, 152)


@pytest.mark.parametrize("suffix", WRITERS)
def test_each_format_reads_alike_and_notices_truncation(tmp_path, suffix):
    path = tmp_path / f"site{suffix}"
    frame = pd.DataFrame({"x": [0, 1.5, np.nan] * 50, "town": ["Zürich", "None", "F"] * 50})
    WRITERS[suffix](frame, path)
    table = read_table(path)
    assert_array_equal(table.numbers("x"), frame["x"])
    assert table.labels("town").tolist() == frame["town"].tolist()
    path.write_bytes(path.read_bytes()[:-301])
    with pytest.raises(InputError, match="not a readable"):
        read_table(path)


@pytest.mark.parametrize("suffix", sorted(SUFFIXES))
def test_junk_is_refused_under_any_suffix(read, suffix):
    with pytest.raises(InputError, match=r"not (a )?readable"):
        read(np.random.default_rng(0).bytes(4000), name=f"site{suffix}")


def test_sas_transport_files_may_hold_windows_accents(tmp_path):
    path = tmp_path / "site.xpt"
    pyreadstat.write_xport(pd.DataFrame({"town": ["Z#rich"]}), path, file_format_version=5)
    path.write_bytes(path.read_bytes().replace(b"Z#rich", "Zürich".encode("cp1252")))
    assert read_table(path).labels("town").tolist() == ["Zürich"]


def test_labelled_values_match_by_code_or_label(tmp_path):
    path = tmp_path / "site.sav"
    pyreadstat.write_sav(
        pd.DataFrame({"sex": [1, 2, 9], "arm": [1, 2, 2]}),
        path,
        variable_value_labels={"sex": {1: "Male", 2: "Female"}, "arm": {1: "0", 2: "1"}},
        missing_ranges={"sex": [9]},
    )
    table = read_table(path)
    assert table.classify("sex", [["female"], [1]]).tolist() == [1, 0, -1]
    assert_array_equal(table.numbers("sex"), [1, 2, np.nan])
    assert table.recode("sex", {"Male": "M"}).labels("sex").tolist() == ["M", "Female", ""]
    for groups in [[[0], [1]], [[1], [2]]]:
        assert table.classify("arm", groups).tolist() == [0, 1, 1]
    with pytest.raises(InputError, match="code of one value and the label of another"):
        table.classify("arm", [[1]])


def workbook(folder, **sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(folder / "site.xlsx")
    return folder / "site.xlsx"


def test_the_sheet_and_header_are_found_and_rows_keep_their_numbers(tmp_path):
    header = [None, "Age", "dose"]
    rows = [[], [None, "Trial"], header, [None, 50, "1,5"], [], header, [None, "<5", 1.234]]
    path = workbook(tmp_path, notes=[["age", "in years"]] * 9, data=rows)
    table = read_table(path, ["age", "dose"])
    assert table.columns == ("Age", "dose")
    assert table.numbers("dose").tolist() == [1.5, 1.234]
    with pytest.raises(InputError, match=r"\(sheet 'data'\), column 'Age', row 7: '<5'"):
        table.numbers("age")


def test_a_merged_cell_covers_its_rows(tmp_path):
    path = workbook(tmp_path, data=[["trial", "x"], ["A", 1], [None, 2], [None, 3]])
    book = openpyxl.load_workbook(path)
    book["data"].merge_cells("A2:A3")
    book.save(path)
    assert read_table(path, ["trial"]).labels("trial").tolist() == ["A", "A", ""]


def test_rival_sheets_need_a_choice(tmp_path):
    path = workbook(tmp_path, first=[["age"], [1]], second=[["age"], [2]])
    with pytest.raises(InputError, match="several sheets: 'first', 'second'"):
        read_table(path, ["age"])
    with pytest.raises(InputError, match="no sheet 'third'"):
        read_table(path, sheet="third")
    assert read_table(path, ["age"], sheet="Second").numbers("age").tolist() == [2]


def test_a_stray_cell_far_away_does_not_fill_the_memory(tmp_path):
    book = openpyxl.Workbook()
    book.active["A1"] = book.active["ZZ100000"] = "x"
    book.save(tmp_path / "site.xlsx")
    with pytest.raises(InputError, match="over the limit"):
        read_table(tmp_path / "site.xlsx")


def test_csv_needs_no_other_reader_and_parquet_names_its_extra(tmp_path):
    (tmp_path / "a.csv").write_text("x,y\n1,a\n")
    (tmp_path / "a.parquet").write_text("PAR1")
    script = """
import sys
sys.modules.update(pyarrow=None, pyreadstat=None, python_calamine=None)
from trialweave_tables import read_table
print(read_table(read_table("a.csv").to_frame()).labels("y"))
read_table("a.parquet")
"""
    run = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True)
    assert run.stdout.strip() == b"['a']"
    assert b"trialweave[parquet]" in run.stderr
