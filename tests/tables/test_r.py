from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from trialweave_protocol.errors import InputError
from trialweave_tables import read_table

R = Path(__file__).parents[1] / "cases/r"


@pytest.mark.parametrize("name", ["frame.rds", "tibble.rds", "workspace.RData"])
def test_each_class_of_column_has_the_values_that_r_shows(name):
    table, nan = read_table(R / name, ["arm", "x"]), np.nan
    numbers = {
        "x": [0, 1.5, nan, nan],
        "n": [1, nan, 3, 4],
        "flag": [1, 0, nan, 1],
        "arm": [1, 0, nan, 1],
        "days": [31, 1, nan, 0],
        "age": [61, nan, nan, 47],
        "long": [1, 2, 3, nan],
    }
    for column, expected in numbers.items():
        assert_array_equal(table.numbers(column), expected, column)
    labels = {
        "town": ["Zürich", "None", "", "Łódź"],
        "stage": ["II", "I", "III", ""],
        "sex": ["Male", "Female", "Female", ""],
        "answer": ["y", "n", "", "y"],
        "start": ["2024-03-01", "1959-12-31", "", "2024-01-01"],
        "end": ["2024-04-01", "1960-01-01", "2024-01-01", ""],
        "whole": ["2024-03-01", "", "1970-01-01", "1970-01-02"],
    }
    assert {column: table.labels(column).tolist() for column in labels} == labels
    with pytest.raises(InputError, match="'weeks' is stored as a time in weeks"):
        table.numbers("weeks")


def test_the_data_frame_is_found_by_its_columns_or_named():
    path = R / "workspace.RData"
    for found in read_table(path, ["score"], only=True), read_table(path, sheet="Visits"):
        assert found.numbers("score").tolist() == [5, 7]
    with pytest.raises(InputError, match=r"`sheet` must name one\. It holds 'rows', 'visits'"):
        read_table(path)
    with pytest.raises(InputError, match="It holds none"):
        read_table(R / "list.rds")


def test_a_file_that_is_cut_short_is_refused(read):
    with pytest.raises(InputError, match="not a readable R file"):
        read((R / "frame.rds").read_bytes()[:-40], name="site.rds")
