"""Learners that build an effect from any regressor with scikit-learn's `fit` and `predict`."""

import copy
import inspect
from dataclasses import dataclass
from typing import Any

import numpy as np

from trialweave_numerics.learners.base import Learner, TrainingRows, dealt_folds
from trialweave_numerics.learners.forests import (
    PROPENSITY_BOUND,
    RegressionForest,
    estimated_propensity,
)
from trialweave_protocol.wire import Floats

Regressor = Any

FOLDS = 5


@dataclass(eq=False)
class _MetaLearner(Learner):
    regressor: Regressor = None  # by default a RegressionForest; it is copied, never changed
    random_state: int | None = 0

    def _regress(self, features: Floats, response: Floats, weights: Floats | None = None) -> Any:
        if self.regressor is None:
            model = RegressionForest(random_state=self.random_state)
        elif hasattr(self.regressor, "fit") and hasattr(self.regressor, "predict"):
            model = copy.deepcopy(self.regressor)
        else:
            raise ValueError("regressor must have fit and predict methods, as in scikit-learn")
        if weights is None or np.allclose(weights, weights[0]):
            model.fit(features, response)
        else:
            model.fit(features, response, **{_weight_keyword(model): weights / weights.mean()})
        return model

    def _held_out(self, rows: TrainingRows, arm: int | None = None) -> Floats:
        """The outcome's regression, on one arm or both, for each row from other rows."""
        used = np.isin(rows.treatment, (0, 1) if arm is None else arm)
        predictions = np.empty(len(used))
        if self.regressor is None or isinstance(self.regressor, RegressionForest):
            forest = self._regress(rows.features[used], rows.outcome[used])
            predictions[used] = forest.predict_out_of_bag()
            predictions[~used] = forest.predict(rows.features[~used])
            return predictions
        for held in dealt_folds(rows.treatment, FOLDS, np.random.default_rng(self.random_state)):
            training = used.copy()
            training[held] = False
            model = self._regress(rows.features[training], rows.outcome[training])
            predictions[held] = model.predict(rows.features[held])
        return predictions

    def _by_arm(self, rows: TrainingRows, response: Floats) -> list[Any]:
        arms = (rows.treatment == 0, rows.treatment == 1)
        return [self._regress(rows.features[arm], response[arm]) for arm in arms]


class SLearner(_MetaLearner):
    """One regression, with treatment as a feature."""

    def _fit(self, rows: TrainingRows) -> None:
        self._model = self._regress(np.column_stack([rows.features, rows.treatment]), rows.outcome)

    def _effect(self, features: Floats) -> Floats:
        control, treated = (self._model.predict(in_arm(features, arm)) for arm in (0, 1))
        return treated - control


class TLearner(_MetaLearner):
    """One regression per arm."""

    def _fit(self, rows: TrainingRows) -> None:
        self._models = self._by_arm(rows, rows.outcome)

    def _effect(self, features: Floats) -> Floats:
        control, treated = (model.predict(features) for model in self._models)
        return treated - control


class XLearner(_MetaLearner):
    """Each arm's effects imputed from the other arm's regression, smoothed, then blended."""

    def _fit(self, rows: TrainingRows) -> None:
        control, treated = (
            model.predict(rows.features) for model in self._by_arm(rows, rows.outcome)
        )
        imputed = np.where(rows.treatment == 1, rows.outcome - control, treated - rows.outcome)
        self._models = self._by_arm(rows, imputed)
        chance = rows.treatment if rows.propensity is None else rows.propensity
        forest = RegressionForest(50, min_samples_leaf=20, random_state=self.random_state)
        self._propensity = forest.fit(rows.features, chance)

    def _effect(self, features: Floats) -> Floats:
        control, treated = (model.predict(features) for model in self._models)
        share = self._propensity.predict(features).clip(PROPENSITY_BOUND, 1 - PROPENSITY_BOUND)
        return share * control + (1 - share) * treated


class _PseudoOutcomeLearner(_MetaLearner):
    _model: Any

    def _effect(self, features: Floats) -> Floats:
        return self._model.predict(features)


class RLearner(_PseudoOutcomeLearner):
    """The outcome's residual regressed on the treatment's. The regressor must take weights."""

    def _fit(self, rows: TrainingRows) -> None:
        contrast = rows.treatment - estimated_propensity(rows, self.random_state)
        residual = rows.outcome - self._held_out(rows)
        self._model = self._regress(rows.features, residual / contrast, contrast**2)


class DRLearner(_PseudoOutcomeLearner):
    """A regression of cross-fitted doubly robust scores."""

    def _fit(self, rows: TrainingRows) -> None:
        propensity = estimated_propensity(rows, self.random_state)
        control, treated = self._held_out(rows, 0), self._held_out(rows, 1)
        residual = rows.outcome - np.where(rows.treatment == 1, treated, control)
        weight = (rows.treatment - propensity) / (propensity * (1 - propensity))
        self._model = self._regress(rows.features, treated - control + weight * residual)


def in_arm(features: Floats, arm: int) -> Floats:
    """The features with a last column that puts everyone in one arm."""
    return np.column_stack([features, np.full(len(features), float(arm))])


def _weight_keyword(model: Regressor) -> str:
    if hasattr(model, "steps"):  # a pipeline passes parameters on by its steps' names
        name, last = model.steps[-1]
        return f"{name}__{_weight_keyword(last)}"
    parameters = inspect.signature(model.fit).parameters
    if "sample_weight" in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
        return "sample_weight"
    raise ValueError(f"{type(model).__name__} takes no sample_weight; use DRLearner with it")
