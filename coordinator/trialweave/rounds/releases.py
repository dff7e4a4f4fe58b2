"""What each trial released in a run, from its signed statements."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import chain
from typing import Any, NamedTuple

from pydantic_core import from_json

from trialweave_protocol.errors import Code
from trialweave_protocol.masks import figures_in
from trialweave_protocol.messages import Statement
from trialweave_protocol.permits import Contract
from trialweave_protocol.wire import Wire


class Release(Wire):
    """One trial's answers to one operation."""

    site: str
    trial: str
    operation: str
    masked: bool
    analyses: list[str]
    answers: int
    values: int  # the numbers in those answers
    # In format 1 only: terms left out of an answer, and variables whose values were replaced.
    withheld: list[str] = []
    altered: list[str] = []
    refusals: list[str] = []  # the reason for each request that got no answer


class _Counted(NamedTuple):
    analysis: str
    request: str
    values: int
    refusal: Code | None


def releases(
    answered: Iterable[tuple[str, Statement]],
    standings: Mapping[str, Statement],
    contract: Contract,
) -> list[Release]:
    """`answered` has each later statement, with an analysis that asked for it."""
    groups = defaultdict(list)
    for analysis, each in chain((("", each) for each in standings.values()), answered):
        masked, answer = each.answer.startswith('{"masked"'), from_json(each.answer or "null")
        checks = contract.format > 1  # each share ends with a check value
        values = figures_in(answer["masked"]) - checks if masked else _count_numbers(answer)
        counted = _Counted(analysis, each.request, values, each.refusal)
        groups[each.trial, each.operation, masked].append(counted)
    # A masked share is the whole site's.
    names = {each.trial: name for name, each in standings.items()}
    every = (
        _release(trial.site, names.get(trial, trial.site), operation, masked, group)
        for (trial, operation, masked), group in groups.items()
    )
    return sorted(every, key=lambda each: (each.site, each.trial))


def _release(site: str, trial: str, operation: str, masked: bool, group: list[_Counted]) -> Release:
    # Analyses that ask the same question share one answer.
    distinct = {each.request: each for each in group}.values()
    return Release(
        site=site,
        trial=trial,
        operation=operation,
        masked=masked,
        analyses=list(dict.fromkeys(each.analysis for each in group if each.analysis)),
        answers=sum(not each.refusal for each in distinct),
        values=sum(each.values for each in distinct),
        refusals=[each.refusal.meaning for each in distinct if each.refusal],
    )


def _count_numbers(parsed: Any) -> int:
    if isinstance(parsed, dict):
        return sum(map(_count_numbers, parsed.values()))
    if isinstance(parsed, list):
        flat = parsed and isinstance(parsed[0], float)
        return len(parsed) if flat else sum(map(_count_numbers, parsed))
    return type(parsed) in (int, float)
