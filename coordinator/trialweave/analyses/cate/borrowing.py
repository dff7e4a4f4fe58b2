"""Tan's ensembles and stacking: local models first, then each borrower blends them on its rows."""

from typing import Any

import numpy as np

from trialweave.analyses.cate.descriptions import describe
from trialweave.analyses.cate.local_models import fit_locally
from trialweave.analyses.cate.result import Region, Result
from trialweave.analyses.federation import Federation
from trialweave.analyses.results import grouped
from trialweave.analyses.steps import Steps
from trialweave_numerics.derivations import derive
from trialweave_numerics.ensembles import as_shares
from trialweave_protocol.bases import Basis
from trialweave_protocol.cohorts import CohortDefinition
from trialweave_protocol.models import PortableModel
from trialweave_protocol.operations.learn import Borrow, BorrowedEffect
from trialweave_protocol.plan.cate import Cate


def aggregate(options: Cate, rows: CohortDefinition, federation: Federation) -> Steps[Result]:
    _, own = yield from fit_locally(options, federation)
    if len(own.models) < 2:
        return own
    blends = yield from federation.ask(Borrow)
    request = derive(federation, federation.permit(Borrow))
    trials, models = dict(own.trials), dict(own.models)
    for name, blend in blends.given.items():
        shares = _shares(blend, request.lending(name), rows)
        trials[name] = trials[name].model_copy(update=shares)
        if blend.blend:
            models[name] = _with_errors(blend.blend, models[name], shares["borrowed"][name])
    notes = [
        (name, f"Its own model stands, as it could not borrow ({why})")
        for name, why in blends.reasons.items()
    ]
    # Blends share their errors, so a new setting keeps to the local models, which do not.
    return own.but(warnings=grouped(notes) + own.warnings, trials=trials, models=models)


def _shares(blend: BorrowedEffect, names: list[str], rows: CohortDefinition) -> dict[str, Any]:
    if blend.regions is None:
        # A small trial has room for the weights of its first lenders only.
        weights = as_shares(blend.weights.values)
        weights = np.pad(weights, (0, len(names) - len(weights)))[None]
        boxes, sizes = Basis(terms=((),)).terms, np.ones(1)
    else:
        weights = np.array([as_shares(np.array([m or 0 for m in e.means])) for e in blend.shares])
        boxes, sizes = blend.regions.basis.terms, as_shares(blend.regions.coefficients)
    return {
        "borrowed": dict(zip(names, (sizes @ weights).tolist(), strict=True)),
        "regions": [
            Region(people=describe(box, rows), weights=dict(zip(names, each, strict=True)))
            for box, each in zip(boxes, weights.tolist(), strict=True)
        ],
    }


def _with_errors(blend: PortableModel, own: PortableModel, own_share: float) -> PortableModel:
    """Borrowing averages sampling error away, but not the smoothing bias that all models share.

    So even complete borrowing is credited with removing only half of the own model's error.
    """
    kept = 1 - (1 - own_share) ** 2 / 2
    terms = list(dict.fromkeys([*blend.basis.terms, *own.basis.terms]))
    of_blend, of_own = (
        np.eye(len(terms))[:, list(map(terms.index, model.basis.terms))] for model in (blend, own)
    )
    return PortableModel(
        basis=Basis(terms=tuple(terms)),
        coefficients=of_blend @ blend.coefficients,
        covariance_root=kept**0.5 * of_own @ own.covariance_root,
        approximation_variance=kept * own.approximation_variance + blend.approximation_variance,
    )
