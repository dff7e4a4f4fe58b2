"""The hierarchical learner's fixed requests, which follow from the trials' descriptions alone."""

from itertools import takewhile
from typing import Any

from trialweave_numerics.derivations.average import outcome_part
from trialweave_numerics.derivations.describe import public_axes
from trialweave_numerics.derivations.learn import at_one_site
from trialweave_numerics.hierarchical.moderation import crossed_terms, tested_terms
from trialweave_numerics.terms.library import library_of
from trialweave_protocol.operations.learn import FitPooled
from trialweave_protocol.permits import Permit
from trialweave_protocol.policies import PEOPLE_PER_FIGURE
from trialweave_protocol.record import Record


def fit_own(record: Record, permit: Permit, step: int) -> dict[str, Any]:
    # A trial has room for this or for a model of the pooled rows, and not for both.
    if at_one_site(record, permit) and any(each.kind is FitPooled for each in record.permits):
        raise ValueError("one site holds all the trials")
    return {"axes": public_axes(record)}


def sum_moderation(record: Record, permit: Permit, step: int) -> dict[str, Any]:
    axes = public_axes(record)
    people = record.roster.people_in(permit)
    tested = tested_terms(library_of(axes), people, curves=bool(permit.rows.cluster))
    singles = sum(1 for _ in takewhile(lambda term: len(term) == 1, tested))
    room = people // PEOPLE_PER_FIGURE - 2 * len(tested)
    return {
        "axes": axes,
        "terms": crossed_terms(library_of(axes), tested),
        "tested": len(tested),
        "sized": 0 if permit.rows.scale.bounded else max(min(1 + singles, room), 0),
        "part": outcome_part(record, permit),
    }
