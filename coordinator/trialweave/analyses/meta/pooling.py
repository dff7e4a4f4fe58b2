"""The second stage: from trials' own estimates to pooled ones, one at a time or jointly."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Self

import numpy as np
from scipy.special import chdtrc, chdtri

from trialweave.analyses.meta.result import (
    FEW_TRIALS,
    JointTest,
    Matrix,
    PooledEstimate,
    prediction_interval,
)
from trialweave.analyses.results import Estimate, Interval
from trialweave_numerics import meta_analysis
from trialweave_numerics.meta.model import MOST_UNSTRUCTURED
from trialweave_numerics.meta_analysis import heterogeneity, pool, q_profile
from trialweave_numerics.mixed_models import Block, MixedFit, fit_mixed
from trialweave_protocol.plan.meta import Pooling
from trialweave_protocol.plan.published import Study
from trialweave_protocol.wire import Floats

_MOST_LEFT_OUT = 300  # trials; beyond, no one of them matters, and the work is quadratic


@dataclass(frozen=True)
class TrialEffects:
    """One trial's estimates, by key."""

    values: Mapping[str, float]
    covariance: Matrix
    df: Mapping[str, float] = field(default_factory=dict)  # where the interval is not normal

    @classmethod
    def of(
        cls, keys: Sequence[str], values: Floats, covariance: Floats, df: Mapping[str, float]
    ) -> Self:
        pairs = zip(keys, values.tolist(), np.diag(covariance), strict=True)
        known = {key: value for key, value, variance in pairs if variance > 0}
        return cls(known, Matrix(keys=tuple(keys), values=covariance), df)

    @classmethod
    def published(cls, study: Study) -> Self:
        keys = tuple(study.estimates)
        return cls(study.estimates, Matrix(keys=keys, values=np.array(study.covariance)))

    def estimate(self, key: str) -> Estimate:
        return Estimate.of(self.values[key], self.covariance.among([key]).item(), self.df.get(key))

    def estimates(self) -> dict[str, Estimate]:
        return {key: self.estimate(key) for key in self.values}

    def block(self, keys: Sequence[str], moderators: Floats | None = None) -> Block:
        """With `moderators`, the fixed effects are the keys' intercepts, and then their slopes."""
        own = [key for key in keys if key in self.values]
        every = np.eye(len(keys))
        fixed = every if moderators is None else np.hstack([each * every for each in moderators])
        seen = every[[keys.index(key) for key in own]]
        values = np.array([self.values[key] for key in own])
        return Block.of_estimates(values, self.covariance.among(own), seen, fixed, every)


Trials = Mapping[str, TrialEffects]


def having(trials: Trials, *keys: str) -> dict[str, TrialEffects]:
    return {name: each for name, each in trials.items() if each.values.keys() & set(keys)}


def columns_of(trials: Trials, key: str) -> tuple[Floats, Floats]:
    """The estimates and variances of the trials that have this key."""
    own = having(trials, key).values()
    variances = [each.covariance.among([key]).item() for each in own]
    return np.array([each.values[key] for each in own]), np.array(variances)


def pool_alone(trials: Trials, key: str, options: Pooling) -> PooledEstimate:
    """One key's pooled estimate, whatever the others' are."""
    own = {name: trial.estimate(key) for name, trial in having(trials, key).items()}
    return pool_estimates(own, options.pooling, options.interval)


def pool_estimates(
    trials: Mapping[str, Estimate],
    pooling: meta_analysis.Pooling,
    interval: Literal["hksj", "wald"],
    **fields: Any,
) -> PooledEstimate:
    names, count = list(trials), len(trials)
    estimates = np.array([each.estimate for each in trials.values()])
    variances = np.square([each.se for each in trials.values()])

    def summary(kept: Any) -> Estimate:
        if len(estimates[kept]) == 1:
            return trials[np.array(names)[kept].item()]
        part = pool(estimates[kept], variances[kept], pooling)
        if pooling == "common" or interval == "wald":
            return Estimate.of(part.estimate, part.variance)
        widened = part.variance * max(part.hartung_knapp, 1)
        return Estimate.of(part.estimate, widened, len(part.weights) - 1)

    pooled, whole = pool(estimates, variances, pooling), summary(slice(None))
    if count > 1 and pooling != "common":
        limits = [
            q_profile(estimates, variances, np.ones((count, 1)), chdtri(count - 1, tail))
            for tail in (0.025, 0.975)
        ]
        fields["tau2_interval"] = Interval(lower=limits[0], upper=limits[1])
        spread = pooled.tau2 + whole.se**2
        fields["prediction"] = prediction_interval(pooled.estimate, spread, count - 1)
        if count < FEW_TRIALS:
            common = pool(estimates, variances, "common")
            fields["common"] = Estimate.of(common.estimate, common.variance)
    if 1 < count <= _MOST_LEFT_OUT:
        others = ~np.eye(count, dtype=bool)
        fields["leave_one_out"] = dict(zip(names, map(summary, others), strict=True))
    return PooledEstimate(
        **dict(whole),
        tau2=pooled.tau2,
        i2=pooled.i2,
        q=pooled.q,
        q_p=chdtrc(count - 1, pooled.q) if count > 1 else None,
        weights=dict(zip(names, pooled.weights.tolist(), strict=True)),
        **fields,
    )


