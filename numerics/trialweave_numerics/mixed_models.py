"""Linear mixed models by REML, from each trial's cross-products.

One fit serves patient rows, working outcomes of a logistic or Cox model, and estimates with a
known covariance, alone or side by side.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Self

import numpy as np

from trialweave_numerics.likelihoods import independent_columns, pseudo_inverse
from trialweave_numerics.regression import NotEstimable
from trialweave_protocol.wire import Flags, Floats

Structure = Literal["diagonal", "unstructured"]

# The likelihood can have two peaks. These are deviations, in a typical trial's standard errors.
_STARTS = (0.3, 3.0)
_MOST_STEPS = 300
_BATCH = 1_000_000  # numbers at a time, which bounds the memory of a wide model


@dataclass(frozen=True)
class Block:
    """One trial, whose own coefficients are `fixed` β + `random` u."""

    products: Floats  # of its columns and, last, its outcome
    fixed: Floats
    random: Floats
    contrasts: int = 0  # people less intercepts; 0 where the products are already precisions

    @classmethod
    def of_estimates(
        cls, values: Floats, covariance: Floats, seen: Floats, fixed: Floats, random: Floats
    ) -> Self:
        """Each value estimates a row of `seen` times the trial's own coefficients."""
        columns = np.column_stack([seen, values])
        return cls(columns.T @ pseudo_inverse(covariance) @ columns, fixed, random)

    def expanded(self) -> Floats:
        """The cross-products of the random columns, the fixed columns and the outcome."""
        columns = np.zeros((len(self.products), self.random.shape[1] + self.fixed.shape[1] + 1))
        columns[:-1, :-1], columns[-1, -1] = np.hstack([self.random, self.fixed]), 1
        return columns.T @ self.products @ columns


class OwnEffects(NamedTuple):
    """A trial's best linear unbiased prediction."""

    coefficients: Floats
    covariance: Floats
    deviations: Floats  # its random effects
    sensitivity: Floats  # of the coefficients to the fixed effects


@dataclass(frozen=True)
class MixedFit:
    coefficients: Floats  # 0, with variance 0, for a column that cannot be estimated
    covariance: Floats
    between: Floats
    residual_variance: float = 1.0
    unexplained: float = 0.0  # the generalised sum of squared residuals

    @property
    def estimable(self) -> Flags:
        return np.diag(self.covariance) > 0

    def dispersion(self, block: Block) -> float:
        return self.residual_variance if block.contrasts else 1.0

    def own(self, block: Block) -> OwnEffects:
        width = len(self.between)
        products = block.expanded()[:width] / self.dispersion(block)
        spreads = np.sqrt(np.diag(self.between))
        divisors = np.where(spreads > 0, spreads, np.inf)
        correlation = self.between / np.outer(divisors, divisors)
        scales = np.outer(spreads, spreads)
        shrinking = np.eye(width) + correlation @ (products[:, :width] * scales)
        uncertainty = np.linalg.solve(shrinking, correlation) * scales
        deviations = uncertainty @ (products[:, -1] - products[:, width:-1] @ self.coefficients)
        sensitivity = block.fixed - block.random @ uncertainty @ products[:, width:-1]
        return OwnEffects(
            block.fixed @ self.coefficients + block.random @ deviations,
            block.random @ uncertainty @ block.random.T
            + sensitivity @ self.covariance @ sensitivity.T,
            deviations,
            sensitivity,
        )

    def sandwich(self, blocks: Sequence[Block], excesses: Sequence[Floats]) -> Floats:
        """The covariance, given how far each block's score varies beyond what the model says."""
        middle = np.zeros_like(self.covariance)
        for block, excess in zip(blocks, excesses, strict=True):
            sensitivity = self.own(block).sensitivity / self.dispersion(block)
            middle += sensitivity.T @ excess @ sensitivity
        return self.covariance + self.covariance @ middle @ self.covariance


class _Evaluation(NamedTuple):
    """Each field has a leading axis, for several parameter vectors at once."""

    criterion: Floats
    gradient: Floats
    coefficients: Floats
    covariance: Floats
    unexplained: Floats


class _Criterion:
    """−2 × the restricted log-likelihood, in the entries of a root of `between` and log σ²."""

    def __init__(self, products: Floats, contrasts: Floats, entries: Flags) -> None:
        self.products, self.contrasts, self.entries = products, contrasts, entries

    def root(self, parameters: Floats) -> Floats:
        root = np.zeros((len(parameters), *self.entries.shape))
        root[:, self.entries] = parameters[:, :-1]
        return root

    def __call__(self, parameters: Floats) -> _Evaluation:
        width, root, of_rows = len(self.entries), self.root(parameters), self.contrasts > 0
        products = self.products * np.exp(-np.outer(parameters[:, -1], of_rows))[:, :, None, None]
        loaded = root.mT[:, None] @ products[:, :, :width]
        inner = np.eye(width) + loaded[..., :width] @ root[:, None]
        marginal = products - loaded.mT @ (np.linalg.inv(inner) @ loaded)
        total = marginal[:, :, width:, width:].sum(axis=1)
        covariance = np.linalg.inv(total[:, :-1, :-1])
        coefficients = (covariance @ total[:, :-1, -1:])[:, :, 0]
        residual = np.column_stack([-coefficients, np.ones(len(total))])
        unexplained = (total[:, -1] * residual).sum(axis=1)

        # The criterion's derivatives in `total`, and then in each trial's `between`.
        moments = residual[:, :, None] * residual[:, None]
        moments[:, :-1, :-1] += covariance
        crossed = marginal[:, :, :width, width:]
        slopes = marginal[:, :, :width, :width] - crossed @ moments[:, None] @ crossed.mT
        explained = (marginal[:, of_rows, width:, width:].sum(axis=1) * moments).sum(axis=(1, 2))
        explained += (slopes[:, of_rows].sum(axis=1) * (root @ root.mT)).sum(axis=(1, 2))
        gradient = (2 * slopes.sum(axis=1) @ root)[:, self.entries]
        criterion = unexplained + self.contrasts.sum() * parameters[:, -1]
        criterion += np.linalg.slogdet(inner)[1].sum(axis=1) - np.linalg.slogdet(covariance)[1]
        gradient = np.column_stack([gradient, self.contrasts.sum() - explained])
        return _Evaluation(criterion, gradient, coefficients, covariance, unexplained)


