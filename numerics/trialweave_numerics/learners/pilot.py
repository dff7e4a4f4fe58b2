"""The cross-fitted outcome model from which `auto`, distillation and borrowing all start."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from trialweave_numerics.learners.forests import RegressionForest
from trialweave_numerics.learners.smoother import Smoother
from trialweave_protocol.wire import Floats


def forest_size(n: int) -> tuple[int, int]:
    """Trees and smallest leaf for a helper forest: with more rows, fewer trees, larger leaves."""
    return int(np.clip(100_000 // n, 24, 150)), max(5, round(n**0.5 / 8))


@dataclass(frozen=True)
class Pilot:
    smoother: Smoother
    propensity: Floats
    contrast: Floats  # treatment less propensity
    expected_outcome: Floats  # E[outcome | covariates], for each row from other rows
    residual: Floats  # outcome less that; its mean is contrast × effect

    @classmethod
    def fitted(
        cls,
        features: Floats,
        treatment: Floats,
        outcome: Floats,
        propensity: Floats,
        seed: int | None,
    ) -> Self:
        contrast = treatment - propensity
        smoother = Smoother.fitted(features, contrast, outcome, seed)
        # A forest picks up the steps and higher interactions that the smoother cannot express.
        left = outcome - smoother.held_out_outcome - contrast * smoother.held_out_effect
        forest = RegressionForest(*forest_size(len(left)), random_state=seed)
        rough = forest.fit(features, left).predict_out_of_bag()
        share = np.clip(rough @ left / (rough @ rough or 1.0), 0, 2)
        expected = smoother.held_out_outcome + share * rough
        return cls(smoother, propensity, contrast, expected, outcome - expected)

    def scores(self, effect: Floats) -> Floats:
        """Augmented inverse-probability scores, whose mean given the covariates is the effect."""
        weight = self.contrast / (self.propensity * (1 - self.propensity))
        return effect + weight * (self.residual - self.contrast * effect)
