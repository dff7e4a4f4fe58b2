"""Each arm's outcome model, cross-fitted. Predictions have a column per arm, the treated first."""

from dataclasses import dataclass

import numpy as np

from trialweave_numerics.regression import (
    NotEstimable,
    Regression,
    mean_outcome,
    regress,
    with_intercept,
)
from trialweave_numerics.tall_matrices import take_rows
from trialweave_protocol.wire import Flags, Floats, Integers


def deal(strata: Floats, clusters: Integers, folds: int, random: np.random.Generator) -> Integers:
    """Each row's fold. Clusters stay whole, and every fold gets its share of each stratum."""
    _, first, cluster = np.unique(clusters, return_index=True, return_inverse=True)
    shuffled = random.permutation(len(first))
    dealt = np.empty(len(first), dtype=np.intp)
    dealt[shuffled[np.argsort(strata[first][shuffled], kind="stable")]] = np.arange(len(first))
    return dealt[cluster] % folds


def training_sets(fold: Integers) -> list[Flags]:
    """The rows outside each fold or, where there is one fold, all of them."""
    count = fold.max() + 1
    return [(fold != each) | (count == 1) for each in range(count)]


@dataclass(frozen=True)
class ArmRegressions:
    coefficients: Floats  # (intercept and columns) × arms: the folds' models averaged into one
    held_out: Floats  # each row's predictions from the models that did not see it
    columns: Floats
    treated: Flags
    wholes: list[Regression | None]  # on all of an arm's rows; None if its outcome is constant

    def influence(self, weights: Floats) -> Floats:
        """Of each row on each model's weighted mean over the rows, by the delta method."""
        influence = np.zeros((len(weights), 2))
        for arm, (rows, whole) in enumerate(zip(arms(self.treated), self.wholes, strict=True)):
            if whole is not None:
                risks = mean_outcome(whole.coefficients, self.columns, whole.logistic)
                slopes = risks * (1 - risks) if whole.logistic else 1
                gradient = (weights * slopes) @ with_intercept(self.columns)
                residuals = whole.residuals / (1 - whole.leverage)
                influence[rows, arm] = whole.sensitivity @ gradient * residuals
        return influence


def arms(treated: Flags) -> tuple[Flags, Flags]:
    return treated, ~treated


def fit_arms(
    columns: Floats, outcome: Floats, treated: Flags, logistic: bool, fold: Integers
) -> ArmRegressions:
    held_out, fits = np.empty((len(outcome), 2)), []
    for each, training in enumerate(training_sets(fold)):
        fits.append(arm_coefficients(columns, outcome, treated, training, logistic))
        held_out[fold == each] = mean_outcome(fits[-1], columns[fold == each], logistic)
    wholes = [_regress(columns[rows], outcome[rows], logistic) for rows in arms(treated)]
    return ArmRegressions(np.mean(fits, axis=0), held_out, columns, treated, wholes)


def arm_coefficients(
    columns: Floats,
    outcome: Floats,
    treated: Flags,
    training: Flags,
    logistic: bool,
    ridge: float = 0.0,
) -> Floats:
    coefficients = np.zeros((1 + columns.shape[1], 2))
    for arm, rows in enumerate(arms(treated)):
        seen = outcome[rows & training]
        if fit := _regress(take_rows(columns, rows & training), seen, logistic, ridge):
            coefficients[:, arm] = fit.coefficients
        else:
            # Half an event keeps the log odds finite.
            odds = (seen.sum() + 0.5) / (len(seen) - seen.sum() + 0.5) if logistic else 1
            coefficients[0, arm] = np.log(odds) if logistic else seen[0]
    return coefficients


def _regress(
    columns: Floats, outcome: Floats, logistic: bool, ridge: float = 0.0
) -> Regression | None:
    """A working model need not be right, so a ridge may stand in where the plain fit fails."""
    if np.ptp(outcome) == 0:
        return None
    try:
        fit = regress(columns, outcome, logistic, ridge)
        if not fit.has_leverage(0.999):
            return fit
    except NotEstimable:
        pass
    return regress(columns, outcome, logistic, ridge=1.0)
