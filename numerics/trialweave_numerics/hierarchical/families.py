"""Which model of its mean and its noise an outcome gets, from the fixed round's figures."""

from typing import NamedTuple

import numpy as np
from scipy.special import logit

from trialweave_numerics.hierarchical.moderation import Moderation
from trialweave_numerics.hierarchical.working_model import Crowd, Family, Function, Trial
from trialweave_protocol.operations.surfaces import CLIPS
from trialweave_protocol.outcomes.scales import Scale
from trialweave_protocol.wire import Floats

STEADY_SPREAD = 60  # people at which a trial's residual SD counts as much as the others'
NEAR_ZERO = 2.0  # the mean, in residual SDs
CEILING = 30  # times the highest trial's mean, beyond which no one's is carried


class Start(NamedTuple):
    family: Family
    prognosis: Function
    scale: float = 1.0  # a measurement's residuals' typical SD
    clip: float = 1.0  # of those, in that SD


def start_for(scale: Scale, crowd: Crowd, moderation: Moderation) -> Start:
    """It also sets the spreads of a measurement's trials."""
    trials = [trial for trial in crowd.trials if trial.own]
    means = [each.own.prognosis.effect(each.heights.covariates) for each in trials if each.own]
    levels, sizes = [each.mean() for each in means], [trial.size for trial in trials]
    usual = float(np.average(levels, weights=sizes)) if trials else sum(scale.limits) / 2
    if scale.bounded:
        most = _most_variance(scale, trials or list(crowd.trials), means or [np.array(usual)])
        dispersion = 1.0 if scale.binary else moderation.variance / most
        return Start(Family(scale.limits, dispersion, relative=True), _level(usual, scale.limits))
    sd, log_spread = _spreads(trials, moderation), moderation.log_spread(crowd)
    # Trials may differ manyfold in both, so each one's mean is set against its own SD.
    ratios = [
        level / np.sqrt(t.residual_variance() + 1e-200)
        for level, t in zip(levels, trials, strict=True)
    ]
    ratio = np.quantile(ratios, 0.5, weights=sizes, method="inverted_cdf") if trials else 0
    if moderation.negative or not (usual > 0 and 0 < ratio < NEAR_ZERO):
        return Start(Family(log_spread=log_spread), Function(), sd, moderation.clip)
    # Where zero is so near that it shapes the noise, it shapes the effects too. A ratio acts on the
    # whole tail, which is the longer the more people have nothing.
    limits = 0, float(f"{CEILING * max(levels):.3g}")
    clip = float(np.clip(round(2 / ratio, 1), CLIPS[-1], 2 * CLIPS[-1]))
    return Start(Family(limits, None, log_spread, relative=True), _level(usual, limits), sd, clip)


def _level(mean: float, limits: tuple[float, float]) -> Function:
    share = (mean - limits[0]) / (limits[1] - limits[0])
    return Function([()], logit([np.clip(share, 0.005, 0.995)]))


def _most_variance(scale: Scale, trials: list[Trial], means: list[Floats]) -> float:
    """That of a bounded outcome if it were always at one of its limits."""
    shares = [((each - scale.limits[0]) / scale.bound).clip(0.01, 0.99) for each in means]
    inflations = [trial.inflation.variance if trial.inflation else 1 for trial in trials]
    most = [np.mean(p * (1 - p) * each) for p, each in zip(shares, inflations, strict=True)]
    return float(scale.bound**2 * np.average(most, weights=[trial.size for trial in trials]))


def _spreads(trials: list[Trial], moderation: Moderation) -> float:
    """Set each trial's residual SD relative to the typical one, and return that."""
    if not trials:
        return float(np.sqrt(moderation.variance))
    sizes = np.array([trial.size for trial in trials])
    logs = np.log([trial.residual_variance() + 1e-200 for trial in trials]) / 2
    typical = float(np.quantile(logs, 0.5, weights=sizes, method="inverted_cdf"))
    gaps = (logs - typical).clip(-3, 3) * sizes / (sizes + STEADY_SPREAD)
    for trial, gap in zip(trials, gaps.tolist(), strict=True):
        trial.spread = round(float(np.exp(gap)), 3)
    return float(np.exp(typical))
