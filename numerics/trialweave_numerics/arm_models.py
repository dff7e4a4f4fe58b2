"""One arm's parametric outcome model, cross-fitted."""

from dataclasses import dataclass

import numpy as np

from trialweave_numerics.regression import (
    NotEstimable,
    Regression,
    mean_outcome,
    regress,
    with_intercept,
)
from trialweave_protocol.wire import Flags, Floats


@dataclass(frozen=True)
class ArmModel:
    coefficients: Floats  # the folds' models averaged into one; 0 for a column that is not used
    residuals: Floats  # each against the model that did not see the row
    used: Flags
    whole: Regression

    def variance_of_mean(self, columns: Floats, weights: Floats) -> float:
        """Of the model's weighted mean over `columns`, by the delta method."""
        if self.whole.logistic:
            risks = mean_outcome(self.coefficients, columns, logistic=True)
            weights = weights * risks * (1 - risks)
        gradient = weights @ with_intercept(columns[:, self.used])
        return float(gradient @ self.whole.covariance(robust=True) @ gradient)


def fit_arm(
    columns: Floats,
    outcome: Floats,
    used: Flags,
    logistic: bool,
    folds: int,
    random: np.random.Generator,
) -> ArmModel:
    columns = columns[:, used]
    whole = _regress(columns, outcome, logistic)
    coefficients = np.zeros(1 + len(used))
    fits, residuals = [whole.coefficients], whole.residuals
    if folds > 1:
        # Dealing rows out in order of outcome gives every fold its share of rare events.
        shuffled = random.permutation(len(outcome))
        order = shuffled[np.argsort(outcome[shuffled], kind="stable")] if logistic else shuffled
        fits, residuals = [], np.empty(len(outcome))
        for fold in range(min(folds, len(outcome))):
            held = order[fold::folds]
            fit = _regress(np.delete(columns, held, axis=0), np.delete(outcome, held), logistic)
            residuals[held] = outcome[held] - mean_outcome(
                fit.coefficients, columns[held], logistic
            )
            fits.append(fit.coefficients)
    coefficients[np.append(True, used)] = np.mean(fits, axis=0)
    return ArmModel(coefficients, residuals, used, whole)


def _regress(columns: Floats, outcome: Floats, logistic: bool) -> Regression:
    """A working model need not be right, so a ridge may stand in where the plain fit fails."""
    try:
        fit = regress(columns, outcome, logistic)
        if fit.leverage.max() < 0.999:
            return fit
    except NotEstimable:
        pass
    return regress(columns, outcome, logistic, ridge=1.0)
