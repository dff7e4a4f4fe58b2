"""One pooled estimate from the trials' own."""

import math
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
from scipy.special import chdtrc

from trialweave.analyses.results import Estimate, Interval, critical_value
from trialweave_numerics.meta_analysis import Pooling, pool

_FEW_TRIALS = 5


class PooledEstimate(Estimate):
    tau2: float
    i2: float
    q: float
    q_p: float | None = None
    weights: dict[str, float]  # of the trials that have the term
    prediction: Interval | None = None
    common: Estimate | None = None  # shown where trials are too few to estimate tau2 well
    at: dict[str, float | str] | None = None


def pool_estimates(
    trials: Mapping[str, Estimate],
    pooling: Pooling,
    interval: Literal["hksj", "wald"],
    **fields: Any,
) -> PooledEstimate:
    estimates = np.array([each.estimate for each in trials.values()])
    variances = np.square([each.se for each in trials.values()])
    pooled, count = pool(estimates, variances, pooling), len(trials)
    variance, df = pooled.variance, None
    if count == 1:
        df = next(iter(trials.values())).df
    elif pooling != "common":
        if interval == "hksj":
            variance, df = variance * max(pooled.hartung_knapp, 1), count - 1
        if count >= 3:
            margin = critical_value(count - 2) * math.sqrt(pooled.tau2 + variance)
            lower, upper = pooled.estimate - margin, pooled.estimate + margin
            fields["prediction"] = Interval(lower=lower, upper=upper)
        if count < _FEW_TRIALS:
            common = pool(estimates, variances, "common")
            fields["common"] = Estimate.of(common.estimate, common.variance)
    return PooledEstimate.of(
        pooled.estimate,
        variance,
        df,
        tau2=pooled.tau2,
        i2=pooled.i2,
        q=pooled.q,
        q_p=chdtrc(count - 1, pooled.q) if count > 1 else None,
        weights=dict(zip(trials, pooled.weights.tolist(), strict=True)),
        **fields,
    )
