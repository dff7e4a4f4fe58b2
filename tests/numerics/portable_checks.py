"""Simulated sites, and the release rules written out apart from the code that obeys them."""

import numpy as np

from trialweave_numerics.distillation.factors import ModelLimits
from trialweave_numerics.grids import public_grid
from trialweave_numerics.samples import Sample
from trialweave_protocol.bases import Ramp

PROFILES = np.random.default_rng(0).normal(size=(1000, 3))


def site(seed, effect, n=500, probability=0.5):
    rng = np.random.default_rng(seed)
    X, treatment = rng.normal(size=(n, 3)), 1.0 * (rng.random(n) < probability)
    outcome = X[:, 1] + np.abs(X[:, 2]) + treatment * effect(X) + rng.normal(size=n)
    return Sample(X, [0, 0, 0], treatment, outcome, probability)


def untidy_site(seed, n):
    """Skewed, few-valued, constant, categorical and missing covariates, with rare extremes."""
    rng = np.random.default_rng(seed)
    X = np.column_stack(
        [
            rng.lognormal(0, 2, n),
            rng.poisson(0.7, n),
            rng.choice(4, n, p=[0.6, 0.3, 0.09, 0.01]),
            rng.integers(2, size=n),
            np.full(n, 0.1),
            np.full(n, np.nan),
        ]
    )
    treatment = 1.0 * (np.arange(n) % 3 == 0)
    effect = np.log(X[:, 0]) * X[:, 3] + X[:, 1] + 5 * (X[:, 2] == 3) + (X[:, 2] == 1)
    outcome = treatment * effect + 0.1 * rng.normal(size=n)
    X[rng.random(X.shape) < rng.choice([0, 0.02, 0.3], 6)] = np.nan
    return Sample(X, [0, 0, 4, 2, 0, 0], treatment, outcome, 1 / 3)


def limits_for(sample, smallest_cell=5):
    return ModelLimits(len(sample) // 10, smallest_cell)


def squared_error(model, effect):
    return np.mean((model.effect(PROFILES) - effect(PROFILES)) ** 2)


def coverage(model, effect):
    estimate, variance = model.effect_and_variance(PROFILES)
    return np.mean(np.abs(estimate - effect(PROFILES)) < 1.96 * np.sqrt(variance))


def assert_releasable(basis, sample, limits):
    assert len(basis.terms) <= limits.most_terms
    design = basis.evaluate(sample.covariates)
    for term, column in zip(basis.terms, design.T, strict=True):
        for ramp in (factor for factor in term if isinstance(factor, Ramp)):
            grid = public_grid(sample.covariates[:, ramp.covariate], limits.smallest_cell)
            assert {ramp.low, ramp.high} <= set(grid)
        for arm in (0, 1) if term else ():
            values = column[sample.treatment == arm]
            assert min((values != 0).sum(), (values < column.max()).sum()) >= limits.smallest_cell
    assert np.square(np.linalg.qr(design).Q).sum(axis=1).max() <= 0.8
