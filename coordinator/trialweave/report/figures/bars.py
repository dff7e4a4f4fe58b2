"""Shares as bars."""

from collections.abc import Mapping

from trialweave.report.figures.axes import Axis
from trialweave.report.figures.marks import Mark
from trialweave.report.figures.rows import Column, Row, RowPlot
from trialweave.report.formats import percent
from trialweave.report.measures import Measure
from trialweave.report.tables import Table

_PERCENT = Axis(0, 1, Measure("share", factor=100))
_LEAST_SHARE = 0.01  # a narrower piece of a bar could not be seen


def share_plot(heading: str, shares: Mapping[str, float], axis_title: str) -> RowPlot:
    rows = [
        Row(name, [percent(share)], [Mark("bar", ends=(0, share))])
        for name, share in shares.items()
    ]
    return RowPlot(heading, [Column("Share")], rows, _PERCENT, f"{axis_title}, %")


def borrowing_plot(borrowed: Mapping[str, Mapping[str, float]]) -> RowPlot:
    """A bar for each borrower: its own share, and then its lenders', the largest first."""
    rows = []
    for borrower, shares in borrowed.items():
        reached = shares.get(borrower, 0)
        marks = [Mark("bar", ends=(0, reached))]
        for lender in sorted(shares, key=lambda name: -shares[name]):
            if lender != borrower and shares[lender] >= _LEAST_SHARE:
                ends = reached, min(reached + shares[lender], 1)
                marks.append(Mark("pale bar", ends=ends, label=lender))
                reached = ends[1]
        marks.append(Mark("pale bar", ends=(min(reached, 1), 1)))
        rows.append(Row(borrower, [percent(shares.get(borrower, 0))], marks))
    every = (
        [borrower, lender, percent(share)]
        for borrower, shares in borrowed.items()
        for lender, share in shares.items()
    )
    return RowPlot(
        "Trial",
        [Column("Own share")],
        rows,
        _PERCENT,
        "Share of the trial's final model, %",
        key=[("bar", "Its own model"), ("pale bar", "Other trials' models")],
        numbers=Table.of(["Trial", "Model of", "Share"], every),
    )
