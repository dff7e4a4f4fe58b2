"""An analysis is a generator: it yields a round's requests, and is sent their answers."""

from collections.abc import Callable, Generator, Mapping
from typing import Any, NamedTuple, TypeVar, cast

from trialweave_protocol.messages import Statement, Trial
from trialweave_protocol.operations.base import Request
from trialweave_protocol.permits import Permit

Outcome = TypeVar("Outcome")
Other = TypeVar("Other")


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


def alongside(
    main: Steps[Outcome], side: Steps[Other], ready: Callable[[Permit], bool]
) -> Steps[tuple[Outcome, Other]]:
    """`side` joins the first round of `main` with a request that is `ready`, or else follows it."""

    def resumed(asks: list[Ask]) -> Steps[Outcome]:
        try:
            while True:
                asks = main.send((yield asks))
        except StopIteration as stop:
            return cast(Outcome, stop.value)

    try:
        asks = next(main)
        while not any(ready(each.permit) for each in asks):
            asks = main.send((yield asks))
    except StopIteration as stop:
        outcome = stop.value
    else:
        first, second = yield from together(resumed(asks), side)
        return first, second
    return outcome, (yield from side)
