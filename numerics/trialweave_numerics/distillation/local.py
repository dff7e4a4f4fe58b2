"""A site's own effect model, fitted by any learner and made fit to leave."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from trialweave_numerics.distillation.factors import ModelLimits, public_factors
from trialweave_numerics.distillation.projection import MOST_ROWS, distil
from trialweave_numerics.learners.auto import AutoLearner
from trialweave_numerics.learners.bart import BartLearner
from trialweave_numerics.learners.base import Learner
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


@dataclass(frozen=True)
class LocalFit:
    model: PortableModel
    learner: str
    average_effect: float  # the mean of cross-fitted augmented inverse-probability scores
    average_effect_variance: float


def fit_portable(sample: Sample, learner: str, limits: ModelLimits, seed: int) -> LocalFit:
    """Fit a learner to a site's rows and distil it within the release rules."""
    if learner not in LEARNERS:
        raise ValueError(f"unknown learner {learner!r}; choose from {', '.join(LEARNERS)}")
    features, rows = sample.features(), sample.some_rows(MOST_ROWS, seed)
    fitted, pilot = _fit(learner, features, sample, seed)
    surface = fitted.predict(features[rows])
    # A learner's own variance leaves out its smoothing bias. The smoother's posterior does not.
    error_root = pilot.smoother.error_root(features[rows], surface)
    factors = public_factors(sample, limits.smallest_cell)
    least = _least_variance(sample)
    shortfall = max(least - np.square(error_root).sum() / len(rows), 0)
    model = distil(sample, rows, factors, surface, error_root, limits, shortfall)
    scores = pilot.scores(pilot.smoother.held_out_effect)
    variance = max(float(scores.var(ddof=1)) / len(scores), least)
    return LocalFit(model, learner, float(scores.mean()), variance)


def _least_variance(sample: Sample) -> float:
    """A trial with no events is not certain of its effect: allow half an event in each arm."""
    if not np.isin(sample.outcome, (0, 1)).all():
        return 0.0
    treated = float(sample.treatment.sum())
    return 0.5 / treated**2 + 0.5 / (len(sample) - treated) ** 2


def _fit(name: str, features: Floats, sample: Sample, seed: int) -> tuple[Learner, Pilot]:
    data, propensity = (features, sample.treatment, sample.outcome), sample.propensity
    if name == "auto":
        auto = AutoLearner(seed).fit(*data, probability=propensity)
        return auto, auto.pilot_
    pilot = Pilot.fitted(*data, propensity, seed)
    n_trees, smallest_leaf = forest_size(len(sample))
    learner: Learner
    if name == "causal-forest":
        forest = CausalForest(4 * n_trees, smallest_leaf, random_state=seed)
        forest.fit(*data, probability=propensity, expected_outcome=pilot.expected_outcome)
        return forest, pilot
    if name in META_LEARNERS:
        base = RegressionForest(2 * n_trees, smallest_leaf, random_state=seed)
        learner = META_LEARNERS[name](base, seed)
    elif name == "linear":
        learner = LinearLearner()
    else:
        learner = BartLearner("s" if name == "bart-s" else "t", random_state=seed)
    return learner.fit(*data, probability=propensity), pilot
