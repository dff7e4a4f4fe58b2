"""Answers that wait for the steward, where site.toml asks for review."""

import json
from collections.abc import Sequence

from trialweave_protocol.envelopes import fingerprint
from trialweave_protocol.errors import InputError
from trialweave_protocol.messages import Statement
from trialweave_protocol.operations import requests, standing
from trialweave_site.release.ledger import Ledger

ALL = "all"


def code_of(statement: Statement) -> str:
    return fingerprint(statement.to_bytes())[:8]


def describe(statement: Statement, title: str) -> str:
    """An answer as its steward reads it: whose it is, what it discloses, and all that it holds."""
    request = requests().get(statement.operation)
    if statement.refusal:
        content = f"A refusal: {statement.refusal.meaning}."
    elif json.loads(statement.answer).get("masked"):
        content = f"A masked share of {len(statement.answer):,} characters, which reads as noise."
    else:
        content = json.dumps(json.loads(statement.answer), ensure_ascii=False)
    head = f"{code_of(statement)}  {statement.operation} from {statement.trial}, for {title!r}"
    return f"{head}\n{request.discloses if request else standing.DISCLOSES}\n{content}\n"


def decide(ledger: Ledger, release: Sequence[str], refuse: Sequence[str], by: str) -> int:
    """A released answer leaves when the coordinator next asks. A named code overrides `all`."""
    if both := set(release) & set(refuse):
        raise InputError(f"{both.pop()!r} cannot be both released and refused.")
    with ledger.transaction() as book:
        held = {code_of(statement): statement for statement in book.held()}
        if unknown := {*release, *refuse} - {ALL, *held}:
            raise InputError(f"No held answer has the code {unknown.pop()!r}; `review` lists them.")
        decided = 0
        for code, statement in held.items():
            name = code if code in (*release, *refuse) else ALL
            if name in (*release, *refuse):
                book.decide(statement, "released" if name in release else "declined", f"by {by}")
                decided += 1
    return decided
