"""Features as one byte each, so that a split search is a histogram pass and needs no sorting."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray
from scipy.special import betaincinv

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
    # Bins hold fewer rows towards the ends, where a skewed number has most of its range. There
    # they must be well under the smallest leaf, or the outermost leaf is larger than it need be.
    ranks = betaincinv(1 / 3, 1 / 3, np.arange(1, MOST_BINS) / MOST_BINS) * len(values)
    # Edges that would coincide move to the next gaps, so that no bin is wasted.
    order = np.arange(len(ranks))
    skipped = np.maximum.accumulate(np.searchsorted(np.cumsum(counts), ranks) - order)
    return gaps[order + skipped.clip(max=len(gaps) - len(ranks))]
