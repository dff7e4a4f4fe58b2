"""Means and their contrasts among people who were held out, from blurred sums by cell."""

from dataclasses import dataclass

import numpy as np

from trialweave_protocol.wire import Flags, Floats

# People in a cell, for it to have a mean of its own: at least so many, and so many noise SDs.
_FEWEST, _EVIDENT = 20, 3
_SIDES_DIFFER = 0.3  # how far two groups' variances are expected to, as a share of the pooled one


@dataclass(frozen=True)
class Cells:
    """A partition of the people. Each has a score whose mean is the treatment's effect in them."""

    people: Floats
    totals: Floats  # of the scores, less the `centre`
    centre: float
    variances: Floats  # of one person's score
    people_noise: float  # standard deviations
    total_noise: float

    @property
    def shares(self) -> Floats:
        return self.people / self.people.sum()

    @property
    def measured(self) -> Flags:
        return self.people >= max(_FEWEST, _EVIDENT * self.people_noise)

    def effect(self, cell: int) -> tuple[float, float]:
        """With its variance, as are the results below."""
        people, mean = self.people[cell], self.totals[cell] / self.people[cell]
        blur = self.total_noise**2 + (mean * self.people_noise) ** 2
        return self.centre + mean, self.variances[cell] / people + blur / people**2

    def mean(self, weights: Floats, less: float) -> tuple[float, float]:
        """Over everyone, of their cell's weight × (their score − `less`)."""
        whole, offset = self.people.sum(), self.centre - less
        totals = weights * (self.totals + offset * self.people)
        value = totals.sum() / whole
        # A cell too small for a mean of its own would add only noise to the spread between cells.
        means = weights * (offset + self.measured * self.totals / self.people)
        sampling = self.people @ (weights**2 * self.variances + (means - value) ** 2)
        blur = np.square(
            [weights * self.total_noise, (weights * offset - value) * self.people_noise]
        )
        return float(value), float((sampling + blur.sum()) / whole**2)

    def covariance(self, weights: Floats) -> tuple[float, float]:
        """Between people's weights and their scores: the gain over giving the weights at random."""
        average = self.centre + self.totals.sum() / self.people.sum()
        return self.mean(weights - self.shares @ weights, average)


def variances_within(people: Floats, squares: Floats, noise: float) -> Floats:
    """Each group's, drawn towards that of all as far as its blurred sum of squares is in doubt."""
    people = people.clip(1e-9)
    pooled = max(squares.sum(), noise, 1e-24) / people.sum()
    doubt = noise**2 / people**2 + 2 * pooled**2 / people
    trusted = 1 / (1 + doubt / (_SIDES_DIFFER * pooled) ** 2)
    return np.maximum(pooled + trusted * (squares / people - pooled), pooled / 10)
