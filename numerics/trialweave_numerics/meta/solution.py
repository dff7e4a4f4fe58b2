"""A model's estimates from a masked total, with their noise."""

from dataclasses import dataclass, replace

import numpy as np

from trialweave_numerics.meta.model import Model
from trialweave_numerics.mixed_models import MixedFit
from trialweave_protocol.wire import Floats


@dataclass(frozen=True)
class Solution:
    fit: MixedFit  # with the model's own covariance
    covariance: Floats  # robust where that was asked, and with the noise
    noise: Floats  # the noise's part of it
    excess: Floats  # of the score's robust variance over its information
    moved: Floats  # each coefficient's last step, in standard errors, with an allowance for noise
    overblurred: bool  # whether the scale that set the noise has proved too wide
    stride: float  # the last step in the covariates' slopes, as a change in their part's variance
    overdispersion: float | None = None  # of counts that have one for all trials
    doubts: Floats | None = None  # each τ²'s mean squared gap from what exact totals would give

    def at_between(self, model: Model, between: Floats, trials: float) -> "Solution":
        """With other variances between trials, as if so many trials had equal weights."""
        change = np.zeros(len(self.covariance))
        change[list(map(model.stack.fixed.index, model.stack.random))] = (
            np.diag(between - self.fit.between) / trials
        )
        added = np.diag(
            np.maximum(change, -0.9 * np.diag(self.fit.covariance)) * self.fit.estimable
        )
        fit = replace(self.fit, covariance=self.fit.covariance + added, between=between)
        return replace(self, fit=fit, covariance=self.covariance + added)


def over(values: Floats) -> Floats:
    return 1 / np.where(values > 0, values, np.inf)
