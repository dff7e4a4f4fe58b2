"""Weights, the super learner and its copy, and survival as one number per person."""

import numpy as np
import pytest
from scipy.optimize import minimize

from trialweave_numerics import balancing
from trialweave_numerics.arm_models import deal
from trialweave_numerics.horizons import horizon_values
from trialweave_numerics.samples import Sample
from trialweave_numerics.super_learner.candidates import Library
from trialweave_numerics.super_learner.copying import copy_surfaces
from trialweave_numerics.super_learner.stacking import best_mixture, stack
from trialweave_numerics.survival import kaplan_meier, restricted_mean

NAMES = ("linear", "ridge", "splines")


@pytest.fixture
def random():
    return np.random.default_rng(0)


def test_balancing_is_exact_whatever_the_units(random):
    gaps = (random.normal(size=(300, 3)) - [0.5, -0.3, 0]) * [1, 1e6, 1e-6]
    weights = balancing.balance_terms(gaps, 3).weights
    np.testing.assert_allclose(weights @ gaps / gaps.std(axis=0), 0, atol=1e-10)
    with pytest.raises(balancing.NoOverlap):
        balancing.balance_terms(np.abs(gaps) + 1e-3, 3)


def test_the_projections_slopes_are_the_weighted_means_derivatives(random):
    columns = random.normal(size=(200, 3))
    response, penalties = np.exp(columns[:, :1]) + columns[:, 1:2] ** 2, np.array([0, 0.3, np.inf])
    found = balancing.balance(columns - 0.3, penalties)
    slopes = balancing.Projector(columns, *found).fit(response).slopes
    for column, nudge in enumerate(1e-6 * np.eye(3)):
        change = balancing.balance(columns - 0.3 - nudge, penalties).weights - found.weights
        assert change @ response / 1e-6 == pytest.approx(slopes[column], abs=1e-4)


@pytest.mark.parametrize("tuned", [False, True])
def test_a_feature_is_matched_closely_only_where_it_differs(random, tuned):
    x = random.normal(size=1000)
    penalties = []
    for variance in (1.0, 0.4):
        gaps = np.column_stack([x, x**2 - variance])
        linear = balancing.balance_terms(gaps, 1)
        penalties.append(
            balancing.tuned_penalties(gaps, linear, np.arange(1000) % 5)
            if tuned
            else balancing.adaptive_penalties(gaps, linear, 1000)
        )
    assert penalties[1][1] < penalties[0][1] / 2
    assert abs(balancing.balance(gaps, penalties[1]).weights @ gaps[:, 1]) < 0.03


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


def test_folds_keep_clusters_whole_and_share_out_strata(random):
    clusters = np.arange(200) // 5
    fold = deal(clusters % 2, clusters, 4, random)
    assert (np.ptp(fold.reshape(40, 5), axis=1) == 0).all()
    assert (np.bincount(2 * fold + clusters % 2) == 25).all()


def stacked(x, treated, outcome):
    fold = np.arange(len(x)) // 2 % 5
    return fold, stack(Library(x, treated, outcome, False, 0), NAMES, fold, cross_fitted=True)


def test_the_super_learner_and_its_copy_follow_a_rough_effect(random):
    x, treated = random.normal(size=(1500, 4)), np.arange(1500) % 2 == 0
    effect = 2 * (x[:, 0] > 0.5) + x[:, 1] * x[:, 2]
    outcome = np.sin(2 * x[:, 3]) + treated * effect + random.normal(size=1500)
    fold, (surfaces, shares) = stacked(x, treated, outcome)
    assert shares[2] > 0.9
    sample = Sample(x, [0] * 4, treated * 1.0, outcome, 0.5)
    copy = copy_surfaces(sample, x, np.ones(4, dtype=bool), surfaces, fold, 30, smallest_cell=5)
    assert (1, 2) in copy.products
    assert np.mean(np.square(copy.held_out @ [1, -1] - effect)) < effect.var() / 8


def test_a_folds_candidates_never_see_its_outcomes(random):
    x, treated = random.normal(size=(200, 3)), np.arange(200) % 2 == 0
    outcome, training = x[:, 0] ** 2 + random.normal(size=200), np.arange(200) >= 40
    before, after = (
        Library(x, treated, each, False, 0).predict(NAMES, training)
        for each in (outcome, outcome + 100 * x[:, 1] * x[:, 2] * ~training)
    )
    np.testing.assert_allclose(before, after, atol=1e-9)


def test_horizon_values_average_to_kaplan_meier(random):
    death, loss = random.exponential([[2], [4]], (2, 300)).round(1)
    # Everyone has a twin with the opposite covariate, which so has nothing to do with censoring.
    time, event = np.tile(np.minimum(death, loss), 2), np.tile(death <= loss, 2)
    columns = np.repeat([[1.0], [-1.0]], 300, axis=0)
    times, survival = kaplan_meier(time, event)
    alive, lived = (horizon_values(time, event, columns, 1.55, each) for each in (False, True))
    assert alive.mean() == pytest.approx(survival[times <= 1.55][-1], abs=1e-8)
    assert lived.mean() == pytest.approx(restricted_mean(time, event, 1.55), abs=1e-8)


def test_horizon_values_allow_for_censoring_that_goes_with_risk(random):
    frailty = random.normal(size=20_000)
    death, loss = random.exponential(np.exp(-frailty) * [[2], [3]])
    time, event, truth = np.minimum(death, loss), death <= loss, np.mean(death > 1)
    times, survival = kaplan_meier(time, event)
    assert survival[times <= 1][-1] - truth > 0.02
    assert horizon_values(time, event, frailty[:, None], 1, False).mean() == pytest.approx(
        truth, abs=0.006
    )


@pytest.mark.parametrize("distance", [30, 300])
def test_a_trial_far_from_the_target_still_gets_spread_weights(random, distance):
    gaps = random.normal(size=(200, 3)) - [distance, 0, distance / 2]
    found = balancing.nearest_balance(gaps, 3, lambda weights: True)
    assert balancing.effective_size(found.weights) >= 100
