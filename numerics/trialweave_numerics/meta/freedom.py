"""The degrees of freedom of a random effect's mean, where trials enter by their likelihoods."""

import numpy as np

from trialweave_numerics.meta.model import Model
from trialweave_numerics.meta.units import Units
from trialweave_numerics.mixed_models import MixedFit
from trialweave_protocol.wire import Floats

# A small τ² is often chance where trials are few, so this many of its degrees of freedom are taken
# to have found the trials wholly different. With fewer, five or six trials would cover under 93%.
_DOUBTED = 4


def satterthwaite(weights: Floats, tau2: float, used: int) -> float:
    """Only τ²'s share of the mean's variance is estimated, so K − 1 is too few if that is small.

    `weights` are each trial's 1/(v + τ²), and `used` the coefficients fitted across trials.
    """
    total, squares = weights.sum(), weights @ weights
    spare = total**2 / squares - used
    if spare <= _DOUBTED:
        return float(spare)
    share = min(tau2 * squares / total, 1)
    return float(spare / (share + (1 - share) * _DOUBTED / spare) ** 2)


def degrees_of_freedom(model: Model, fit: MixedFit, key: str, trials: int, used: int) -> float:
    """They are never fewer than the `trials` less those `used`."""
    stack, own = model.stack, [name in model.comparing for name in model.evidence.trials]
    # The weights are those of the sites' trials, so they must be the ones that count.
    if key not in stack.random or trials != sum(own):
        return trials - used
    weights = Units(model).reach(fit).information[own, stack.fixed.index(key)]
    tau2 = np.diag(fit.between)[stack.random.index(key)]
    return max(round(satterthwaite(weights, tau2, used), 1), trials - used)
