"""Moments of a population that is spread over several sites, and how two populations differ."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Self

import numpy as np

from trialweave_protocol.features import MOST_FEATURES, Feature, Features
from trialweave_protocol.operations.summarise import Summary
from trialweave_protocol.variables import Rows
from trialweave_protocol.wire import Floats


def merge(
    sizes: Sequence[int], means: Sequence[Floats], covariances: Sequence[Floats]
) -> tuple[Floats, Floats]:
    mean = np.average(means, axis=0, weights=sizes)
    spreads = [c + np.outer(m - mean, m - mean) for m, c in zip(means, covariances, strict=True)]
    return mean, np.average(spreads, axis=0, weights=sizes)


@dataclass(frozen=True)
class Population:
    """Each term's mean and standard deviation. A published table may lack the latter."""

    n: int
    means: Floats
    deviations: Floats

    @classmethod
    def of(cls, summaries: Collection[Summary]) -> Self:
        sizes = [summary.participants.n for summary in summaries]
        means, covariance = merge(
            sizes,
            [summary.means for summary in summaries],
            [np.diag(np.square(summary.deviations)) for summary in summaries],
        )
        return cls(sum(sizes), means, np.sqrt(np.diag(covariance)))


@dataclass(frozen=True)
class Comparison:
    rows: Rows
    trials: Population
    target: Population

    @property
    def target_deviations(self) -> Floats:
        """The trials' stand in for those that are not known."""
        known = self.target.deviations
        return np.where(np.isnan(known), self.trials.deviations, known)

    @property
    def spreads(self) -> Floats:
        """What differences are standardised by. A term that is constant throughout has 1."""
        spreads = np.sqrt((self.trials.deviations**2 + self.target_deviations**2) / 2)
        return np.where(spreads > 1e-9 * np.abs(self.target.means), spreads, 1)

    @property
    def differences(self) -> Floats:
        return (self.target.means - self.trials.means) / self.spreads

    def in_own_units(self, values: Floats, centred: bool = True) -> Floats:
        numbers = [self.rows.covariates.get(term) for term in self.rows.terms]
        scales = [number.scale if number else 1 for number in numbers]
        centres = [(number.center or 0) if number and centred else 0 for number in numbers]
        return values * scales + centres

    def measurements(self) -> list[int]:
        """The terms that are not indicators. A number coded 0 and 1 gives itself away."""
        means = self.in_own_units(self.trials.means)
        variances = np.square(self.in_own_units(self.trials.deviations, centred=False))
        return np.flatnonzero(np.abs(variances - means * (1 - means)) > 1e-9).tolist()

    def scaling(self) -> Features:
        """The terms, standardised alike at every site."""
        return Features(centres=self.target.means, scales=self.spreads)

    def features(self) -> Features:
        """Squares, products and waves, in the order in which a small site should give them up.

        Terms that differ most come first, since a curve in them misleads most.
        """
        order = np.argsort(-np.abs(self.differences).round(6), kind="stable").tolist()
        measurements = self.measurements()
        measured = [term for term in order if term in measurements]
        owners = [name for name in self.rows.covariates for _ in self.rows.terms_of([name])]
        squares = [Feature("product", term, term) for term in measured]
        leading = order[: int(np.sqrt(2 * MOST_FEATURES))]
        products = [
            Feature("product", leading[first], leading[second])
            for first, second in sorted(combinations(range(len(leading)), 2), key=sum)
            if owners[leading[first]] != owners[leading[second]]
        ]
        waves = [Feature(kind, term, term) for term in measured for kind in ("sine", "cosine")]
        first = len(order) * 2
        listed = [*squares, *products[:first], *waves, *products[first:]][:MOST_FEATURES]
        return self.scaling().model_copy(update={"listed": tuple(listed)})
