"""Features as one byte each, so that a split search is a histogram pass and needs no sorting."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from trialweave_protocol.wire import Floats

Bytes = NDArray[np.uint8]

MOST_BINS = 255  # bin 0 is kept for missing values


@dataclass(frozen=True)
class Bins:
    edges: tuple[Floats, ...]

    @classmethod
    def of(cls, features: Floats) -> Self:
        return cls(tuple(_edges(values[~np.isnan(values)]) for values in features.T))

    def codes(self, features: Floats) -> Bytes:
        """Bin numbers, features × rows. With no features there is one constant row."""
        codes = np.ones((max(len(self.edges), 1), len(features)), dtype=np.uint8)
        for feature, edges in enumerate(self.edges):
            values = features[:, feature]
            codes[feature] = np.where(np.isnan(values), 0, 1 + np.searchsorted(edges, values))
        return codes


def _edges(values: Floats) -> Floats:
    distinct, counts = np.unique(values, return_counts=True)
    gaps = distinct[:-1] / 2 + distinct[1:] / 2
    if len(distinct) <= MOST_BINS:
        return gaps
    ranks = np.arange(1, MOST_BINS) * len(values) / MOST_BINS
    return gaps[np.unique(np.searchsorted(np.cumsum(counts), ranks).clip(max=len(gaps) - 1))]
