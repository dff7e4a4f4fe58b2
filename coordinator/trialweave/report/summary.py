"""The results in a terminal: plain text, at most 100 columns wide."""

import textwrap
from collections.abc import Iterator
from typing import TYPE_CHECKING

from trialweave.analyses.results import AnalysisResult, Failed
from trialweave.report.estimates import estimates_table
from trialweave.report.formats import listed
from trialweave.report.methods import account_of
from trialweave.report.notes import absences, open_policy_warning
from trialweave.report.tables import Aside, Table
from trialweave_protocol.text import printable

if TYPE_CHECKING:
    from trialweave.results import Results

WIDTH = 100
_INDENT = "  "
# The report has the rest.
_MOST_NAMES, _MOST_WARNINGS, _LINES_PER_WARNING = 6, 3, 2


def summary_text(results: "Results") -> str:
    lines = _wrapped(results.plan.title, "")
    if warning := open_policy_warning(results.policies):
        lines += _wrapped(f"Warning: {warning}", "")
    for name, result in results.analyses.items():
        lines.append("")
        if isinstance(result, Failed):
            lines += _wrapped(f"{name}: {result.method}, failed", "") + _wrapped(result.error)
        else:
            account = account_of(name, results)
            lines += _wrapped(f"{name}: {account.description}", "")
            lines += _aligned(estimates_table(account))
            lines += _wrapped(" ".join(account.findings()))
        checks = results.checks.get(name)
        lines += _notes(result, [finding.message for finding in checks.findings] if checks else [])
    return "\n".join(lines)


def _aligned(table: Table) -> Iterator[str]:
    if not table.rows:
        return
    rows = [["", *table.headings[1:]], *table.rows]
    names = [_INDENT * (1 + isinstance(name, Aside)) + _one_line(name) for name, *_ in rows]
    columns = [_column(cells) for cells in list(zip(*rows, strict=True))[1:]]
    numbers = [_INDENT + _INDENT.join(cells) for cells in zip(*columns, strict=True)]
    room = WIDTH - len(numbers[0])
    width = max((len(name) for name in names if len(name) <= room), default=0)
    for name, cells in zip(names, numbers, strict=True):
        # A name is never cut short, since two terms may differ only at the end.
        if len(name) > width:
            yield from _wrapped(name.strip())
            name = ""
        yield from textwrap.wrap(name.ljust(width) + cells, WIDTH, subsequent_indent=_INDENT)


def _column(cells: tuple[str, ...]) -> list[str]:
    """Flush right, with the `to` of each interval under the last."""
    heading, *parts = cells
    ends = [part.partition(" to ") for part in parts]
    upper_width = max(len(upper) for *_, upper in ends)
    texts = [lower + to + upper.rjust(upper_width) for lower, to, upper in ends]
    texts.insert(0, _one_line(heading))
    width = max(map(len, texts))
    return [text.rjust(width) for text in texts]


def _notes(result: AnalysisResult | Failed, whole: list[str]) -> Iterator[str]:
    """The `whole` warnings end with their cure, so they are not cut short."""
    for what, sites in absences(result):
        if len(sites) > _MOST_NAMES:
            sites = [*sites[: _MOST_NAMES - 1], f"{len(sites) - _MOST_NAMES + 1} more"]
        yield from _wrapped(f"{what}: {listed(sites)}.", hanging=True)
    for warning in result.warnings[:_MOST_WARNINGS]:
        most = None if warning in whole else _LINES_PER_WARNING
        yield from _wrapped(f"Warning: {warning}", hanging=True, most=most)
    if rest := result.warnings[_MOST_WARNINGS:]:
        yield from _wrapped(f"More warnings are in the report ({len(rest)}).")


def _one_line(text: str) -> str:
    return printable(text).replace("\n", " ")


def _wrapped(
    text: str, indent: str = _INDENT, *, hanging: bool = False, most: int | None = None
) -> list[str]:
    return textwrap.wrap(
        _one_line(text),
        WIDTH,
        initial_indent=indent,
        subsequent_indent=indent + _INDENT * hanging,
        break_on_hyphens=False,
        max_lines=most,
        placeholder=" ... (see the report)",
    )
