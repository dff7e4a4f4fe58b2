"""Simulated sites, their distilled models, and what those models must be like."""

import numpy as np

from trialweave_numerics.distillation.local import Fitted
from trialweave_numerics.distillation.projection import Distiller
from trialweave_numerics.samples import Sample
from trialweave_protocol.axes import Axis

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


def axes_of(sample):
    axes = []
    for values, levels in zip(sample.covariates.T, sample.levels, strict=True):
        known = values[~np.isnan(values)]
        varies = not levels and len(np.unique(known.round(1))) > 1
        knots = np.quantile(known, np.linspace(0, 1, 41)).round(1) if varies else ()
        axes.append(Axis(levels=levels, quantiles=tuple(knots), blanks=len(known) < len(values)))
    return axes


def distiller(sample, most_terms=None):
    arms = np.column_stack([sample.treatment, 1 - sample.treatment])
    return Distiller(axes_of(sample), sample.covariates, arms, most_terms or len(sample) // 10)


def distilled(sample, learner="auto", most_terms=None, seed=4):
    return Fitted.of(sample, learner, seed).model(distiller(sample, most_terms))


def squared_error(model, effect):
    return np.mean((model.effect(PROFILES) - effect(PROFILES)) ** 2)


def coverage(model, effect):
    estimate, variance = model.effect_and_variance(PROFILES)
    return np.mean(np.abs(estimate - effect(PROFILES)) < 1.96 * np.sqrt(variance))


def assert_releasable(basis, sample):
    assert len(basis.terms) <= len(sample) // 10
    axes, design = axes_of(sample), basis.evaluate(sample.covariates)
    for term, column in zip(basis.terms, design.T, strict=True):
        assert all(axes[factor.covariate].names(factor) for factor in term)
        for arm in (0, 1) if term else ():
            values = column[sample.treatment == arm]
            assert min((values != 0).sum(), (values < column.max()).sum()) >= 5
    assert np.square(np.linalg.qr(design).Q).sum(axis=1).max() <= 0.8
