"""Yang, Zeng and Wang's elastic analysis: pool the two sources unless a test tells them apart."""

import numpy as np
from scipy.special import chdtri

from trialweave.analyses.fusion.gathering import Gathered
from trialweave.analyses.fusion.linear import Paired, about, paired, solved
from trialweave.analyses.fusion.recipes import Recipe
from trialweave.analyses.fusion.result import Fit
from trialweave_numerics.fusion.designs import Design
from trialweave_protocol.wire import Floats

LEVELS = np.linspace(0.01, 0.99, 50)
DRAWS = 4000


def recipe(design: Design, gathered: Gathered) -> Recipe:
    def fit(pair: Paired) -> Fit:
        trials = pair.trials
        alone, other = solved(trials), solved(pair.observational)
        gap, spread = other[0] - alone[0], alone[1] + other[1]
        pull = alone[1] @ np.linalg.inv(spread)
        statistic = float(gap @ np.linalg.solve(spread, gap))
        # Chance alone gives the statistic its degrees of freedom, so that much is no bias.
        bias = gap * np.sqrt(1 - len(gap) / max(statistic, len(gap)))
        threshold = _threshold(bias, spread, pull.T @ trials.gram @ pull)
        pools = statistic < threshold
        mean = alone[0] + pools * pull @ gap
        # After the test, the pooled estimate's own interval would cover too seldom.
        details = {"statistic": statistic, "df": len(gap), "threshold": threshold}
        return pair.fit(mean, about(mean, alone), pools * np.trace(pull) / len(gap), details)

    return paired(design, fit)


def _threshold(bias: Floats, spread: Floats, loss: Floats) -> float:
    """The one with the least simulated error, were the bias as estimated."""
    noise = np.random.default_rng(0).standard_normal((DRAWS, len(bias)))
    gaps = bias + noise @ np.linalg.cholesky(spread).T
    statistics = np.sum(gaps * np.linalg.solve(spread, gaps.T).T, axis=1)
    pooled, apart = bias @ loss @ bias, np.sum((gaps - bias) @ loss * (gaps - bias), axis=1)
    thresholds = chdtri(len(bias), LEVELS[::-1])
    errors = np.where(statistics < thresholds[:, None], pooled, apart).mean(axis=1)
    return float(thresholds[errors.argmin()])
