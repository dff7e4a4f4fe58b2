"""Two-stage meta-analysis: a regression in each trial, then each coefficient pooled by itself."""

from collections.abc import Iterator, Mapping

import numpy as np

from trialweave.analyses.federation import Federation
from trialweave.analyses.meta.local_models import POOL, local_models
from trialweave.analyses.meta.pooling import PooledEstimate, pool_estimates
from trialweave.analyses.results import (
    AnalysisResult,
    Estimate,
    TrialResult,
    alterations,
    grouped,
    nobody_left,
)
from trialweave.analyses.steps import Steps
from trialweave_protocol.operations.regress import Effects, Regressions
from trialweave_protocol.plan import Plan
from trialweave_protocol.plan.meta import TwoStage
from trialweave_protocol.variables import Rows


class Result(AnalysisResult):
    estimates: Mapping[str, PooledEstimate]


def analyse(options: TwoStage, plan: Plan, federation: Federation) -> Steps[Result]:
    rows = options.rows(plan)
    local = yield from local_models(options, rows, federation)
    fits = local.fits
    if not fits:
        raise nobody_left(local.left_out)

    shifts = _shifts_to_pooled_means(rows, fits)
    own = {name: dict(_own_estimates(fit, rows, shifts)) for name, fit in fits.items()}
    estimates, notes = {}, []
    for key in [
        "overall",
        "treatment",
        *(f"treatment:{t}" for t in rows.terms_of(rows.moderators)),
    ]:
        trials = {name: each[key] for name, each in own.items() if key in each}
        notes += [
            (name, f"No estimate of {key} (withheld or not estimable) from")
            for name in own
            if name not in trials
        ]
        if trials:
            at = _centres(rows, shifts) if key == "treatment" else None
            estimates[key] = pool_estimates(trials, options.pooling, options.interval, at=at)
    for name, fit in fits.items():
        notes += [(name, f"Not adjusted for {term} at") for term in fit.unadjusted_for]

    return Result(
        method=options.method,
        measure="log-odds-ratio" if rows.binary else "mean-difference",
        n=sum(fit.participants.n for fit in fits.values()),
        sites_used=federation.sites_of([*(fits.keys() - {POOL}), *local.pooled]),
        sites_pooled=federation.sites_of(local.pooled),
        sites_left_out=local.left_out,
        warnings=grouped(notes) + alterations({name: f.participants for name, f in fits.items()}),
        estimates=estimates,
        trials={
            name: TrialResult.of(fit.participants, estimates=own[name])
            for name, fit in fits.items()
        },
    )


def _shifts_to_pooled_means(rows: Rows, fits: Mapping[str, Regressions]) -> dict[str, float]:
    """Centring is a linear map of the coefficients, so it needs no round of its own."""
    shifts = {}
    for name in rows.moderators:
        covariate = rows.covariates[name]
        having = [fit for fit in fits.values() if name in fit.means]
        if covariate.type == "number" and covariate.center is None and having:
            sizes = [fit.participants.n for fit in having]
            shifts[name] = float(np.average([fit.means[name] for fit in having], weights=sizes))
    return shifts


def _centres(rows: Rows, shifts: Mapping[str, float]) -> dict[str, float | str]:
    moderators = {name: rows.covariates[name] for name in rows.moderators}
    return {
        name: each.level_names[0]
        if each.levels
        else (each.center or 0) + shifts.get(name, 0) * each.scale
        for name, each in moderators.items()
    }


def _own_estimates(
    fit: Regressions, rows: Rows, shifts: Mapping[str, float]
) -> Iterator[tuple[str, Estimate]]:
    def contrast(
        key: str, effects: Effects, weights: list[float]
    ) -> Iterator[tuple[str, Estimate]]:
        width = 2 + len(rows.terms) - len(fit.unadjusted_for) + len(effects.terms)
        df = None if rows.binary else fit.participants.n - width
        if (variance := float(weights @ effects.covariance @ weights)) > 0:
            yield key, Estimate.of(float(weights @ effects.coefficients), variance, df)

    yield from contrast("overall", fit.overall, [1])
    effects = fit.moderated or fit.overall
    # Without one of the moderators, the treatment's coefficient is at another point altogether.
    if all(set(rows.terms_of([name])) & set(effects.terms) for name in rows.moderators):
        yield from contrast("treatment", effects, [1, *(shifts.get(t, 0) for t in effects.terms)])
    for term, unit in zip(effects.terms, np.eye(1 + len(effects.terms))[1:], strict=True):
        yield from contrast(f"treatment:{term}", effects, unit)
