"""What each trial released and withheld in a run, from its signed statements."""

import base64
import json
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from trialweave.analyses.federation import Federation
from trialweave_protocol.messages import Statement
from trialweave_protocol.operations import requests
from trialweave_protocol.operations.regress import Regress
from trialweave_protocol.variables import Rows
from trialweave_protocol.wire import Wire

_BYTES_PER_MASKED_VALUE = 32


class Release(Wire):
    """One trial's answers to one operation."""

    site: str
    trial: str
    operation: str
    masked: bool
    analyses: list[str]
    answers: int
    values: int  # the numbers in those answers
    withheld: list[str] = []  # terms left out of an answer
    altered: list[str] = []  # variables whose rare or extreme values were replaced
    refusals: list[str] = []  # the reason for each request that got no answer


def releases(answered: Iterable[tuple[str, Statement]], federation: Federation) -> list[Release]:
    """`answered` has each statement after the standings, with an analysis that asked for it."""
    rows = {permit.rows.digest(): permit.rows for permit in federation.contract.permits}
    groups = defaultdict(list)
    for analysis, statement in [*(("", each) for each in federation.signed.values()), *answered]:
        groups[statement.trial, statement.operation].append((analysis, statement))
    names = {trial: name for name, trial in federation.trials.items()}
    every = (_release(names[trial], group, rows) for (trial, _), group in groups.items())
    return sorted(every, key=lambda each: (each.site, each.trial))


def _release(trial: str, group: list[tuple[str, Statement]], rows: Mapping[str, Rows]) -> Release:
    _, first = group[0]
    masked = first.operation in requests() and requests()[first.operation].masked
    # Analyses that ask the same question share one answer.
    statements = {each.request: each for _, each in group}.values()
    answers = [(each.rows, json.loads(each.answer)) for each in statements if not each.refusal]
    withheld, altered, values = [], [], 0
    for digest, answer in answers:
        if masked:
            values += len(base64.b64decode(answer["masked"])) // _BYTES_PER_MASKED_VALUE
            continue
        values += _count_numbers(answer)
        altered += answer.get("participants", {}).get("altered", [])
        withheld += [term for term in answer.get("withheld", []) if isinstance(term, str)]
        if first.operation == Regress.operation:
            given = answer.get("moderated", {}).get("terms", [])
            withheld += answer.get("unadjusted_for", [])
            withheld += [f"treatment:{t}" for t in rows[digest].moderating_terms if t not in given]
    return Release(
        site=first.trial.site,
        trial=trial,
        operation=first.operation,
        masked=masked,
        analyses=list(dict.fromkeys(analysis for analysis, _ in group if analysis)),
        answers=len(answers),
        values=values,
        withheld=list(dict.fromkeys(withheld)),
        altered=list(dict.fromkeys(altered)),
        refusals=[each.refusal.meaning for each in statements if each.refusal],
    )


def _count_numbers(parsed: Any) -> int:
    if isinstance(parsed, dict):
        return sum(map(_count_numbers, parsed.values()))
    if isinstance(parsed, list):
        flat = parsed and isinstance(parsed[0], float)
        return len(parsed) if flat else sum(map(_count_numbers, parsed))
    return type(parsed) in (int, float)
