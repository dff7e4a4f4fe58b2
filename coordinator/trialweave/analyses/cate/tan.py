"""Tan's ensembles: local models first, then each borrower blends them over its own rows."""

import numpy as np

from trialweave.analyses.cate.descriptions import describe
from trialweave.analyses.cate.result import CateTrial, Region, Result
from trialweave.analyses.federation import Federation
from trialweave.analyses.results import (
    Estimate,
    alterations,
    difference_measure,
    grouped,
    nobody_left,
)
from trialweave.analyses.steps import Steps, ask
from trialweave_protocol.operations.learn import Borrow, BorrowedEffect, FitEffect, LocalEffect
from trialweave_protocol.plan.cate import Cate
from trialweave_protocol.variables import Rows


def aggregate(options: Cate, rows: Rows, federation: Federation) -> Steps[Result]:
    present, left_out = federation.taking_part(rows, options.trial_sites)
    local = yield from ask(dict.fromkeys(present, FitEffect(rows=rows, learner=options.learner)))
    fits, left_out = local.given, left_out | local.reasons
    if not fits:
        raise nobody_left(left_out)

    lenders = {
        name: [other for other in fits if other != name]
        for name in fits
        if len(fits) > 1 and options.borrowing_sites.includes(federation.trials[name].site)
    }
    blends = yield from ask(
        {
            name: Borrow(
                rows=rows,
                learner=options.learner,
                ensemble=options.aggregation,
                models=tuple(local.signed[other] for other in others),
            )
            for name, others in lenders.items()
        }
    )

    sizes = np.array([fit.participants.n for fit in fits.values()])
    shares = sizes / sizes.sum()
    overall = Estimate.of(
        shares @ [fit.average for fit in fits.values()],
        np.square(shares) @ [fit.variance for fit in fits.values()],
    )
    notes = [
        (name, f"Its own model stands, as it could not borrow ({why})")
        for name, why in blends.reasons.items()
    ]
    return Result(
        method=options.method,
        aggregation=options.aggregation,
        measure=difference_measure(rows),
        n=sizes.sum(),
        sites_used=federation.sites_of(fits),
        sites_left_out=left_out,
        warnings=grouped(notes) + alterations({name: f.participants for name, f in fits.items()}),
        estimates={"overall": overall},
        trials={
            name: _trial(fit, blends.given.get(name), [name, *lenders.get(name, [])], rows)
            for name, fit in fits.items()
        },
        models={name: blends.given.get(name, fit).model for name, fit in fits.items()},
        # Blends share their errors, so only the local models are independent enough to pool.
        new_setting=[fit.model for fit in fits.values()],
        new_setting_df=len(fits) - 2,
    )


def _trial(
    fit: LocalEffect, blend: BorrowedEffect | None, names: list[str], rows: Rows
) -> CateTrial:
    borrowed = regions = None
    if blend:
        borrowed = dict(zip(names, blend.weights.tolist(), strict=True))
        regions = [
            Region(people=describe(box, rows), weights=dict(zip(names, weights, strict=True)))
            for box, weights in zip(blend.regions.terms, blend.region_weights.tolist(), strict=True)
        ]
    return CateTrial.of(
        fit.participants,
        estimates={"overall": Estimate.of(fit.average, fit.variance)} if fit.variance else {},
        learner=fit.learner,
        borrowed=borrowed,
        regions=regions,
    )
