"""Products of a matrix with a row per person, formed without a copy of it."""

import numpy as np

from trialweave_protocol.wire import Floats

_BLOCK = 2048


def row_blocks(count: int) -> list[slice]:
    """Few enough rows at a time that their columns stay in the processor's cache."""
    return [slice(start, start + _BLOCK) for start in range(0, count, _BLOCK)]


def weighted_products(columns: Floats, weights: Floats) -> Floats:
    """X′WX for weights that are not negative."""
    products, roots = np.zeros((columns.shape[1],) * 2), np.sqrt(weights)[:, None]
    for rows in row_blocks(len(columns)):
        block = columns[rows] * roots[rows]
        products += block.T @ block
    return products


def signed_products(columns: Floats, weights: Floats) -> Floats:
    """X′WX for weights of either sign, at twice the cost."""
    products = np.zeros((columns.shape[1],) * 2)
    for rows in row_blocks(len(columns)):
        products += (columns[rows].T * weights[rows]) @ columns[rows]
    return products


def squared_lengths(columns: Floats, transform: Floats) -> Floats:
    """Of each row of `columns @ transform`, which is never held whole."""
    lengths = np.empty(len(columns))
    for rows in row_blocks(len(columns)):
        block = transform.T @ columns[rows].T
        lengths[rows] = np.einsum("ij,ij->j", block, block)
    return lengths


def highest_leverages(design: Floats) -> Floats:
    """The largest leverage in a regression on the first column, on the first two, and so on."""
    products = design.T @ design
    # With this, a column that earlier ones span adds nothing, where it would stop the factoring.
    products += np.diag(1e-12 * products.diagonal() + np.finfo(float).tiny)
    whitening = np.linalg.inv(np.linalg.cholesky(products))
    blocks = (np.square(whitening @ design[rows].T) for rows in row_blocks(len(design)))
    return np.max([block.cumsum(axis=0).max(axis=1) for block in blocks], axis=0)


def standardise(columns: Floats) -> tuple[Floats, Floats]:
    """Centre and scale in place. Gives the means, and the spreads: infinite for a constant."""
    centres, varies = columns.mean(axis=0), np.ptp(columns, axis=0) > 0
    columns -= centres
    squares = np.einsum("ij,ij->j", columns, columns)
    spreads = np.where(varies, np.sqrt(squares / len(columns)), np.inf)
    columns /= spreads
    return centres, spreads
