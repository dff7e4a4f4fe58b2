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


def pulled_in(residual: Floats, contrast: Floats) -> Floats:
    """Huber's pseudo-residuals, at the clip that makes effects most precise, if any clearly does.

    A long tail on one side may carry the effect itself, so it is never clipped.
    """
    scale = 1.4826 * float(np.median(np.abs(residual)))
    treated, weights = contrast > 0, contrast**2
    best, least = residual, (0.95 - 2 / np.sqrt(len(residual))) * (weights @ residual**2)
    for clip in CLIPS if scale > 0.05 * residual.std() else ():
        inside = np.clip(residual, -clip * scale, clip * scale)
        removed = residual - inside
        if removed.sum() ** 2 > 6 * np.sum(removed**2):
            break
        kept = np.where(treated, np.mean(removed[treated] == 0), np.mean(removed[~treated] == 0))
        pseudo = (inside - inside.mean()) / np.maximum(kept, 0.1)
        if weights @ pseudo**2 < least and np.count_nonzero(removed) >= FEWEST_CLIPPED:
            best, least = pseudo, weights @ pseudo**2
    return best
