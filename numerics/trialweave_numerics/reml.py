"""The restricted likelihood of a mixed model, from each trial's cross-products, and its maximum.

Parameters are the chosen entries of a root L of the random effects' covariance, and then log σ².
"""

from typing import NamedTuple

import numpy as np

from trialweave_protocol.wire import Flags, Floats

_MOST_STEPS = 300
_NUDGE = 1e-6  # in log σ²


class Evaluation(NamedTuple):
    parameters: Floats
    root: Floats
    criterion: float
    rounding: float  # a bound on the criterion's error
    gradient: Floats
    coefficients: Floats
    covariance: Floats
    unexplained: float
    marginal: Floats  # for each trial Z′V⁻¹(Z, X, y), where V is its outcomes' covariance
    slopes: Floats  # of the criterion in LL′


class Criterion:
    """−2 × the restricted log-likelihood."""

    def __init__(self, products: Floats, contrasts: Floats, entries: Flags) -> None:
        """Each trial's `products` are of its random columns, fixed columns and outcome.

        σ² scales those with `contrasts`, which are of rows; the others are precisions already.
        """
        self._entries, self._contrasts, width = entries, contrasts.sum(), len(entries)
        order = np.argsort(contrasts == 0, kind="stable")
        self._of_rows = np.count_nonzero(contrasts)  # these trials come first
        self._random = products[order, :width]
        fixed = products[:, width:, width:]
        self._fixed = fixed[contrasts > 0].sum(axis=0), fixed[contrasts == 0].sum(axis=0)

    def __call__(self, parameters: Floats) -> Evaluation:
        width, of_rows, precision = len(self._entries), self._of_rows, np.exp(-parameters[-1])
        root, products = np.zeros(self._entries.shape), self._random.copy()
        root[self._entries] = parameters[:-1]
        products[:of_rows] *= precision
        loaded = root.T @ products
        inner = np.eye(width) + loaded[:, :, :width] @ root
        solved = np.linalg.inv(inner) @ loaded
        marginal = products - loaded[:, :, :width].mT @ solved

        def absorbed(trials: slice) -> Floats:
            return _stacked(loaded[trials, :, width:]).T @ _stacked(solved[trials, :, width:])

        from_rows = precision * self._fixed[0] - absorbed(slice(of_rows))
        total = from_rows + self._fixed[1] - absorbed(slice(of_rows, None))
        covariance = np.linalg.inv(total[:-1, :-1])
        coefficients = covariance @ total[:-1, -1]
        residual = np.append(-coefficients, 1)
        unexplained = total[-1] @ residual

        # The criterion's derivatives in `total`, and then in each trial's LL′.
        moments = np.outer(residual, residual)
        moments[:-1, :-1] += covariance
        crossed = marginal[:, :, width:]
        own = marginal[:, :, :width] - crossed @ moments @ crossed.mT
        explained = np.vdot(from_rows, moments) + np.vdot(own[:of_rows].sum(axis=0), root @ root.T)
        slopes = own.sum(axis=0)
        gradient = np.append((2 * slopes @ root)[self._entries], self._contrasts - explained)
        criterion = unexplained + self._contrasts * parameters[-1]
        criterion += np.linalg.slogdet(inner)[1].sum() - np.linalg.slogdet(covariance)[1]
        # Where trials differ far more than they err, `total` is a small difference of large sums.
        cancelled = np.vdot(np.abs(precision * self._fixed[0] + self._fixed[1]), np.abs(moments))
        rounding = 1e-11 * (1 + abs(criterion)) + 1e-15 * cancelled
        fit = coefficients, covariance, unexplained
        return Evaluation(parameters, root, criterion, rounding, gradient, *fit, marginal, slopes)

    def curvature(self, at: Evaluation) -> Floats:
        """Second derivatives: exact in the root's entries, and by a difference in log σ²."""
        curvature = np.zeros((len(at.parameters),) * 2)
        curvature[:-1, :-1] = _root_curvature(at, self._entries)
        if self._of_rows:
            nudged = self(np.append(at.parameters[:-1], at.parameters[-1] + _NUDGE))
            curvature[-1] = curvature[:, -1] = (nudged.gradient - at.gradient) / _NUDGE
        return curvature


def _stacked(blocks: Floats) -> Floats:
    return blocks.reshape(-1, blocks.shape[-1])


def _root_curvature(at: Evaluation, entries: Flags) -> Floats:
    """Entry (a, b) moves LL′ by Δ = eₐL_b′ + L_b eₐ′.

    With P the residual precision and M = Z′PZ, two entries' second derivative is
    2y′PZ·Δ₁MΔ₂·Z′Py − tr(MΔ₁MΔ₂), and a term for the bend in LL′. M is each trial's own block less
    what the fixed effects take, which has low rank, so it is never formed across trials.
    """
    width, root, (rows, columns) = len(entries), at.root, np.nonzero(entries)
    own, crossed = at.marginal[:, :, :width], at.marginal[:, :, width:-1]
    spread = crossed @ at.covariance
    taken = spread @ crossed.mT

    def traces(blocks: Floats) -> Floats:
        loaded = blocks @ root
        mixed = loaded[:, rows[:, None], columns]
        plain = blocks[:, rows[:, None], rows] * (root.T @ loaded)[:, columns[:, None], columns]
        return 2 * (plain + mixed * mixed.mT).sum(axis=0)

    # For each entry, what Δ does to the fixed effects' information, times their covariance.
    by_entry, loadings = (1, 2, 0), root.T[columns]
    changes = spread[:, rows].transpose(by_entry) @ (loadings @ crossed).transpose(1, 0, 2)
    changes += (loadings @ spread).transpose(by_entry) @ crossed[:, rows].transpose(1, 0, 2)
    across = np.tensordot(changes, changes, ((1, 2), (2, 1)))

    scores = at.marginal[:, :, -1] - crossed @ at.coefficients
    moved = np.eye(width)[rows] * (scores @ loadings.T)[:, :, None]
    moved += loadings * scores[:, rows, None]
    pulled = (moved @ crossed).sum(axis=0)
    squares = (moved @ own @ moved.mT).sum(axis=0) - pulled @ at.covariance @ pulled.T
    bend = 2 * at.slopes[rows[:, None], rows] * (columns[:, None] == columns)
    return 2 * squares - (traces(own - taken) - traces(taken) + across) + bend


def minimise(criterion: Criterion, parameters: Floats) -> Floats:
    """Newton's method. In a root's entries, a variance of zero is a minimum like any other.

    SciPy's methods stop once rounding hides the criterion's fall. Where trials differ far more than
    they err, that leaves a variance wrong in its fourth digit, which the gradient still shows.
    """
    at = criterion(parameters)
    for _ in range(_MOST_STEPS):
        reach = np.append(1 + np.abs(at.parameters[:-1]), 1)
        values, vectors = np.linalg.eigh(criterion.curvature(at) * np.outer(reach, reach))
        step = -vectors @ (vectors.T @ (at.gradient * reach) / np.maximum(np.abs(values), 1e-7))
        step *= reach / max(1, np.abs(step).max())
        if -at.gradient @ step < 1e-12:
            return at.parameters + step
        # Close to the minimum, rounding hides the gain that a step makes.
        while (reached := criterion(at.parameters + step)).criterion > at.criterion + at.rounding:
            step /= 3
            if -at.gradient @ step < 1e-12:
                return at.parameters
        at = reached
    return at.parameters
