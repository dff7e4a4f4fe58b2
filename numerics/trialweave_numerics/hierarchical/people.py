"""A site's rows, and the means to evaluate terms on them without a wide matrix of all the rows."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from trialweave_numerics.hierarchical.search import Search
from trialweave_numerics.hierarchical.vocabulary import Heights, Vocabulary
from trialweave_protocol.bases import Term
from trialweave_protocol.wire import Floats, Integers

BLOCK_ROWS = 4000


class Columns(NamedTuple):
    """Each is a combination of the terms, or without `weights` one term."""

    terms: Sequence[Term]
    weights: Floats | None = None  # terms × columns

    @property
    def width(self) -> int:
        return len(self.terms) if self.weights is None else self.weights.shape[1]

    def on(self, heights: Heights) -> Floats:
        design = heights.design(self.terms)
        return design if self.weights is None else design @ self.weights

    def combined(self, weights: Floats) -> "Columns":
        """New columns, each a combination of these."""
        weights = weights if self.weights is None else self.weights @ weights
        used = np.flatnonzero(weights.any(axis=1)).tolist()
        return Columns([self.terms[place] for place in used], weights[used])

    def beside(self, terms: Sequence[Term]) -> "Columns":
        weights = np.eye(len(self.terms)) if self.weights is None else self.weights
        weights = np.pad(weights, (0, len(terms)))
        weights[len(self.terms) :, self.width :] = np.eye(len(terms))
        return Columns([*self.terms, *terms], weights)


@dataclass(frozen=True)
class People:
    vocabulary: Vocabulary
    covariates: Floats  # clamped
    contrast: Floats  # the treatment less its probability
    multiplier: Floats  # of the effect terms: the contrast, times the risk scale if there is one
    measured: Floats  # the outcome, moved to where the covariates were clamped
    observed: Floats
    binary: bool
    clusters: Integers
    smallest_cell: int
    searched: Integers  # the rows that searches and screens use
    remembered: Heights | None  # of all rows, where they make one block

    def searched_heights(self) -> Heights:
        return self.remembered or Heights(self.covariates[self.searched])

    def forget_heights(self) -> None:
        """Those of a whole catalogue take many times the room of the rows."""
        if self.remembered:
            self.remembered.known.clear()

    def search(self) -> Search:
        return Search(self.vocabulary, self.searched_heights(), self.multiplier[self.searched])

    def design(self, terms: Sequence[Term], weights: Floats | None = None) -> Floats:
        """On all rows, so for a few terms or a few combinations of many."""
        columns = Columns(terms, weights)
        shape = (len(terms),) if weights is None else weights.shape[1:]
        design = np.empty((len(self.covariates), *shape), order="F")
        for rows, heights in self.blocks():
            design[rows] = columns.on(heights)
        return design

    def products(self, block: Callable[[slice, Heights], Floats]) -> Floats:
        """The cross-products of the matrix that `block` gives a few rows at a time."""
        matrices = (block(rows, heights) for rows, heights in self.blocks())
        return np.asarray(sum(matrix.T @ matrix for matrix in matrices))

    def blocks(self) -> Iterator[tuple[slice, Heights]]:
        for rows in row_blocks(len(self.covariates)):
            yield rows, self.remembered or Heights(self.covariates[rows])


def row_blocks(count: int) -> list[slice]:
    return [slice(start, start + BLOCK_ROWS) for start in range(0, count, BLOCK_ROWS)]
