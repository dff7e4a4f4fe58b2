"""What a steward approves: every kind of request that a plan may make."""

from typing import Any, Literal, Self

from pydantic import PositiveInt

from trialweave_protocol.operations.base import Request
from trialweave_protocol.variables import Rows
from trialweave_protocol.wire import Wire

PolicyName = Literal["open", "standard", "strict"]
SMALLEST_CELLS: dict[PolicyName, int] = {"open": 1, "standard": 5, "strict": 11}


def most_held_back(policy: PolicyName) -> int:
    """From its share of a pool, an anchor may keep up to 2k − 1 people of each arm."""
    return 0 if policy == "open" else 2 * (2 * SMALLEST_CELLS[policy] - 1)


class Sites(Wire):
    """Some of the federation's sites; by default all."""

    only: tuple[str, ...] | None = None
    without: tuple[str, ...] = ()

    def includes(self, site: str) -> bool:
        return site not in self.without and (self.only is None or site in self.only)


class Permit(Wire):
    analysis: str
    operation: str
    masked: bool
    rows: Rows
    sites: Sites  # whose people are read
    recipients: Sites = Sites(only=())  # who may use the answer, beside the coordinator
    calls: PositiveInt = 1  # per trial

    @classmethod
    def of(cls, request: type[Request[Any]], **fields: Any) -> Self:
        return cls(operation=request.operation, masked=request.masked, **fields)

    def concerns(self, site: str) -> bool:
        # A roster never shrinks, so a member with nobody in this analysis adds zeros to its sums.
        return self.masked or self.sites.includes(site)

    def allows(self, request: Request[Any], site: str) -> bool:
        return (
            self.concerns(site)
            and self.operation == request.operation
            and self.masked == request.masked
            and self.rows == request.rows
        )


class Contract(Wire):
    """A plan as sites see it. Approvals, requests and answers all name its digest."""

    format: Literal[1]
    title: str
    plan_hash: str
    policy: PolicyName  # the loosest that the plan accepts; a site's own may be tighter
    permits: tuple[Permit, ...]
    # For baseline tables and integrity checks. They read the rows of the permits above and are
    # too coarse to subtract, so they have no say in row sets, pools or whom an anchor holds back.
    checks: tuple[Permit, ...] = ()

    def permits_of(self, site: str) -> list[Permit]:
        return [permit for permit in self.permits if permit.concerns(site)]

    def checks_of(self, site: str) -> list[Permit]:
        return [permit for permit in self.checks if permit.concerns(site)]

    def calls_allowed(self, request: Request[Any], site: str) -> int:
        permits = self.permits + self.checks
        return sum(permit.calls for permit in permits if permit.allows(request, site))
