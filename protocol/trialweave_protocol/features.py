"""The public columns on which trials and a target are matched, and on which outcomes are modelled.

A design has an intercept, the terms, and then any features: curves and products of the terms.
"""

from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from typing import Literal, NamedTuple

import numpy as np
from pydantic import NonNegativeInt

from trialweave_protocol.wire import Array, Flags, Floats, Integers, Wire

# Per standard deviation. Beside a line and a square, the two waves add skew and tail weight.
_FREQUENCY = 1.5
_WAVE_REACH = 1.5
# In standard deviations. Features level off beyond it, and the terms' own lines go on.
_FURTHEST = 4.0


class Feature(NamedTuple):
    """The product of two standardised terms, or a wave in the first."""

    kind: Literal["product", "sine", "cosine"]
    first: NonNegativeInt
    second: NonNegativeInt


class Features(Wire):
    """By term. A level's indicator keeps its 0 and 1."""

    centres: Array
    scales: Array
    reaches: Array  # one person's part in the standardised term
    categories: tuple[int, ...]  # the covariate whose level it is, or -1 for a number
    listed: tuple[Feature, ...] = ()

    @property
    def width(self) -> int:
        return 1 + len(self.centres) + len(self.listed)

    @cached_property
    def reach(self) -> Floats:
        """One person's part in each column of the design."""
        held = np.minimum(self.reaches, _FURTHEST)
        more = [held[a] * held[b] if k == "product" else _WAVE_REACH for k, a, b in self.listed]
        return np.concatenate([[1], self.reaches, more])

    def design(self, terms: Floats) -> Floats:
        """From a column per term. What rests on a missing value is NaN."""
        return self.written_design(len(terms), lambda lines: np.copyto(lines, terms))

    def written_design(self, people: int, write: Callable[[Floats], object]) -> Floats:
        """`write` puts the terms in their place, which saves a copy of them."""
        design = np.empty((people, self.width), order="F")
        design[:, 0] = 1
        write(lines := design[:, 1 : 1 + len(self.centres)])
        for column, centre, scale in zip(lines.T, self.centres, self.scales, strict=True):
            if (centre, scale) != (0, 1):
                column -= centre
                column /= scale
        for column, (kind, first, second) in zip(
            design.T[1 + len(self.centres) :], self.listed, strict=True
        ):
            lines[:, first].clip(-_FURTHEST, _FURTHEST, out=column)
            if kind == "product":
                column *= lines[:, second].clip(-_FURTHEST, _FURTHEST)
            else:
                column *= _FREQUENCY
                (np.sin if kind == "sine" else np.cos)(column, out=column)
        return design

    def expected_design(self, terms: Floats, unsure: Flags, covariance: Floats) -> Floats:
        """The `unsure` terms are means, about which their standardised values vary normally."""
        design = self.design(terms)
        for column, (kind, a, b) in zip(design.T[1 + len(covariance) :], self.listed, strict=True):
            variance = covariance[a, b] * (unsure[:, a] & unsure[:, b])
            if kind == "product":
                column += variance
            else:
                column *= np.exp(-(_FREQUENCY**2) * variance / 2)
        return design

    def pairs(self, columns: Sequence[int] | None = None) -> tuple[Integers, Integers]:
        """The cross-products of some columns that do not follow from those columns' sums."""
        owners = [-1, *self.categories, *[-1] * len(self.listed)]
        return _pairs(tuple(owners if columns is None else (owners[each] for each in columns)))

    def products(
        self, sums: Floats, paired: Floats, columns: Sequence[int] | None = None
    ) -> Floats:
        """The whole matrix, from the columns' sums and their `pairs`."""
        matrix, (first, second) = np.diag(sums), self.pairs(columns)
        matrix[0] = matrix[:, 0] = sums
        matrix[first, second] = matrix[second, first] = paired
        return matrix


@lru_cache(maxsize=16)
def _pairs(owners: tuple[int, ...]) -> tuple[Integers, Integers]:
    pairs, owner = np.array(np.triu_indices(len(owners))), np.array(owners)
    first, second = owner[pairs]
    pairs = np.ascontiguousarray(pairs[:, (pairs[0] > 0) & ((first != second) | (first < 0))])
    pairs.setflags(write=False)
    return pairs[0], pairs[1]
