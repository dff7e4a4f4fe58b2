"""What each trial released in a run, from its signed statements."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from pydantic_core import from_json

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


def releases(
    answered: Iterable[tuple[str, Statement]],
    standings: Mapping[str, Statement],
    contract: Contract,
) -> list[Release]:
    """`answered` has each later statement, with an analysis that asked for it."""
    groups = defaultdict(list)
    for analysis, statement in [*(("", each) for each in standings.values()), *answered]:
        masked = statement.answer.startswith('{"masked"')
        groups[statement.trial, statement.operation, masked].append((analysis, statement))
    # A masked share is the whole site's.
    names = {each.trial: name for name, each in standings.items()}
    every = (
        _release(names.get(trial, trial.site), masked, group, contract)
        for (trial, _, masked), group in groups.items()
    )
    return sorted(every, key=lambda each: (each.site, each.trial))


def _release(
    trial: str, masked: bool, group: list[tuple[str, Statement]], contract: Contract
) -> Release:
    _, first = group[0]
    # Analyses that ask the same question share one answer.
    statements = {each.request: each for _, each in group}.values()
    answers = [from_json(each.answer) for each in statements if not each.refusal]
    if masked:
        checks = contract.format > 1  # each share ends with a check value
        values = sum(figures_in(each["masked"]) - checks for each in answers)
    else:
        values = _count_numbers(answers)
    return Release(
        site=first.trial.site,
        trial=trial,
        operation=first.operation,
        masked=masked,
        analyses=list(dict.fromkeys(analysis for analysis, _ in group if analysis)),
        answers=len(answers),
        values=values,
        refusals=[each.refusal.meaning for each in statements if each.refusal],
    )


def _count_numbers(parsed: Any) -> int:
    if isinstance(parsed, dict):
        return sum(map(_count_numbers, parsed.values()))
    if isinstance(parsed, list):
        flat = parsed and isinstance(parsed[0], float)
        return len(parsed) if flat else sum(map(_count_numbers, parsed))
    return type(parsed) in (int, float)
