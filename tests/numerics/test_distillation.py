from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from numerics.portable_checks import (
    PROFILES,
    assert_releasable,
    coverage,
    distilled,
    site,
    squared_error,
    untidy_site,
)
from trialweave.learners import AutoLearner
from trialweave_numerics.distillation.factors import spikes
from trialweave_numerics.distillation.local import LEARNERS, influence
from trialweave_protocol.axes import Axis
from trialweave_protocol.models import PortableModel


def hill(X):
    return np.sin(1.5 * X[:, 0]) + 0.5 * (X[:, 1] > 0.4)


def fit(sample, learner="auto"):
    if learner.startswith("bart"):
        pytest.importorskip("stochtree")
    return distilled(sample, learner)


@pytest.mark.parametrize("learner", LEARNERS)
def test_every_learner_gives_a_releasable_model_whose_intervals_cover(learner):
    # One trial's intervals miss together: their coverage has a standard deviation of up to 0.09.
    errors, coverages = [], []
    for seed in range(10, 13 if learner.startswith("bart") else 18):
        sample = site(seed, hill)
        model = PortableModel.model_validate_json(fit(sample, learner).to_bytes())
        assert_releasable(model.basis, sample)
        errors.append(squared_error(model, hill))
        coverages.append(coverage(model, hill))
    assert np.mean(errors) < hill(PROFILES).var()  # the best constant's error
    assert np.mean(coverages) > 0.85


@settings(max_examples=15, deadline=None, derandomize=True)
@given(seed=st.integers(4, 10_000), n=st.integers(20, 600))
def test_terms_are_public_and_well_supported_on_untidy_data(seed, n):
    sample = untidy_site(seed, n)
    assert_releasable(fit(sample).basis, sample)


def test_a_least_squares_model_is_moved_as_least_squares_is():
    design = np.random.default_rng(0).normal(size=(50, 3))
    root = 2 * np.linalg.cholesky(np.linalg.inv(design.T @ design))
    np.testing.assert_allclose(influence(design, root, 4), np.linalg.pinv(design).T)
    # A learner that claims to be certain still gets noise.
    np.testing.assert_allclose(influence(design, 0 * root, 4), np.linalg.pinv(design).T / 5)


@pytest.mark.parametrize(
    ("quantiles", "steps"),
    [
        ((0, 0, 0, 0, 0, 1, 2, 4, 7, 12, 30), [(0, 0)]),
        ((0, 20, 50, 70, 80, 90, 100, 100, 100, 100, 100), [(90, 100)]),
        ((0, 1, 1, 2, 2, 3, 3, 4, 4, 5, 5, 6), []),
        ((0, 0, 0, 0, 1, 1, 1), []),
    ],
)
def test_only_a_tie_that_stands_out_at_an_end_is_a_spike(quantiles, steps):
    assert [(each.low, each.high) for each in spikes([Axis(quantiles=quantiles)])] == steps


def test_distillation_costs_little_accuracy():
    errors = []
    for seed in range(20, 26):
        sample = site(seed, hill)
        full = AutoLearner(4).fit(
            sample.covariates, sample.treatment, sample.outcome, probability=0.5
        )
        full_error = np.mean((full.predict(PROFILES) - hill(PROFILES)) ** 2)
        errors.append([squared_error(fit(sample), hill), full_error])
    small, full = np.mean(errors, axis=0)
    assert small < 1.15 * full


@pytest.mark.parametrize("most_terms", [2, 40])
def test_intervals_are_calibrated_however_few_the_terms(most_terms):
    fits = [
        distilled(site(seed, hill, 400, 0.3), "auto", most_terms, seed) for seed in range(30, 46)
    ]
    assert 0.9 <= np.mean([coverage(fit, hill) for fit in fits]) <= 0.985


def test_a_binary_outcome_gives_risk_differences_by_level_and_missingness():
    rng = np.random.default_rng(12)
    X = np.column_stack([rng.integers(3, size=4000), rng.normal(size=4000)])
    X[:1000, 1] = np.nan
    treatment = 1.0 * rng.integers(2, size=4000)
    effect = 0.3 * (X[:, 0] == 1) - 0.25 * np.isnan(X[:, 1])
    outcome = 1.0 * (rng.random(4000) < 0.4 + treatment * effect)
    sample = replace(
        site(0, hill), covariates=X, levels=[3, 0], treatment=treatment, outcome=outcome
    )
    profiles = np.array([[0, 0], [1, 0], [2, 0], [0, np.nan]])
    np.testing.assert_allclose(fit(sample).effect(profiles), [0, 0.3, 0, -0.25], atol=0.08)


@pytest.mark.parametrize("learner", LEARNERS)
def test_degenerate_sites_give_a_constant_that_admits_doubt(learner):
    small = replace(site(13, hill, 20), treatment=np.arange(20.0) % 2)
    no_covariates = replace(small, covariates=np.empty((20, 0)), levels=[])
    no_events = replace(small, outcome=np.zeros(20))
    assert_releasable(fit(small, learner).basis, small)
    for sample in (no_covariates, no_events):
        result = fit(sample, learner)
        assert result.basis.terms == ((),)
        assert result.effect_and_variance(sample.covariates)[1].min() >= 0.01 - 1e-12


def test_a_seed_fixes_the_model():
    assert fit(site(14, hill)).to_bytes() == fit(site(14, hill)).to_bytes()


def test_an_unknown_learner_is_named():
    with pytest.raises(ValueError, match="choose from auto"):
        fit(site(15, hill), "forest")
