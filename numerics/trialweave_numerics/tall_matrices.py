"""Products of a matrix with a row per person, formed without a copy of it."""

from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from operator import iadd
from typing import cast

import numpy as np
from scipy.linalg.lapack import dpotrf, dtrtri

from trialweave_protocol.wire import Flags, Floats

_BLOCK, _GLANCE, _PANEL = 2000, 64, 48
_MOST_WIDE_CELLS = 10_000_000  # of a design that is kept in 64 bits
_FORMED = 8000  # rows at a time. With a power of two, their columns would share the cache's lines
_FAINT = 0.01  # a leverage, or a fit's share of the rows, that changes a variance by as much

Blocks = Sequence[Floats]  # side by side they are one matrix, which is never formed


def row_blocks(count: int, size: int = _BLOCK) -> list[slice]:
    """Few enough rows at a time that their columns stay in the processor's cache."""
    return [slice(start, start + size) for start in range(0, count, size)]


def are_ample(rows: int, columns: int) -> bool:
    """Whether a fit to the columns takes next to nothing from the usual row, and much time."""
    return rows * _FAINT > max(columns, 1 / _FAINT)


def stored(count: int, width: int, rows_at: Callable[[slice], Floats]) -> Floats:
    """A working model's design, which is kept in 32 bits if it is huge.

    Multiply it only by this module's functions. They work in 64 bits, a block at a time, so that
    machines agree and nothing is copied whole.
    """
    if count * width <= _MOST_WIDE_CELLS:
        return rows_at(slice(None))
    design = np.empty((count, width), np.float32)  # by rows, so that a block is read in one run
    for rows in row_blocks(count, _FORMED):
        design[rows] = rows_at(rows)
    return cast(Floats, design)


def _widened(columns: Floats) -> Iterator[tuple[slice, Floats]]:
    if columns.dtype != np.float32 or not len(columns):
        yield slice(None), columns
        return
    for rows in row_blocks(len(columns)):
        yield rows, columns[rows].astype(np.float64)


def own_products(columns: Floats) -> Floats:
    return reduce(iadd, (block.T @ block for _, block in _widened(columns)))


def take_rows(columns: Floats, chosen: Flags) -> Floats:
    """Unlike plain indexing, this keeps each column's values together, and may be no copy."""
    start, count = int(chosen.argmax()) if len(chosen) else 0, np.count_nonzero(chosen)
    if chosen[start : start + count].all():  # as a fold's rows are
        return columns[start : start + count]
    if columns.flags.c_contiguous and columns.dtype == np.float32:
        return columns.compress(chosen, axis=0)
    return columns.T.compress(chosen, axis=1).T


def take_columns(columns: Floats, chosen: Flags) -> Floats:
    return columns if chosen.all() else columns[:, chosen]


def constant_columns(columns: Floats) -> Flags:
    """Most show in their first rows that they are not."""
    constant = (columns[:_GLANCE] == columns[:1]).all(axis=0)
    constant[constant] = (columns[:, constant] == columns[:1, constant]).all(axis=0)
    return constant


def less_means(columns: Floats, means: Floats, out: Floats | None = None) -> Floats:
    """Rounding does not turn a constant column into a faint one."""
    constant = constant_columns(columns)
    centred = np.subtract(columns, means, out=out)
    centred[:, constant] = 0
    return centred


def are_centred(columns: Floats, means: Floats) -> bool:
    """Whether the means are rounding, beside values in the first rows."""
    return bool((np.abs(means) <= 1e-14 * np.abs(columns[:_GLANCE]).max(axis=0, initial=0)).all())


def weighted_products(columns: Floats, weights: Floats) -> Floats:
    """X′WX for weights that are not negative. Rows of no weight cost next to nothing."""
    products, roots = np.zeros((columns.shape[1],) * 2), np.sqrt(weights)[:, None]
    for rows in row_blocks(len(columns)):
        kept = weights[rows] != 0
        block = take_rows(columns[rows], kept) * roots[rows][kept]
        products += block.T @ block
    return products


def centred_products(columns: Floats) -> Floats:
    """X′X of the columns less their means, with exact zeros for a constant one."""
    products, means = np.zeros((columns.shape[1],) * 2), columns.sum(axis=0) / max(len(columns), 1)
    for rows in row_blocks(len(columns)):
        block = columns[rows] - means
        products += block.T @ block
    varies = ~constant_columns(columns)
    return products * np.outer(varies, varies)


