"""What the trials' learners are told: the public axes, and any models that they may borrow."""

from typing import Any

from trialweave_numerics.derivations.average import outcome_part
from trialweave_numerics.derivations.describe import public_axes
from trialweave_protocol.models import PortableModel
from trialweave_protocol.operations.learn import MOST_TERMS, FitEffect
from trialweave_protocol.permits import Permit
from trialweave_protocol.record import Record

LARGEST_EFFECT = 100  # in parts


def fit_effect(record: Record, permit: Permit, step: int) -> dict[str, Any]:
    return {"axes": public_axes(record)}


fit_lines = fit_effect


def fit_pooled(record: Record, permit: Permit, step: int) -> dict[str, Any]:
    if not at_one_site(record, permit):
        raise ValueError("the trials are at several sites")
    return fit_effect(record, permit, step)


def borrow(record: Record, permit: Permit, step: int) -> dict[str, Any]:
    part = outcome_part(record, record.permit(FitEffect))
    limit = min(permit.rows.scale.bound, LARGEST_EFFECT * part)
    return {"axes": public_axes(record), "models": local_models(record), "limit": limit}


def at_one_site(record: Record, permit: Permit) -> bool:
    return len(record.roster.sites_of(record.roster.overviews(permit.rows, permit.sites))) == 1


def local_models(record: Record) -> dict[str, PortableModel]:
    """The trials' own, the largest trial's first. One that is not on public terms is left out."""
    permit, axes = record.permit(FitEffect), public_axes(record)
    overviews, fits = record.roster.answering(permit), record.answers(FitEffect)

    def public(model: PortableModel) -> bool:
        terms = model.basis.terms
        named = all(
            factor.covariate < len(axes) and axes[factor.covariate].names(factor)
            for term in terms
            for factor in term
        )
        return named and len(terms) <= MOST_TERMS and model.basis.log_odds is None

    ordered = sorted(fits, key=lambda name: -sum(overviews[name].people))
    return {name: fits[name].model for name in ordered if public(fits[name].model)}
