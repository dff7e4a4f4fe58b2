"""The outcome models behind a trial's part in transport, and the small one that may leave."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from trialweave_numerics.arm_models import ArmRegressions, arms, deal, fit_arms
from trialweave_numerics.horizons import horizon_values
from trialweave_numerics.regression import with_intercept
from trialweave_numerics.tall_matrices import highest_leverages, standardise
from trialweave_protocol.errors import Code, Refusal
from trialweave_protocol.features import Feature, Features
from trialweave_protocol.operations.weigh import ArmModels
from trialweave_protocol.wire import Flags, Floats, Integers
from trialweave_site.cohort.cohort import Cohort
from trialweave_site.operations.context import Context
from trialweave_site.release.blurring import blurred_outcome
from trialweave_site.release.cells import cell_counts, division, few_valued, outcome_division
from trialweave_site.release.coarsening import hiding_noise
from trialweave_site.release.policy import (
    MOST_LEVERAGE,
    ROWS_PER_COEFFICIENT,
    ROWS_PER_MODEL_TERM,
    Policy,
)
from trialweave_site.release.terms import independent

VALIDATION_FOLDS = 5
_NOISE = 0.7  # people
_FEWEST_UNITS = 2  # of an arm, so that every fold has some of both to learn from


@dataclass(frozen=True)
class OutcomeModels:
    """Predictions have a column per arm, and come from the models that did not see the row."""

    released: ArmModels
    best: Floats  # from models that stay at the site, however rich
    portable: Floats  # from the folds' models whose average is `released`
    regressions: ArmRegressions | None


def analysed(context: Context, restricted_mean: bool) -> Cohort:
    """The cohort with an outcome that can be averaged."""
    cohort, horizon = context.cohort, context.cohort.rows.model.horizon
    if min(len(np.unique(cohort.cluster[arm])) for arm in arms(cohort.treated)) < _FEWEST_UNITS:
        raise Refusal(Code.NOT_ESTIMABLE, "an arm has one randomised unit")
    if horizon is None:
        # The cell rules cover an outcome with two values.
        if division(cohort.outcome):
            return cohort
        random = context.random("rare outcomes")
        outcome = blurred_outcome(cohort.outcome, _groups(cohort), context.policy, random)
        return replace(cohort, outcome=outcome)
    columns, values, random = cohort.columns(), np.empty(len(cohort)), context.random("horizon")
    for arm in arms(cohort.treated):
        time, event = cohort.outcome[arm], cohort.event[arm]
        values[arm] = horizon_values(time, event, columns[arm], horizon, restricted_mean)
        if context.policy.guarded:
            # Exact means at two near horizons would count the events between them, or date one.
            person = values[arm].std() if restricted_mean else 1
            values[arm] += hiding_noise(person / len(time), random, _NOISE)
    return replace(cohort, outcome=values)


def _groups(cohort: Cohort) -> Iterator[Flags]:
    """Those whose plain means may leave: the arms, and each arm's part of each subgroup."""
    for arm in arms(cohort.treated):
        yield arm
        for name, levels in zip(cohort.rows.covariates, cohort.covariates.T, strict=True):
            if name in cohort.rows.moderators:
                yield from (arm & (levels == level) for level in np.unique(levels[arm]))


