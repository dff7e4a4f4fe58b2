"""How an analysis asks: `answers = yield from ask(requests)` takes one round."""

from collections.abc import Generator, Mapping
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar, cast

from trialweave_protocol.envelopes import read
from trialweave_protocol.errors import Code
from trialweave_protocol.messages import Statement
from trialweave_protocol.operations.base import Answer, Request

Outcome = TypeVar("Outcome")


class Ask(NamedTuple):
    trial: str
    request: Request[Any]


Steps = Generator[list[Ask], list[Statement], Outcome]


class Failure(Exception):
    """An analysis cannot give a result. The message says why, and what to try."""

    def __init__(self, message: str, left_out: Mapping[str, str] | None = None) -> None:
        super().__init__(message)
        self.left_out = dict(left_out or {})


@dataclass(frozen=True)
class Answers(Generic[Answer]):
    """By trial, in the order asked, whatever order they came in."""

    given: dict[str, Answer]
    refused: dict[str, Code]
    signed: dict[str, Statement]  # the given answers as they came, to relay to other sites

    @property
    def reasons(self) -> dict[str, str]:
        return {trial: code.meaning for trial, code in self.refused.items()}


def ask(requests: Mapping[str, Request[Answer]]) -> Steps[Answers[Answer]]:
    statements = (yield [Ask(*item) for item in requests.items()]) if requests else []
    answers = Answers[Answer]({}, {}, {})
    for (trial, request), statement in zip(requests.items(), statements, strict=True):
        if statement.refusal:
            answers.refused[trial] = statement.refusal
        else:
            answers.given[trial] = cast(Answer, read(request.answer, statement.answer))
            answers.signed[trial] = statement
    return answers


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
