"""Effect models: fitted on the trial's rows, and blended with other trials' models.

A learner sees only outcomes that the gate has shifted, so its choice of terms is no exact function
of them. The coefficients are then moved, to first order, to the shift that all estimates share.
"""

from collections.abc import Generator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from trialweave_numerics.derivations.appraise import linear_factors
from trialweave_numerics.distillation.factors import FEWEST, well_supported
from trialweave_numerics.distillation.local import EVERYONE, Fitted, influence, least_variance
from trialweave_numerics.distillation.projection import Distiller
from trialweave_numerics.interactions import Adjustment
from trialweave_numerics.learners.smoother import Smoother
from trialweave_numerics.likelihoods import independent_columns, pseudo_inverse
from trialweave_numerics.samples import Sample
from trialweave_numerics.terms.library import library_of
from trialweave_protocol.bases import Basis
from trialweave_protocol.operations.learn import MOST_TERMS, FitEffect, FitLines, FitPooled
from trialweave_protocol.wire import Floats
from trialweave_site.cohort.cohort import Cohort, SiteCohort
from trialweave_site.operations.allocation import allocation
from trialweave_site.operations.average import own_average
from trialweave_site.operations.borrow import borrow
from trialweave_site.operations.local_samples import can_learn, counted, residual_part, sample_of
from trialweave_site.unreleased import Deciding, Estimates, Fit, Shifted, SmallModel

__all__ = ["borrow", "fit_effect", "fit_lines", "fit_pooled"]

SEARCHED = 12  # the figures that a choice of terms is taken to be worth
# Beside its room, a model has the trial's overall row, less the average effect and its variance.
OVERALL_TERMS = 2
MISFIT_ROWS = 2000


def fit_effect(request: FitEffect, cohort: Cohort) -> Deciding:
    library = library_of(request.axes)
    found = yield from allocation(library, cohort)
    sample, most = sample_of(cohort, found.chance), _most_terms(cohort)
    part = residual_part(cohort, sample)
    search = yield Shifted(min(most, SEARCHED), part)
    # Several analyses of a plan may start from one learner.
    if (key := request.digest()) not in cohort.memory and can_learn(sample):
        fitted = Fitted.of(_shifted(sample, search), request.learner, cohort.seed)
        distiller = Distiller(request.axes, cohort.covariates, counted(cohort), most)
        cohort.memory[key] = _small_model(fitted, distiller, search, part)
    model = cohort.memory.get(key) or _constant(sample, part)
    return {"average": own_average(library, cohort, found), "model": model}


def fit_pooled(request: FitPooled, site: SiteCohort) -> Deciding:
    library, own = library_of(request.axes), site.trials[site.trial]
    found = yield from allocation(library, own)
    average = own_average(library, own, found)
    places, fit = site.places(site.trial), average.refit(np.zeros(len(own)))
    average = Estimates.linear(fit._replace(influence=_within(fit.influence, places, len(site))))
    if not request.indicator and places.start:
        return {"average": average}

    if (key := request.digest()) not in site.memory:
        site.memory[key] = yield from _pooled_fit(request, site)
    sample, fitted, search, part = site.memory[key]
    if fitted is None:
        return {"average": average, "model": _constant(sample, part)}
    people, places = (own, places) if request.indicator else (site, EVERYONE)
    distiller = Distiller(request.axes, people.covariates, counted(people), _most_terms(people))
    return {"average": average, "model": _small_model(fitted, distiller, search, part, places)}


