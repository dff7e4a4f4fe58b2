"""Linear mixed models by REML, from each trial's cross-products.

One fit serves patient rows, working outcomes of a logistic or Cox model, and estimates with a
known covariance, alone or side by side.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple, Self

import numpy as np

from trialweave_numerics.likelihoods import independent_columns, pseudo_inverse
from trialweave_numerics.regression import NotEstimable
from trialweave_numerics.reml import Criterion, minimise
from trialweave_protocol.wire import Flags, Floats

Structure = Literal["diagonal", "unstructured"]

# The likelihood can have two peaks. These are deviations, in a typical trial's standard errors.
_STARTS = (0.3, 3.0)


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

    @cached_property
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
        products = block.expanded[:width] / self.dispersion(block)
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


def fit_mixed(blocks: Sequence[Block], between: Structure | Floats = "diagonal") -> MixedFit:
    """`between` is the random effects' covariance, or the form in which to estimate it."""
    products = np.array([block.expanded for block in blocks])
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
        criterion = Criterion(products, contrasts, entries)
        starts = [np.append(start * diagonal[entries], 0) for start in _STARTS]
        runs = [minimise(criterion, each) for each in starts[: 1 + len(diagonal)]]
        best = min(runs, key=lambda run: criterion(run).criterion)
        best[:-1] *= np.abs(best[:-1]) > 1e-7
    else:
        criterion = Criterion(products, contrasts, diagonal)
        best = np.append(np.sqrt(np.diag(between))[random] * random_scales, 0)
    at = criterion(best)
    root = at.root / random_scales[:, None]

    to_fixed, to_random = np.eye(len(fixed))[:, fixed] / fixed_scales, np.eye(width)[:, random]
    return MixedFit(
        coefficients=to_fixed @ at.coefficients,
        covariance=to_fixed @ at.covariance @ to_fixed.T,
        between=to_random @ root @ root.T @ to_random.T,
        residual_variance=float(variance * np.exp(best[-1])),
        unexplained=max(float(at.unexplained), 0.0),
    )


def _rough_residual_variance(products: Floats, contrasts: float) -> float:
    if not contrasts:
        return 1.0
    total = products.sum(axis=0)
    unexplained = total[-1, -1] - total[-1, :-1] @ pseudo_inverse(total[:-1, :-1]) @ total[:-1, -1]
    if unexplained <= 1e-14 * total[-1, -1]:
        raise NotEstimable("the model fits the outcome exactly")
    return float(unexplained / contrasts)
