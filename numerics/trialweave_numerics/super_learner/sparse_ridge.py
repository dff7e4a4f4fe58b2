"""A ridge regression of outcome = m(x) + contrast·τ(x) in which each group of columns may vanish.

Every group has its own prior variance, found by MacKay's fixed point for the marginal likelihood.
"""

from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import numpy as np
from scipy.linalg.lapack import dpotrf, dtrtri

from trialweave_numerics.learners.expansion import expansions
from trialweave_numerics.tall_matrices import row_blocks, signed_products, standardise
from trialweave_protocol.wire import Flags, Floats, Integers

MOST_CURVES = 5
MOST_PRODUCTS = 6
MOST_SURFACES = 2
_SWEEPS = 12
# Added to a curved group's degrees of freedom. One column then needs two standard errors to stay.
_SPARSITY = 0.5


class Group(NamedTuple):
    columns: Floats
    sparsity: float = _SPARSITY


class Dictionary:
    """The columns on offer. They follow the rows' ranks, so they never leave a site."""

    def __init__(self, columns: Floats) -> None:
        self._columns = columns = np.asfortranarray(columns)
        self._parts = parts = expansions(columns)
        self.lines = columns[:, [part.feature for part in parts]]
        standardise(self.lines)
        # A curve has 15 columns, so only those that a fold has chosen are formed.
        self._curves = cache(lambda index: parts[index].at(columns))

    def linear(self) -> list[Group]:
        return [Group(line[:, None], sparsity=0) for line in self.lines.T]

    def curved(self, signal: Floats) -> Iterator[Group]:
        """The curves and interactions that go best with `signal`, which is 0 in held-out rows."""
        lines, parts, curves = self.lines, self._parts, self._curves
        bendable = [index for index, part in enumerate(parts) if part.n_bends]
        bendable.sort(key=lambda at: -np.square(parts[at].sums(self._columns, signal).waves).sum())
        for index in bendable[:MOST_CURVES]:
            yield Group((lines[:, [index]] ** 2 - 1) / 2)
            yield Group(curves(index).bends)
            yield Group(curves(index).waves[:, :8])
        first, second = np.triu_indices(len(parts), 1)
        scores = np.abs(signed_products(lines, signal))[first, second]
        for rank, pair in enumerate(np.argsort(-scores)[:MOST_PRODUCTS]):
            one, other = first[pair], second[pair]
            yield Group(lines[:, [one]] * lines[:, [other]])
            if rank < MOST_SURFACES:
                waves = curves(one).waves[:, :3, None] * curves(other).waves[:, None, :3]
                yield Group(waves.reshape(len(signal), -1))


def fit_surfaces(
    main: list[Group], effect: list[Group], treated: Flags, outcome: Floats, training: Flags
) -> Floats:
    """Every row's predictions under treatment and control, from the training rows."""
    share = treated[training].mean()
    centre, scale = outcome[training].mean(), outcome[training].std() or 1.0
    constant = Group(np.ones((len(outcome), 1)), sparsity=0)
    groups = [constant, *main, constant, *effect]
    owner = np.repeat(np.arange(len(groups)), [group.columns.shape[1] for group in groups])
    first_of_effect = np.count_nonzero(owner <= len(main))
    response = (outcome[:, None] - centre) / scale
    products = np.zeros((len(owner) + 1, len(owner) + 1))
    for rows in row_blocks(len(outcome)):
        parts = [*(group.columns[rows] for group in groups), response[rows]]
        block = np.concatenate(parts, axis=1, out=np.empty((len(products), len(parts[0]))).T)
        block[:, :first_of_effect] *= training[rows, None]
        block[:, first_of_effect:-1] *= (training[rows] * (treated[rows] - share))[:, None]
        block[:, -1] *= training[rows]
        products += block.T @ block
    coefficients = scale * _posterior_mean(
        products,
        int(training.sum()),
        owner,
        np.array([group.sparsity for group in groups]),
        np.array([group is constant for group in groups]),
    )
    baseline, difference = np.zeros((2, len(outcome)))
    for index in np.unique(owner[coefficients != 0]):
        surface = difference if index > len(main) else baseline
        surface += np.dot(groups[index].columns, coefficients[owner == index])
    return centre + baseline[:, None] + np.outer(difference, [1 - share, -share])


def _posterior_mean(
    products: Floats, n: int, owner: Integers, sparsity: Floats, flat: Flags
) -> Floats:
    """`products` are the cross-products of the columns and, last, the response, over `n` rows."""
    cross, total = products[-1], products[-1, -1]
    variances, noise = np.where(flat, 1e4, 0.1), 0.5
    for _ in range(_SWEEPS):
        live = np.flatnonzero(variances[owner] > 1e-3 * noise / n)
        ridge, block = noise / variances[owner[live]], products[live].take(live, axis=1)
        root = _inverse_root(block, ridge)
        mean = root @ cross[live] @ root
        freedom = np.bincount(owner[live], 1 - ridge * np.square(root).sum(axis=0), len(flat))
        squares = np.bincount(owner[live], mean**2, len(flat))
        variances = np.where(flat, variances, squares / (freedom + sparsity + 1e-9))
        unexplained = total - 2 * mean @ cross[live] + mean @ block @ mean
        noise = max(unexplained / max(n - freedom.sum(), 1), 1e-6)
    coefficients = np.zeros(len(owner))
    coefficients[live] = mean
    return coefficients


def _inverse_root(gram: Floats, ridge: Floats) -> Floats:
    """R, such that R′R is the inverse of the ridged matrix, in a third of an inversion's time."""
    ridged = gram.copy()
    # Equal columns under a noiseless outcome would otherwise be singular to rounding.
    np.fill_diagonal(ridged, gram.diagonal() * (1 + 1e-12) + ridge)
    factor, failed = dpotrf(ridged.T, lower=True, overwrite_a=True)
    if failed:
        raise np.linalg.LinAlgError("the cross-products are not positive definite")
    return dtrtri(factor, lower=True, overwrite_c=True)[0]
