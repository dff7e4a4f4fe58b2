"""One trial's rows, as the learners take them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from trialweave_protocol.wire import Floats, Integers


@dataclass(frozen=True)
class Sample:
    covariates: Floats  # people × covariates: numbers as measured, level indices, NaN if missing
    levels: Sequence[int]  # per covariate, the number of levels; 0 for a number
    treatment: Floats  # 0 or 1
    outcome: Floats  # continuous, or 0 or 1
    probability: Floats | float  # the known chance of treatment, for all or per person

    def __len__(self) -> int:
        return len(self.outcome)

    @property
    def propensity(self) -> Floats:
        """The chance of treatment, per person."""
        return np.full(len(self), self.probability, dtype=np.float64)

    def features(self) -> Floats:
        return features_of(self.covariates, self.levels)

    def some_rows(self, most: int, seed: int) -> Integers:
        """All rows, or `most` of them at random, in their order."""
        return np.sort(np.random.default_rng(seed).permutation(len(self))[:most])


def features_of(covariates: Floats, levels: Sequence[int]) -> Floats:
    """The covariates as numbers, with an indicator per level where there are three or more."""
    columns = [np.empty((len(covariates), 0))]
    for values, count in zip(covariates.T, levels, strict=True):
        column = values[:, None]
        if count > 2:
            column = np.where(np.isnan(column), np.nan, column == np.arange(count))
        columns.append(column)
    return np.vstack([column.T for column in columns]).T  # each column's values stay together
