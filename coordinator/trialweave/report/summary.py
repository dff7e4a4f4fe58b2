"""The results in a terminal: plain text, at most 100 columns wide."""

import textwrap
from collections.abc import Iterable, Iterator

from trialweave.analyses.results import AnalysisResult, Failed
from trialweave.report.estimates import estimates_table
from trialweave.report.formats import listed
from trialweave.report.methods import account_of
from trialweave.report.notes import absences, open_policy_warning
from trialweave.report.tables import Aside, Table
from trialweave.stored_results import StoredResults
from trialweave_protocol.text import printable

WIDTH = 100
_INDENT = "  "
# The report has the rest.
_MOST_NAMES, _MOST_WARNINGS = 6, 3


def summary_text(results: StoredResults) -> str:
    lines = _wrapped(results.plan.title, "")
    if warning := open_policy_warning(results.policies):
        lines += _wrapped(f"Warning: {warning}", "")
    for name, result in results.analyses.items():
        lines.append("")
        warnings = result.warnings
        if isinstance(result, Failed):
            lines += _wrapped(f"{name}: {result.method}, failed", "") + _wrapped(result.error)
        else:
            account = account_of(name, results)
            lines += _wrapped(f"{name}: {account.description}", "")
            lines += [line for each in account.all_findings() for line in _wrapped(each)]
            lines += _aligned(estimates_table(account, narrow=True))
            warnings = [*map(account.words.relabelled, warnings)]
        lines += _notes(result, warnings, results.policies)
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


def _notes(
    result: AnalysisResult | Failed, warnings: list[str], sites: Iterable[str]
) -> Iterator[str]:
    for what, absent in absences(result):
        yield from _wrapped(f"{what}: {listed(_few(absent))}.", hanging=True)
    known = {*sites, *result.sites_left_out}
    if isinstance(result, AnalysisResult):
        known |= {*result.sites_used, *result.trials}
    for warning in warnings[:_MOST_WARNINGS]:
        # Every sentence is given whole. Only a closing list of sites is shortened.
        sentence, colon, end = warning.rpartition(": ")
        if len(names := end.split(", ")) > _MOST_NAMES and known.issuperset(names):
            end = listed(_few(names))
        yield from _wrapped(f"Warning: {sentence}{colon}{end}", hanging=True)
    if rest := warnings[_MOST_WARNINGS:]:
        yield from _wrapped(f"More warnings are in the report ({len(rest)}).")


def _few(names: list[str]) -> list[str]:
    if len(names) <= _MOST_NAMES:
        return names
    return [*names[: _MOST_NAMES - 1], f"{len(names) - _MOST_NAMES + 1} more"]


def _one_line(text: str) -> str:
    return printable(text).replace("\n", " ")


def _wrapped(text: str, indent: str = _INDENT, *, hanging: bool = False) -> list[str]:
    return textwrap.wrap(
        _one_line(text),
        WIDTH,
        initial_indent=indent,
        subsequent_indent=indent + _INDENT * hanging,
        break_on_hyphens=False,
    )
