"""A cell is compared with the plan's values in the form in which it was meant."""

import numpy as np
import pandas as pd
import pyreadstat
import pytest
from numpy.testing import assert_array_equal

from trialweave_protocol.errors import InputError
from trialweave_protocol.variables import Range
from trialweave_tables import read_table
from trialweave_tables.coding import measured, selected

HBA1C = [6.9, 7.0, 7.1, 7.2, 7.3, 7.4]
SAVERS = {
    "a.dta": lambda frame, path: frame.to_stata(path, write_index=False),
    "a.parquet": pd.DataFrame.to_parquet,
    "a.sav": lambda frame, path: pyreadstat.write_sav(frame.astype(float), path),
    "a.csv": lambda frame, path: frame.astype(float).to_csv(path, float_format="%.15g"),
}


@pytest.mark.parametrize("name", [None, *SAVERS])
def test_32_bit_floats_keep_both_ends_of_a_range(tmp_path, name):
    source = pd.DataFrame({"x": HBA1C}, dtype="float32")
    if name:
        SAVERS[name](source, source := tmp_path / name)
    table = read_table(source, ["x"])
    assert measured(table, "x").tolist() == HBA1C
    for limits, factor in (Range(min=7.1, max=7.3), 1), (Range(min=71, max=73), 10):
        assert np.flatnonzero(selected(table, {"x": limits}, {"x": factor})).tolist() == [2, 3, 4]


def test_typed_decimals_come_back_and_other_numbers_are_left_alone():
    random = np.random.default_rng(0)
    typed = random.integers(-(10**6), 10**6, 5000) / 10.0 ** random.integers(0, 8, 5000)
    assert_array_equal(measured(read_table(pd.DataFrame({"x": np.float32(typed)})), "x"), typed)
    doubles = np.array([*random.normal(size=5000), 2.0**31, 1234567.25, 0, 1e300, np.nan])
    assert_array_equal(measured(read_table(pd.DataFrame({"x": doubles})), "x"), doubles)


@pytest.mark.parametrize(
    ("cells", "listed", "expected"),
    [
        ("250.10 250.1 401.9", "250.10", [0]),
        ("250.10 250.1 401.9", "250.1", [1]),
        ("250.00 250.0 250.1", "250.0", [1]),
        ("042 42 7", "042", [0]),
        ("042 42 7", "42", [1]),
        ("250.10 250.1 401.9", 250.1, [0, 1]),
        ("1 1.0 2", "1", [0, 1]),
        ("1.0 2.0", "1", [0]),
        ("0,5 1,5", "0.5", [0]),
    ],
)
def test_a_quoted_code_takes_only_its_own_digits(read, cells, listed, expected):
    table = read("dx;n\n" + "".join(f"{cell};1\n" for cell in cells.split()))
    assert np.flatnonzero(selected(table, {"dx": (listed,)})).tolist() == expected


@pytest.mark.parametrize(("cells", "listed"), [("250.1 7", "250.10"), ("250.0 250 7.1", "250")])
def test_a_filter_stops_where_a_cell_may_be_another_code(read, cells, listed):
    table = read("dx;n\n" + "".join(f"{cell};1\n" for cell in cells.split()))
    with pytest.raises(InputError, match=f"line 2: .* may not be the listed code '{listed}'"):
        selected(table, {"dx": (listed,)})


def test_recodes_and_levels_keep_codes_apart_and_survive_a_spreadsheet(read):
    table = read("dx,site\n250.10,1\n250.1,2\n")
    assert table.recode("dx", {"250.10": "a"}).labels("dx").tolist() == ["a", "250.1"]
    assert table.classify("site", [["02"], ["01"]], unlisted="").tolist() == [1, 0]
    assert read("id;x\n1,1;1\n1,10;2\n").labels("id").tolist() == ["1.1", "1.10"]


def labelled(folder, suffix, labels, values=range(20, 40)):
    write = pyreadstat.write_dta if suffix == "dta" else pyreadstat.write_sav
    frame = pd.DataFrame({"x": [*labels, *values]}, dtype="int32")
    write(frame, folder / f"a.{suffix}", variable_value_labels={"x": labels})
    return read_table(folder / f"a.{suffix}")


@pytest.mark.parametrize("suffix", ["dta", "sav"])
def test_codes_that_the_file_labels_as_missing_are_no_measurements(tmp_path, suffix):
    labels = {-1: "Don’t know", -2: "-2. No answer", 98: "REFUSED", 0: "Not applicable", 41: "DK"}
    table = labelled(tmp_path, suffix, labels | {90: "90 or older", 19: "Youngest"})
    assert_array_equal(table.numbers("x"), [*[np.nan] * 5, 90, *range(19, 40)])
    assert table.classify("x", [["refused"]])[:3].tolist() == [-2, -2, 0]


@pytest.mark.parametrize("code", [-1, 99, 998])
def test_another_label_far_from_the_numbers_needs_a_decision(tmp_path, code):
    table = labelled(tmp_path, "dta", {code: "weiß nicht"})
    with pytest.raises(InputError, match=r"row 1: .*weiß nicht.* lies apart"):
        table.numbers("x")
    assert np.isnan(table.numbers("x", [code])[0])
    assert table.recode("x", {str(code): code}).numbers("x")[0] == code


def test_the_labelled_ends_of_a_scale_are_measurements(tmp_path):
    table = labelled(tmp_path, "sav", {-3: "Much worse", 3: "Much better"}, range(-2, 3))
    assert table.numbers("x").tolist() == [-3, 3, -2, -1, 0, 1, 2]


@pytest.mark.parametrize(("own", "other"), [(".", ","), (",", ".")])
def test_a_second_decimal_mark_far_down_leaves_doubtful_cells_refused(read, own, other):
    cells = [f"1{own}5"] * 50 + [f"1{own}234", f"2{other}5"]
    table = read("x\ty\n" + "".join(f"{cell}\ta\n" for cell in cells))
    with pytest.raises(InputError, match=r"line 52: .* is ambiguous"):
        table.numbers("x")
    assert table.take(np.array([0, 51])).numbers("x").tolist() == [1.5, 2.5]
    assert table.take(np.arange(51)).numbers("x")[-1] == 1.234
