"""What arms' released means and deviations say of a level's or a count's likelihood.

These rough figures set the noise and the start of a fit. No estimate rests on them.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from trialweave_numerics.meta.gauging import Gauged
from trialweave_numerics.negative_binomial import MOST_OVERDISPERSION
from trialweave_protocol.cohorts import CohortDefinition
from trialweave_protocol.operations.standing import Overview
from trialweave_protocol.wire import Floats

_MOST_OF_A_LEVEL = 0.3  # a person's information, which nears 1/3 as the levels become many
# Of the overdispersion beside covariates, whose few largest rates can suggest any.
_USUAL, _MOST_AT_FIRST = 0.7, 2.0
_LONGEST_STEP = 3.0  # as a factor on it, where it makes up most of the variance
_PEOPLE_LIKE_THE_REST = 20  # who steady a small arm's blurred figures


class Score(NamedTuple):
    """Of one person, by arm."""

    part: Floats  # how far their outcome moves it
    information: Floats


def _own_share(people: Floats) -> Floats:
    return people / (people + _PEOPLE_LIKE_THE_REST)


class ArmMoments:
    def __init__(
        self,
        rows: CohortDefinition,
        trials: Mapping[str, tuple[Overview, Floats]],
        gauge: Gauged | None = None,
    ) -> None:
        """`trials` have their sizes by arm."""
        self.rows, self.are_counts = rows, rows.family == "negative-binomial"
        self._arms = {
            name: np.array([sizes * (np.array(each.sds) > 0), each.means, np.square(each.sds)])
            for name, (each, sizes) in trials.items()
            if each.means
        }
        people, means, variances = np.hstack([np.zeros((3, 0)), *self._arms.values()])
        if gauge:
            people = np.array([sum(sizes.sum() for _, sizes in trials.values())])
            means, variances = np.array([[gauge.means[""]], [gauge.spreads[""] ** 2]])
        self.people = max(float(people.sum()), 1)
        self.mean, self.variance = (
            max(float(people @ each), 0.5) / self.people for each in (means, variances)
        )
        squares = max(float(people @ means**2) / self.people, self.mean**2)
        excess = (self.variance - self.mean) / squares * self.are_counts
        if gauge and gauge.regression:
            # Rates that the covariates foretell are no overdispersion, but the allowance is rough.
            foretold = np.exp(np.square(gauge.regression.slopes).sum())
            excess = max((1 + excess) / foretold - 1, min(excess, _USUAL))
        most = _MOST_AT_FIRST if rows.terms else MOST_OVERDISPERSION
        self.overdispersion = float(np.clip(excess, 0, most))

    def means(self, name: str) -> Floats:
        """A trial's by arm, drawn towards that of all."""
        people, own, _ = self._arms.get(name, np.zeros((3, self.rows.arms)))
        return np.asarray(self.mean + _own_share(people) * (own.clip(0) - self.mean))

    def score(self, name: str, overdispersion: float | None = None) -> Score:
        """In a model with that overdispersion, or else in the trial's own fit."""
        people, own, variances = self._arms.get(name, np.zeros((3, self.rows.arms)))
        means = self.means(name)
        steady = self.variance + _own_share(people) * (variances - self.variance)
        # Information is not steadied. Too much would shrink the noise on an arm of few events.
        own, half = np.where(people > 0, own.clip(0), self.mean), 0.5 / np.maximum(people, 1)
        if not self.are_counts:
            alike = (people > 0) & (variances < _MOST_OF_A_LEVEL)
            unusual = np.minimum(np.abs(own - own.round()) + half, variances)
            information = np.where(alike, unusual, np.minimum(steady, _MOST_OF_A_LEVEL))
            return Score(np.ones(len(means)), information)
        steady = np.maximum(steady, means)
        inflation = steady / means if overdispersion is None else 1 + overdispersion * means
        residual = np.minimum(steady, self._widest(means, overdispersion or 0))
        # A trial's own fit finds the residual's overdispersion, and weights each person by that.
        weights = means / residual if overdispersion is None else 1 / inflation
        # With each arm's total blurred so, their difference has two deviations of noise.
        part = np.sqrt(2 * residual).clip(1) * weights
        return Score(part, (own + half * (people > 0)) / inflation)

    def _widest(self, means: Floats, alpha: float) -> Floats:
        """A residual's variance. What covariates or times at risk foretell is no part of it."""
        foretold = self.rows.terms or (self.rows.outcome and self.rows.outcome.exposure)
        return means * (1 + max(alpha, 1) * means) + (0 if foretold else np.inf)

    def overdispersion_parts(self, alpha: float) -> tuple[float, float]:
        """One person's, in the score for the overdispersion and in its information."""
        inflation, second_event = 1 + alpha * self.mean, 1 / (1 + alpha)
        variance = min(self.variance, float(self._widest(np.array(self.mean), alpha)))
        score = max(2 * max(variance, self.mean) / inflation**2, second_event)
        return score, 2 * score * max(self.mean / inflation, second_event)

    def stepped(self, alpha: float, sums: Floats, noise: Floats) -> tuple[float, float]:
        """The next overdispersion, and the factor by which it changes a typical count's variance.

        This is Newton's step in 1 ÷ that variance, in which the score is nearly straight.
        """
        (score, information), slope = sums, self.mean / (1 + alpha * self.mean)
        least = max(self.people * slope**2 / (1 + alpha) / 20, 2 * noise[1])
        step = score / max(information - 2 * slope * score, least)
        lowest = alpha / _LONGEST_STEP * (alpha * self.mean > 1)
        highest = min(_LONGEST_STEP * max(alpha, _USUAL), MOST_OVERDISPERSION)
        reached = float(np.clip(alpha + step, lowest, highest))
        return reached, (1 + reached * self.mean) / (1 + alpha * self.mean)
