"""An analysis is a generator: it yields a round's requests, and is sent their answers."""

from collections.abc import Generator, Mapping
from typing import Any, NamedTuple, TypeVar

from trialweave_protocol.messages import Statement, Trial
from trialweave_protocol.operations.base import Request
from trialweave_protocol.permits import Permit

Outcome = TypeVar("Outcome")


class Ask(NamedTuple):
    trial: Trial  # for a masked sum, the site alone
    request: Request[Any]
    permit: Permit


Steps = Generator[list[Ask], list[Statement], Outcome]


class Failure(Exception):
    """An analysis cannot give a result. The message says why, and what to try."""

    def __init__(self, message: str, left_out: Mapping[str, str] | None = None) -> None:
        super().__init__(message)
        self.left_out = dict(left_out or {})


def together(*parts: Steps[Any]) -> Steps[list[Any]]:
    """Advance several parts in the same rounds, and return each one's outcome."""
    outcomes: list[Any] = [None] * len(parts)
    replies: dict[int, Any] = dict.fromkeys(range(len(parts)))
    while True:
        asked = {}
        for index, reply in replies.items():
            try:
                asked[index] = parts[index].send(reply)
            except StopIteration as stop:
                outcomes[index] = stop.value
        if not asked:
            return outcomes
        statements = iter((yield [each for asks in asked.values() for each in asks]))
        replies = {index: [next(statements) for _ in asks] for index, asks in asked.items()}
