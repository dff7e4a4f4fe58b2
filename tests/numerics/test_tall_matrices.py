"""The quick ways with many rows and columns give what the plain formulas give."""

import numpy as np
import pytest

from trialweave_numerics import balancing
from trialweave_numerics.regression import with_intercept
from trialweave_numerics.super_learner.sparse_ridge import fit_surfaces
from trialweave_numerics.tall_matrices import signed_products
from trialweave_numerics.terms.library import BasisEvaluator
from trialweave_numerics.terms.screening import screen_roles
from trialweave_protocol.bases import Ramp


def test_signed_products_span_several_blocks():
    random = np.random.default_rng(0)
    columns, weights = random.normal(size=(5000, 7)), random.integers(-2, 3, 5000) / 3
    assert signed_products(columns, weights) == pytest.approx((columns.T * weights) @ columns)


@pytest.mark.parametrize("shift", [0.02, 0.2, 0.35])
def test_many_columns_are_balanced_exactly(shift):
    gaps = np.random.default_rng(1).exponential(size=(4000, 60)) - 1 - shift * np.sin(range(60))
    weights = balancing.normalised(gaps @ balancing.tilt(gaps, np.zeros(60)))[1]
    assert np.abs(weights @ gaps).max() < 1e-10
    # Of all weights that balance, the nearest to equal have a logarithm linear in the columns.
    assert np.linalg.lstsq(with_intercept(gaps), np.log(weights))[1] < 1e-12


def test_a_group_may_serve_the_baseline_the_effect_or_both():
    random = np.random.default_rng(3)
    lines, treated = random.normal(size=(5000, 3)), random.random(5000) < 0.3
    first, second, third = np.hsplit(random.normal(size=(5000, 6)), 3)
    control = 1 + lines[:, 0] + first @ [1, 2] + second @ [1, -1]
    effect = 2 - lines[:, 1] + second @ [3, 1] + third @ [2, 2]
    truth = control[:, None] + np.outer(effect, [0.7, -0.3])
    training = np.arange(5000) % 5 > 0
    truth += np.outer(effect, [0.3 - treated[training].mean()] * 2)
    main, moderating = {("a",): first, ("b",): second}, {("c",): third, ("b",): second}
    outcome = np.where(training, np.where(treated, *truth.T), 100)
    found = fit_surfaces(lines, main, moderating, treated, outcome, training)
    assert found == pytest.approx(truth, abs=1e-3)


def test_a_screen_gives_each_terms_score_with_its_sandwich_variance():
    random = np.random.default_rng(4)
    covariates = random.normal(size=(3000, 2))
    terms = [(Ramp(covariate=0, low=cut, high=cut + 1),) for cut in np.linspace(-2, 1.5, 40)]
    heights, residual = (
        BasisEvaluator(covariates),
        random.normal(size=3000) * (1 + covariates[:, 0] ** 2),
    )
    multipliers = np.ones(3000), (random.random(3000) < 0.3) - 0.3
    found = screen_roles(heights, terms, [(each, residual) for each in multipliers], 0)
    for multiplier, (scores, information, *_) in zip(multipliers, found, strict=True):
        design = heights.design(terms)
        design = (design - np.average(design, 0, multiplier**2)) * multiplier[:, None]
        lengths = np.square(design).sum(axis=0)
        slopes = residual @ design / lengths
        sandwich = np.square(design * (residual[:, None] - design * slopes)).sum(axis=0)
        variances = np.maximum(sandwich, lengths * np.mean(residual**2)) / lengths**2
        assert scores / information == pytest.approx(slopes)
        assert 1 / information == pytest.approx(variances)
