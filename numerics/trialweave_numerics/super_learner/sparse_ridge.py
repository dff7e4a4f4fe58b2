"""A ridge regression of outcome = m(x) + contrast·τ(x) in which each group of columns may vanish.

Every group has its own prior variance, found by MacKay's fixed point for the marginal likelihood.
"""

from functools import cache

import numpy as np

from trialweave_numerics.arm_models import arms
from trialweave_numerics.learners.expansion import Interpolated, expansions
from trialweave_numerics.tall_matrices import (
    inverse_root,
    row_blocks,
    signed_products,
    standardise,
    take_rows,
)
from trialweave_protocol.wire import Flags, Floats, Integers

MOST_CURVES = 5
MOST_PRODUCTS = 6
MOST_SURFACES = 2
_SWEEPS = 12
# Added to a curved group's degrees of freedom. One column then needs two standard errors to stay.
_SPARSITY = 0.5

# By a name, so that m and τ can share the columns.
Groups = dict[tuple[str | int, ...], Floats | Interpolated]


class Dictionary:
    """The columns on offer. They follow the rows' ranks, so they never leave a site."""

    def __init__(self, columns: Floats, treated: Flags) -> None:
        columns = np.asfortranarray(columns)
        self._parts = parts = expansions(columns)
        self._treated = treated
        self.lines = columns[:, [part.feature for part in parts]].astype(np.float64, copy=False)
        standardise(self.lines)
        self._places = cache(lambda index: parts[index].places(columns))

    def curved(self, residual: Floats) -> tuple[Groups, Groups]:
        """The curves and interactions for m and for τ. `residual` is 0 in held-out rows."""
        share = self._treated.mean()
        treated, control = (signed_products(self.lines, residual * a) for a in arms(self._treated))
        return (
            self._best(residual, treated + control),
            self._best(residual * (self._treated - share), (1 - share) * treated - share * control),
        )

    def _best(self, signal: Floats, products: Floats) -> Groups:
        lines, parts, groups = self.lines, self._parts, Groups()

        def strength(index: int) -> float:
            return np.square(parts[index].sums(self._places(index), signal).waves).sum()

        def curves(index: int, waves: int) -> list[Interpolated]:
            table = parts[index].split(parts[index].table)
            tables = table.bends, table.waves[:, :waves]
            return [Interpolated(each, self._places(index)) for each in tables]

        bendable = [index for index, part in enumerate(parts) if part.n_bends]
        for index in sorted(bendable, key=strength, reverse=True)[:MOST_CURVES]:
            groups["square", index] = (lines[:, [index]] ** 2 - 1) / 2
            groups["bends", index], groups["waves", index] = curves(index, 8)
        first, second = np.triu_indices(len(products), 1)
        for rank, pair in enumerate(np.argsort(-np.abs(products[first, second]))[:MOST_PRODUCTS]):
            one, other = first[pair], second[pair]
            groups["product", pair] = lines[:, [one]] * lines[:, [other]]
            if rank < MOST_SURFACES:
                across, along = (curves(each, 3)[1][:].T for each in (one, other))
                waves = np.multiply(across[:, None], along, order="C")
                groups["surface", pair] = waves.reshape(-1, len(signal)).T
        return groups


def fit_surfaces(
    lines: Floats, main: Groups, effect: Groups, treated: Flags, outcome: Floats, training: Flags
) -> Floats:
    """Every row's predictions under treatment and control, from the training rows.

    Both m and τ have a constant and each of the `lines`, and then their own groups.
    """
    share = treated[training].mean()
    centre, scale = outcome[training].mean(), outcome[training].std() or 1.0
    curved, plain = main | effect, 1 + lines.shape[1]
    matrices: list[Floats | Interpolated] = [
        np.ones((len(lines), 1)),
        lines,
        *curved.values(),
        (outcome[:, None] - centre) / scale,
    ]
    ends = np.cumsum([matrix.shape[1] for matrix in matrices])
    places = dict(zip(curved, map(range, ends[1:], ends[2:]), strict=False))
    sides = [
        [*([at] for at in range(plain)), *map(places.__getitem__, own)] for own in (main, effect)
    ]
    groups = [*sides[0], *sides[1]]
    owner = np.repeat(np.arange(len(groups)), list(map(len, groups)))
    source = np.array([*(at for group in groups for at in group), ends[-1] - 1])
    modifies = np.append(owner >= len(sides[0]), False)

    # The contrast is constant within an arm, so a column is multiplied once for both m and τ.
    by_arm = np.zeros((2, ends[-1], ends[-1]))
    for rows in filter(lambda rows: training[rows].any(), row_blocks(len(outcome))):
        block = np.empty((len(training[rows]), ends[-1]), order="F")
        np.concatenate([matrix[rows] for matrix in matrices], axis=1, out=block)
        for within, arm in zip(by_arm, arms(treated[rows]), strict=True):
            part = take_rows(block, arm & training[rows])
            within += part.T @ part
    products = np.zeros((len(source), len(source)))
    for within, contrast in zip(by_arm, (1 - share, -share), strict=True):
        multiples = np.where(modifies, contrast, 1)
        products += within[source].take(source, axis=1) * np.outer(multiples, multiples)
    first = np.array([group[0] for group in groups])
    sparsity = _SPARSITY * (first >= plain)
    coefficients = np.zeros((ends[-1], 2))
    coefficients[source[:-1], 1 * modifies[:-1]] = scale * _posterior_mean(
        products, int(training.sum()), owner, sparsity, first == 0
    )
    surfaces = np.full((len(outcome), 2), [centre, 0])
    for matrix, own in zip(matrices, np.split(coefficients, ends[:-1]), strict=True):
        if own.any():
            surfaces += matrix @ own
    return surfaces @ np.array([[1, 1], [1 - share, -share]])


def _posterior_mean(
    products: Floats, n: int, owner: Integers, sparsity: Floats, flat: Flags
) -> Floats:
    """`products` are the cross-products of the columns and, last, the response, over `n` rows."""
    cross, total = products[-1], products[-1, -1]
    variances, noise = np.where(flat, 1e4, 0.1), 0.5
    for _ in range(_SWEEPS):
        live = np.flatnonzero(variances[owner] > 1e-3 * noise / n)
        ridge, block = noise / variances[owner[live]], products[live].take(live, axis=1)
        root = inverse_root(block, ridge)
        mean = root @ cross[live] @ root
        doubts = np.einsum("ij,ij->j", root, root)
        freedom = np.bincount(owner[live], 1 - ridge * doubts, len(flat))
        squares = np.bincount(owner[live], mean**2, len(flat))
        variances = np.where(flat, variances, squares / (freedom + sparsity + 1e-9))
        unexplained = total - 2 * mean @ cross[live] + mean @ block @ mean
        noise = max(unexplained / max(n - freedom.sum(), 1), 1e-6)
    coefficients = np.zeros(len(owner))
    coefficients[live] = mean
    return coefficients
