"""Answers that wait for the steward, where site.toml asks for review."""

from collections.abc import Sequence

from trialweave_protocol.errors import InputError
from trialweave_protocol.messages import Statement, fingerprint
from trialweave_site.release.ledger_file import Ledger

ALL = "all"


def code_of(statement: Statement) -> str:
    return fingerprint(statement.to_bytes())[:8]


def decide(ledger: Ledger, release: Sequence[str], refuse: Sequence[str], by: str) -> int:
    """A released answer leaves when the coordinator next asks. A named code overrides `all`."""
    if both := set(release) & set(refuse):
        raise InputError(f"{both.pop()!r} cannot be both released and refused.")
    with ledger.transaction() as transaction:
        held = {code_of(statement): statement for statement in transaction.held()}
        if unknown := {*release, *refuse} - {ALL, *held}:
            raise InputError(f"No held answer has the code {unknown.pop()!r}; `review` lists them.")
        decided = 0
        for code, statement in held.items():
            name = code if code in (*release, *refuse) else ALL
            if name in (*release, *refuse):
                transaction.decide(
                    statement, "released" if name in release else "declined", f"by {by}"
                )
                decided += 1
    return decided


def undo_refusals(ledger: Ledger, codes: Sequence[str], by: str) -> int:
    """The answers are held again, so that releasing one is still a decision of its own."""
    with ledger.transaction() as transaction:
        refused = {code_of(statement): statement for statement in transaction.held("declined")}
        if unknown := set(codes) - {ALL, *refused}:
            raise InputError(
                f"No refused answer has the code {unknown.pop()!r}; `review` lists them."
            )
        chosen = [each for code, each in refused.items() if code in codes or ALL in codes]
        for statement in chosen:
            transaction.decide(statement, "held", f"refusal undone by {by}")
    return len(chosen)
