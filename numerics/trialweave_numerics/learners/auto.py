"""The default learner: a smoother and two causal forests, stacked by cross-fitted loss."""

from dataclasses import dataclass

import numpy as np

from trialweave_numerics.learners.base import Learner, TrainingRows
from trialweave_numerics.learners.forests import CausalForest, estimated_propensity
from trialweave_numerics.learners.pilot import Pilot, forest_size
from trialweave_protocol.wire import Floats

CANDIDATES = ("smoother", "causal-forest", "smoother-and-forest")
LATTICE = 10
BLOCK = 16_384


@dataclass(eq=False)
class AutoLearner(Learner):
    """After fitting, `weights_` holds each candidate's share, and `held_out_` the rows' effects."""

    random_state: int | None = 0

    def _fit(self, rows: TrainingRows) -> None:
        seed = self.random_state
        propensity = estimated_propensity(rows, seed)
        self.pilot_ = pilot = Pilot.fitted(
            rows.features, rows.treatment, rows.outcome, propensity, seed
        )
        smooth = pilot.smoother.held_out_effect
        self._forests = [
            CausalForest(*forest_size(len(smooth)), random_state=seed).fit(
                rows.features,
                rows.treatment,
                rows.outcome,
                probability=propensity,
                expected_outcome=pilot.expected_outcome + pilot.contrast * start,
            )
            for start in (0, smooth)
        ]
        candidates = _candidates(smooth, *(forest.predict_out_of_bag() for forest in self._forests))
        weights = _stack(pilot.contrast[:, None] * candidates, pilot.residual)
        self.weights_ = dict(zip(CANDIDATES, weights.tolist(), strict=True))
        self.held_out_ = candidates @ weights

    def _effect(self, features: Floats) -> Floats:
        smooth = self.pilot_.smoother.effect(features)
        candidates = _candidates(smooth, *(forest.predict(features) for forest in self._forests))
        return candidates @ np.array(list(self.weights_.values()))

    def _effect_and_variance(self, features: Floats) -> tuple[Floats, Floats]:
        effect, variance = self._effect(features), np.empty(len(features))
        for start in range(0, len(features), BLOCK):
            part = slice(start, start + BLOCK)
            root = self.pilot_.smoother.error_root(features[part], effect[part])
            variance[part] = np.square(root).sum(axis=1)
        return effect, variance


def _candidates(smooth: Floats, forest: Floats, correction: Floats) -> Floats:
    return np.column_stack([smooth, forest, smooth + correction])


def _stack(fits: Floats, residual: Floats) -> Floats:
    """Mixtures of the candidates averaged by likelihood, which is steadier than the best one."""
    counts = [(LATTICE - i - j, i, j) for i in range(LATTICE + 1) for j in range(LATTICE + 1 - i)]
    mixtures = np.array(counts) / LATTICE
    errors = fits - residual[:, None]
    losses = np.einsum("mi,ij,mj->m", mixtures, errors.T @ errors, mixtures)
    noise = losses.min() / len(residual) or 1.0
    likelihood = np.exp((losses.min() - losses) / (2 * noise))
    return likelihood @ mixtures / likelihood.sum()
