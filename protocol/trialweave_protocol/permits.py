"""What a steward approves: every kind of request that a plan may make."""

import hashlib
import json
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any, Literal, Self

from pydantic import JsonValue, PositiveInt
from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python

from trialweave_protocol.cohorts import CohortDefinition
from trialweave_protocol.operations import requests
from trialweave_protocol.operations.base import FixedRequest, Request, SteeredRequest
from trialweave_protocol.policies import PolicyName
from trialweave_protocol.wire import Wire


class Sites(Wire):
    """Some of the federation's sites; by default all."""

    only: tuple[str, ...] | None = None
    without: tuple[str, ...] = ()

    def includes(self, site: str) -> bool:
        return site not in self.without and (self.only is None or site in self.only)

    def __or__(self, other: "Sites") -> "Sites":
        if self.only is not None and other.only is not None:
            named = [site for each in (self, other) for site in each.only or ()]
            kept = (site for site in named if self.includes(site) or other.includes(site))
            return Sites(only=tuple(dict.fromkeys(kept)))
        named = [*self.without, *other.without]
        gone = (site for site in named if not (self.includes(site) or other.includes(site)))
        return Sites(without=tuple(dict.fromkeys(gone)))


class Permit(Wire):
    analysis: str
    operation: str
    masked: bool
    rows: CohortDefinition
    sites: Sites  # whose people are read
    recipients: Sites = Sites(only=())  # who may see the answer, beside the coordinator
    calls: PositiveInt = 1  # per trial
    settings: dict[str, JsonValue] = {}  # the fields of a fixed request that the plan sets
    small_trials: bool = True  # whether they add to a masked sum

    @classmethod
    def of(
        cls,
        request: type[Request[Any]],
        *,
        masked: bool = False,
        settings: dict[str, Any] | None = None,
        **fields: Any,
    ) -> Self:
        given = to_jsonable_python(settings or {})
        return cls(operation=request.operation, masked=masked, settings=given, **fields)

    @property
    def kind(self) -> type[Request[Any]]:
        return requests()[self.operation]

    @cached_property
    def key(self) -> str:
        """Names what is asked, which two analyses may both ask."""
        fields = self.kind.model_fields
        given = {k: v for k, v in self.settings.items() if v != _default(fields[k])}
        asked = self.operation, self.masked, self.rows.digest(), json.dumps(given, sort_keys=True)
        return hashlib.sha256(repr(asked).encode()).hexdigest()[:32]

    @property
    def steered(self) -> bool:
        return issubclass(self.kind, SteeredRequest)

    @property
    def follows(self) -> tuple[str, ...]:
        return self.kind.follows if issubclass(self.kind, FixedRequest) else ()

    @property
    def opens(self) -> bool:
        """Whether it follows from the plan alone, so that its answer comes with the standing."""
        return issubclass(self.kind, FixedRequest) and not (self.kind.derived or self.masked)

    def request(self, step: int = 0, **derived: Any) -> Request[Any]:
        fields = {"rows": self.rows, "masked": self.masked, "step": step}
        return self.kind.model_validate(fields | self.settings | derived)

    def allows(self, request: Request[Any]) -> bool:
        """All but a fixed request's derived fields, which only evidence can settle."""
        asked = request.operation, request.masked, request.rows.digest()
        if asked != (self.operation, self.masked, self.rows.digest()) or request.step >= self.calls:
            return False
        if not isinstance(request, FixedRequest):
            return isinstance(request, SteeredRequest)
        if request.digest() in self._allowed:
            return True
        derived = {name: getattr(request, name) for name in request.derived}
        planned = self.request(request.step, **derived)
        # Not by iterating over the request, in which another thread may be caching its digest.
        planned_fields = type(request).model_fields.keys() - {"rows", *derived}
        if any(getattr(request, name) != getattr(planned, name) for name in planned_fields):
            return False
        self._allowed.add(request.digest())
        return True

    @cached_property
    def _allowed(self) -> set[str]:
        """A site's trials all get the same request."""
        return set()


def _default(field: FieldInfo) -> Any:
    return ... if field.is_required() else to_jsonable_python(field.default)


def with_recipients(permits: Sequence[Permit]) -> list[Permit]:
    """An analysis's permits, each with the sites that see its answers to check a later request."""
    named = []
    for permit in permits:
        recipients = Sites(only=())
        for later in permits:
            if permit.operation in later.follows:
                recipients |= later.sites
        named.append(permit.model_copy(update={"recipients": recipients}))
    return named


class Contract(Wire):
    """A plan as sites see it. Approvals, requests and answers all name its digest."""

    format: Literal[1, 2]  # one of format 1 can be read, but no site answers it
    title: str
    plan_hash: str
    policy: PolicyName  # the loosest that the plan accepts; a site's own may be tighter
    permits: tuple[Permit, ...]
    checks: tuple[Permit, ...] = ()  # for baseline tables and integrity checks
    options: dict[str, str] = {}  # a digest of each analysis's

    @cached_property
    def terms(self) -> dict[str, str]:
        """For each analysis, a digest of all that it may ask, whatever it or its plan is called."""
        terms = {}
        for name in dict.fromkeys(permit.analysis for permit in self.permits):
            permits = [each.digest(exclude={"analysis"}) for each in self.permits_in(name)]
            asked = repr((self.policy, self.options.get(name), permits))
            terms[name] = hashlib.sha256(asked.encode()).hexdigest()[:32]
        return terms

    def sites_in(self, analysis: str, members: Collection[str]) -> list[str]:
        named = {permit.sites for permit in self.permits_in(analysis)}
        return sorted({site for each in named for site in filter(each.includes, members)})

    def permits_of(self, site: str) -> list[Permit]:
        return [each for each in self.permits + self.checks if each.sites.includes(site)]

    def permits_in(self, analysis: str) -> list[Permit]:
        return [each for each in self.permits + self.checks if each.analysis == analysis]
