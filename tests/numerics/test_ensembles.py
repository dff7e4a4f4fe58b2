from dataclasses import replace

import numpy as np
import pytest

from numerics.portable_checks import (
    PROFILES,
    assert_releasable,
    coverage,
    limits_for,
    site,
    squared_error,
    untidy_site,
)
from trialweave_numerics.distillation.local import fit_portable
from trialweave_numerics.ensembles import borrow

KINDS = ["tan-forest", "tan-tree"]


def tan_effect(drift):
    return lambda X: X[:, 0].clip(min=0) + drift * (X[:, 0] - 3)


def local(sample):
    return fit_portable(sample, "auto", limits_for(sample), seed=4).model


def borrowed(sample, own, others, kind="tan-forest"):
    return borrow(sample, own, others, kind, limits_for(sample), seed=4)


@pytest.fixture(scope="module")
def federation():
    """Tan's design with two kinds of site: the even ones are alike, and so are the odd ones."""
    effects = [tan_effect(0.6 * (index % 2)) for index in range(12)]
    samples = [site(10 + index, effect) for index, effect in enumerate(effects)]
    return effects, samples, [local(sample) for sample in samples]


@pytest.mark.parametrize("kind", KINDS)
def test_sites_gain_by_borrowing_from_their_own_kind(federation, kind):
    models = federation[2]
    scores = []
    for index, (effect, sample, own) in enumerate(zip(*federation, strict=True)):
        result = borrowed(sample, own, [*models[index + 1 :], *models[:index]], kind)
        assert result.weights[1::2].sum() < 0.05
        model = result.model
        scores.append(
            [squared_error(model, effect), squared_error(own, effect), coverage(model, effect)]
        )
    error, own_error, covered = np.mean(scores, axis=0)
    assert error < 0.85 * own_error
    assert covered > 0.9


@pytest.mark.parametrize(
    "effect",
    [
        pytest.param(lambda X: 0.8 - X[:, 0].clip(min=0), id="same mean, opposite slope"),
        pytest.param(lambda X: 0.4 + 0 * X[:, 0], id="same mean, no slope"),
        pytest.param(lambda X: 0.6 + X[:, 0].clip(min=0), id="same shape, shifted"),
    ],
)
def test_an_unlike_site_is_not_made_worse(federation, effect):
    errors = []
    for seed in range(30, 38):
        sample = site(seed, effect)
        own = local(sample)
        model = borrowed(sample, own, federation[2][::2]).model
        errors.append([squared_error(model, effect), squared_error(own, effect)])
    error, own_error = np.mean(errors, axis=0)
    assert error <= 1.1 * own_error


def test_the_outcomes_units_do_not_matter(federation):
    def in_units(unit):
        samples = [replace(s, outcome=unit * s.outcome) for s in federation[1][:5]]
        own, *others = map(local, samples)
        result = borrowed(samples[0], own, others)
        effect, variance = result.model.effect_and_variance(PROFILES)
        return np.concatenate([result.weights, effect / unit, variance / unit**2])

    # A power of two scales exactly, so no tie between splits falls the other way.
    plain = in_units(1)
    assert plain[0] < 0.9
    np.testing.assert_allclose(in_units(2.0**-12), plain, atol=1e-8)


def test_regions_show_where_the_models_agree():
    sample = site(40, lambda X: 0 * X[:, 0])
    others = [local(site(seed, lambda X: 4.0 * (X[:, 0] > 0), 1500)) for seed in range(41, 45)]
    result = borrowed(sample, local(sample), others)
    profiles = np.array([[-1.0, 0, 0], [1.0, 0, 0]])
    agreeing, differing = result.regions.evaluate(profiles) @ result.region_weights[:, 0]
    assert agreeing < 0.85 < 0.97 < differing


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("n", [20, 150, 600])
def test_all_that_leaves_obeys_the_release_rules(kind, n):
    samples = [untidy_site(seed, n) for seed in range(50, 54)]
    samples = [
        replace(s, outcome=s.outcome + np.random.default_rng(i).normal(0, 4, n))
        for i, s in enumerate(samples)
    ]
    sample, (own, *others) = samples[0], map(local, samples)
    result = borrowed(sample, own, others, kind)
    assert_releasable(result.model.basis, sample, limits_for(sample))
    assert_releasable(result.regions, sample, limits_for(sample))
    inside = result.regions.evaluate(sample.covariates)
    assert inside.shape[1] <= 4
    assert np.isin(inside, (0, 1)).all()
    assert (inside.sum(axis=1) == 1).all()
    assert result.region_weights.min() >= 0
    np.testing.assert_allclose(result.region_weights.sum(axis=1), 1)
    np.testing.assert_allclose(inside.mean(axis=0) @ result.region_weights, result.weights)


def test_with_nobody_to_borrow_from_a_site_keeps_its_model(federation):
    _, (sample, *_), (own, *_) = federation
    result = borrowed(sample, own, [])
    assert result.model.to_bytes() == own.to_bytes()
    assert result.weights.tolist() == [1]
