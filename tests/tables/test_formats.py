import json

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
    ".ods": lambda frame, path: frame.to_excel(path, index=False, engine="odf"),
    ".parquet": pd.DataFrame.to_parquet,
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


@pytest.mark.parametrize("version", [5, 8])
def test_a_transport_file_with_two_data_sets_is_refused(tmp_path, version):
    path = tmp_path / "site.xpt"
    pyreadstat.write_xport(pd.DataFrame({"x": [1.0, 2]}), path, file_format_version=version)
    # The library's header is three cards, and each data set follows with a header of its own.
    path.write_bytes(path.read_bytes() + path.read_bytes()[240:])
    with pytest.raises(InputError, match="holds several data sets"):
        read_table(path)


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


def test_open_document_with_a_merged_cell_is_not_read_with_gaps(tmp_path):
    frame = pd.DataFrame({"trial": ["A", "A"], "n": [1, 2], "x": [3, 4]})
    frame.set_index(["trial", "n"]).to_excel(path := tmp_path / "site.ods", engine="odf")
    with pytest.raises(InputError, match=r"merged downwards\. Save it as \.xlsx"):
        read_table(path)


def test_rival_sheets_need_a_choice(tmp_path):
    path = workbook(tmp_path, first=[["age"], [1]], second=[["age"], [2]])
    with pytest.raises(InputError, match="several sheets: 'first', 'second'"):
        read_table(path, ["age"])
    with pytest.raises(InputError, match="no sheet 'third'"):
        read_table(path, sheet="third")
    assert read_table(path, ["age"], sheet="Second").numbers("age").tolist() == [2]


def test_formatting_down_to_the_last_row_is_no_fault(tmp_path):
    book = openpyxl.load_workbook(path := workbook(tmp_path, data=[["age"], [50]]))
    book["data"]["ZZ1000000"].number_format = "0.0"
    book.save(path)
    assert read_table(path).numbers("age").tolist() == [50]


@pytest.mark.parametrize("suffix", WRITERS)
def test_only_the_columns_in_use_are_kept(tmp_path, suffix):
    path = tmp_path / f"site{suffix}"
    WRITERS[suffix](pd.DataFrame({"a": [1.0], "name": ["x"], "AGE": [2.0], "ID": [3.0]}), path)
    table = read_table(path, ["age"], only=True)
    assert (table.columns, table.numbers("age")[0]) == (("a", "AGE", "ID"), 2)


@pytest.mark.parametrize("expected", [(), ("age", "weight")])
def test_an_empty_form_and_a_long_codebook_are_not_the_data(tmp_path, expected):
    book = openpyxl.Workbook()
    book.active.append(["age", "weight"])
    notes = [["Variable", "Meaning"], *([name, "as measured"] for name in "abcde")]
    for name, rows in {"Codebook": notes, "Data": [["age", "weight"], [61, 80], [47, 65]]}.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(tmp_path / "site.xlsx")
    assert read_table(tmp_path / "site.xlsx", expected).numbers("age").tolist() == [61, 47]
