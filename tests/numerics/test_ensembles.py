from dataclasses import replace

import numpy as np
import pytest

from numerics.portable_checks import distilled, distiller, site
from trialweave_numerics.ensembles import Lending, as_shares, leaf_shares, trust
from trialweave_numerics.learners.pilot import Pilot


def tan_effect(drift):
    return lambda X: X[:, 0].clip(min=0) + drift * (X[:, 0] - 3)


def borrowed(sample, own, others, one_tree=False):
    """Each person's shares of the models, and their own and blended effects."""
    effects = np.column_stack([model.effect(sample.covariates) for model in (own, *others)])
    error = own.effect_and_variance(sample.covariates)[1].mean()
    lending = Lending(effects[:, 0], error, effects - effects[:, :1])
    shares = leaf_shares(lending, sample.features(), np.arange(len(sample)), one_tree, 4)
    pilot = Pilot.fitted(sample.features(), sample.treatment, sample.outcome, sample.propensity, 4)
    trusted = np.clip(trust(lending, shares, pilot, None), 0, 1)
    shares *= trusted
    shares[:, 0] += 1 - trusted
    return shares, np.array([effects[:, 0], (shares * effects).sum(axis=1)])


@pytest.fixture(scope="module")
def federation():
    """Tan's design with two kinds of site: the even ones are alike, and so are the odd ones."""
    effects = [tan_effect(0.6 * (index % 2)) for index in range(12)]
    samples = [site(10 + index, effect) for index, effect in enumerate(effects)]
    return effects, samples, [distilled(sample) for sample in samples]


@pytest.mark.parametrize("one_tree", [False, True])
def test_sites_gain_by_borrowing_from_their_own_kind(federation, one_tree):
    models, errors = federation[2], []
    for index, (effect, sample, own) in enumerate(zip(*federation, strict=True)):
        shares, fits = borrowed(sample, own, [*models[index + 1 :], *models[:index]], one_tree)
        assert shares.mean(axis=0)[1::2].sum() < 0.05
        errors.append(np.square(fits - effect(sample.covariates)).mean(axis=1))
    own_error, error = np.mean(errors, axis=0)
    assert error < 0.85 * own_error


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
    for seed in range(30, 70):
        sample = site(seed, effect)
        fits = borrowed(sample, distilled(sample), federation[2][::2])[1]
        errors.append(np.square(fits - effect(sample.covariates)).mean(axis=1))
    own_error, error = np.mean(errors, axis=0)
    assert error <= 1.1 * own_error


def test_the_outcomes_units_do_not_matter(federation):
    def in_units(unit):
        samples = [replace(s, outcome=unit * s.outcome) for s in federation[1][:5]]
        own, *others = map(distilled, samples)
        shares, fits = borrowed(samples[0], own, others)
        return np.concatenate([shares.mean(axis=0), fits[1] / unit])

    # A power of two scales exactly, so no tie between splits falls the other way.
    plain = in_units(1)
    assert plain[0] < 0.9
    np.testing.assert_allclose(in_units(2.0**-12), plain, atol=1e-8)


def test_regions_are_disjoint_and_show_where_the_models_agree():
    sample = site(40, lambda X: 0 * X[:, 0])
    others = [distilled(site(seed, lambda X: 4.0 * (X[:, 0] > 0), 1500)) for seed in range(41, 45)]
    shares = borrowed(sample, distilled(sample), others)[0]
    regions = distiller(sample).regions(shares, 4)
    inside = regions.evaluate(sample.covariates)
    assert np.isin(inside, (0, 1)).all()
    assert (inside.sum(axis=1) == 1).all()
    own_shares = shares[:, 0] @ inside / inside.sum(axis=0)
    agreeing, differing = regions.evaluate(np.array([[-1.0, 0, 0], [1.0, 0, 0]])) @ own_shares
    assert agreeing < 0.85 < 0.97 < differing


def test_blurred_weights_become_the_nearest_shares():
    assert as_shares(np.array([0.7, 0.5, 0.05, -0.1])) == pytest.approx([0.6, 0.4, 0, 0])
    assert as_shares(np.array([0.25, 0.75])) == pytest.approx([0.25, 0.75])
