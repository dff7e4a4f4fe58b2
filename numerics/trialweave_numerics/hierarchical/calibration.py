"""How the real people's cross-products differ from the made-up people's, where both are known."""

from typing import NamedTuple, Self

import numpy as np

from trialweave_protocol.wire import Floats

MOST_RATIO = 4.0  # between the two variances of a direction; beyond it, both rest on a few people


class Calibration(NamedTuple):
    """A change of inner product that is exact within the terms' span, and none outside it."""

    directions: Floats  # at each made-up person; uncorrelated among them and among the real ones
    weights: Floats
    excess: Floats  # of each direction's real variance over its made-up one, which is about 1

    @classmethod
    def of(cls, columns: Floats, weights: Floats, real: Floats, noise: float) -> Self:
        """`real` stands for the weighted cross-products of `columns`, with noise in each entry."""
        gram = (columns * weights[:, None]).T @ columns
        # Directions that the noise could swamp, or that hardly vary, are left as they are.
        ridge = np.diag(3 * noise * np.sqrt(len(gram)) + 0.01 * np.diag(gram) + 1e-9)
        root = np.linalg.inv(np.linalg.cholesky(gram + ridge)).T
        excess, vectors = np.linalg.eigh(root.T @ (real - gram) @ root)
        excess = (1 + excess).clip(1 / MOST_RATIO, MOST_RATIO) - 1
        return cls(columns @ (root @ vectors), weights, excess)

    @property
    def mismatch(self) -> float:
        """The mean square error of a correlation between terms, as the made-up people have it."""
        return float(np.sum(self.excess**2) / max(len(self.excess), 1) ** 2)

    def response(self, made_up: Floats) -> Floats:
        along = self.directions.T @ made_up * self.excess[:, None]
        return made_up + (self.directions * self.weights[:, None]) @ along

    def scatter(self, made_up: Floats) -> Floats:
        scaled = self.directions * np.sqrt(self.weights)[:, None]
        return made_up + scaled @ (scaled.T @ made_up * (np.sqrt(1 + self.excess) - 1)[:, None])
