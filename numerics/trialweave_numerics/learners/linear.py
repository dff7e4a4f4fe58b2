"""An effect that is linear in the covariates."""

from dataclasses import dataclass

import numpy as np

from trialweave_numerics.learners.base import Learner, TrainingRows
from trialweave_protocol.wire import Floats, Integers


@dataclass(frozen=True)
class Imputer:
    """Standardises, puts missing values at the mean and adds an indicator for them."""

    means: Floats
    scales: Floats
    incomplete: Integers

    @classmethod
    def of(cls, features: Floats) -> "Imputer":
        missing = np.isnan(features)
        means = np.nansum(features, axis=0) / (~missing).sum(axis=0).clip(min=1)
        scales = np.where(missing, means, features).std(axis=0)
        varies = scales > 1e-12 * np.abs(means)
        return cls(means, np.where(varies, scales, np.inf), np.flatnonzero(missing.any(axis=0)))

    def design(self, features: Floats) -> Floats:
        """With a leading column of ones."""
        standard = np.nan_to_num((features - self.means) / self.scales)
        missing = np.isnan(features[:, self.incomplete])
        return np.column_stack([np.ones(len(features)), standard, missing])


@dataclass(eq=False)
class LinearLearner(Learner):
    """Least squares with all treatment-by-covariate interactions, and HC3 standard errors."""

    def _fit(self, rows: TrainingRows) -> None:
        self._imputer = Imputer.of(rows.features)
        main = self._imputer.design(rows.features)
        centre = rows.treatment.mean() if rows.propensity is None else rows.propensity
        design = np.hstack([main, (rows.treatment - centre)[:, None] * main])
        influence = design @ np.linalg.pinv(design.T @ design, rcond=1e-10, hermitian=True)
        coefficients = influence.T @ rows.outcome
        leverage = np.einsum("ij,ij->i", influence, design)
        errors = (rows.outcome - design @ coefficients) / (1 - leverage).clip(min=1e-6)
        scores = influence[:, main.shape[1] :] * errors[:, None]
        self._coefficients, self._covariance = coefficients[main.shape[1] :], scores.T @ scores

    def _effect(self, features: Floats) -> Floats:
        return self._imputer.design(features) @ self._coefficients

    def _effect_and_variance(self, features: Floats) -> tuple[Floats, Floats]:
        design = self._imputer.design(features)
        variance = np.einsum("ij,ij->i", design @ self._covariance, design)
        return design @ self._coefficients, variance.clip(min=0)
