"""How an analysis asks its trials: `answers = yield from federation.ask(Regress)` takes a round."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Generic, NamedTuple

import numpy as np

from trialweave.analyses.steps import Ask, Failure, Steps
from trialweave_numerics.derivations import derive
from trialweave_protocol.envelopes import read
from trialweave_protocol.errors import Code
from trialweave_protocol.messages import Statement, Trial
from trialweave_protocol.noise import SumRequest, own_noise, total_noise
from trialweave_protocol.operations.base import (
    Answer,
    FixedRequest,
    Request,
    SteeredRequest,
    Sum,
    TotalRequest,
)
from trialweave_protocol.permits import Permit
from trialweave_protocol.policies import POLICIES
from trialweave_protocol.record import FINAL_REFUSALS, Record
from trialweave_protocol.wire import Floats


@dataclass(frozen=True)
class Answers(Generic[Answer]):
    """By trial, in the roster's order, whatever order they came in."""

    given: dict[str, Answer]
    refused: dict[str, Code]

    @property
    def reasons(self) -> dict[str, str]:
        return {trial: code.meaning for trial, code in self.refused.items()}


class Summed(NamedTuple):
    values: Floats
    noise: Floats  # each figure's standard deviation; the figures' noises are independent


class Federation(Record):
    """The trials as one analysis sees them. A fixed request is derived, so it is never written."""

    def ask(
        self, kind: type[FixedRequest[Answer]], permit: Permit | None = None, step: int = 0
    ) -> Steps[Answers[Answer]]:
        """Of every trial that may answer in the clear."""
        permit = permit or self.permit(kind, masked=False)
        request = derive(self, permit, step)
        requests = dict.fromkeys(self.roster.answering(permit), request)
        statements = yield from self._in_the_clear(permit, requests)
        refused = {name: each.refusal for name, each in statements.items() if each.refusal}
        return Answers(self.answers(kind, permit, step), refused)

    def add_up(
        self, kind: type[TotalRequest], permit: Permit | None = None, step: int = 0
    ) -> Steps[Summed]:
        """A fixed sum over all trials, masked."""
        permit = permit or self.permit(kind, masked=True)
        return (yield from self._masked(permit, derive(self, permit, step)))

    def steer(self, request: SteeredRequest) -> Steps[Summed]:
        """A steered sum over all trials, masked."""
        return (yield from self._masked(self._permit_for(request), request))

    def steer_each(self, requests: Mapping[str, SteeredRequest]) -> Steps[dict[str, Summed]]:
        """Steered sums in the clear, by trial. One that refuses is left out."""
        if not requests:
            return {}
        permit = self._permit_for(next(iter(requests.values())))
        statements = yield from self._in_the_clear(permit, requests)
        return {
            name: Summed(
                np.array(read(Sum, each.answer).values),
                own_noise(requests[name], POLICIES[self.roster.standings[name].policy]),
            )
            for name, each in statements.items()
            if not each.refusal
        }

    def _permit_for(self, request: SteeredRequest) -> Permit:
        for permit in self.permits:
            if permit.allows(request):
                return permit
        raise RuntimeError(f"{self.analysis} declared no permit for this {request.operation}")

    def _in_the_clear(
        self, permit: Permit, requests: Mapping[str, Request[Answer]]
    ) -> Steps[dict[str, Statement]]:
        asks = [Ask(self.roster.trials[name], each, permit) for name, each in requests.items()]
        statements = dict(zip(requests, (yield asks) if asks else [], strict=True))
        for name, each in statements.items():
            if each.refusal and each.refusal not in FINAL_REFUSALS:
                raise Failure(f"{name} did not answer: {each.refusal.meaning}.")
        self.add(statements.values())
        return statements

    def _masked(self, permit: Permit, request: SumRequest) -> Steps[Summed]:
        """Without every site's share there is no total."""
        statements = yield [
            Ask(Trial(site=s), request, permit) for s in self.roster.holders(permit)
        ]
        for each in statements:
            if each.refusal == Code.TOO_SMALL:
                raise Failure(
                    "All the trials together have too few people for so many terms to be released "
                    "safely. Use a wider cohort or fewer variables."
                )
            if each.refusal:
                raise Failure(
                    f"A total over the trials lacks {each.trial}'s part: {each.refusal.meaning}."
                )
        self.add(statements)
        return Summed(self.total(permit, request.step), total_noise(request, permit, self.roster))
