"""From a surface and its errors at a site's rows to a portable model."""

import numpy as np

from trialweave_numerics.distillation.factors import Factor, ModelLimits, heights
from trialweave_numerics.distillation.selection import MOST_LEVERAGE, select_terms
from trialweave_numerics.samples import Sample
from trialweave_numerics.tall_matrices import highest_leverages
from trialweave_protocol.bases import Basis
from trialweave_protocol.models import PortableModel
from trialweave_protocol.wire import Floats, Integers

# A surface has no noise, so this many rows are enough to copy it from.
MOST_ROWS = 4000
# Distillation may add this share to the surface's own mean squared error.
TOLERANCE = 0.03


def distil(
    sample: Sample,
    rows: Integers,
    factors: list[Factor],
    surface: Floats,
    error_root: Floats,
    limits: ModelLimits,
    unexplained: float = 0.0,
) -> PortableModel:
    """A small model of `surface`, which is given at `rows` of the sample.

    The surface's errors there have the mean square `error_root @ error_root.T`, and the further
    variance `unexplained` each. What the basis spans of them becomes the coefficients' covariance;
    the rest, with what the basis misses of the surface, becomes the approximation variance.
    """
    covariates = sample.covariates[rows]
    error = np.square(error_root).sum() / len(rows) + unexplained
    tolerance = max(TOLERANCE * error, 1e-20 * np.mean(surface**2), 1e-300)
    values = heights(factors, covariates)
    terms = select_terms(factors, values, sample.treatment[rows], surface, limits, tolerance)
    basis = Basis(terms=tuple(terms))
    if len(rows) < len(sample):
        basis = _within_leverage(basis, sample.covariates)
    directions, triangle = np.linalg.qr(basis.evaluate(covariates))
    targets = np.column_stack([surface, error_root])
    spanned = directions.T @ targets
    missed = np.square(targets - directions @ spanned).sum() / len(rows)
    solution = np.linalg.solve(triangle, spanned)
    return PortableModel(
        basis=basis,
        coefficients=solution[:, 0],
        # A triangular root holds the covariance and nothing else about the rows.
        covariance_root=np.linalg.qr(solution[:, 1:].T).R.T,
        approximation_variance=missed + unexplained,
    )


def _within_leverage(basis: Basis, covariates: Floats) -> Basis:
    """The leading terms under which no row stands out, rows unseen in selection included."""
    highest = highest_leverages(basis.evaluate(covariates))
    return Basis(terms=basis.terms[: max(int((highest <= MOST_LEVERAGE).sum()), 1)])
