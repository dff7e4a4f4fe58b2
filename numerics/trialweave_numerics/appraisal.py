"""The diagnostics' sums: how a trial adds to them, and what is read from their totals."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from trialweave_numerics.interactions import Adjustment, Ridge, resolved, shrunk_slopes
from trialweave_numerics.tall_matrices import combined, totals
from trialweave_numerics.triangles import lower_triangle, symmetric
from trialweave_protocol.operations.appraise import GROUPS
from trialweave_protocol.wire import Floats, Integers

# Trials or folds that rank each other count any chance agreement between them twice. That doubles
# the variance of a contrast between groups at most, and is allowed for in full.
RECIPROCITY = 2.0
RANKED_PARTS = 5  # of a trial that is alone
FEWEST_FOR_OWN_EFFECT = 20  # people or clusters, for a residual that allows for the effect


@dataclass(frozen=True)
class Trial:
    outcome: Floats
    treatment: Floats
    chance: Floats
    cluster: Integers
    allocation: Floats  # columns that predict the arm
    columns: Floats  # the terms, which the `adjustment` centres
    ridge: Ridge | None = None  # of those columns

    @property
    def contrast(self) -> Floats:
        return self.treatment - self.chance

    def first(self, count: int) -> Self:
        own = self.outcome, self.treatment, self.chance, self.cluster, self.allocation, self.columns
        return type(self)(*(each[:count].copy("K") for each in own))  # type: ignore[arg-type]

    @cached_property
    def adjustment(self) -> Adjustment:
        return Adjustment.of(self.allocation, self.columns, self.cluster, self.ridge)


class LineSums(NamedTuple):
    information: Floats
    scores: Floats
    variances: Floats
    outcome_scores: Floats
    residual_squares: float
    freedom: float

    @classmethod
    def of(cls, trial: Trial) -> Self:
        contrast = trial.contrast
        weights = contrast**2
        adjustment = trial.adjustment.beside(contrast)
        # The contrast is adjusted for, so the columns' centres change only their `squares`.
        found, lengths = adjustment.interaction_scores(contrast, trial.outcome)
        alone = Adjustment.of(contrast[:, None], trial.columns[:, :0], trial.cluster)
        parts = weights * alone.left(trial.outcome)
        centres, slopes = totals([trial.columns], np.array([weights, parts]).T).T
        centres /= weights.sum() or 1.0
        slopes -= parts.sum() * centres
        squares = lengths.sum() - weights.sum() * centres @ centres
        # Weighted so that the same information serves for the outcome's slopes.
        kept = np.trace(found.information) / (squares or 1.0)
        freedom = len(contrast) - adjustment.spent
        return cls(*found[:3], kept * slopes, found.residual_squares, freedom)

    def pack(self) -> Floats:
        return np.concatenate([lower_triangle(self.information), *self[1:4], self[4:]])

    @classmethod
    def unpack(cls, packed: Floats, width: int) -> Self:
        information, rest = symmetric(packed, width)
        scores, variances, outcome_scores = rest[:-2].reshape(3, width)
        return cls(information, scores, variances, outcome_scores, *rest[-2:].tolist())

    def predictions(self, trial: Trial, noise: float) -> Floats:
        """Of the effect and of the outcome without treatment, each up to a constant."""
        dispersion = max(self.residual_squares, 4 * noise, 1e-12) / max(self.freedom, 1)
        information = resolved(self.information, noise)
        slopes = [
            shrunk_slopes(information, scores, scale * dispersion)
            for scores, scale in ((self.scores, 1), (self.outcome_scores, 1 / 4))
        ]
        effect, outcome = combined([trial.columns], np.transpose(slopes)).T
        return np.array([effect, outcome - trial.chance.mean() * effect])


class GroupSums(NamedTuple):
    information: Floats
    scores: Floats
    variances: Floats
    control_outcomes: Floats
    control_weights: Floats
    predictions: Floats
    weights: Floats

    @classmethod
    def of(cls, trial: Trial, members: Floats, prediction: Floats) -> Self:
        """`members` is people × groups. Weights make every figure one of the same people."""
        contrast, adjustment = trial.contrast, trial.adjustment
        residual, units = None, np.count_nonzero(np.diff(trial.cluster, prepend=-1))
        if units >= FEWEST_FOR_OWN_EFFECT:
            own = adjustment.beside(contrast, contrast * prediction).left(trial.outcome)
            residual = own * np.sqrt(units / (units - 2))
        found = adjustment.scores(contrast[:, None] * members, trial.outcome, residual)
        controls, weights = (1 - trial.treatment) * trial.chance, contrast**2
        sums = np.array([controls * trial.outcome, controls, weights * prediction, weights])
        return cls(*found[:3], *sums @ members)

    def pack(self) -> Floats:
        return np.concatenate([lower_triangle(self.information), *self[1:]])

    @classmethod
    def unpack(cls, packed: Floats) -> Self:
        information, rest = symmetric(packed, GROUPS)
        return cls(information, *rest.reshape(-1, GROUPS))


def quarters(score: Floats, offset: float) -> Floats:
    """People × groups. Ties fall as the people come, and `offset` shares out any remainder."""
    ranks = np.empty(len(score))
    ranks[np.argsort(score, kind="stable")] = np.arange(len(score))
    return np.eye(GROUPS)[((ranks + offset) * GROUPS // len(score)).astype(np.intp)]


def score_covariance(
    information: Floats, variances: Floats, dispersion: float, noise: Floats
) -> Floats:
    """From the sandwich's blurred diagonal, drawn towards the model's where its noise is large."""
    sizes = np.diag(information).clip(min=1e-12)
    model = dispersion * sizes
    trusted = model**2 / (model**2 + 4 * noise**2 + 1e-300)
    scales = np.sqrt(np.maximum(model + trusted * (variances - model), model / 10) / sizes)
    return information * np.outer(scales, scales)
