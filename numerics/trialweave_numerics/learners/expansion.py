"""Groups of smooth columns for the sparse smoother. They follow the data and never leave a site."""

from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple, Self

import numpy as np
from numpy.polynomial.chebyshev import chebvander
from numpy.typing import NDArray

from trialweave_numerics.tall_matrices import row_blocks
from trialweave_protocol.bases import knots_reached
from trialweave_protocol.wire import Flags, Floats

WAVES = 10
BENDS = 4
PAIR_ORDER = 12  # the largest product of two frequencies in an interaction


class Shape(IntEnum):
    """Groups of one shape learn from each other how often that shape matters."""

    CONSTANT = 0
    LINE = 1
    CURVE = 2
    PRODUCT = 3
    SURFACE = 4


Group = tuple[Shape, Floats]


@dataclass(frozen=True)
class Columns:
    """One feature's columns at some rows. All are 0, their mean, where the value is missing."""

    line: Floats
    bends: Floats  # changes of slope: smooth, and linear in the tails
    waves: Floats  # cosines of the rank: rough, and indifferent to skew

    def groups(self) -> list[Group]:
        curves = [(Shape.CURVE, self.bends), (Shape.CURVE, self.waves)]
        return [(Shape.LINE, self.line), *(curves if self.bends.shape[1] else [])]

    def interactions(self, other: Self) -> list[Group]:
        orders = np.outer(*(np.arange(1, part.waves.shape[1] + 1) for part in (self, other)))
        first, second = np.nonzero(orders <= PAIR_ORDER)
        surface = [(Shape.SURFACE, self.waves[:, first] * other.waves[:, second])]
        return [(Shape.PRODUCT, self.line * other.line), *(surface if len(first) > 1 else [])]


class Places(NamedTuple):
    """Where rows lie among a feature's knots."""

    below: NDArray[np.uint8]
    share: Floats  # of the way to the next knot
    missing: Flags


@dataclass(frozen=True)
class Interpolated:
    """A table's columns at some places. Only the rows or sums that are asked for are formed."""

    table: Floats
    places: Places

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.places.share), self.table.shape[1]

    def __getitem__(self, rows: slice) -> Floats:
        below, share = self.places.below[rows], self.places.share[rows]
        columns: Floats = np.diff(self.table, axis=0).take(below, axis=0)
        for part in row_blocks(len(columns)):
            columns[part] *= share[part, None]
            columns[part] += self.table.take(below[part], axis=0)
        columns[self.places.missing[rows]] = 0
        return columns

    def __matmul__(self, coefficients: Floats) -> Floats:
        each = (Interpolated(own[:, None], self.places)[:] for own in (self.table @ coefficients).T)
        return np.hstack(list(each))


@dataclass(frozen=True)
class Expansion:
    """One feature's columns as a table, interpolated linearly and held constant outside."""

    feature: int
    of_missingness: bool
    knots: Floats
    table: Floats  # knots × (line, bends, waves)
    n_bends: int

    def at(self, features: Floats) -> Columns:
        return self.split(Interpolated(self.table, self.places(features))[:])

    def sums(self, places: Places, weights: Floats) -> Columns:
        """`weights @ column` for each of the columns, which are never formed, as a single row."""
        below, count = places.below.astype(np.intp), len(self.knots)
        weights = np.where(places.missing, 0, weights) if places.missing.any() else weights
        moved = np.bincount(below, weights * places.share, count)
        masses = np.bincount(below, weights, count) - moved
        masses[1:] += moved[:-1]
        return self.split(masses[None] @ self.table)

    def places(self, features: Floats) -> Places:
        values = _values(features, self.feature, self.of_missingness)
        within = np.fmin(np.fmax(values, self.knots[0]), self.knots[-1])
        below = knots_reached(within, self.knots[1:-1])
        share = (within - self.knots.take(below)) / np.diff(self.knots).take(below)
        return Places(below.astype(np.uint8), share, np.isnan(values))

    def split(self, columns: Floats) -> Columns:
        waves = 1 + self.n_bends
        return Columns(columns[:, :1], columns[:, 1:waves], columns[:, waves:])


def expansions(features: Floats) -> list[Expansion]:
    """An expansion for each feature that varies, and for its missingness if that varies."""
    found = []
    for feature in range(features.shape[1]):
        for of_missingness in (False, True)[: 1 + np.isnan(features[:, feature]).any()]:
            values = _values(features, feature, of_missingness)
            known = np.sort(values[~np.isnan(values)])
            if len(known) and known[0] < known[-1]:
                found.append(Expansion(feature, of_missingness, *_tabulate(known)))
    return found


def _values(features: Floats, feature: int, of_missingness: bool) -> Floats:
    values = features[:, feature].astype(np.float64, copy=False)
    return np.isnan(values).astype(np.float64) if of_missingness else values


def _tabulate(ordered: Floats) -> tuple[Floats, Floats, int]:
    # Evenly spaced ranks stand in for the rows, and leave a few wild values no leverage.
    values = ordered[((np.arange(128) + 0.5) / 128 * len(ordered)).astype(np.intp)]
    if values[0] == values[-1]:
        values[[0, -1]] = ordered[[0, -1]]
    knots, first, counts = np.unique(values, return_index=True, return_counts=True)
    ranks = np.repeat(first + counts / 2, counts) / len(values)
    line = _normalised(values[:, None])
    waves = chebvander(np.cos(np.pi * ranks), min(WAVES, len(knots) - 1))[:, 1:]
    waves = _normalised(waves / np.arange(1, waves.shape[1] + 1))
    n_bends = min(BENDS, len(knots) - 2)
    corners = line[first[1:-1][:: max(len(knots) // 16, 1)], 0]
    hinges = np.abs(line - corners)
    hinges -= hinges.mean(axis=0) + line * (line.T @ hinges) / len(line)
    directions, sizes, _ = np.linalg.svd(hinges, full_matrices=False)
    bends = _normalised((directions * sizes)[:, :n_bends])
    return knots, np.hstack([line, bends, waves])[first], n_bends


def _normalised(columns: Floats) -> Floats:
    """Centred, and scaled so that standard normal coefficients give a function of variance 1."""
    centred = columns - columns.mean(axis=0)
    return centred / (np.sqrt(np.square(centred).sum() / len(centred)) or 1.0)
