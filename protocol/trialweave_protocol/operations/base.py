"""What every operation has: a request, an answer, and a statement of what the answer discloses."""

from collections.abc import Sequence
from typing import Any, ClassVar, Generic, Self, TypeVar

from pydantic import Field, model_validator

from trialweave_protocol.bases import Basis
from trialweave_protocol.messages import Statement, Trial
from trialweave_protocol.variables import Rows
from trialweave_protocol.wire import Wire

MOST_TRIALS = 2000

Band = tuple[int, int]  # the lowest and highest count that it may stand for


class Participants(Wire):
    """The people behind an answer. `lost_*` were randomised but are not analysed."""

    n: int
    treated: int | None = None
    lost_treated: Band | None = None
    lost_control: Band | None = None
    altered: tuple[str, ...] = ()  # covariates whose rare or extreme values were replaced


Answer = TypeVar("Answer", bound=Wire)


class Request(Wire, Generic[Answer]):
    operation: ClassVar[str]
    answer: ClassVar[type[Wire]]
    discloses: ClassVar[str]  # for the steward, in plain words
    masked: ClassVar[bool] = False
    reads_outcome: ClassVar[bool] = True
    # Operations that release the same statistic share a family. A trial releases a family by one
    # route, in the clear or under one roster, in this plan and in all others.
    family: ClassVar[str | None] = None
    statistic: ClassVar[str | None] = None  # likewise, but only within one plan and set of rows

    rows: Rows

    def substance(self) -> str:
        """A digest of what is asked, whoever vouches for its parts. Secret noise is keyed by it."""
        vouching = {"contract", "request", "signature"}
        return self.digest(exclude={"anchor": True, "models": {"__all__": vouching}})

    def public_bases(self) -> Sequence[Basis]:
        """The bases in this request, whose knots an answer may repeat."""
        return ()


class RelayRequest(Request[Answer], Generic[Answer]):
    """A request that carries other trials' signed answers, which the gate verifies."""

    relays: ClassVar[type[Request[Any]]]

    models: tuple[Statement, ...] = Field(max_length=MOST_TRIALS)


class Share(Wire):
    """One member's part of a masked sum; by itself, uniform noise."""

    masked: str


class MaskedRequest(Request[Share]):
    answer = Share
    masked = True

    roster: tuple[Trial, ...] = Field(max_length=MOST_TRIALS)
    anchor: Statement  # the signed standing of the member whose share hides the others'

    @model_validator(mode="after")
    def _roster_is_a_set(self) -> Self:
        if len(set(self.roster)) < len(self.roster):
            raise ValueError("a roster names each member once")
        return self
