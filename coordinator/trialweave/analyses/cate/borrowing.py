"""Tan's ensembles and stacking: local models first, then each borrower blends them on its rows."""

from trialweave.analyses.cate.descriptions import describe
from trialweave.analyses.cate.local_models import fit_locally
from trialweave.analyses.cate.result import CateTrial, Region, Result
from trialweave.analyses.federation import Federation
from trialweave.analyses.results import grouped
from trialweave.analyses.steps import Steps, ask
from trialweave_protocol.operations.learn import Borrow, BorrowedEffect
from trialweave_protocol.plan.cate import Cate
from trialweave_protocol.variables import Rows


def aggregate(options: Cate, rows: Rows, federation: Federation) -> Steps[Result]:
    own, signed = yield from fit_locally(options, rows, federation)
    lenders = {
        name: [other for other in signed if other != name]
        for name in signed
        if len(signed) > 1 and options.borrowing_sites.includes(federation.trials[name].site)
    }
    blends = yield from ask(
        {
            name: Borrow(
                rows=rows,
                learner=options.learner,
                ensemble=options.aggregation,
                models=tuple(signed[other] for other in others),
            )
            for name, others in lenders.items()
        }
    )
    notes = [
        (name, f"Its own model stands, as it could not borrow ({why})")
        for name, why in blends.reasons.items()
    ]
    trials = {
        name: _with_shares(own.trials[name], blend, [name, *lenders[name]], rows)
        for name, blend in blends.given.items()
    }
    # Blends share their errors, so a new setting keeps to the local models, which do not.
    return own.but(
        warnings=grouped(notes) + own.warnings,
        trials={**own.trials, **trials},
        models=own.models | {name: blend.model for name, blend in blends.given.items()},
    )


def _with_shares(
    trial: CateTrial, blend: BorrowedEffect, names: list[str], rows: Rows
) -> CateTrial:
    regions = [
        Region(people=describe(box, rows), weights=dict(zip(names, weights, strict=True)))
        for box, weights in zip(blend.regions.terms, blend.region_weights.tolist(), strict=True)
    ]
    borrowed = dict(zip(names, blend.weights.tolist(), strict=True))
    return trial.model_copy(update={"borrowed": borrowed, "regions": regions})
