"""A symmetric matrix travels in a sum as its lower triangle, row by row."""

import numpy as np

from trialweave_protocol.wire import Floats


def lower_triangle(matrix: Floats) -> Floats:
    return matrix[np.tri(len(matrix), dtype=bool)]


def symmetric(packed: Floats, width: int) -> tuple[Floats, Floats]:
    """The matrix whose lower triangle comes first, and the rest."""
    lower, count = np.zeros((width, width)), width * (width + 1) // 2
    lower[np.tri(width, dtype=bool)] = packed[:count]
    return lower + np.tril(lower, -1).T, packed[count:]
