"""Effect models: fitted on the trial's rows, and blended with other trials' models."""

from dataclasses import replace
from functools import partial

import numpy as np

from trialweave_numerics import ensembles
from trialweave_numerics.distillation.factors import ModelLimits
from trialweave_numerics.distillation.local import Fitted, LocalFit, fit_portable, held_out_effects
from trialweave_protocol.models import PortableModel
from trialweave_protocol.operations.learn import (
    Borrow,
    BorrowedEffect,
    FitEffect,
    FitPooled,
    LocalEffect,
)
from trialweave_site.operations.context import Context
from trialweave_site.release.cells import participants
from trialweave_site.release.coarsening import coarse_values
from trialweave_site.release.whole_site import SiteContext, TrialInSite, most_terms


def fit_effect(request: FitEffect, context: Context) -> LocalEffect:
    return _released(context.remember(local_fit, request.learner), context)


def fit_pooled(request: FitPooled, context: TrialInSite) -> LocalEffect:
    site, people = context.site, context.places
    fitted = site.remember(_pooled_fit, request.learner, request.indicator)
    if request.indicator:
        model = fitted.model(context.cohort.sample(), model_limits(context), people)
        model = _coarsened(model, context, f"pooled {request.learner}")
    else:
        model = site.remember(_pooled_model, request.learner)
    return _released(LocalFit(model, request.learner, *fitted.average(people)), context)


def borrow(request: Borrow, context: Context) -> BorrowedEffect:
    sample, limits, seed = context.cohort.sample(), model_limits(context), context.seed("ensemble")
    own = context.remember(local_fit, request.learner).model
    others = [other.model for other in context.received]
    held_out = partial(held_out_effects, sample, request.learner, context.seed("learner"))
    if request.ensemble == "stacking":
        borrowed = ensembles.stack(sample, own, others, held_out(), limits, seed)
    else:
        # `auto` has little bias to allow for, which saves fitting it again.
        checked = None if request.learner == "auto" else held_out()
        borrowed = ensembles.borrow(sample, own, others, request.ensemble, limits, seed, checked)
    return BorrowedEffect(
        model=borrowed.model,
        weights=borrowed.weights,
        regions=borrowed.regions,
        region_weights=borrowed.region_weights,
    )


def local_fit(context: Context, learner: str) -> LocalFit:
    sample = context.cohort.sample()
    fit = fit_portable(sample, learner, model_limits(context), context.seed("learner"))
    return replace(fit, model=_coarsened(fit.model, context, learner))


def model_limits(context: Context) -> ModelLimits:
    return ModelLimits(most_terms(context.cohort), context.policy.smallest_cell)


def _pooled_fit(site: SiteContext, learner: str, indicator: bool) -> Fitted:
    sample = replace(site.cohort.sample(), probability=site.probability)
    if indicator and site.trial.any():
        covariates = np.column_stack([sample.covariates, site.trial])
        levels = [*sample.levels, int(site.trial.max()) + 1]
        sample = replace(sample, covariates=covariates, levels=levels)
    return Fitted.of(sample, learner, site.seed("learner"))


def _pooled_model(site: SiteContext, learner: str) -> PortableModel:
    fitted = site.remember(_pooled_fit, learner, False)
    return _coarsened(fitted.model(fitted.sample, model_limits(site)), site, learner)


def _coarsened(model: PortableModel, context: Context, purpose: str) -> PortableModel:
    """A linear learner's exact coefficients on categories could be solved for their counts."""
    if not context.policy.guarded:
        return model
    root, random = model.covariance_root, context.random(f"coarsen {purpose}")
    values = coarse_values(model.coefficients, root @ root.T, len(context.cohort), random)
    return model.model_copy(update={"coefficients": values})


def _released(fit: LocalFit, context: Context) -> LocalEffect:
    return LocalEffect(
        participants=participants(context.cohort, context.policy),
        learner=fit.learner,
        model=fit.model,
        average=fit.average_effect,
        variance=fit.average_effect_variance,
    )
