"""The proportional odds likelihood, with a trial's own thresholds profiled out.

P(level > k) = expit(predictor − threshold k). A level that nobody has needs no threshold.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy.special import logit

from trialweave_numerics.regression import expit, softplus
from trialweave_numerics.tall_matrices import less_means, weighted_products
from trialweave_protocol.wire import Floats, Integers

_MOST_STEPS = 100
_FAR = 600.0  # stands for the infinite thresholds at the ends of the scale
_LONGEST_STEP = 5.0
# The slope of a discordant pair's expected score: 1/2 with two levels, and 1/3 with very many.
_SLOPE_OF_A_PAIR = 0.4


class Profile(NamedTuple):
    value: float
    information: Floats
    score: Floats
    parts: Callable[
        [], Floats
    ]  # each person's row of the score, with the thresholds' part taken out
    weights: Floats  # the curvature in each person's predictor
    residuals: Floats  # P(a lower level than theirs) − P(a higher one)
    centred: Floats


class Thresholds:
    """The likelihood as a function of the thresholds, at one set of them."""

    def __init__(self, cuts: Floats, predictor: Floats, level: Integers) -> None:
        self.cuts, self.predictor, self.level = cuts, predictor, level
        ends = np.concatenate([[predictor.min() - _FAR], cuts, [predictor.max() + _FAR]])
        self.below, self.above = ends[level] - predictor, ends[level + 1] - predictor
        self.people, gaps = np.bincount(level), np.minimum(ends[1:] - ends[:-1], _FAR)
        # A level's chance is expit(above) × expit(−below) × (1 − exp(−gap)).
        tails = softplus(-self.above) + softplus(self.below)
        self.value = float(self.people @ np.log(-np.expm1(-gaps)) - tails.sum())
        self.lower, self.higher, self.push = (
            expit(self.below),
            expit(-self.above),
            1 / np.expm1(gaps),
        )

    @classmethod
    def best(cls, predictor: Floats, level: Integers) -> "Thresholds":
        """`level` runs from 0, with none empty."""
        shares = np.cumsum(np.bincount(level))[:-1] / len(level)
        # Noise in the predictor spreads the thresholds out by about this much.
        start = predictor.mean() + logit(shares) * np.sqrt(1 + 0.346 * predictor.var())
        current = cls(start, predictor, level)
        for _ in range(_MOST_STEPS):
            score = current.by_cut(current.higher + current.push[level], upper=True)
            score -= current.by_cut(current.lower + current.push[level], upper=False)
            step = np.linalg.solve(current.information(), score)
            gain = score @ step
            if gain < 1e-16:
                break
            closing = np.max(-np.diff(step) / np.diff(current.cuts), initial=0)
            step /= max(1, np.abs(step).max() / _LONGEST_STEP, 1.25 * closing)
            least = current.value - 1e-12 * (1 + abs(current.value))
            while (reached := cls(current.cuts + step, predictor, level)).value < least:
                step /= 2
            current = reached
            if gain < 1e-8:
                break
        return current

    def by_cut(self, values: Floats, upper: bool) -> Floats:
        """Totals among the people for whom each threshold is the upper one, or the lower."""
        totals = np.asarray(np.bincount(self.level, values), dtype=np.float64)
        return totals[:-1] if upper else totals[1:]

    def curvatures(self) -> tuple[Floats, Floats]:
        """Each person's, at their upper and their lower threshold."""
        upper, lower = (each * (1 - each) for each in (self.higher, self.lower))
        return upper, lower

    def information(self) -> Floats:
        (upper, lower), bonds = self.curvatures(), self.people * self.push * (1 + self.push)
        own = self.by_cut(upper, True) + self.by_cut(lower, False) + bonds[:-1] + bonds[1:]
        beside = np.diag(bonds[1:-1], 1)
        # Under separation a threshold can lie anywhere between two groups of people.
        return np.diag(own * (1 + 1e-13) + 1e-12) - beside - beside.T

    def profile(self, design: Floats) -> Profile:
        upper, lower = self.curvatures()
        weights, level = np.maximum(upper + lower, 1e-300), self.level
        centred = less_means(design, weights @ design / weights.sum())
        crossed = np.zeros((len(self.cuts), design.shape[1]))
        for place, column in enumerate(centred.T):
            crossed[:, place] = self.by_cut(upper * column, True) + self.by_cut(
                lower * column, False
            )
        moves = np.linalg.solve(self.information(), crossed)
        information = weighted_products(centred, weights) - crossed.T @ moves
        residuals = self.lower - self.higher
        rising, falling = self.higher + self.push[level], self.lower + self.push[level]
        slopes = self.by_cut(rising, True) - self.by_cut(falling, False)

        def parts() -> Floats:
            rows = centred * residuals[:, None]
            for row, move in zip(rows.T, np.pad(moves.T, ((0, 0), (1, 1))), strict=True):
                row += move[level + 1] * rising - move[level] * falling
            return rows

        score = residuals @ centred + slopes @ moves
        return Profile(self.value, information, score, parts, weights, residuals, centred)


def ranked(levels: Floats) -> Integers:
    """Each person's place among the levels that someone has."""
    whole = levels.astype(np.intp)
    return np.cumsum(np.bincount(whole) > 0)[whole] - 1


def profile_likelihood(design: Floats, predictor: Floats, levels: Floats, small: bool) -> Profile:
    """Two or more levels must have people. `small` takes out the bias of many small trials."""
    level = ranked(levels)
    if not small:
        return Thresholds.best(predictor, level).profile(design)
    stretch, worth = _small_trial_factors(tuple(np.bincount(level).tolist()))
    at = Thresholds.best(stretch * predictor, level).profile(design)
    curved = worth * stretch
    return Profile(
        *(at.value * worth / stretch, at.information * curved, at.score * worth),
        lambda: at.parts() * worth,
        *(at.weights * curved, at.residuals * worth, at.centred),
    )


@lru_cache(maxsize=1024)
def _small_trial_factors(by_level: tuple[int, ...]) -> tuple[float, float]:
    """Thresholds fitted to a few people make an odds ratio too extreme, by the first factor.

    With no effect, the score is Wilcoxon's statistic, whose slope and variance are known. The two
    factors make the information equal both. With two levels that is the hypergeometric variance.
    """
    n, people = sum(by_level), np.array(by_level, dtype=float)
    level = np.repeat(np.arange(len(people)), by_level)
    variance = (1 - np.sum((people / n) ** 3)) / 3 * n / (n - 1)
    alike = np.sum(people * (people - 1) * (people - 2)) / max(n * (n - 1) * (n - 2), 1)
    slope = (1 - alike) / 3 if n > 2 else _SLOPE_OF_A_PAIR
    null = Thresholds.best(np.zeros(n), level).profile(np.eye(n))
    return float(slope * (n - 1) / np.trace(null.information)), float(slope / variance)
