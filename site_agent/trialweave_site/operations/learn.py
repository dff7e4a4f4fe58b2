"""Effect models: fitted on the trial's rows, and blended with other trials' models."""

from trialweave_numerics import ensembles
from trialweave_numerics.distillation import LocalFit, ModelLimits, fit_portable
from trialweave_protocol.errors import Code, Refusal
from trialweave_protocol.operations.learn import Borrow, BorrowedEffect, FitEffect, LocalEffect
from trialweave_site.operations.context import Context
from trialweave_site.release.cells import participants
from trialweave_site.release.policy import ROWS_PER_MODEL_TERM


def fit_effect(request: FitEffect, context: Context) -> LocalEffect:
    fit = context.remember(local_fit, request.learner)
    return LocalEffect(
        participants=participants(context.cohort, context.policy),
        learner=fit.learner,
        model=fit.model,
        average=fit.average_effect,
        variance=fit.average_effect_variance,
    )


def borrow(request: Borrow, context: Context) -> BorrowedEffect:
    borrowed = ensembles.borrow(
        context.cohort.sample(),
        context.remember(local_fit, request.learner).model,
        [other.model for other in context.received],
        request.ensemble,
        model_limits(context),
        context.seed("ensemble"),
    )
    return BorrowedEffect(
        model=borrowed.model,
        weights=borrowed.weights,
        regions=borrowed.regions,
        region_weights=borrowed.region_weights,
    )


def local_fit(context: Context, learner: str) -> LocalFit:
    sample = context.cohort.sample()
    return fit_portable(sample, learner, model_limits(context), context.seed("learner"))


def model_limits(context: Context) -> ModelLimits:
    most_terms = len(context.cohort) // ROWS_PER_MODEL_TERM
    if most_terms < 2:
        raise Refusal(Code.TOO_SMALL, f"a model needs {2 * ROWS_PER_MODEL_TERM} people")
    return ModelLimits(most_terms, context.policy.smallest_cell)
