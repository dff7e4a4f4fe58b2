"""The signed answers of one analysis so far: all that a fixed request may follow from."""

from collections.abc import Hashable, Iterable
from typing import Any, cast

from pydantic_core import to_jsonable_python

from trialweave_protocol.cohorts import CohortDefinition
from trialweave_protocol.envelopes import read, read_repeated
from trialweave_protocol.errors import Code, Refusal
from trialweave_protocol.masks import total
from trialweave_protocol.messages import Enclosures, Statement, Trial, enclosed, statements_in
from trialweave_protocol.operations.base import Answer, Request, Sum
from trialweave_protocol.permits import Permit
from trialweave_protocol.roster import Roster
from trialweave_protocol.wire import Floats

# A coordinator can get any other refusal at will, and so could leave out whom it liked.
FINAL_REFUSALS = {Code.DECLINED, Code.TOO_SMALL, Code.NOT_ESTIMABLE, Code.SITE_FAULT}

_Place = tuple[str, int]  # a permit's key, and a step


class Record:
    """Reading an answer that some trial or site has not signed raises `Refusal`."""

    def __init__(self, roster: Roster, analysis: str, statements: Iterable[Statement] = ()) -> None:
        self.roster, self.analysis = roster, analysis
        self.permits = roster.contract.permits_in(analysis)
        self.memory: dict[Hashable, Any] = {}  # for what is worked out from the answers
        # Once a place's statements are enclosed, only that text is kept, since they can be large.
        self._signed: dict[_Place, dict[Trial, Statement]] = {}
        self._enclosed: dict[_Place, Enclosures] = {}
        self.add(statements)

    def add(self, statements: Iterable[Statement]) -> None:
        for each in statements:
            place = each.permit, each.step
            self._signed[place] = self._at(place)
            self._signed[place][each.trial] = each
            self._enclosed.pop(place, None)

    def permit(
        self,
        kind: type[Request[Any]],
        rows: CohortDefinition | None = None,
        masked: bool | None = None,
        **settings: Any,
    ) -> Permit:
        """The analysis's first permit for an operation that has whatever else is given."""
        wanted = to_jsonable_python(settings).items()
        for permit in self.permits:
            fits = rows in (None, permit.rows) and masked in (None, permit.masked)
            if permit.operation == kind.operation and fits and wanted <= permit.settings.items():
                return permit
        raise RuntimeError(f"{self.analysis} declared no such permit for {kind.operation}")

    def has(self, permit: Permit, step: int = 0) -> bool:
        return (permit.key, step) in self._signed

    def answers(
        self, kind: type[Request[Answer]], permit: Permit | None = None, step: int = 0
    ) -> dict[str, Answer]:
        """In the clear, by trial."""
        permit = permit or self.permit(kind, masked=False)
        if (key := ("answers", permit.key, permit.sites, step)) not in self.memory:
            names = self.roster.answering(permit)
            statements = self._of(permit, step, [self.roster.trials[name] for name in names])
            self.memory[key] = {
                name: read_repeated(kind.answer, each.answer)
                for name, each in zip(names, statements, strict=True)
                if not each.refusal
            }
        return cast(dict[str, Answer], self.memory[key])

    def total(self, permit: Permit, step: int = 0) -> Floats:
        """Of a masked sum."""
        if (key := ("total", permit.key, permit.sites, step)) not in self.memory:
            shares = self._of(permit, step, [Trial(site=s) for s in self.roster.holders(permit)])
            self.memory[key] = total([read(Sum, each.answer).masked for each in shares])
        return cast(Floats, self.memory[key])

    def evidence(self, permit: Permit) -> Enclosures:
        """All that a site needs to work out this permit's next request."""
        keys = {each.key for each in self.permits if each.operation in permit.follows}
        evidence: Enclosures = {}
        for place in sorted(place for place in self._signed if place[0] in keys):
            if place not in self._enclosed:
                self._enclosed[place] = enclosed(self._signed[place].values())
                self._signed[place] = {}
            evidence |= self._enclosed[place]
        return evidence

    def _at(self, place: _Place) -> dict[Trial, Statement]:
        texts = self._enclosed.get(place, {}).values()
        return self._signed.get(place) or {s.trial: s for t in texts for s in statements_in(t)}

    def _of(self, permit: Permit, step: int, trials: list[Trial]) -> list[Statement]:
        signed = self._at((permit.key, step))
        for trial in trials:
            if trial not in signed or signed[trial].refusal not in (None, *FINAL_REFUSALS):
                raise Refusal(Code.NOT_PERMITTED, f"{trial} has not answered {permit.operation}")
        return [signed[trial] for trial in trials]
