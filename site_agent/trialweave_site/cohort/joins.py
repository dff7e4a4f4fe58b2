"""Matching the rows of two tables by an id."""

import numpy as np

from trialweave_protocol.errors import InputError
from trialweave_protocol.wire import Integers
from trialweave_tables.table import Table, View


def pairs(first: Table, second: Table, on: str) -> tuple[Integers, Integers]:
    """The rows of each table that share an id, in the first one's order."""
    views = [first.view(on), second.view(on)]
    left, right = map(_unique_ids, views)
    if not left.keys() <= right.keys():
        # A spreadsheet turns 007 into 7, so spelling counts only where it tells two ids apart.
        loose = [_loose_ids(view) for view in views]
        if list(map(len, loose)) == [len(left), len(right)]:
            left, right = loose
    rows = np.array([(row, right[key]) for key, row in left.items() if key in right])
    if not len(rows):
        raise InputError(
            f"{first.name} and {second.name} have no value of {on!r} in common. "
            "Check that both write their ids alike, and that the filters keep some rows."
        )
    return rows[:, 0], rows[:, 1]


def _loose_ids(view: View) -> dict[str | float, int]:
    codes, cells = view.distinct()
    return {view.column.key(cells[code]): row for row, code in enumerate(codes.tolist())}


def _unique_ids(view: View) -> dict[str | float, int]:
    """The row of each id."""
    rows: dict[str | float, int] = {}
    codes, cells = view.distinct()
    for row, code in enumerate(codes.tolist()):
        text = view.column.text(cells[code])
        if not text or rows.setdefault(text, row) != row:
            complaint = f"is a duplicate of {view.place(rows[text])}" if text else "is not an id"
            raise view.error(
                np.arange(len(view.rows)) == row,
                f"{complaint}. A join needs one row for each id: filter or correct the rows.",
            )
    return rows
