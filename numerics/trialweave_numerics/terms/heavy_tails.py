"""Noise with long tails, and terms that rest on few people."""

import numpy as np

from trialweave_protocol.wire import Floats

CLIPS = (6.0, 4.0, 3.0, 2.0, 1.5)  # in robust standard deviations
FEWEST_CLIPPED = 5


def winsorised(residual: Floats) -> Floats:
    """Clipped where normal noise ends, but never for more than one person in twenty."""
    sizes = np.sort(np.abs(residual))
    limit = max(3 * 1.4826 * sizes[len(sizes) // 2], sizes[int(0.95 * len(sizes))])
    # Where nearly all residuals vanish, the few that do not are all there is to explain.
    return np.clip(residual, -limit, limit) if limit > 1e-3 * sizes[-1] else residual


def effective_people(centred: Floats) -> Floats:
    """On how many people each column's variation rests."""
    squares = np.square(centred)
    return np.asarray(squares.sum(axis=0) ** 2 / (np.einsum("ij,ij->j", squares, squares) + 1e-200))


def best_clip(residual: Floats, contrast: Floats) -> float | None:
    """The one that makes effects most precise, if any clearly does.

    A long tail on one side may carry the effect itself, so it is never clipped.
    """
    scale, weights = 1.4826 * float(np.median(np.abs(residual))), contrast**2
    best, least = None, (0.95 - 2 / np.sqrt(len(residual))) * (weights @ residual**2)
    for clip in CLIPS if scale > 0.05 * residual.std() else ():
        removed = residual - np.clip(residual, -(limit := clip * scale), limit)
        if removed.sum() ** 2 > 6 * np.sum(removed**2):
            break
        squares = weights @ pulled_in(residual, contrast, limit) ** 2
        if squares < least and np.count_nonzero(removed) >= FEWEST_CLIPPED:
            best, least = limit, squares
    return best


def pulled_in(residual: Floats, contrast: Floats, limit: float) -> Floats:
    """Huber's pseudo-residuals."""
    inside, within, treated = residual.clip(-limit, limit), np.abs(residual) <= limit, contrast > 0
    kept = np.where(treated, within[treated].mean(), within[~treated].mean())
    return np.asarray((inside - inside.mean()) / np.maximum(kept, 0.1))
