"""A borrower blends the released models on its own rows.

Its outcomes decide only the `weights`. All else follows from those, once blurred, and from its
covariates, and so is no further look at the outcomes.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from trialweave_numerics import ensembles
from trialweave_numerics.distillation.local import held_out_effects
from trialweave_numerics.distillation.projection import TOLERANCE, Distiller
from trialweave_numerics.ensembles import Lending
from trialweave_numerics.learners.pilot import Pilot
from trialweave_numerics.samples import Sample
from trialweave_numerics.terms.library import library_of
from trialweave_protocol.operations.learn import MOST_REGIONS, MOST_TERMS, Borrow
from trialweave_protocol.policies import OVERALL_FIGURES
from trialweave_protocol.wire import Floats
from trialweave_site.cohort.cohort import Cohort
from trialweave_site.operations.allocation import allocation
from trialweave_site.operations.local_samples import can_learn, counted, residual_part, sample_of
from trialweave_site.unreleased import Deciding, Estimates, Fit, Means, SmallModel, Unreleased

Weigh = Callable[[Pilot, Any], Floats]  # from a pilot and any held-out effects


def borrow(request: Borrow, cohort: Cohort) -> Deciding:
    found = yield from allocation(library_of(request.axes), cohort)
    sample, seed = sample_of(cohort, found.chance), cohort.seed
    stacking, names = request.ensemble == "stacking", request.lending(cohort.trial)
    names = names[: cohort.room + OVERALL_FIGURES] if stacking else names
    lending, part = _lending(request, names, cohort), residual_part(cohort, sample)
    own_terms = len(request.models[cohort.trial].basis.terms)
    most = min(own_terms + min(cohort.room, len(cohort) // 8), MOST_TERMS)
    distiller = Distiller(request.axes, cohort.covariates, counted(cohort), most)
    contrast = sample.treatment - sample.propensity
    answer: dict[str, Unreleased] = {}

    if stacking:
        moving = _stacking_influence(contrast, lending.gaps, part)
        weights = _weights(request, sample, seed, moving, part, _mixture(lending, seed))
        shares = ensembles.as_shares((yield weights).values)
        move = (lending.gaps - lending.gaps.mean(axis=0)) @ shares
    else:
        one_tree = request.ensemble == "tan-tree"
        leaves = ensembles.leaf_shares(lending, sample.features(), distiller.rows, one_tree, seed)
        move = (leaves * lending.gaps).sum(axis=1)
        # With no move the figure is idle, and must be blurred all the same.
        felt = move if move.any() else np.full(len(move), lending.own_error**0.5)
        moving = contrast * felt / (sample.propensity * (1 - sample.propensity))
        moving = moving[:, None] / (len(sample) * ensembles.move_size(lending, felt))
        weights = _weights(request, sample, seed, moving, part, _trust(lending, leaves))
        trust = float((yield weights).values.clip(0, 1)[0])
        move, shares = trust * move, trust * leaves
        shares[:, 0] += 1 - trust
        regions = distiller.regions(shares[distiller.rows], MOST_REGIONS)
        inside = regions.evaluate(cohort.covariates)
        sizes = Fit(inside.mean(axis=0), np.zeros((inside.shape[1],) * 2), inside / len(inside))
        labels = [f"share of {name}" for name in names]
        answer["regions"] = SmallModel(regions, Estimates.linear(sizes, of_outcome=False))
        answer["shares"] = [Means(labels, shares, among=each > 0) for each in inside.T]

    # Distilling a smaller move would lose more than it gains.
    if np.mean(move**2) > TOLERANCE * lending.own_error:
        answer["blend"] = _blend(distiller, cohort, lending, move)
    return answer | {"weights": weights}


def _lending(request: Borrow, names: list[str], cohort: Cohort) -> Lending:
    with np.errstate(all="ignore"):
        effects = np.column_stack([request.models[n].effect(cohort.covariates) for n in names])
    effects = np.nan_to_num(effects).clip(-request.limit, request.limit)
    error = request.models[cohort.trial].effect_and_variance(cohort.covariates)[1].mean()
    return Lending(effects[:, 0], max(float(error), 1e-24), effects - effects[:, :1])


def _mixture(lending: Lending, seed: int) -> Weigh:
    return lambda pilot, held_out: ensembles.stacking_weights(lending, pilot, held_out, seed)


def _trust(lending: Lending, shares: Floats) -> Weigh:
    return lambda pilot, held_out: np.array([ensembles.trust(lending, shares, pilot, held_out)])


def _stacking_influence(contrast: Floats, gaps: Floats, part: float) -> Floats:
    """That of a ridge regression on the models, whose weights may stray by about their mean."""
    models = gaps - gaps.mean(axis=1, keepdims=True)
    models -= models.mean(axis=0)
    # Models that are all alike have idle weights, which must be blurred all the same.
    models[:, ~models.any(axis=0)] = 1e-3 * part
    design = contrast[:, None] * models
    ridge = np.eye(gaps.shape[1]) * (part / 2) ** 2 * gaps.shape[1] ** 2
    return design @ np.linalg.inv(design.T @ design + ridge)


def _weights(
    request: Borrow, sample: Sample, seed: int, moving: Floats, part: float, weigh: Weigh
) -> Estimates:
    # `auto` has little bias for Tan's ensembles to allow for, which saves fitting it again.
    checked = request.ensemble == "stacking" or request.learner != "auto"
    width = moving.shape[1]

    @lru_cache(maxsize=1)
    def values(shift: bytes) -> Floats:
        if not can_learn(sample):
            return np.full(width, 1 / width)
        shifted = replace(sample, outcome=sample.outcome + np.frombuffer(shift))
        data = shifted.treatment, shifted.outcome, shifted.propensity
        held_out = held_out_effects(shifted, request.learner, seed) if checked else None
        return weigh(Pilot.fitted(shifted.features(), *data, seed), held_out)

    def refit(shift: Floats) -> Fit:
        return Fit(values(shift.tobytes()), np.zeros((width, width)), moving)

    return Estimates(moving, refit, part, covariance_shifts=True)


def _blend(distiller: Distiller, cohort: Cohort, lending: Lending, move: Floats) -> SmallModel:
    """A person's part in it is what they would add, were they two deviations off it."""
    surface = lending.own + move
    basis = distiller.basis(surface[distiller.rows], lending.own_error / 2)
    design = basis.evaluate(cohort.covariates)
    moving = np.asarray(np.linalg.pinv(design).T, dtype=np.float64)
    residual = surface - design @ (values := surface @ moving)
    fit = Fit(values, np.zeros((len(values),) * 2), moving)
    missed = float(np.mean(residual**2))
    part = 2 * max(missed, TOLERANCE * lending.own_error) ** 0.5
    return SmallModel(basis, Estimates.linear(fit, part, False), missed)
