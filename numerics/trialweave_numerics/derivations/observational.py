"""The requests for each source's own models, and the sources that their answers describe."""

from typing import Any

import numpy as np

from trialweave_numerics.derivations.describe import public_axes
from trialweave_numerics.fusion.allowance import allowance_of
from trialweave_numerics.fusion.sources import Source, Sources
from trialweave_numerics.terms.library import library_of
from trialweave_numerics.terms.reference import reference_of
from trialweave_protocol.axes import Axis
from trialweave_protocol.operations.contrasts import Contrast
from trialweave_protocol.operations.describe import Describe
from trialweave_protocol.operations.observational import (
    MOST_HIDDEN_UNITS,
    FitObservational,
    ProposeModifiers,
)
from trialweave_protocol.permits import Permit
from trialweave_protocol.record import Record

LEAST_SHARE = 0.1  # of a level that is common at the other site


def fit_observational(record: Record, permit: Permit, step: int) -> dict[str, Any]:
    (overview,) = record.roster.answering(permit).values()
    sizes = overview.analysed()
    # The trials must have room for a weight in each head, and for the heads' intercepts.
    units = min(max(allowance_of(record).own.columns // 2 - 1, 1), MOST_HIDDEN_UNITS)
    return {
        "axes": public_axes(record, record.permit(Describe, permit.rows)),
        "sizes": overview.everyone(),
        "hidden_units": units if permit.settings["network"] else 0,
        "two_arms": min(sizes) >= record.roster.policy(permit).smallest_arm,
    }


def propose_modifiers(record: Record, permit: Permit, step: int) -> dict[str, Any]:
    return {"axes": public_axes(record, record.permit(Describe, permit.rows))}


def sources_of(record: Record) -> Sources:
    roster, fitting = record.roster, record.permit(FitObservational)
    pooling = record.permit(Contrast, masked=True)
    ((name, models),) = record.answers(FitObservational).items()
    there = public_axes(record, record.permit(Describe, fitting.rows))
    here = there  # where every trial is too small to describe its people
    if record.answers(Describe, described := record.permit(Describe, pooling.rows)):
        here = public_axes(record, described)
    filled = tuple(map(_filled, here, there))
    trials, observational = (
        Source(p.rows, axes, reference_of(library_of(like)), roster.answering(p), roster.policy(p))
        for p, axes, like in ((pooling, here, filled), (fitting, there, there))
    )
    effects = [each.effect for each in record.answers(ProposeModifiers).values()]
    proposed = [[term for term in each.basis.terms if term] for each in effects if each]
    return Sources(trials, observational, name, models, proposed)


def _filled(here: Axis, there: Axis) -> Axis:
    """Made-up people like the trials' also have what only the other site has, as its models do."""
    if not here.levels:
        return here if here.quantiles else there
    shares = np.maximum(here.shares, np.minimum(there.shares, LEAST_SHARE))
    return here.model_copy(update={"shares": tuple((shares / shares.sum()).round(4).tolist())})
