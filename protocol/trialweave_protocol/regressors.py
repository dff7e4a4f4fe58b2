"""Public columns for a regression: combinations of a basis's terms, or functions of those."""

from itertools import pairwise
from typing import Literal, Self

import numpy as np
from pydantic import Field, model_validator

from trialweave_protocol.bases import Basis
from trialweave_protocol.wire import Array, Floats, Wire

MOST_COLUMNS = 200


class Regressors(Wire):
    """Each column of `loadings` makes a score of the terms, and `link` makes columns of those.

    "line" keeps the scores, of which the first is constant. "tanh" is a network's hidden layer,
    after a constant. "strata" cuts one score at the points, and "kernels" has a triangle at each.
    """

    basis: Basis
    loadings: Array  # terms × scores
    link: Literal["line", "tanh", "strata", "kernels"] = "line"
    points: tuple[float, ...] = Field(default=(), max_length=MOST_COLUMNS)

    @model_validator(mode="after")
    def _well_formed(self) -> Self:
        shape = self.loadings.shape
        if len(shape) != 2 or shape[0] != len(self.basis.terms) or not 0 < shape[1] <= MOST_COLUMNS:
            raise ValueError("each score needs a loading on each term")
        if self.basis.terms[0] or self.basis.log_odds:
            raise ValueError("the basis must be plain, and start with the intercept")
        if any(a >= b for a, b in pairwise(self.points)) or not self.width:
            raise ValueError("points must ascend, and kernels need one at least")
        return self

    @property
    def width(self) -> int:
        scores, points = self.loadings.shape[1], len(self.points)
        widths = {"line": scores, "tanh": scores + 1, "strata": points + 1, "kernels": points}
        return widths[self.link]

    def evaluate(self, covariates: Floats) -> Floats:
        return self.of_terms(self.basis.evaluate(covariates))

    def of_terms(self, design: Floats) -> Floats:
        scores, unit = design @ self.loadings, np.eye(self.width)
        match self.link:
            case "line":
                return scores
            case "tanh":
                return np.column_stack([np.ones(len(scores)), np.tanh(scores)])
            case "strata":
                return unit[np.searchsorted(self.points, scores[:, 0])]
            case "kernels":
                return np.column_stack([np.interp(scores[:, 0], self.points, at) for at in unit])
