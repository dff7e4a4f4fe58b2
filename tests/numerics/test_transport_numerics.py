"""Weights, the super learner, and survival as one number per person."""

import numpy as np
import pytest
from scipy.optimize import minimize

from trialweave_numerics import balancing
from trialweave_numerics.super_learner.candidates import Library
from trialweave_numerics.super_learner.stacking import best_mixture, stack
from trialweave_protocol.features import Feature, Features

NAMES = ("linear", "ridge", "splines")


@pytest.fixture
def random():
    return np.random.default_rng(0)


def test_balancing_is_exact_whatever_the_units(random):
    gaps = (random.normal(size=(300, 3)) - [0.5, -0.3, 0]) * [1, 1e6, 1e-6]
    weights = balancing.nearest_weights(gaps, random.uniform(1, 3, 300))
    np.testing.assert_allclose(weights @ gaps / gaps.std(axis=0), 0, atol=1e-8)
    with pytest.raises(balancing.NoOverlap):
        balancing.tilt(np.abs(gaps) + 1e-3, np.zeros(3))


def test_cross_products_are_rebuilt_from_those_that_leave(random):
    level = random.integers(4, size=50)
    terms = np.column_stack([random.normal(size=50), level[:, None] == [1, 2, 3]])
    listed, ones = (Feature("product", 0, 1), Feature("sine", 0, 0)), np.ones(4)
    features = Features(
        centres=0 * ones, scales=ones, reaches=ones, categories=(-1, 1, 1, 1), listed=listed
    )
    design = features.design(terms)
    whole = design.T @ design
    assert len(features.pairs()[0]) == 21 - 6
    np.testing.assert_allclose(features.products(whole[0], whole[features.pairs()]), whole)


def test_the_best_mixture_is_the_optimisers(random):
    errors = random.normal(size=(40, 4)) * [1, 1.2, 3, 1] + random.normal(size=(40, 1)) * [
        1,
        1,
        4,
        0,
    ]
    products = errors.T @ errors
    expected = minimize(
        lambda shares: shares @ products @ shares,
        np.full(4, 0.25),
        bounds=[(0, 1)] * 4,
        constraints={"type": "eq", "fun": lambda shares: shares.sum() - 1},
        tol=1e-12,
    )
    np.testing.assert_allclose(best_mixture(products), expected.x, atol=1e-5)


def test_the_super_learner_follows_a_rough_effect(random):
    x, treated = random.normal(size=(1500, 4)), np.arange(1500) % 2 == 0
    effect = 2 * (x[:, 0] > 0.5) + x[:, 1] * x[:, 2]
    outcome = np.sin(2 * x[:, 3]) + treated * effect + random.normal(size=1500)
    found = stack(Library(x, treated, outcome, 0), NAMES, np.arange(1500) // 2 % 5, True)
    assert found.shares[2] > 0.9
    assert np.mean(np.square(found.predictions @ [1, -1] - effect)) < effect.var() / 8


def test_a_large_trial_trains_on_a_part_and_still_predicts_everyone_unseen(random, monkeypatch):
    monkeypatch.setattr("trialweave_numerics.super_learner.stacking.MOST_TRAINED", 400)
    x, treated, fold = (
        random.normal(size=(3000, 3)),
        random.random(3000) < 0.5,
        np.arange(3000) // 1000,
    )
    signal = x[:, 0] ** 2 + treated * x[:, 1]
    outcome = signal + random.normal(size=3000)
    before, after = (
        stack(Library(x, treated, each, 0), ("splines",), fold, True).predictions
        for each in (outcome, outcome + 100 * x[:, 2] * (fold == 0))
    )
    assert np.mean(np.square(np.where(treated, *before.T) - signal)) < signal.var() / 10
    np.testing.assert_allclose(before[fold == 0], after[fold == 0], atol=1e-9)


def test_a_folds_candidates_never_see_its_outcomes(random):
    x, treated = random.normal(size=(200, 3)), np.arange(200) % 2 == 0
    outcome, training = x[:, 0] ** 2 + random.normal(size=200), np.arange(200) >= 40
    before, after = (
        Library(x, treated, each, 0).predict(NAMES, training)
        for each in (outcome, outcome + 100 * x[:, 1] * x[:, 2] * ~training)
    )
    np.testing.assert_allclose(before, after, atol=1e-9)


@pytest.mark.parametrize("distance", [30, 300])
def test_a_trial_far_from_the_target_still_gets_spread_weights(random, distance):
    gaps = random.normal(size=(200, 3)) - [distance, 0, distance / 2]
    found = balancing.nearest_weights(gaps, np.ones(200), kept=0.5)
    assert balancing.effective_size(found) >= 100
