"""What the learners share: scikit-learn's conventions, without importing it, and input checks."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, fields
from numbers import Integral
from typing import Any, Literal, Self, overload

import numpy as np
from numpy.typing import ArrayLike

from trialweave_protocol.wire import Floats, Integers


@dataclass(eq=False)
class Estimator:
    """Parameters are dataclass fields; what `fit` learns ends in an underscore."""

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def set_params(self, **parameters: Any) -> Self:
        known = self.get_params()
        for name, value in parameters.items():
            if name not in known:
                raise ValueError(f"unknown parameter {name!r}; choose from {', '.join(known)}")
            setattr(self, name, value)
        return self

    def _require_at_least(self, **least: int) -> None:
        for name, bound in least.items():
            value = getattr(self, name)
            if not isinstance(value, Integral) or int(value) < bound:
                raise ValueError(f"{name} must be a whole number, at least {bound}; got {value!r}")

    def _training_features(self, X: ArrayLike) -> Floats:
        features = _matrix(X)
        if not len(features):
            raise ValueError("X has no rows")
        self.n_features_in_: int = features.shape[1]
        self._columns = _column_names(X)
        return features

    def _require_fitted(self) -> None:
        if not hasattr(self, "n_features_in_"):
            raise ValueError(f"this {type(self).__name__} is not fitted yet; call fit first")

    def _new_features(self, X: ArrayLike) -> Floats:
        self._require_fitted()
        features, columns = _matrix(X), _column_names(X)
        if features.shape[1] != self.n_features_in_:
            raise ValueError(
                f"X has {features.shape[1]} columns, but the fit had {self.n_features_in_}"
            )
        if columns and self._columns and columns != self._columns:
            raise ValueError(f"X must have the fit's columns, in its order: {self._columns}")
        return features


@dataclass(frozen=True)
class TrainingRows:
    """Checked training data. The propensity is None where it must be estimated."""

    features: Floats
    treatment: Floats
    outcome: Floats
    propensity: Floats | None


class Learner(Estimator, ABC):
    """An estimator of the conditional average treatment effect."""

    def fit(
        self,
        X: ArrayLike,
        treatment: ArrayLike,
        outcome: ArrayLike,
        *,
        probability: ArrayLike | None = None,
    ) -> Self:
        """Learn effects. `probability` is the known chance of treatment, for all or per row."""
        self._fit(self._rows(X, treatment, outcome, probability))
        return self

    @overload
    def predict(self, X: ArrayLike, return_std: Literal[False] = False) -> Floats: ...
    @overload
    def predict(self, X: ArrayLike, return_std: Literal[True]) -> tuple[Floats, Floats]: ...
    def predict(self, X: ArrayLike, return_std: bool = False) -> Floats | tuple[Floats, Floats]:
        """The effect for each row of X and, if asked, its standard error."""
        features = self._new_features(X)
        if not return_std:
            return self._effect(features)
        effect, variance = self._effect_and_variance(features)
        return effect, np.sqrt(variance)

    @abstractmethod
    def _fit(self, rows: TrainingRows) -> None: ...

    @abstractmethod
    def _effect(self, features: Floats) -> Floats: ...

    def _effect_and_variance(self, features: Floats) -> tuple[Floats, Floats]:
        raise ValueError(
            f"{type(self).__name__} has no standard errors; "
            "use CausalForest, AutoLearner, LinearLearner or BartLearner"
        )

    def _rows(
        self, X: ArrayLike, treatment: ArrayLike, outcome: ArrayLike, probability: ArrayLike | None
    ) -> TrainingRows:
        features = self._training_features(X)
        n = len(features)
        arms = column("treatment", treatment, n)
        if not np.isin(arms, (0, 1)).all():
            raise ValueError("treatment must be 0 for control and 1 for treated; recode it")
        if min(arms.sum(), n - arms.sum()) < 2:
            raise ValueError("each arm needs at least two rows")
        propensity = None
        if probability is not None:
            given = np.full(n, probability) if np.ndim(probability) == 0 else probability
            propensity = column("probability", given, n)
            if propensity.min() <= 0 or propensity.max() >= 1:
                raise ValueError("probability must lie strictly between 0 and 1")
        return TrainingRows(features, arms, column("outcome", outcome, n), propensity)


def dealt_folds(treatment: Floats, count: int, random: np.random.Generator) -> list[Integers]:
    """Dealing each arm out in turn gives every fold its share of both."""
    shuffled = random.permutation(len(treatment))
    order = shuffled[np.argsort(treatment[shuffled], kind="stable")]
    return [order[fold::count] for fold in range(min(count, len(order)))]


def column(name: str, values: ArrayLike, n: int) -> Floats:
    """One finite number per row."""
    array = _numbers(name, values)
    if array.shape not in ((n,), (n, 1)):
        raise ValueError(
            f"{name} must have one value for each of {n} rows, not shape {array.shape}"
        )
    if not np.isfinite(array).all():
        raise ValueError(f"{name} has missing or infinite values; drop those rows")
    return array.reshape(n)


def _matrix(X: ArrayLike) -> Floats:
    features = _numbers("X", X)
    if features.ndim != 2:
        raise ValueError("X must be rows × covariates; reshape one covariate with reshape(-1, 1)")
    if np.isinf(features).any():
        raise ValueError("X has infinite values; use NaN for a missing value")
    return features


def _numbers(name: str, values: Any) -> Floats:
    try:
        if hasattr(values, "isna"):  # pandas' own missing value has no float form
            values = values.to_numpy(dtype=np.float64, na_value=np.nan)
        return np.asarray(values, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must hold numbers; code categories as 0/1 columns") from error


def _column_names(X: ArrayLike) -> list[str]:
    return [str(name) for name in getattr(X, "columns", ())]
