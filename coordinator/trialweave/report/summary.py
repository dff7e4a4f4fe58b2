"""The results in a terminal: plain text, at most 100 columns wide."""

import textwrap
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from trialweave.analyses.results import AnalysisResult, Failed, grouped
from trialweave.report.account import Account
from trialweave.report.formats import p_value
from trialweave.report.methods import account_of

if TYPE_CHECKING:
    from trialweave.results import Results

WIDTH = 100


def summary_text(results: "Results") -> str:
    lines = _wrapped(results.plan.title, "")
    for name, result in results.analyses.items():
        lines.append("")
        if isinstance(result, Failed):
            lines += _wrapped(f"{name}: {result.method}, failed", "") + _wrapped(result.error)
        else:
            account = account_of(name, result, results.plan)
            lines += _wrapped(f"{name}: {account.method}, {account.size}", "")
            lines += _table(account)
            lines += _wrapped(" ".join(account.findings()))
        lines += _notes(result)
    return "\n".join(lines)


def _table(account: Account[Any]) -> Iterator[str]:
    measure = account.measure
    rows: list[Sequence[str]] = [["", measure.heading, "95% CI", "p"]] + [
        [key, measure.point(each), measure.span(each), p_value(each.p)]
        for key, each in account.result.estimates.items()
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for key, *cells in rows:
        yield "  ".join(["", key.ljust(widths[0]), *map(str.rjust, cells, widths[1:])])


def _notes(result: AnalysisResult | Failed) -> Iterator[str]:
    for line in grouped(result.sites_left_out.items()):
        yield from _wrapped(f"Left out, {line}")
    for line in result.warnings:
        yield from _wrapped(f"Warning: {line}")


def _wrapped(text: str, indent: str = "  ") -> list[str]:
    return textwrap.wrap(text, WIDTH, initial_indent=indent, subsequent_indent=indent)
