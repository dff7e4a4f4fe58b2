"""Honest regression and causal forests, after Athey, Tibshirani and Wager (2019)."""

import math
from dataclasses import dataclass
from typing import Literal, Self, overload

import numpy as np
from numpy.typing import ArrayLike

from trialweave_numerics.learners.base import Estimator, Learner, TrainingRows, column
from trialweave_numerics.trees.forest import Forest
from trialweave_protocol.wire import Floats, Integers

PROPENSITY_BOUND = 0.02


@dataclass(eq=False)
class _ForestEstimator(Estimator):
    n_estimators: int = 2000
    min_samples_leaf: int = 5
    max_features: int | None = None  # tried per split, on average; by default √p + 20
    honest: bool = True
    n_jobs: int = 1
    random_state: int | None = 0

    @property
    def feature_importances_(self) -> Floats:
        """Each column's share of the splits near the trees' roots."""
        self._require_fitted()
        return self._forest.importance()

    def _grow(
        self,
        features: Floats,
        response: Floats,
        treatment: Floats | None,
        sample_weight: ArrayLike | None,
        clusters: ArrayLike | None,
    ) -> None:
        self._require_at_least(n_estimators=2, min_samples_leaf=1, n_jobs=-1)
        if self.max_features is not None:
            self._require_at_least(max_features=1)
        weights = _weights(sample_weight, len(features))
        self._features, self._units = features, _units(clusters, len(features))
        self._centre = float(weights @ response / len(weights))
        self._scale = float(response.std()) or 1.0
        y = (response - self._centre) / self._scale
        terms = [y] if treatment is None else [y, treatment, treatment * y, treatment**2]
        # The first moment counts the trees that reach a row; the second is their weight.
        moments = np.column_stack([np.ones(len(y)), weights, *(weights * term for term in terms)])
        self._overall = moments.mean(axis=0)
        self._forest = Forest.grown(
            features,
            y,
            moments,
            treatment=treatment,
            weights=weights,
            units=self._units,
            n_trees=self.n_estimators,
            smallest_leaf=self.min_samples_leaf,
            honest=self.honest,
            features_tried=self.max_features,
            seed=self.random_state,
            n_jobs=self.n_jobs,
        )

    def _local_means(self, features: Floats, units: Integers | None) -> tuple[Floats, Floats]:
        """Per row, the forest's count and weight of trees, and its weighted means of the terms."""
        sums = self._forest.sums(features, units)
        sums[sums[:, 1] == 0] = self._overall  # with few trees, a row can be in every bag
        return sums[:, :2].T, (sums[:, 2:] / sums[:, 1:2]).T


@dataclass(eq=False)
class RegressionForest(_ForestEstimator):
    """A regressor that takes missing values, and the meta-learners' default base."""

    n_estimators: int = 500
    min_samples_leaf: int = 3

    def fit(
        self,
        X: ArrayLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        clusters: ArrayLike | None = None,
    ) -> Self:
        features = self._training_features(X)
        self._grow(features, column("y", y, len(features)), None, sample_weight, clusters)
        return self

    def predict(self, X: ArrayLike) -> Floats:
        return self._mean(self._new_features(X), None)

    def predict_out_of_bag(self) -> Floats:
        """Predictions for the training rows, each from the trees that did not see it."""
        self._require_fitted()
        return self._mean(self._features, self._units)

    def _mean(self, features: Floats, units: Integers | None) -> Floats:
        return self._centre + self._scale * self._local_means(features, units)[1][0]


