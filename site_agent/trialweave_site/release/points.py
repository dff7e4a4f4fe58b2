"""Coefficients from the coordinator must not aim a score, or its information, at one person."""

import numpy as np

from trialweave_numerics.likelihoods import Expansion, Outcomes, pseudo_inverse, square_root
from trialweave_protocol.errors import Code, Refusal
from trialweave_protocol.operations.products import Point
from trialweave_protocol.wire import Floats
from trialweave_site.cohort.cohort import Cohort
from trialweave_site.release.policy import Policy
from trialweave_site.release.steering import require_low_leverage, require_spread_weights

# Of the linear predictor, in log odds or the outcome's deviations. Much steeper, and the fitted
# risk is a step, which counts the people beyond any point that the coordinator likes.
_WIDEST_SPREAD = 3.0


def require_shape(point: Point, width: int) -> None:
    bread = (width, width) if point.bread is None else point.bread.shape
    if (point.coefficients.shape, bread) != ((width,), (width, width)):
        raise Refusal(Code.NOT_PERMITTED, "the coefficients are not those of the approved model")


def require_gentle(linear: Floats, outcomes: Outcomes, policy: Policy) -> None:
    unit = outcomes.values.std() if outcomes.family == "linear" else 1.0
    policy.require(linear.std() <= _WIDEST_SPREAD * unit, "the coefficients are too steep")


def require_spread(at: Expansion, cohort: Cohort, policy: Policy) -> None:
    if policy.guarded:
        require_spread_weights(at.weights, cohort, policy)
        require_low_leverage(at.leverage(), policy)


def tamed(bread: Floats, at: Expansion) -> Floats:
    """No larger than the trial's own, as an honest one is, so that it raises nobody's leverage."""
    root = square_root(at.information)
    values, vectors = np.linalg.eigh(root @ (bread + bread.T) @ root.T / 2)
    inverse = pseudo_inverse(at.information) @ root.T @ vectors
    return (inverse * np.clip(values, 0, 1)) @ inverse.T
