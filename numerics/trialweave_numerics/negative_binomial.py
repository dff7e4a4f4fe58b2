"""The negative binomial likelihood: a count with mean μ has variance μ + αμ².

α is the overdispersion, which is 1/θ in R's `glm.nb`. At 0 the model is Poisson's.
"""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from trialweave_protocol.wire import Floats

MOST_OVERDISPERSION = 1000.0
_MOST_STEPS = 100
_SERIES_BELOW = 1e-3  # in αμ, where the exact expressions lose their digits
_LARGEST_EXPONENT = 100.0


class Counted:
    """One trial's counts."""

    def __init__(self, counts: Floats) -> None:
        self.counts = counts

    @cached_property
    def _steps(self) -> tuple[Floats, Floats]:
        """Each whole number j, and the people with more. Γ(y + 1/α) is a product over j < y."""
        people = np.bincount(self.counts.astype(np.intp))
        return np.arange(len(people) - 1.0), np.cumsum(people[::-1], dtype=np.float64)[::-1][1:]

    def value(self, means: Floats, alpha: float) -> float:
        steps, beyond = self._steps
        spread = np.log1p(alpha * means)
        rest = self.counts * (np.log(means) - spread) - (spread / alpha if alpha else means)
        return float(beyond @ np.log1p(alpha * steps) + rest.sum())

    def means(self, offset: Floats, alpha: float) -> Floats:
        """At the best intercept. Someone must have an event."""
        means = np.exp(np.maximum(offset - offset.max(), -_LARGEST_EXPONENT))
        means *= self.counts.sum() / means.sum()
        return self.levelled(means, alpha) if alpha else means

    def levelled(self, means: Floats, alpha: float) -> Floats:
        """Times the factor that maximises the likelihood."""
        longest, last = 2.0, 0.0
        for _ in range(_MOST_STEPS):
            shrink = 1 / (1 + alpha * means)
            score = (self.counts - means) @ shrink
            step = float(score / ((means * (1 + alpha * self.counts)) @ shrink**2))
            longest /= 1 + (step * last < 0 and abs(step) > longest / 2)
            last = max(min(step, longest), -longest)
            means = means * np.exp(last)
            if abs(step) < 1e-6:
                break
        return means

    def in_overdispersion(self, means: Floats, alpha: float) -> tuple[float, float]:
        """The score for α, and its observed information with the intercept profiled out."""
        (steps, beyond), counts = self._steps, self.counts
        excess = alpha * means
        shrink, small = 1 / (1 + excess), excess < _SERIES_BELOW
        steps, damped, safe = steps / (1 + alpha * steps), means * shrink, np.maximum(excess, 1e-9)
        bend = (np.log1p(excess) - excess * shrink) / safe**2
        turn = (shrink**2 - 2 * bend) / safe
        if len(x := excess[small]):
            bend[small] = 1 / 2 - x * (2 / 3 - x * (3 / 4 - x * 4 / 5))
            turn[small] = -2 / 3 + x * (3 / 2 - x * 12 / 5)
        score = beyond @ steps + means**2 @ bend - counts @ damped
        information = beyond @ steps**2 - counts @ damped**2 - means**3 @ turn
        slopes = damped * shrink
        information -= (slopes @ (counts - means)) ** 2 / (slopes @ (1 + alpha * counts))
        return float(score), float(information)


def best_overdispersion(strata: Sequence[tuple[Counted, Floats]]) -> float:
    """One for all strata, each of which comes with its offsets and has its own intercept."""
    fits = [(each, each.means(offset, 0)) for each, offset in strata]
    excess = sum(np.sum((each.counts - means) ** 2 - each.counts) for each, means in fits)
    if excess <= 0:
        return 0.0
    low, high = 0.0, MOST_OVERDISPERSION
    alpha = min(float(excess / sum(means @ means for _, means in fits)), high / 2)
    for _ in range(_MOST_STEPS):
        fits = [(each, each.levelled(means, alpha)) for each, means in fits]
        score, information = np.sum([each.in_overdispersion(m, alpha) for each, m in fits], axis=0)
        low, high = (alpha, high) if score > 0 else (low, alpha)
        guess = alpha + float(score / information) if information > 0 else np.inf
        alpha = guess if low <= guess <= high else min((low + high) / 2, 4 * alpha)
        if score**2 < 1e-8 * information or high - low < 1e-12 * high:
            break
    return alpha