@dataclass(frozen=True)
class PooledModel:
    """Several keys' estimates, with what is needed to combine them."""

    estimates: dict[str, PooledEstimate]
    fit: MixedFit
    heterogeneity: JointTest | None = None
    note: str | None = None

    @property
    def covariance(self) -> Matrix:
        kept = self.fit.estimable
        return Matrix(keys=tuple(self.estimates), values=self.fit.covariance[np.ix_(kept, kept)])


def pool_separately(trials: Trials, keys: Sequence[str], options: Pooling) -> PooledModel:
    """Each key by itself. The estimates are still correlated, through the trials' own."""
    estimates = {key: pool_alone(trials, key, options) for key in keys}
    between = np.diag([each.tau2 or 0.0 for each in estimates.values()])
    shared = np.zeros_like(between)
    for name, trial in having(trials, *keys).items():
        own = [key for key in keys if key in trial.values]
        weights = np.diag([(estimates[key].weights or {}).get(name, 0) for key in keys])
        loadings = weights[[keys.index(key) for key in own]]
        shared += loadings.T @ trial.covariance.among(own) @ loadings + weights @ between @ weights
    scales = np.array([each.se for each in estimates.values()]) / np.sqrt(np.diag(shared))
    values = np.array([each.estimate for each in estimates.values()])
    return PooledModel(estimates, MixedFit(values, shared * np.outer(scales, scales), between))


def pool_jointly(
    trials: Trials,
    keys: Sequence[str],
    options: Pooling,
    moderators: Mapping[str, Floats] | None = None,
    names: Sequence[str] | None = None,
) -> PooledModel:
    """Multivariate meta-analysis, or meta-regression on `moderators`, a full-rank row per trial.

    `names` are then those of the intercepts and slopes.
    """
    trials = having(trials, *keys)
    design = moderators or dict.fromkeys(trials, np.ones(1))
    blocks = [trial.block(keys, design[name]) for name, trial in trials.items()]
    width = blocks[0].fixed.shape[1] // len(keys)
    leftovers = [
        heterogeneity(*columns_of(trials, key), np.array([design[t] for t in having(trials, key)]))
        for key in keys
    ]
    common, note = fit_mixed(blocks, np.zeros((len(keys), len(keys)))), None
    contrasts = sum(each.df for each in leftovers)
    if options.pooling == "common" or not contrasts:
        fit = common
    elif options.pooling == "dl":
        fit = fit_mixed(blocks, np.diag([each.dersimonian_laird for each in leftovers]))
    else:
        structure = options.between
        supported = min(MOST_UNSTRUCTURED, len(trials) - width)
        if structure == "unstructured" and len(keys) > supported:
            structure, note = "diagonal", "Trials are too few to correlate their true effects"
        fit = fit_mixed(blocks, structure)
    random = fit is not common
    if widen := random and options.interval == "hksj":
        covariance = fit.covariance * max(fit.unexplained / contrasts, 1)
        fit = MixedFit(fit.coefficients, covariance, fit.between)

    estimates = {}
    for position, name in enumerate(names or keys):
        own, df = position % len(keys), leftovers[position % len(keys)].df
        value, variance = fit.coefficients[position], fit.covariance[position, position]
        fields: dict[str, Any] = {}
        if position == own:
            tau2, (q, _, typical) = fit.between[own, own], leftovers[own]
            excess = tau2 if random else leftovers[own].dersimonian_laird
            fields = {"tau2": tau2, "i2": excess / (excess + typical), "q": q}
            fields["q_p"] = chdtrc(df, q) if df else None
            if random:
                fields["prediction"] = prediction_interval(value, variance + tau2, df)
        if random and df + width < FEW_TRIALS:
            beside = common.coefficients[position], common.covariance[position, position]
            fields["common"] = Estimate.of(*beside)
        estimates[name] = PooledEstimate.of(value, variance, df if widen and df else None, **fields)
    test = JointTest.of(common.unexplained, contrasts) if contrasts else None
    return PooledModel(estimates, fit, test, note)
