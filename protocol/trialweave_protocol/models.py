"""Portable models: the only form in which a fitted effect leaves a site."""

from typing import Self

import numpy as np
from pydantic import NonNegativeFloat, model_validator

from trialweave_protocol.bases import Basis
from trialweave_protocol.wire import Array, Floats, Wire


class PortableModel(Wire):
    """An effect surface that is linear in a public basis."""

    basis: Basis
    coefficients: Array
    covariance_root: Array  # terms × any; the coefficients' covariance is root @ root.T
    approximation_variance: NonNegativeFloat = 0.0  # of what the basis misses, per profile
    relative_variance: NonNegativeFloat = 0.0  # more of that, times the first column's square

    @model_validator(mode="after")
    def _shapes_agree(self) -> Self:
        width = len(self.basis.terms)
        root = self.covariance_root
        if self.coefficients.shape != (width,) or root.ndim != 2 or len(root) != width:
            raise ValueError("a model needs one coefficient and one row of its root per term")
        return self

    def effect(self, covariates: Floats) -> Floats:
        return self.basis.evaluate(covariates) @ self.coefficients

    def effect_and_variance(self, covariates: Floats) -> tuple[Floats, Floats]:
        design = self.basis.evaluate(covariates)
        errors = self.covariance_root.T @ design.T
        sampling = np.einsum("ij,ij->j", errors, errors)
        return design @ self.coefficients, sampling + self.missed(design)

    def missed(self, design: Floats) -> Floats:
        return self.approximation_variance + self.relative_variance * design[:, 0] ** 2
