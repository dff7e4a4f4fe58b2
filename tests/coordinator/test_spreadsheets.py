import csv
import io

import numpy as np
import pandas as pd

from trialweave.spreadsheets import write_csv


def written(frame):
    stream = io.StringIO()
    write_csv(frame, stream)
    return list(csv.reader(io.StringIO(stream.getvalue(), newline="")))


def test_formulas_stay_text_in_names_and_cells():
    formulas = ["=1+1", "+A1", "-2+3", "@SUM(A1)", " =A1", "\t=A1", "\r=A1"]
    rows = written(pd.DataFrame({"=name": formulas}))
    assert rows == [["'" + text] for text in ["=name", *formulas]]


def test_numbers_and_ordinary_text_are_untouched():
    frame = pd.DataFrame({"x": [-0.1 - 0.2, np.nan, -1e-9], "y": ["-1,5", 'a "b"\nc', None]})
    assert written(frame)[1:] == [
        ["-0.30000000000000004", "-1,5"],
        ["", 'a "b"\nc'],
        ["-1e-9", ""],
    ]


def test_a_wide_table_keeps_its_order_and_guards_a_late_cell():
    frame = pd.DataFrame(np.arange(-100_000, 140_000).reshape(-1, 60)).astype(str)
    frame.iloc[-1, 7] = "=A1"
    expected = frame.to_numpy().tolist()
    expected[-1][7] = "'=A1"
    assert written(frame)[1:] == expected