def fit_lines(request: FitLines, cohort: Cohort) -> Deciding:
    library = library_of(request.axes)
    found = yield from allocation(library, cohort)
    sample, weights = sample_of(cohort, found.chance), counted(cohort)
    contrast, part = sample.treatment - sample.propensity, residual_part(cohort, sample)
    lines = [(), *((factor,) for factor in linear_factors(request.rows, request.axes))]
    every = Basis(terms=tuple(lines)).evaluate(cohort.covariates)
    usable = np.array([True, *(well_supported(column, weights) for column in every.T[1:])])
    usable[usable] = independent_columns(every[:, usable].T @ every[:, usable])
    kept = np.flatnonzero(usable)[: min(cohort.room, len(cohort) // 5) + OVERALL_TERMS]

    bends = Basis(terms=((), *library.bows)).evaluate(cohort.covariates)
    free = np.column_stack([found.chance, found.design[:, 1:]])
    adjustment = Adjustment.of(free, np.hstack([every[:, 1:], bends[:, 1:]]), cohort.cluster)
    columns = contrast[:, None] * every[:, kept]
    left = adjustment.left(columns)
    inverse = pseudo_inverse(columns.T @ left)
    moving = left @ inverse

    def refit(shift: Floats) -> Fit:
        values = (outcome := cohort.outcome + shift) @ moving
        residual = adjustment.left(outcome - columns @ values)
        parts = adjustment.cluster_scores(moving, residual, len(kept))
        # A sandwich is rough with few people or clusters, so it is drawn towards the model's.
        trust = len(parts) / (len(parts) + len(kept) ** 2 / 4 + len(kept))
        model = inverse * np.trace(pseudo_inverse(inverse) @ parts.T @ parts) / len(kept)
        least = inverse * least_variance(sample.treatment, outcome) * (contrast @ contrast)
        covariance = trust * parts.T @ parts + (1 - trust) * model
        return Fit(values, covariance if np.trace(covariance) > np.trace(least) else least, moving)

    misfit = 0.0
    if can_learn(sample):
        outcome = cohort.outcome + (yield Shifted(1, part))
        smoother = Smoother.fitted(sample.features(), contrast, outcome, cohort.seed)
        features = sample.features()[:MISFIT_ROWS]
        draws = smoother.error_root(features, np.zeros(len(features)))
        span = np.linalg.qr(every[:MISFIT_ROWS, kept]).Q
        misfit = float(np.square(draws - span @ (span.T @ draws)).sum()) / len(features)
    basis = Basis(terms=tuple(lines[place] for place in kept))
    slopes = Estimates(moving, refit, part, covariance_shifts=True)
    return {
        "average": own_average(library, cohort, found),
        "model": SmallModel(basis, slopes, misfit),
    }


def _pooled_fit(
    request: FitPooled, site: SiteCohort
) -> Generator[Any, Any, tuple[Sample, Fitted | None, Floats, float]]:
    chances = []
    for each in site.trials.values():
        chances.append((yield from allocation(library_of(request.axes), each)).chance)
    sample, count = sample_of(site, np.concatenate(chances)), len(chances)
    if request.indicator and count > 1:
        trial = np.repeat(np.arange(count), list(map(len, chances)))
        covariates = np.column_stack([sample.covariates, trial])
        sample = replace(sample, covariates=covariates, levels=[*sample.levels, count])
    part = residual_part(site, sample)
    search = yield Shifted(SEARCHED * (count if request.indicator else 1), part)
    learn = partial(Fitted.of, _shifted(sample, search), request.learner, site.seed)
    return sample, learn() if can_learn(sample) else None, search, part


def _most_terms(cohort: Cohort) -> int:
    """The number of people binds only where a policy sets no room."""
    return min(min(cohort.room, len(cohort) // 8) + OVERALL_TERMS, MOST_TERMS)


def _shifted(sample: Sample, shift: Floats) -> Sample:
    return replace(sample, outcome=sample.outcome + shift)


def _small_model(
    fitted: Fitted, distiller: Distiller, search: Floats, part: float, places: slice = EVERYONE
) -> SmallModel:
    model, sample = fitted.model(distiller, places), fitted.sample
    design = model.basis.evaluate(sample.covariates[places]) * fitted.pilot.contrast[places, None]
    root = model.covariance_root
    moving = _within(influence(design, root, fitted.noise), places, len(sample))
    fit = Fit(model.coefficients - search @ moving, root @ root.T, moving)
    coefficients = replace(Estimates.linear(fit, part), covariance_shifts=True)
    return SmallModel(model.basis, coefficients, model.approximation_variance)


def _constant(sample: Sample, part: float) -> SmallModel:
    """Blurred sizes can hide an arm that is all but empty. The answer then looks like any other."""
    contrast = sample.treatment - sample.propensity
    moving = (contrast - contrast.mean())[:, None] * 4 / len(sample) + 1 / len(sample)
    sizes = np.bincount(sample.treatment.astype(np.intp), minlength=2).clip(min=FEWEST)
    variance = np.full((1, 1), np.sum(1 / sizes) * (part / 2) ** 2)
    fit = Fit((sample.outcome - sample.outcome.mean()) @ moving, variance, moving)
    return SmallModel(Basis(terms=((),)), Estimates.linear(fit, part))


def _within(values: Floats, places: slice, people: int) -> Floats:
    """A row for each of the site's people, which is zero outside `places`."""
    padded = np.zeros((people, values.shape[1]))
    padded[places] = values
    return padded
