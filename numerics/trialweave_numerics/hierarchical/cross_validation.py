"""Cross-validation of the shared effect, from the sums that it was fitted to.

Given a normal total, what each fold of the people added to it has a known distribution. Drawing
from that gives folds that are independent of each other, with no further question to any site.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from trialweave_numerics.appraisal import RECIPROCITY
from trialweave_numerics.hierarchical.looks import Figures
from trialweave_numerics.hierarchical.working_model import Crowd
from trialweave_protocol.operations.appraise import GROUPS
from trialweave_protocol.wire import Floats

FOLDS = 3
KEPT = 1 - 1 / FOLDS  # of the information, in each fit
_FAINTEST = 0.25  # a direction that is measured less reliably is not scaled up any further


class CrossValidated(NamedTuple):
    """Effects are those in each trial's quarters by predicted effect, less the trial's average."""

    predicted: Floats
    observed: Floats
    covariance: Floats
    slope: float
    slope_variance: float


def thinned(figures: Figures, rng: np.random.Generator) -> list[tuple[Figures, Floats]]:
    """For each fold: the other folds' figures, and its own values, whose variance is `FOLDS`."""
    response, values = figures
    draws = rng.normal(0, FOLDS**0.5, (FOLDS, len(values)))
    kept = KEPT**0.5
    return [
        (Figures(kept * response, kept * (values - own / (FOLDS - 1))), values + own)
        for own in draws - draws.mean(axis=0)
    ]


def cross_validate(
    figures: Figures, crowd: Crowd, information: Floats, fit: Callable[[Figures], Floats]
) -> CrossValidated | None:
    """`fit` gives the effect at each made-up person, whose real people hold that `information`."""
    if not len(figures.values):
        return None
    people, roots = crowd.people * (information > 0), np.sqrt(information.clip(1e-300))[:, None]
    scaled = figures.response / roots * (information > 0)[:, None]
    reliabilities, directions = np.linalg.eigh(scaled.T @ scaled)
    inverse = directions / reliabilities.clip(_FAINTEST) @ directions.T
    predicted, observed = np.zeros((2, GROUPS))
    covariance, agreement, spread = np.zeros((GROUPS, GROUPS)), 0.0, 1e-300
    # The seed is fixed, so that the journal alone gives the same result again.
    for others, own in thinned(figures, np.random.default_rng(0)):
        effects = crowd.centred(fit(others)[:, None], people)[:, 0]
        shares = crowd.centred(quarters(effects, people), people) * people[:, None]
        # The combinations of the figures that come nearest to each quarter's mean.
        weights = inverse @ (scaled.T @ (shares / roots)) * GROUPS / people.sum()
        expected = effects @ figures.response
        predicted += expected @ weights / FOLDS
        observed += own @ weights / FOLDS
        covariance += RECIPROCITY * weights.T @ weights / FOLDS
        agreement += float(expected @ own)
        spread += float(expected @ expected)
    slope = agreement / spread, RECIPROCITY * FOLDS / spread
    return CrossValidated(predicted, observed, covariance, *slope)


def quarters(effects: Floats, people: Floats) -> Floats:
    """Made-up people × groups. Ties fall at random, so each side has their mean."""
    order = np.lexsort((np.random.default_rng(0).random(len(effects)), effects))
    reached = np.empty(len(effects))
    reached[order] = np.cumsum(people[order]) / people.sum()
    return np.eye(GROUPS)[(reached * GROUPS).astype(np.intp).clip(max=GROUPS - 1)]
