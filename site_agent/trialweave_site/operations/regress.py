"""Regressions, fitted alone or as a share of a pool's."""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from trialweave_numerics import regression
from trialweave_numerics.regression import NotEstimable, Quadratic, Regression
from trialweave_protocol.errors import Code, Refusal
from trialweave_protocol.operations.regress import Effects, Regress, Regressions, Score
from trialweave_protocol.operations.standing import Withheld
from trialweave_protocol.wire import Floats
from trialweave_site.cohort.cohort import Cohort
from trialweave_site.operations.context import Context, Summands
from trialweave_site.release.cells import participants, require_rows_for
from trialweave_site.release.steering import require_low_leverage
from trialweave_site.release.terms import withheld_terms


@dataclass(frozen=True)
class Models:
    overall: Regression
    moderated: Regression | None
    interactions: tuple[str, ...]
    unadjusted_for: tuple[str, ...]


def fit_models(context: Context) -> Models:
    cohort = context.cohort
    withheld = withheld_terms(cohort, context.policy)
    overall, moderated = _designs(cohort, withheld)
    plain = _fit(overall, context)
    if interactions := withheld.kept_interactions(cohort.rows):
        with suppress(Refusal):
            return Models(plain, _fit(moderated, context), interactions, withheld.main)
    return Models(plain, None, (), withheld.main)


def regress(request: Regress, context: Context) -> Regressions:
    cohort, models = context.cohort, context.remember(fit_models)
    moderated = None
    if models.moderated:
        with suppress(NotEstimable):
            moderated = _effects(models.moderated, models.interactions, request.robust)
    means = dict(zip(cohort.rows.terms, cohort.columns().mean(axis=0).tolist(), strict=True))
    return Regressions(
        participants=participants(cohort, context.policy),
        overall=_effects(models.overall, (), request.robust),
        moderated=moderated,
        means={term: means[term] for term in models.interactions if term in cohort.rows.covariates},
        unadjusted_for=models.unadjusted_for,
    )


def score(request: Score, context: Context) -> Summands:
    rows, cohort = request.rows, context.cohort
    if cohort.one_armed:
        cohort = Cohort.empty(rows)
    designs = _designs(cohort, context.anchor)
    interactions = context.anchor.kept_interactions(rows)
    totals = dict(zip(rows.terms, cohort.columns().sum(axis=0), strict=True))
    parts: list[ArrayLike] = [
        [len(cohort), cohort.treatment.sum(), len(cohort) > 0],
        [totals[term] for term in interactions],
        *(
            Quadratic.of(design, cohort.outcome, rows.binary).pack()
            for design in designs[: 1 + bool(interactions)]
        ),
    ]
    return Summands(np.concatenate(parts), columns=context.anchor.width(rows))


def _designs(cohort: Cohort, withheld: Withheld) -> tuple[Floats, Floats]:
    """Without and with interactions. Treatment comes first, and then its interactions."""
    terms, columns = cohort.rows.terms, cohort.columns()
    main = columns[:, [term not in withheld.main for term in terms]]
    moderating = columns[:, [terms.index(term) for term in withheld.kept_interactions(cohort.rows)]]
    treatment = cohort.treatment[:, None]
    return np.hstack([treatment, main]), np.hstack([treatment, treatment * moderating, main])


def _fit(design: Floats, context: Context) -> Regression:
    cohort, policy = context.cohort, context.policy
    require_rows_for(1 + design.shape[1], cohort, policy)
    try:
        fit = regression.regress(design, cohort.outcome, cohort.rows.binary)
    except NotEstimable as error:
        raise Refusal(
            Code.TOO_SMALL if policy.guarded else Code.NOT_ESTIMABLE, str(error)
        ) from None
    require_low_leverage(fit.leverage, policy)
    return fit


def _effects(fit: Regression, interactions: tuple[str, ...], robust: bool) -> Effects:
    block = slice(1, 2 + len(interactions))
    return Effects(
        terms=interactions,
        coefficients=fit.coefficients[block],
        covariance=fit.covariance(robust)[block, block],
    )
