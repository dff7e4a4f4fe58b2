"""From a surface and its errors at some people's rows to a portable model."""

from collections.abc import Sequence

import numpy as np

from trialweave_numerics.distillation.factors import (
    FEWEST,
    Factor,
    heights,
    opposite,
    public_factors,
)
from trialweave_numerics.distillation.selection import MOST_TERMS, select_terms
from trialweave_numerics.trees.boxes import grow_boxes
from trialweave_protocol.axes import Axis
from trialweave_protocol.bases import Basis, Levels
from trialweave_protocol.models import PortableModel
from trialweave_protocol.wire import Floats

# A surface has no noise, so this many rows are enough to copy it from.
MOST_ROWS = 4000
# Distillation may add this share to the surface's own mean squared error.
TOLERANCE = 0.03
LEAST_REGION_GAIN = 1e-3  # in mean square; shares a few points apart are not worth a region


class Distiller:
    """Copies surfaces, given at its `rows` of the people, into a few public terms.

    `counted` is what each person counts for in each arm, when a term's support is judged. A site
    gives secret random numbers, so that the terms it chooses tell no exact count.
    """

    def __init__(
        self,
        axes: Sequence[Axis],
        covariates: Floats,
        counted: Floats,
        most_terms: int = MOST_TERMS,
    ) -> None:
        count = min(len(covariates), MOST_ROWS)
        self.rows = np.arange(count) * len(covariates) // count
        self.covariates, self._counted = covariates[self.rows], counted[self.rows]
        self._axes, self._most_terms = axes, most_terms
        self._factors = public_factors(axes, self.covariates, self._counted)

    def model(self, surface: Floats, error_root: Floats, unexplained: float = 0.0) -> PortableModel:
        """The surface's errors have the mean square `error_root @ error_root.T`, and the further
        variance `unexplained` each.

        What the basis spans of them becomes the coefficients' covariance. The rest, with what the
        basis misses of the surface, becomes the approximation variance.
        """
        error = np.square(error_root).sum() / len(surface) + unexplained
        basis = self.basis(surface, error)
        directions, triangle = np.linalg.qr(basis.evaluate(self.covariates))
        targets = np.column_stack([surface, error_root])
        spanned = directions.T @ targets
        missed = np.square(targets - directions @ spanned).sum() / len(surface)
        solution = np.linalg.solve(triangle, spanned)
        return PortableModel(
            basis=basis,
            coefficients=solution[:, 0],
            # A triangular root holds the covariance and nothing else about the rows.
            covariance_root=np.linalg.qr(solution[:, 1:].T).R.T,
            approximation_variance=missed + unexplained,
        )

    def basis(self, surface: Floats, error: float) -> Basis:
        """Enough terms to copy a surface whose own mean squared error is `error`."""
        tolerance = max(TOLERANCE * error, 1e-20 * np.mean(surface**2), 1e-300)
        values = heights(self._factors, self.covariates)
        terms = select_terms(
            self._factors, values, self._counted, surface, self._most_terms, tolerance
        )
        return Basis(terms=tuple(terms))

    def regions(self, shares: Floats, most: int) -> Basis:
        """A few disjoint boxes within which `shares` (rows × any) are most alike."""
        cuts = [
            (opposite(factor, self._axes[factor.covariate].levels), factor)
            for factor in filter(self._is_cut, self._factors)
        ]
        leaves = grow_boxes(
            cuts,
            self.covariates,
            shares,
            kinds=self._counted,
            fewest=2 * FEWEST,
            most_boxes=most,
            least_gain=LEAST_REGION_GAIN,
        )
        return Basis(terms=tuple(term for term, _ in leaves))

    def _is_cut(self, factor: Factor) -> bool:
        """Whether a factor is 0 or 1 throughout, and has an opposite."""
        if isinstance(factor, Levels):
            return self._axes[factor.covariate].levels > 0
        return factor.low == factor.high
