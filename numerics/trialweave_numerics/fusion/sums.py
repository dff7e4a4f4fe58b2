"""From a source's blurred figures to regressions that allow for the noise."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from trialweave_numerics.likelihoods import pseudo_inverse
from trialweave_numerics.terms.moments import Moments
from trialweave_protocol.operations.contrasts import Contrast, Regression
from trialweave_protocol.wire import Floats

DISCERNIBLE = 2.5  # a direction with less information, in SDs of its noise, counts as unseen


class Average(NamedTuple):
    people: float  # who had a chance of either arm
    effect: float
    variance: float


@dataclass(frozen=True)
class Sums:
    """Of one regression: at unit noise, or for one by arm, in the outcome's units about zero."""

    moments: Moments
    totals: Floats  # of the columns

    def __add__(self, other: "Sums") -> "Sums":
        a, b = self.moments, other.moments
        both = Moments(a.gram + b.gram, a.cross + b.cross, a.total + b.total, a.freedom + b.freedom)
        return Sums(both, self.totals + other.totals)

    @property
    def means(self) -> Floats:
        """Of columns whose first is the constant."""
        return self.totals / self.totals[0]

    @property
    def shares(self) -> Floats:
        """The means of columns that add up to 1."""
        counts = self.totals.clip(1e-9)
        return counts / counts.sum()


class Answered(NamedTuple):
    average: Average | None  # of trials
    noise: float  # the residual variance
    regressions: list[Sums]


def answered(request: Contrast, values: Floats, noise: Floats, people: float) -> Answered:
    """`noise` has each figure's standard deviation, and `people` is how many have rows."""
    cuts, part = np.cumsum([len(block) for block in request.layout()])[:-1], request.scales.part
    figures, noises = np.split(values, cuts), np.split(noise, cuts)
    average = None
    if len(figures[0]):
        count, effect, variance = figures[0]
        count = float(np.clip(count, 1, max(people, 1)))
        # Mostly everyone had a chance of either arm, and then their number is known better.
        count = people if people - count < 3 * noises[0][0] else count
        # A blurred variance may fall near zero or below, and its noise is then the better guess.
        variance = max(variance, noises[0][2]) + noises[0][1] ** 2
        average = Average(count, part * effect / count, variance * (part / count) ** 2)
    squares, weights = np.maximum(figures[1], noises[1])
    variance = max(squares / max(weights, 1e-100), 1e-16)
    blocks = [slice(start, start + 5) for start in range(2, len(figures), 5)]
    regressions = [
        _sums(request, each, figures[block], noises[block], variance, people)
        for each, block in zip(request.regressions, blocks, strict=True)
    ]
    return Answered(average, variance * part**2, regressions)


def _sums(
    request: Contrast,
    regression: Regression,
    figures: Sequence[Floats],
    noises: Sequence[Floats],
    variance: float,
    people: float,
) -> Sums:
    """The noise-free regression that has the same estimate and covariance as the blurred one."""
    scored, by_arm = regression.scored, regression.loss == "arms"
    gram, gram_noise = (_symmetric(each[0], regression) for each in (figures, noises))
    cross, cross_noise, design_effects = np.zeros((3, len(scored)))
    cross[scored], cross_noise[scored] = figures[1], noises[1]
    if len(figures[4]):
        design_effects[scored] = figures[4] / np.diag(gram)[scored].clip(1e-9)
    gram = _discernible(gram, gram_noise)
    rough = pseudo_inverse(gram + np.diag(np.diag(gram_noise))) @ cross
    left = max(figures[2][0] - rough @ (2 * cross - gram @ rough), noises[2][0])
    if by_arm:
        variance = max(left / max(people - len(cross), 1), 1e-16)
    errors = np.sqrt(design_effects.clip(1, max(4 * request.scales.cluster_size, 1)))
    spread = variance * gram * np.outer(errors, errors)
    spread += np.diag(cross_noise**2 + gram_noise**2 @ rough**2)
    weights = gram @ pseudo_inverse(spread)
    gram, cross = (weights @ gram + gram @ weights.T) / 2, weights @ cross
    total = float(cross @ pseudo_inverse(gram) @ cross) + left / variance
    part = request.scales.part
    if not by_arm:
        totals = np.append(max(figures[3][0], 1e-9), figures[3][1:])
        return Sums(Moments(gram / part**2, cross / part, total, people), totals)
    moments = Moments(variance * gram, variance * part * cross, variance * part**2 * total, people)
    constant = (
        np.ones(len(cross)) if regression.columns.link != "tanh" else np.arange(len(cross)) < 2
    )
    level = request.scales.centre * constant
    moved = moments.gram @ level
    total = moments.total + float(level @ (2 * moments.cross + moved))
    return Sums(replace(moments, cross=moments.cross + moved, total=total), np.zeros(0))


def _symmetric(values: Floats, regression: Regression) -> Floats:
    matrix = np.zeros(regression.products.shape)
    matrix[regression.products] = values
    return matrix + np.tril(matrix, -1).T


def _discernible(gram: Floats, noise: Floats) -> Floats:
    """Without the directions that hold only noise, such as sex in a trial of women."""
    if not noise.any():
        return gram
    scales = np.sqrt(np.diag(noise))
    outer = np.outer(scales, scales)
    values, vectors = np.linalg.eigh(gram / np.where(outer > 0, outer, 1))
    kept = values > min(DISCERNIBLE, values[-1] / 2)
    return np.asarray((vectors[:, kept] * values[kept].clip(0)) @ vectors[:, kept].T * outer)


def with_unexplained(moments: Moments) -> Moments:
    """What the columns leave unexplained of the effect counts as noise too."""
    gram, cross, total, freedom = moments.gram, moments.cross, moments.total, moments.freedom
    left = (total - float(cross @ pseudo_inverse(gram) @ cross)) / max(freedom - len(cross), 1)
    noise = max(left, 1.0)
    return Moments(gram / noise, cross / noise, total / noise, freedom)
