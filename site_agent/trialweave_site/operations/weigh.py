"""A trial's outcome models, and its rows weighted to a target."""

import numpy as np

from trialweave_numerics.arm_models import ArmModel, fit_arm
from trialweave_numerics.balancing import (
    NoOverlap,
    balanced_variance,
    effective_size,
    entropy_weights,
)
from trialweave_protocol.errors import Code, Refusal
from trialweave_protocol.operations.weigh import ArmModels, Contrast, FitArms, Weigh, Weighing
from trialweave_protocol.wire import Flags, Floats
from trialweave_site.operations.context import Context
from trialweave_site.release.bases import leverage
from trialweave_site.release.cells import cell_counts, division, participants
from trialweave_site.release.policy import MOST_LEVERAGE, ROWS_PER_COEFFICIENT
from trialweave_site.release.steering import require_spread_weights
from trialweave_site.release.terms import independent


def fit_arms(request: FitArms, context: Context) -> ArmModels:
    treated, control = context.remember(_arm_models, request.folds)
    return ArmModels(
        logistic=request.rows.binary,
        treated=treated.coefficients,
        control=control.coefficients,
        withheld=tuple(np.compress(~context.remember(_modelled), request.rows.terms)),
    )


def weigh(request: Weigh, context: Context) -> Weighing:
    cohort, policy = context.cohort, context.policy
    columns, outcome = cohort.columns(), cohort.outcome
    if request.target_means.shape != columns.shape[1:]:
        raise Refusal(Code.BAD_MESSAGE, "the target needs one mean per term")
    try:
        weights = entropy_weights(columns, request.target_means)
    except NoOverlap:
        raise Refusal(Code.NO_OVERLAP) from None
    require_spread_weights(weights, cohort, policy)
    arms = cohort.treated, ~cohort.treated
    modelled = context.remember(_modelled)

    def contrast(means: list[float], scores: Floats, weights: Floats, terms: Flags) -> Contrast:
        slopes = np.zeros(len(terms))
        variance, slopes[terms] = balanced_variance(scores, columns[:, terms], weights)
        return Contrast(treated=means[0], control=means[1], variance=variance, slopes=slopes)

    def ratio_contrast(weights: Floats, terms: Flags) -> Contrast:
        """Each arm is normalised by its own weight, so the outcome's zero does not matter."""
        means = [float(np.average(outcome[arm], weights=weights[arm])) for arm in arms]
        treated, control = (
            arm * (outcome - mean) / weights[arm].sum()
            for arm, mean in zip(arms, means, strict=True)
        )
        return contrast(means, treated - control, weights, terms)

    models = context.remember(_arm_models, request.folds)
    chances = cohort.probability, 1 - cohort.probability
    residuals = np.zeros((2, len(cohort)))
    for row, arm, model, chance in zip(residuals, arms, models, chances, strict=True):
        row[arm] = model.residuals / chance
    return Weighing(
        participants=participants(cohort, policy),
        unadjusted=ratio_contrast(np.full(len(cohort), 1 / len(cohort)), np.zeros_like(modelled)),
        weighted=ratio_contrast(weights, modelled),
        residual=contrast(
            list(residuals @ weights), residuals[0] - residuals[1], weights, modelled
        ),
        imputation_variance=sum(model.variance_of_mean(columns, weights) for model in models),
        effective_size=round(effective_size(weights)),
    )


def _arm_models(context: Context, folds: int) -> list[ArmModel]:
    cohort, modelled = context.cohort, context.remember(_modelled)
    columns, random = cohort.columns(), context.random("folds")
    return [
        fit_arm(columns[arm], cohort.outcome[arm], modelled, cohort.rows.binary, folds, random)
        for arm in (cohort.treated, ~cohort.treated)
    ]


def _modelled(context: Context) -> Flags:
    """The terms that the outcome models may have. The weights balance the others all the same."""
    cohort, policy = context.cohort, context.policy
    columns = dict(zip(cohort.rows.terms, cohort.columns().T, strict=True))
    arms = cohort.treated, ~cohort.treated
    margins = [[cohort.treated]]
    if cohort.rows.binary and policy.guarded:
        margins.append([cohort.outcome == 1])
    terms = [
        term
        for term, values in columns.items()
        if all(
            cell_counts(*margin, *division(values)).min() >= policy.smallest_cell
            for margin in margins
        )
    ]
    for arm in arms:
        terms = independent({term: columns[term][arm] for term in terms})
    if policy.guarded:
        del terms[min(arm.sum() for arm in arms) // ROWS_PER_COEFFICIENT - 1 :]
        while terms and any(
            _most_leverage([columns[term][arm] for term in terms]) > MOST_LEVERAGE for arm in arms
        ):
            terms.pop()
    return np.isin(cohort.rows.terms, terms)


def _most_leverage(columns: list[Floats]) -> float:
    standardised = [(values - values.mean()) / values.std() for values in columns]
    return float(leverage(np.column_stack(standardised)).max() + 1 / len(columns[0]))
