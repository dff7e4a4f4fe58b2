"""Products of a matrix with a row per person, formed without a copy of it."""

import numpy as np

from trialweave_protocol.wire import Flags, Floats

_BLOCK = 2048


def row_blocks(count: int) -> list[slice]:
    """Few enough rows at a time that their columns stay in the processor's cache."""
    return [slice(start, start + _BLOCK) for start in range(0, count, _BLOCK)]


def take_rows(columns: Floats, chosen: Flags) -> Floats:
    """Unlike plain indexing, this keeps each column's values together, and may be no copy."""
    return columns if chosen.all() else columns.T.compress(chosen, axis=1).T


def weighted_products(columns: Floats, weights: Floats) -> Floats:
    """X′WX for weights that are not negative."""
    products, roots = np.zeros((columns.shape[1],) * 2), np.sqrt(weights)[:, None]
    for rows in row_blocks(len(columns)):
        block = columns[rows] * roots[rows]
        products += block.T @ block
    return products


def signed_products(columns: Floats, weights: Floats) -> Floats:
    """X′WX for weights of either sign. Rows of no weight cost nothing."""
    products, roots = np.zeros((columns.shape[1],) * 2), np.sqrt(np.abs(weights))[:, None]
    for rows in row_blocks(len(columns)):
        block = columns[rows] * roots[rows]
        for sign in (1, -1):
            part = take_rows(block, sign * weights[rows] > 0)
            products += sign * (part.T @ part)
    return products


def standardise(columns: Floats) -> tuple[Floats, Floats]:
    """Centre and scale in place. Gives the means, and the spreads: infinite for a constant."""
    centres, varies = columns.mean(axis=0), np.ptp(columns, axis=0) > 0
    columns -= centres
    squares = np.einsum("ij,ij->j", columns, columns)
    spreads = np.where(varies, np.sqrt(squares / len(columns)), np.inf)
    columns /= spreads
    return centres, spreads
