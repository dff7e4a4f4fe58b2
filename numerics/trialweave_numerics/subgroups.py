"""From the subgroups' total to each level's effect, and to the test that the levels differ."""

from typing import NamedTuple

import numpy as np
from scipy.linalg import helmert

from trialweave_numerics.marginals import rounded
from trialweave_protocol.axes import Axis
from trialweave_protocol.operations.subgroups import LevelSums
from trialweave_protocol.wire import Flags, Floats

_EVIDENT = 2.5  # information or a score, in its noise's standard deviations
_NOTHING = 1e-6
_LONGEST_STEP = 2.0  # in a log ratio
# Where an arm has no events, every step of Newton's method moves the log ratio by about 1.
_RUNAWAY_STEP = 0.75


class LevelEffects(NamedTuple):
    effects: Floats
    variances: Floats  # with the noise's
    informed: Flags
    finite: Flags  # as far as the last step shows
    moved: float  # the longest step, in standard errors
    adrift: bool  # whether some level is evidently still far from its effect


def round_cuts(axis: Axis) -> tuple[float, ...]:
    """Near the tertiles, on the roundest values that leave the three groups much as they are."""
    if not axis.quantiles:
        return ()
    values = np.array(axis.quantiles)
    distinct = np.unique(values)
    if len(distinct) <= 3:
        return tuple(distinct[1:].tolist())
    low, *tertiles, high = np.quantile(values, [0.1, 1 / 3, 2 / 3, 0.9]).tolist()
    gap = 0.6 * (tertiles[1] - tertiles[0]) or (high - low) / 4 or np.ptp(values) / 4
    cuts = {rounded(each, gap if (values % 1).any() else max(gap, 1)) + 0.0 for each in tertiles}
    # A band starts at its cut, so a cut at the lowest value would leave nobody below it.
    return tuple(sorted({cut if cut > values[0] else float(distinct[1]) for cut in cuts}))


def level_effects(at: Floats, sums: LevelSums, noise: LevelSums, linear: bool) -> LevelEffects:
    """One step of Newton's method from `at`."""
    least = np.maximum(_EVIDENT * noise.information, _NOTHING)
    informed = sums.information > least
    # Far from its own ratio a level has next to no information, but its score shows the way.
    pulled = (np.abs(sums.scores) > np.maximum(_EVIDENT * noise.scores, least)) & (not linear)
    information = np.where(informed | pulled, np.maximum(sums.information, least), np.inf)
    step = sums.scores / information
    step = step if linear else step.clip(-_LONGEST_STEP, _LONGEST_STEP)
    meat = np.maximum(sums.meat, noise.meat) if len(sums.meat) else sums.information
    variances = (meat + noise.scores**2 + (noise.information * step) ** 2) / information**2
    informed &= variances > 0
    moved = np.abs(step[informed]) / np.sqrt(variances[informed])
    finite = linear | (np.abs(step) < _RUNAWAY_STEP)
    longest, adrift = float(moved.max(initial=0)), bool((pulled & ~finite).any())
    return LevelEffects(at + step, variances, informed, finite, longest, adrift)


def interaction_statistic(
    sums: LevelSums, noise: LevelSums, part: float, heterogeneity: float
) -> tuple[float, int]:
    """Rao's chi-squared and its degrees of freedom: the contrasts that trials hold within them.

    The `sums` are at one effect for all levels. The levels' own scores have less noise than the
    test's, but compare across trials too, so they count as far as that leaves the least error.
    `heterogeneity` is the variance of the trials' effects over chance's, or 0 for a lone trial.
    """
    count = len(sums.scores)
    pairs, basis = np.zeros((count, count)), helmert(count)
    pairs[np.tril_indices(count, -1)] = sums.interaction_covariances
    pairs += pairs.T
    scores, within = (
        basis @ sums.interaction_scores,
        basis @ (pairs - np.diag(pairs.sum(1))) @ basis.T,
    )
    score_noise = noise.interaction_scores[0] ** 2 * np.eye(count - 1)
    blur = noise.interaction_covariances[0] * np.sqrt(2 * count)
    if blur:
        weights = np.maximum(sums.information, noise.information)
        beyond = basis - (basis @ weights / weights.sum())[:, None]
        variances, rough = (e.meat if len(e.meat) else e.information for e in (sums, noise))
        gaps, own_noise = beyond @ sums.scores - scores, beyond * noise.scores**2 @ beyond.T
        across = beyond * variances @ beyond.T - within
        apart = max(np.diag(across).mean(), 0) + blur
        expected = np.diag(score_noise + own_noise).mean() + heterogeneity * apart
        # Scores that lie over two deviations apart have more between them than was expected.
        share = score_noise[0, 0] / max(expected, np.mean(gaps**2) / 4)
        scores = scores + share * gaps
        score_noise = (1 - share) ** 2 * score_noise + share**2 * own_noise
        # Their variance is the better known too, so it stands unless the test's evidently differs.
        squares = np.square(across).sum()
        own = (1 - share**2) * squares / (squares + (count - 1) * blur**2)
        within += (1 - own) * across
        within += share**2 * max(heterogeneity - 1, 0) * apart * np.eye(count - 1)
        blur = np.hypot(own * blur, (1 - own) * rough[0])
    variances, axes = np.linalg.eigh(within)
    scores, score_noise = scores @ axes, axes.T @ score_noise @ axes
    kept = variances > max(blur, _NOTHING * part**2)
    # A score beyond its noise shows a contrast whose variance the noise hides. All are then kept,
    # since to pick contrasts by their scores would raise false alarms.
    if blur and (scores**2 > _EVIDENT**2 * np.diag(score_noise))[~kept].any():
        kept[:] = True
    # Dividing by a blurred variance overstates a statistic, by its relative noise squared.
    variances = variances[kept].clip(blur)
    covariance = np.diag(variances + blur**2 / variances) + score_noise[np.ix_(kept, kept)]
    return float(scores[kept] @ np.linalg.solve(covariance, scores[kept])), int(kept.sum())
