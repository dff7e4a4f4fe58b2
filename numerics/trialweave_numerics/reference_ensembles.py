"""Ensembles of site models on made-up people, after Brantner and colleagues (2024).

The original applies every model to every trial's rows. It needs only a spread of covariates, so
public reference points serve as well, and no row has to move.
"""

from collections.abc import Sequence

import numpy as np

from trialweave_numerics.distillation.factors import heights, spikes
from trialweave_numerics.distillation.projection import Distiller
from trialweave_numerics.learners.linear import Imputer
from trialweave_numerics.likelihoods import independent_columns
from trialweave_numerics.mixtures import least_mixture
from trialweave_numerics.samples import features_of
from trialweave_numerics.trees.forest import Forest
from trialweave_protocol.axes import Axis
from trialweave_protocol.models import PortableModel
from trialweave_protocol.wire import Floats

POINTS = 1500
TREES = 40
SMALLEST_LEAF = 5
LASSO_SWEEPS = 200
AGREEMENT = 0.25  # of a model's mean squared error, much of which is bias that all share


class ModelTable:
    """Every trial's model at the same points. Surfaces are arrays of points × trials."""

    def __init__(self, models: Sequence[PortableModel], points: Floats, axes: Sequence[Axis]):
        self.models, self.points = models, points[:POINTS]
        self._features = features_of(self.points, [axis.levels for axis in axes])
        self._spikes = heights(spikes(axes), self.points).T
        self._distilled = Distiller(axes, self.points, np.ones((len(self.points), 1))).model
        self.effects, variances = np.stack(
            [model.effect_and_variance(self.points) for model in models], axis=2
        )
        self.errors = variances.mean(axis=0)  # each model's own, in mean square

    def forest(self) -> Floats:
        """A random forest on the covariates and the trial, of what is left of the effects.

        Each trial's average and the trials' mean shape are taken out first, since trees would
        spend their splits on copying those, and copy them worse.
        """
        known = self.effects.mean(axis=0) + self._centred.mean(axis=1, keepdims=True)
        left = self.effects - known
        # Trials lie in the order of their main difference, so that like ones can share a leaf.
        order = np.linalg.svd(left, full_matrices=False)[2][0]
        return known + self._fitted(left, order * np.copysign(1, order[0]), TREES, 0.632)

    def tree(self) -> Floats:
        """One tree on the covariates and the trial."""
        return self._fitted(self.effects, self.effects.mean(axis=0), 1, 1.0)

    def lasso(self) -> Floats:
        """Common slopes, and each trial's departures from them less one standard error."""
        design = np.hstack([Imputer.of(self._features).design(self._features), self._spikes])
        span = np.linalg.qr(design[:, independent_columns(design.T @ design)])[0]
        own = self.effects.T @ span
        roots = (span.T @ self._error_root(model) for model in self.models)
        penalties = np.array([np.linalg.norm(root, axis=1) for root in roots])
        common = np.median(own, axis=0)
        for _ in range(LASSO_SWEEPS):
            common += np.clip(own - common, -penalties, penalties).mean(axis=0)
        return span @ (own - np.clip(own - common, -penalties, penalties)).T

    def minimax_weights(self) -> Floats:
        """The mixture whose worst regret over all mixtures is least (Zhang, Huang and Imai)."""
        centred = self.effects - self.effects.mean(axis=1, keepdims=True)
        products = centred.T @ centred / len(centred)
        return least_mixture(products, np.diag(products))

    def for_trial(self, place: int, surface: Floats) -> PortableModel:
        """A move from the trial's own model counts as bias, as far as it exceeds its error."""
        own, move = self.models[place], surface - self.effects[:, place]
        excess = max(1 - self.errors[place] / (np.mean(move**2) or np.inf), 0)
        error_root = np.column_stack([self._error_root(own), np.sqrt(excess) * move])
        return self._distilled(surface, error_root, own.approximation_variance)

    def for_new_setting(self, surface: Floats) -> PortableModel:
        """Its error is how far the trials' models lie from it, and never less than their own."""
        count = len(self.models)
        gaps = (self.effects - surface[:, None]) * np.sqrt((count + 1) / count / max(count - 1, 1))
        shortfall = max(self.errors.mean() - np.square(gaps).sum() / len(gaps), 0)
        return self._distilled(surface, gaps, shortfall)

    @property
    def _centred(self) -> Floats:
        return self.effects - self.effects.mean(axis=0)

    def _fitted(self, surfaces: Floats, codes: Floats, trees: int, fraction: float) -> Floats:
        """Trees stop where the surfaces vary by no more than the models' errors would explain."""
        features = np.repeat(self._features, len(codes), axis=0)
        pairs = np.column_stack([features, np.tile(codes, len(self.points))])
        response = surfaces.ravel() - surfaces.mean()
        forest = Forest.grown(
            pairs,
            response,
            np.column_stack([np.ones(len(pairs)), response]),
            n_trees=trees,
            smallest_leaf=SMALLEST_LEAF,
            honest=False,
            fraction=fraction,
            least_variance=AGREEMENT * float(np.median(self.errors)),
            seed=0,  # fixed, so that the journal alone gives the same result again
        )
        counts, sums = forest.sums(pairs).T
        return surfaces.mean() + (sums / counts).reshape(surfaces.shape)

    def _error_root(self, model: PortableModel) -> Floats:
        return model.basis.evaluate(self.points) @ model.covariance_root
