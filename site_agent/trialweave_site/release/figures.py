"""The figures of a baseline table, too rough to show a person or to be subtracted from a sum.

Each gets secret noise of k/2 people's parts, so that no count is bounded for certain, and is then
rounded by up to k. The noise is the same in every analysis and plan, so repeats cannot average it
away; where a difference of two answers cancels it, the rounding remains.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from trialweave_protocol.operations.characterise import Correlation, Moments, Spread
from trialweave_protocol.wire import Floats
from trialweave_site.release.coarsening import hiding_noise
from trialweave_site.release.policy import Policy

_FINEST = 1 / 500  # of one person's part
_FAR = 10  # typical distances, which is about seven standard deviations of a normal variable
_STEPS_PER_DOUBLING = 4
_HEAP, _FEW_VALUES = 0.2, 3


@dataclass(frozen=True)
class Scale:
    """Of one number in a whole trial."""

    median: float
    distance: float  # the typical one from the median, among the people who are not at it
    people: int  # who are not

    @classmethod
    def of(cls, values: Floats) -> "Scale":
        median = float(np.median(values)) if len(values) else 0.0
        distances = np.sort(np.abs(values[values != median] - median))
        # Without its ends, a geometric mean is steady under heavy tails and near ties alike.
        cut = len(distances) // 5
        middle = distances[cut : len(distances) - cut]
        return cls(median, math.exp(np.log(middle).mean()) if len(middle) else 0, len(distances))

    def without_extremes(self, values: Floats, policy: Policy) -> Floats:
        """Up to k−1 far values at each end are drawn in, or the moments would tell them."""
        k, far = policy.smallest_cell, _FAR * self.distance
        if not policy.guarded or not (np.abs(values - self.median) > far).any():
            return values
        ordered = np.sort(values[~np.isnan(values)])
        k = min(k, len(ordered))
        low, high = min(ordered[k - 1], self.median - far), max(ordered[-k], self.median + far)
        return np.clip(values, low, high)


def rough_spread(values: Floats, scale: Scale, fewest: int) -> Spread | None:
    """Without a heap such as of zeros, whose size would change it more than a unit does."""
    distinct, counts = np.unique(values, return_counts=True)
    if len(distinct) > _FEW_VALUES and counts.max() > _HEAP * len(values):
        scale = Scale.of(values[values != distinct[counts.argmax()]])
    if scale.people < fewest:
        return None
    steps = round(_STEPS_PER_DOUBLING * math.log2(scale.distance))
    distance = float(f"{2 ** (steps / _STEPS_PER_DOUBLING):.2g}")
    # A spread of a few values, each perhaps a whole cluster's, is unsure however many share them.
    people = min(scale.people, len(distinct) ** 2)
    return Spread(distance=distance, people=2 ** round(math.log2(people)))


@dataclass(frozen=True)
class Roughener:
    policy: Policy
    random: Callable[..., np.random.Generator]  # by purpose, and the same whatever the rows

    @property
    def blur(self) -> float:
        """The standard deviation of noise and rounding together, in people."""
        return 0.6 * self.policy.smallest_cell * self.policy.guarded

    def size(self, n: int) -> int:
        k = self.policy.smallest_cell
        if not (self.policy.guarded and n):
            return n
        return k * max(round((n + self._noise(self.random("size"))) / k), 1)

    def share(self, count: float, n: int, name: str) -> float:
        """0 stands for none or few, and 1 for all or nearly all."""
        share = self._mean(count / n, 1, n, self.random("share", name))
        few = self.policy.smallest_cell / n if self.policy.guarded else 0
        return share if few <= share <= 1 - few else float(share > 0.5)

    def moments(self, values: Floats, person: float, name: str) -> Moments:
        """`person` is about what one person adds to the sum."""
        n, random = len(values), self.random("moments", name)
        mean, variance = self._mean(values.mean(), person, n, random), values.var(ddof=n > 1)
        if not self.policy.guarded or not person:
            return Moments(mean=mean, sd=math.sqrt(variance))
        variance += math.sqrt(2) * person**2 * self._noise(random) / n
        return Moments(mean=mean, sd=self._rounded(math.sqrt(max(variance, 0)), person / 2, n))

    def correlation(self, value: float, person: float, n: int, name: str) -> Correlation:
        """`person` is what one person adds to n times it, which for two rare levels is much."""
        estimate = self._mean(value, person, n, self.random("correlation", name))
        se = math.sqrt(1 / n + (self.blur * person / n) ** 2)
        return Correlation(estimate=round(estimate, 2), se=float(f"{se:.1g}"))

    def unrounded(self, figure: float, person: float, name: str) -> float:
        """For a figure that is added to other trials' exact ones.

        They could be read off beside a round figure, or one that shows few people as none.
        """
        return figure + person * self._noise(self.random("unrounded", name))

    def _mean(self, mean: float, person: float, n: int, random: np.random.Generator) -> float:
        if not self.policy.guarded or not person:
            return float(mean)
        return self._rounded(mean + person * self._noise(random) / n, person, n)

    def _noise(self, random: np.random.Generator) -> float:
        return hiding_noise(1, random, self.policy.smallest_cell / 2)

    def _rounded(self, value: float, person: float, n: int) -> float:
        """To the largest step of 1, 2 or 5 that is within k people's parts."""
        widest = person * max(self.policy.smallest_cell / n, _FINEST)
        exponent = math.floor(math.log10(widest))
        digit = next((d for d in (5, 2) if d * 10.0**exponent <= widest), 1)
        return float(f"{digit * round(value / (digit * 10.0**exponent))}e{exponent}")
