"""CSV that is safe to open in a spreadsheet."""

import re
from typing import TextIO

import pandas as pd

from trialweave_tables.cells import readings

_FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]|[\t\r]")
# Spreadsheets in some countries split on semicolons or tabs, which would start a new cell.
_NEEDS_QUOTES = re.compile(r'[",;\t\r\n]')


def write_csv(frame: pd.DataFrame, stream: TextIO) -> None:
    """Write the columns without the index. Text that would run as a formula gets an apostrophe."""
    stream.write(",".join(_field(str(name)) for name in frame.columns) + "\n")
    cells = frame.astype(object).where(frame.notna(), "")
    for row in cells.itertuples(index=False, name=None):
        stream.write((",".join(map(_field, row)) or '""') + "\n")


def _field(cell: object) -> str:
    text = str(cell)
    if isinstance(cell, int | float):
        return text
    if _FORMULA.match(text) and not readings(text):
        text = "'" + text
    return '"' + text.replace('"', '""') + '"' if _NEEDS_QUOTES.search(text) else text