def column_variances(columns: Floats) -> Floats:
    squares, means = np.zeros(columns.shape[1]), columns.mean(axis=0)
    for rows in row_blocks(len(columns)):
        block = columns[rows] - means
        squares += np.einsum("ij,ij->j", block, block)
    return squares / len(columns)


def quadratic_forms(columns: Floats, matrix: Floats, centres: Floats | None = None) -> Floats:
    """x′Mx for each row x, less any `centres`. Folding M into a triangle saves up to half."""
    forms, lower = np.zeros(len(columns)), np.tril(matrix) + np.triu(matrix, 1).T
    for rows in row_blocks(len(columns)):
        whole = (columns[rows] if centres is None else columns[rows] - centres).T
        for start in range(0, len(lower), _PANEL):
            block = whole[: start + _PANEL]
            panel = lower[start : len(block), : len(block)]
            forms[rows] += np.einsum("ij,ij->j", panel @ block, block[start:])
    return forms


def leverages(blocks: Blocks, inverse: Floats, products: Floats) -> Floats:
    """x′Mx for centred rows x, where M inverts their `products` under any penalty.

    Among ample rows, a faint one's is taken from the diagonal, and scaled to the right mean.
    """
    forms, exact = np.zeros(count := len(blocks[0])), np.ones(count, dtype=bool)
    if are_ample(count, len(inverse)):
        weights = 1 / np.where(products.diagonal() > 0, products.diagonal(), np.inf)
        for rows in row_blocks(count):
            squares = [np.square(each[rows], dtype=np.float64) for each in blocks]
            forms[rows] = combined(squares, weights)
        exact = forms > _FAINT
        forms *= np.sum(inverse * products) / (products.diagonal() @ weights or 1)
    joined = np.vstack([take_rows(each, exact).T for each in blocks]).T
    forms[exact] = quadratic_forms(joined, inverse)
    return forms


def totals(blocks: Blocks, weights: Floats) -> Floats:
    """X′w, for one column of weights or several."""
    sums = ((block.T @ weights[rows] for rows, block in _widened(each)) for each in blocks)
    return np.concatenate([reduce(iadd, own) for own in sums])


def combined(blocks: Blocks, slopes: Floats) -> Floats:
    """Xb. It is formed transposed, which keeps each column's values together."""
    fit, end = np.empty((*slopes.shape[1:], len(blocks[0]))), 0
    for place, each in enumerate(blocks):
        own = slopes[end : (end := end + each.shape[1])].T
        for rows, block in _widened(each):
            if place:
                fit[..., rows] += own @ block.T
            else:
                np.matmul(own, block.T, out=fit[..., rows])
    return fit.T


def bordered(products: Floats, sums: Floats) -> Floats:
    """With more columns, whose `sums` of products are with the earlier ones and then themselves."""
    return np.block([[products, sums[: len(products)]], [sums.T]])


def signed_products(columns: Floats, weights: Floats) -> Floats:
    """X′WX for weights of either sign."""
    above, below = (weighted_products(columns, each.clip(0)) for each in (weights, -weights))
    return above - below


def multiplied_products(columns: Floats, factor: Floats, plain: Floats) -> tuple[Floats, Floats]:
    """X′FX and X′F²X, given X′X. A factor with two values, as a contrast has, takes half a pass."""
    low, high = factor.min(), factor.max()
    if not ((factor == low) | (factor == high)).all():
        return signed_products(columns, factor), weighted_products(columns, factor**2)
    upper = weighted_products(columns, 1.0 * (factor == high))
    lower = plain - upper
    return low * lower + high * upper, low**2 * lower + high**2 * upper


def standardise(columns: Floats) -> tuple[Floats, Floats]:
    """Centre and scale in place. Gives the means, and the spreads: infinite for a constant."""
    centres, varies = columns.mean(axis=0), ~constant_columns(columns)
    columns -= centres
    squares = np.einsum("ij,ij->j", columns, columns)
    spreads = np.where(varies, np.sqrt(squares / len(columns)), np.inf)
    columns /= spreads
    return centres, spreads


def inverse_root(gram: Floats, ridge: Floats) -> Floats:
    """R, such that R′R is the inverse of the ridged matrix, in a third of an inversion's time."""
    ridged = gram.copy()
    # Equal columns under a noiseless outcome would otherwise be singular to rounding.
    np.fill_diagonal(ridged, gram.diagonal() * (1 + 1e-12) + ridge)
    factor, failed = dpotrf(ridged.T, lower=True, overwrite_a=True)
    if failed:
        raise np.linalg.LinAlgError("the cross-products are not positive definite")
    return dtrtri(factor, lower=True, overwrite_c=True)[0]