@dataclass(eq=False)
class CausalForest(_ForestEstimator, Learner):
    """Local residual-on-residual regression, in neighbourhoods that separate treatment effects."""

    def fit(
        self,
        X: ArrayLike,
        treatment: ArrayLike,
        outcome: ArrayLike,
        *,
        probability: ArrayLike | None = None,
        expected_outcome: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        clusters: ArrayLike | None = None,
    ) -> Self:
        """Learn effects. Forests estimate `probability` and `expected_outcome` unless given.

        `expected_outcome` is E[outcome | X], cross-fitted. Rows of a cluster are drawn together.
        """
        rows = self._rows(X, treatment, outcome, probability)
        self._fit(rows, expected_outcome, sample_weight, clusters)
        return self

    @overload
    def predict_out_of_bag(self, return_std: Literal[False] = False) -> Floats: ...
    @overload
    def predict_out_of_bag(self, return_std: Literal[True]) -> tuple[Floats, Floats]: ...
    def predict_out_of_bag(self, return_std: bool = False) -> Floats | tuple[Floats, Floats]:
        """Effects for the training rows, each from the trees that did not see its cluster."""
        self._require_fitted()
        if not return_std:
            return self._effect(self._features, self._units)
        effect, variance = self._effect_and_variance(self._features, self._units)
        return effect, np.sqrt(variance)

    def _fit(
        self,
        rows: TrainingRows,
        expected_outcome: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        clusters: ArrayLike | None = None,
    ) -> None:
        self._require_at_least(n_estimators=2)

        def out_of_bag(response: Floats, stream: int) -> Floats:
            seed = None if self.random_state is None else self.random_state + stream
            forest = RegressionForest(
                max(50, self.n_estimators // 4), n_jobs=self.n_jobs, random_state=seed
            )
            return forest.fit(rows.features, response, sample_weight, clusters).predict_out_of_bag()

        self.propensity_ = (
            out_of_bag(rows.treatment, 1) if rows.propensity is None else rows.propensity
        )
        self.expected_outcome_ = (
            out_of_bag(rows.outcome, 2)
            if expected_outcome is None
            else column("expected_outcome", expected_outcome, len(rows.outcome))
        )
        residual = rows.outcome - self.expected_outcome_
        self._grow(
            rows.features, residual, rows.treatment - self.propensity_, sample_weight, clusters
        )

    def _slope(self, means: Floats) -> tuple[Floats, Floats]:
        """The local slope of outcome on treatment, and the treatment's local variance."""
        y, w, wy, ww = means
        spread = ww - w * w
        # Where one arm is absent the slope is undefined, and the overall one stands in.
        _, _, all_y, all_w, all_wy, all_ww = self._overall
        overall = (all_wy - all_w * all_y) / max(all_ww - all_w**2, 1e-12)
        defined = spread > 1e-6
        spread = np.where(defined, spread, np.nan)
        return np.where(defined, (wy - w * y) / spread, overall), spread

    def _effect(self, features: Floats, units: Integers | None = None) -> Floats:
        return self._scale * self._slope(self._local_means(features, units)[1])[0]

    def _effect_and_variance(
        self, features: Floats, units: Integers | None = None
    ) -> tuple[Floats, Floats]:
        """The bootstrap of little bags: two trees of a half-sample covary as the forest varies."""
        (n_trees, weight), means = self._local_means(features, units)
        slope, spread = self._slope(means)
        y, w = means[:2]
        # A tree's score is its leaf mean of (W − w)(Y − y − slope·(W − w)), linear in the moments.
        level = y - slope * w
        contrasts = np.column_stack([0 * w, w * level, -w, slope * w - level, 1 + 0 * w, -slope])
        products, squares = self._forest.pair_sums(features, contrasts, units)
        pairs = np.maximum(n_trees / 2, 1)
        score_variance = _positive_mean(
            products / pairs, squares / (4 * pairs) * np.sqrt(2 / pairs)
        )
        variance = score_variance / np.square(spread * weight / n_trees)
        return self._scale * slope, self._scale**2 * np.nan_to_num(variance, nan=np.inf)


def estimated_propensity(rows: TrainingRows, seed: int | None) -> Floats:
    """The known chance of treatment or, failing that, a forest's, kept clear of 0 and 1."""
    if rows.propensity is not None:
        return rows.propensity
    forest = RegressionForest(200, min_samples_leaf=10, random_state=seed)
    estimate = forest.fit(rows.features, rows.treatment).predict_out_of_bag()
    return estimate.clip(PROPENSITY_BOUND, 1 - PROPENSITY_BOUND)


def _positive_mean(estimate: Floats, error: Floats) -> Floats:
    """The posterior mean of a positive quantity under a flat prior, given a noisy estimate."""
    ratio = np.clip(estimate / np.maximum(error, 1e-300), -30, 30)
    tail = np.array([math.erfc(-value / math.sqrt(2)) / 2 for value in ratio.tolist()])
    return np.maximum(estimate + error * np.exp(-(ratio**2) / 2) / math.sqrt(math.tau) / tail, 0)


def _weights(sample_weight: ArrayLike | None, n: int) -> Floats:
    if sample_weight is None:
        return np.ones(n)
    weights = column("sample_weight", sample_weight, n)
    if weights.min() < 0 or weights.max() == 0:
        raise ValueError("sample_weight must not be negative, nor zero throughout")
    return weights / weights.mean()


def _units(clusters: ArrayLike | None, n: int) -> Integers:
    if clusters is None:
        return np.arange(n)
    labels = np.asarray(clusters)
    if labels.shape != (n,):
        raise ValueError(f"clusters must have one label for each of {n} rows")
    distinct, units = np.unique(labels.astype(str), return_inverse=True)
    if len(distinct) < 4:
        raise ValueError("honest half-samples need at least four clusters")
    return units