def fit_mixed(blocks: Sequence[Block], between: Structure | Floats = "diagonal") -> MixedFit:
    """`between` is the random effects' covariance, or the form in which to estimate it."""
    products = np.array([block.expanded() for block in blocks])
    contrasts = np.array([block.contrasts for block in blocks], dtype=float)
    width = blocks[0].random.shape[1]
    variance = _rough_residual_variance(products[contrasts > 0, width:, width:], contrasts.sum())
    products[contrasts > 0] /= variance

    sizes = np.einsum("kii->ki", products)
    fixed = independent_columns(products[:, width:-1, width:-1].sum(axis=0))
    if not fixed.any():
        raise NotEstimable("no trial informs the model")
    # One trial says nothing of the variation between trials.
    random = np.count_nonzero(sizes[:, :width] > 0, axis=0) >= 2
    kept = np.concatenate([random, fixed, [True]])
    scales = np.array([np.sqrt(np.median(size[size > 0])) for size in sizes.T[kept][:-1]] + [1])
    products = products[:, kept][:, :, kept] / np.outer(scales, scales)
    random_scales, fixed_scales = np.split(scales[:-1], [random.sum()])

    diagonal = np.eye(random.sum(), dtype=bool)
    if isinstance(between, str):
        entries = diagonal if between == "diagonal" else np.tri(len(diagonal), dtype=bool)
        criterion = _Criterion(products, contrasts, entries)
        starts = [np.append(start * diagonal[entries], 0) for start in _STARTS]
        runs = np.array([_minimise(criterion, each) for each in starts[: 1 + len(diagonal)]])
        best = runs[[np.argmin(criterion(runs).criterion)]]
        best[:, :-1] *= np.abs(best[:, :-1]) > 1e-7
    else:
        criterion = _Criterion(products, contrasts, diagonal)
        best = np.append(np.sqrt(np.diag(between))[random] * random_scales, 0)[None]
    at, root = criterion(best), criterion.root(best)[0] / random_scales[:, None]

    to_fixed, to_random = np.eye(len(fixed))[:, fixed] / fixed_scales, np.eye(width)[:, random]
    return MixedFit(
        coefficients=to_fixed @ at.coefficients[0],
        covariance=to_fixed @ at.covariance[0] @ to_fixed.T,
        between=to_random @ root @ root.T @ to_random.T,
        residual_variance=float(variance * np.exp(best[0, -1])),
        unexplained=max(float(at.unexplained[0]), 0.0),
    )


def _rough_residual_variance(products: Floats, contrasts: float) -> float:
    if not contrasts:
        return 1.0
    total = products.sum(axis=0)
    unexplained = total[-1, -1] - total[-1, :-1] @ pseudo_inverse(total[:-1, :-1]) @ total[:-1, -1]
    if unexplained <= 1e-14 * total[-1, -1]:
        raise NotEstimable("the model fits the outcome exactly")
    return float(unexplained / contrasts)


def _minimise(criterion: _Criterion, parameters: Floats) -> Floats:
    """Newton's method. In a root's entries, a variance of zero is a minimum like any other."""

    def around(centre: Floats) -> tuple[float, Floats, Floats]:
        nudges = 1e-6 * (1 + np.abs(centre))
        points = np.vstack([centre, centre + np.diag(nudges)])
        batches = min(1 + len(points) * criterion.products.size // _BATCH, len(points))
        at = [criterion(batch) for batch in np.array_split(points, batches)]
        gradients = np.vstack([each.gradient for each in at])
        curvature = (gradients[1:] - gradients[0]) / nudges[:, None]
        return at[0].criterion[0], gradients[0], (curvature + curvature.T) / 2

    value, gradient, curvature = around(parameters)
    for _ in range(_MOST_STEPS):
        reach = np.append(1 + np.abs(parameters[:-1]), 1)
        values, vectors = np.linalg.eigh(curvature * np.outer(reach, reach))
        step = -vectors @ (vectors.T @ (gradient * reach) / np.maximum(np.abs(values), 1e-7))
        step *= reach / max(1, np.abs(step).max())
        if -gradient @ step < 1e-12:
            return parameters + step
        # Close to the minimum, rounding hides the gain that a step makes.
        while (reached := around(parameters + step))[0] > value + 1e-11 * (1 + abs(value)):
            step /= 3
            if -gradient @ step < 1e-12:
                return parameters
        parameters, (value, gradient, curvature) = parameters + step, reached
    return parameters
