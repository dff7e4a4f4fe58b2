"""The super learner's candidates. Each predicts both arms for every row, from the training rows."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from trialweave_numerics.arm_models import arms
from trialweave_numerics.regression import with_intercept
from trialweave_numerics.super_learner.sparse_ridge import Dictionary, fit_surfaces
from trialweave_numerics.tall_matrices import take_rows
from trialweave_protocol.wire import Flags, Floats

NOTHING = "nothing"  # the candidate that predicts 0, for outcomes that are residuals already
_FEWEST_ROWS = 10  # of an arm, below which a general-purpose regressor gives way to the ridge


@dataclass(frozen=True)
class Library:
    columns: Floats
    treated: Flags
    outcome: Floats
    seed: int

    def predict(self, names: tuple[str, ...], training: Flags) -> Floats:
        """Rows × arms × candidates."""
        ridge = fit_surfaces(self._dictionary.lines, {}, {}, self.treated, self.outcome, training)
        return np.stack([self._one(name, training, ridge) for name in names], axis=2)

    def among(self, rows: Flags) -> "Library":
        columns = take_rows(self.columns, rows)
        return Library(columns, self.treated[rows], self.outcome[rows], self.seed)

    @cached_property
    def _dictionary(self) -> Dictionary:
        return Dictionary(self.columns, self.treated)

    def _one(self, name: str, training: Flags, ridge: Floats) -> Floats:
        lines, treated, outcome = self._dictionary.lines, self.treated, self.outcome
        if name == NOTHING:
            return 0 * ridge
        groups = [rows & training for rows in arms(treated)]
        if name == "linear":
            own = np.array([_line(with_intercept(take_rows(lines, g)), outcome[g]) for g in groups])
            return own[:, 0] + lines @ own[:, 1:].T
        residual = outcome - np.where(treated, *ridge.T)
        if name == "splines":
            main, effect = self._dictionary.curved(training * residual)
            return fit_surfaces(lines, main, effect, treated, outcome, training)
        if name == "ridge" or not lines.size or min(map(np.sum, groups)) < _FEWEST_ROWS:
            return ridge
        # Trees and neighbours are poor at straight lines, so they learn what the lines leave.
        start, response = (0, outcome) if name == "lasso" else (ridge, residual)
        fits = [
            _regressor(name, int(rows.sum()), self.seed).fit(lines[rows], response[rows])
            for rows in groups
        ]
        return start + np.column_stack([fit.predict(lines) for fit in fits])


def _line(design: Floats, outcome: Floats) -> Floats:
    gram = design.T @ design + 0.1 * np.eye(design.shape[1])
    return np.asarray(np.linalg.solve(gram, outcome @ design), float)


def _regressor(name: str, n: int, seed: int) -> Any:
    if name == "forest":
        from trialweave_numerics.learners.forests import RegressionForest
        from trialweave_numerics.learners.pilot import forest_size

        return RegressionForest(*forest_size(n), random_state=seed)
    if name == "boosting":
        from sklearn.ensemble import HistGradientBoostingRegressor

        return HistGradientBoostingRegressor(max_iter=40, max_depth=3, random_state=seed)
    if name == "lasso":
        from sklearn.linear_model import LassoCV

        return LassoCV(cv=3, tol=1e-3)
    from sklearn.neighbors import KNeighborsRegressor

    return KNeighborsRegressor(round(n**0.5))