def outcome_models(
    context: Context, folds: int, learners: tuple[str, ...], restricted_mean: bool
) -> OutcomeModels:
    cohort, policy = context.remember(analysed, restricted_mean), context.policy
    used, columns = context.remember(terms_of_whole, restricted_mean), cohort.columns()
    if learners and policy.guarded:
        used = used & (np.cumsum(used) <= _most_terms(cohort, ROWS_PER_MODEL_TERM))
    fold = folds_of(cohort, folds, context)

    def released(coefficients: Floats, **fields: object) -> ArmModels:
        kept = np.concatenate([[True], used, np.ones(len(coefficients) - 1 - used.sum(), bool)])
        full = np.zeros((len(kept), 2))
        full[kept] = coefficients
        withheld = tuple(np.compress(~used, cohort.rows.terms))
        return ArmModels.model_validate(
            {"treated": full[:, 0], "control": full[:, 1], "withheld": withheld, **fields}
        )

    if not learners:
        fit = fit_arms(columns[:, used], cohort.outcome, cohort.treated, cohort.rows.binary, fold)
        models = released(fit.coefficients, logistic=cohort.rows.binary)
        return OutcomeModels(models, fit.held_out, fit.held_out, fit)

    from trialweave_numerics.super_learner.candidates import Library
    from trialweave_numerics.super_learner.copying import copy_surfaces
    from trialweave_numerics.super_learner.stacking import stack

    seed = context.seed("learners")
    library = Library(columns, cohort.treated, cohort.outcome, cohort.rows.binary, seed)
    validation = fold if folds > 1 else folds_of(cohort, VALIDATION_FOLDS, context)
    surfaces, shares = stack(library, learners, validation, cross_fitted=folds > 1)
    del library  # which holds several times as much as the columns
    spare = len(cohort) // ROWS_PER_MODEL_TERM - 2 * (1 + int(used.sum()))
    lines, k = columns if used.all() else columns[:, used], policy.smallest_cell
    copy = copy_surfaces(cohort.sample(), lines, ~few_valued(lines), surfaces, fold, spare, k)
    places = np.flatnonzero(used).tolist()
    listed = tuple(Feature("product", places[i], places[j]) for i, j in copy.products)
    # These means and spreads are the ones that the trial's summary releases.
    scales = np.where(used, columns.std(axis=0), 1)
    products = Features(centres=columns.mean(axis=0), scales=scales, listed=listed)
    models = released(
        copy.coefficients,
        logistic=False,
        products=products if listed else None,
        basis=copy.basis,
        shares=shares.round(2),
    )
    return OutcomeModels(models, surfaces[fold, np.arange(len(cohort))], copy.held_out, None)


def folds_of(cohort: Cohort, folds: int, context: Context) -> Integers:
    # Dealing by outcome too gives every fold its share of rare events.
    strata = 2 * cohort.treatment + cohort.event
    return deal(strata, cohort.cluster, folds, context.random("folds"))


def terms_of_whole(context: Context, restricted_mean: bool) -> Flags:
    return modelled_terms(context.remember(analysed, restricted_mean), context.policy)


def _most_terms(cohort: Cohort, rows_per_term: int) -> int:
    return max(int(cell_counts(cohort.treated).min()) // rows_per_term - 1, 0)


def modelled_terms(cohort: Cohort, policy: Policy) -> Flags:
    """The terms whose slopes may leave. The weights balance the others all the same."""
    columns = dict(zip(cohort.rows.terms, cohort.columns().T, strict=True))
    margins = [[cohort.treated]]
    if policy.guarded and (outcome := outcome_division(cohort)):
        # With no measurement in it, each arm's model would give its table of events.
        margins.append([cohort.treated, *outcome] if all_discrete(cohort) else outcome)
    terms = [
        term
        for term, values in columns.items()
        if not (groups := division(values))
        or all(cell_counts(*margin, *groups).min() >= policy.smallest_cell for margin in margins)
    ]
    members = list(map(np.flatnonzero, arms(cohort.treated)))
    for arm in members:
        terms = independent({term: columns[term][arm] for term in terms})
    if policy.guarded:
        del terms[_most_terms(cohort, ROWS_PER_COEFFICIENT) :]
        for arm in members:
            del terms[low_leverage_width([columns[term][arm] for term in terms]) :]
    return np.isin(cohort.rows.terms, terms)


def all_discrete(cohort: Cohort) -> bool:
    numbers = np.equal(cohort.rows.levels, 0)
    return bool(few_valued(cohort.covariates)[numbers].all())


def low_leverage_width(columns: Sequence[Floats]) -> int:
    """How many of the first columns keep everyone's leverage low, beside an intercept."""
    if not columns:
        return 0
    design = with_intercept(*columns)
    standardise(design[:, 1:])
    return int(np.count_nonzero(highest_leverages(design, MOST_LEVERAGE)[1:] <= MOST_LEVERAGE))
