"""A site's own effect model, fitted by any learner and made fit to leave."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self, cast

import numpy as np

from trialweave_numerics.distillation.projection import Distiller
from trialweave_numerics.learners.auto import AutoLearner
from trialweave_numerics.learners.bart import BartLearner
from trialweave_numerics.learners.base import Learner, dealt_folds
from trialweave_numerics.learners.forests import CausalForest, RegressionForest
from trialweave_numerics.learners.linear import LinearLearner
from trialweave_numerics.learners.meta import DRLearner, RLearner, SLearner, TLearner, XLearner
from trialweave_numerics.learners.pilot import Pilot, forest_size
from trialweave_numerics.samples import Sample
from trialweave_protocol.models import PortableModel
from trialweave_protocol.wire import Floats

META_LEARNERS: dict[str, Callable[[RegressionForest, int], Learner]] = {
    "s": SLearner,
    "t": TLearner,
    "x": XLearner,
    "r": RLearner,
    "dr": DRLearner,
}
LEARNERS = ("auto", "causal-forest", *META_LEARNERS, "bart-s", "bart-t", "linear")
EVERYONE = slice(None)
FOLDS = 4
# However hard a learner shrinks a direction, the outcomes are taken to move it by this share.
LEAST_RESPONSE = 0.2


@dataclass(frozen=True)
class Fitted:
    """A learner that still memorises its sample. Any part of that sample can have its own model."""

    sample: Sample
    features: Floats
    learner: Learner
    pilot: Pilot

    @classmethod
    def of(cls, sample: Sample, learner: str, seed: int) -> Self:
        if learner not in LEARNERS:
            raise ValueError(f"unknown learner {learner!r}; choose from {', '.join(LEARNERS)}")
        features = sample.features()
        return cls(sample, features, *_fit(learner, features, sample, seed))

    def model(self, distiller: Distiller, places: slice = EVERYONE) -> PortableModel:
        """Of the distiller's people, who lie at `places` in the fitted sample."""
        features = self.features[places][distiller.rows]
        surface = self.learner.predict(features)
        # A learner's own variance leaves out its smoothing bias. The smoother's posterior does not.
        error_root = self.pilot.smoother.error_root(features, surface)
        least = least_variance(self.sample.treatment, self.sample.outcome)
        shortfall = max(least - np.square(error_root).sum() / len(features), 0)
        return distiller.model(surface, error_root, shortfall)

    @property
    def noise(self) -> float:
        """The variance of the outcome about its cross-fitted prediction."""
        pilot = self.pilot
        return float(np.var(pilot.residual - pilot.contrast * pilot.smoother.held_out_effect))


def influence(design: Floats, covariance_root: Floats, noise: float) -> Floats:
    """People × terms: how outcomes move a model, whose `design` is its basis times the contrast.

    A posterior mean moves by its covariance times design ÷ noise. No learner is taken to move by
    more than least squares does.
    """
    directions, triangle = np.linalg.qr(design)
    whitened = triangle @ covariance_root
    responses, vectors = np.linalg.eigh(whitened @ whitened.T / (noise or 1.0))
    response = (vectors * responses.clip(LEAST_RESPONSE, 1)) @ vectors.T
    return directions @ np.linalg.solve(triangle, response).T


def held_out_effects(sample: Sample, learner: str, seed: int) -> Floats:
    """The learner's effect for each person, from a fit that did not see their outcome."""
    features, effects = sample.features(), np.empty(len(sample))
    if learner in ("auto", "causal-forest"):
        fitted = _fit(learner, features, sample, seed)[0]
        if isinstance(fitted, AutoLearner):
            return fitted.held_out_
        return cast(CausalForest, fitted).predict_out_of_bag()
    for fold in dealt_folds(sample.treatment, FOLDS, np.random.default_rng(seed)):
        held = np.isin(np.arange(len(sample)), fold)
        model = _plain_learner(learner, len(sample), seed).fit(
            features[~held],
            sample.treatment[~held],
            sample.outcome[~held],
            probability=sample.propensity[~held],
        )
        effects[held] = model.predict(features[held])
    return effects


def least_variance(treatment: Floats, outcome: Floats) -> float:
    """A trial with no events is not certain of its effect: allow half an event in each arm."""
    if not np.isin(outcome, (0, 1)).all():
        return 0.0
    sizes = np.array([treatment.sum(), len(treatment) - treatment.sum()])
    return float(np.sum(0.5 / sizes.clip(min=1) ** 2))


def _fit(name: str, features: Floats, sample: Sample, seed: int) -> tuple[Learner, Pilot]:
    data, propensity = (features, sample.treatment, sample.outcome), sample.propensity
    if name == "auto":
        auto = AutoLearner(seed).fit(*data, probability=propensity)
        return auto, auto.pilot_
    pilot = Pilot.fitted(*data, propensity, seed)
    if name == "causal-forest":
        n_trees, smallest_leaf = forest_size(len(sample))
        forest = CausalForest(4 * n_trees, smallest_leaf, random_state=seed)
        forest.fit(*data, probability=propensity, expected_outcome=pilot.expected_outcome)
        return forest, pilot
    return _plain_learner(name, len(sample), seed).fit(*data, probability=propensity), pilot


def _plain_learner(name: str, people: int, seed: int) -> Learner:
    """One of those that need no pilot."""
    if name in META_LEARNERS:
        n_trees, smallest_leaf = forest_size(people)
        base = RegressionForest(2 * n_trees, smallest_leaf, random_state=seed)
        return META_LEARNERS[name](base, seed)
    if name == "linear":
        return LinearLearner()
    return BartLearner("s" if name == "bart-s" else "t", random_state=seed)
