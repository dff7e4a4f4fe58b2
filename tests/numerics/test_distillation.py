from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from numerics.portable_checks import (
    PROFILES,
    assert_releasable,
    coverage,
    limits_for,
    site,
    squared_error,
    untidy_site,
)
from trialweave.learners import AutoLearner
from trialweave_numerics.distillation.factors import ModelLimits
from trialweave_numerics.distillation.local import LEARNERS, fit_portable
from trialweave_numerics.distillation.projection import MOST_ROWS, _within_leverage
from trialweave_protocol.bases import Basis, Ramp
from trialweave_protocol.models import PortableModel


def hill(X):
    return np.sin(1.5 * X[:, 0]) + 0.5 * (X[:, 1] > 0.4)


def fit(sample, learner="auto"):
    if learner.startswith("bart"):
        pytest.importorskip("stochtree")
    return fit_portable(sample, learner, limits_for(sample), seed=4)


@pytest.mark.parametrize("learner", LEARNERS)
def test_every_learner_gives_a_releasable_model_whose_intervals_cover(learner):
    # One trial's intervals miss together: their coverage has a standard deviation of up to 0.09.
    errors, coverages = [], []
    for seed in range(10, 13 if learner.startswith("bart") else 18):
        sample = site(seed, hill)
        result = fit(sample, learner)
        model = PortableModel.model_validate_json(result.model.to_bytes())
        assert result.learner == learner
        assert_releasable(model.basis, sample, limits_for(sample))
        errors.append(squared_error(model, hill))
        coverages.append(coverage(model, hill))
    assert np.mean(errors) < hill(PROFILES).var()  # the best constant's error
    assert np.mean(coverages) > 0.85


@settings(max_examples=25, deadline=None, derandomize=True)
@given(seed=st.integers(4, 10_000), n=st.integers(20, 600), cell=st.sampled_from([5, 11]))
def test_release_rules_hold_on_untidy_data(seed, n, cell):
    sample = untidy_site(seed, n)
    limits = limits_for(sample, cell)
    assert_releasable(fit_portable(sample, "auto", limits, seed).model.basis, sample, limits)


def test_release_rules_hold_for_rows_unseen_in_selection():
    sample = untidy_site(11, 2 * MOST_ROWS)
    assert_releasable(fit(sample).model.basis, sample, limits_for(sample))
    steps = [(Ramp(covariate=0, low=cut, high=cut),) for cut in (10, 11, 20)]
    basis = _within_leverage(Basis(terms=((), *steps)), np.arange(30.0)[:, None])
    assert basis.terms == ((), steps[0])  # the next step would single out the person at 11


def test_distillation_costs_little_accuracy():
    errors = []
    for seed in range(20, 26):
        sample = site(seed, hill)
        full = AutoLearner(4).fit(
            sample.covariates, sample.treatment, sample.outcome, probability=0.5
        )
        full_error = np.mean((full.predict(PROFILES) - hill(PROFILES)) ** 2)
        errors.append([squared_error(fit(sample).model, hill), full_error])
    distilled, full = np.mean(errors, axis=0)
    assert distilled < 1.15 * full


@pytest.mark.parametrize("most_terms", [2, 40])
def test_intervals_are_calibrated_however_few_the_terms(most_terms):
    fits = [
        fit_portable(site(seed, hill, 400, 0.3), "auto", ModelLimits(most_terms, 5), seed)
        for seed in range(30, 46)
    ]
    assert 0.9 <= np.mean([coverage(fit.model, hill) for fit in fits]) <= 0.985


def test_the_average_effect_is_unbiased_and_its_variance_right():
    fits = [fit(site(seed, lambda X: 1 + X[:, 0], 200, 0.3), "linear") for seed in range(50, 110)]
    z = [(fit.average_effect - 1) / fit.average_effect_variance**0.5 for fit in fits]
    # Three standard errors of a mean, and of an SD, of 60 standard normals.
    assert abs(np.mean(z)) < 0.39
    assert abs(np.std(z) - 1) < 0.28
    # Without the outcome model the variance would be 0.07.
    assert np.mean([fit.average_effect_variance for fit in fits]) < 0.04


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
    np.testing.assert_allclose(fit(sample).model.effect(profiles), [0, 0.3, 0, -0.25], atol=0.08)


@pytest.mark.parametrize("learner", LEARNERS)
def test_degenerate_sites_give_a_constant_that_admits_doubt(learner):
    small = replace(site(13, hill, 20), treatment=np.arange(20.0) % 2)
    no_covariates = replace(small, covariates=np.empty((20, 0)), levels=[])
    no_events = replace(small, outcome=np.zeros(20))
    assert_releasable(fit(small, learner).model.basis, small, limits_for(small))
    for sample in (no_covariates, no_events):
        result = fit(sample, learner)
        assert result.model.basis.terms == ((),)
        assert result.average_effect_variance >= 0.01 - 1e-12
        assert result.model.effect_and_variance(sample.covariates)[1].min() >= 0.01 - 1e-12


def test_a_seed_fixes_the_model():
    assert fit(site(14, hill)).model.to_bytes() == fit(site(14, hill)).model.to_bytes()


def test_an_unknown_learner_is_named():
    with pytest.raises(ValueError, match="choose from auto"):
        fit(site(15, hill), "forest")
