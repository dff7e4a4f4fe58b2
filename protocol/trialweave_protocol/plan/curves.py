"""The option that says where survival curves are given, and their permit."""

from typing import Annotated, Any

from pydantic import Field, PositiveFloat

from trialweave_protocol.cohorts import CohortDefinition
from trialweave_protocol.operations.curves import LifeTableTotal
from trialweave_protocol.permits import Permit
from trialweave_protocol.sections import OneOrMore

MOST_TIMES = 100

Times = Annotated[
    OneOrMore[PositiveFloat] | None,
    Field(
        max_length=MOST_TIMES,
        description="Where survival curves are given: by default at round times, and with [] not.",
    ),
]


def curve_permits(
    kind: type[LifeTableTotal],
    times: tuple[float, ...] | None,
    rows: CohortDefinition,
    settings: dict[str, Any],
    **scope: Any,
) -> list[Permit]:
    if times and not rows.kind.has_follow_up:
        raise ValueError('times need an outcome of type = "survival"')
    if times == () or not rows.kind.has_follow_up:
        return []
    settings = settings | {"chosen": sorted(set(times or ()))}
    return [Permit.of(kind, masked=True, rows=rows, settings=settings, **scope)]
