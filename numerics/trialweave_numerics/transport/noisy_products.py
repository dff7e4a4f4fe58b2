"""Cross-products that carry noise."""

import numpy as np

from trialweave_protocol.wire import Floats


def floored(products: Floats, reach: Floats, floor: float) -> Floats:
    """Noisy cross-products, with no direction left below what the noise could hide."""
    outer = np.outer(reach, reach)
    values, vectors = np.linalg.eigh(products / outer)
    return (vectors * np.maximum(values, floor)) @ vectors.T * outer


def inverse_of(matrix: Floats) -> Floats:
    if not matrix.size:
        return matrix
    return np.asarray(np.linalg.pinv(matrix, rcond=1e-13, hermitian=True), float)


def crowding(pairs: int, width: int) -> float:
    """The noise in a direction of the cross-products, over that in one of them."""
    return float(np.sqrt(1 + 2 * pairs / width))
