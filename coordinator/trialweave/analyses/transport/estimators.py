"""Each trial's transported estimates, and their combination over one shared target."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from trialweave.analyses.transport.result import ArmsEstimate
from trialweave_numerics.meta_analysis import pool
from trialweave_protocol.operations.weigh import Contrast, Weighing
from trialweave_protocol.wire import Floats


@dataclass(frozen=True)
class Estimator:
    """One estimator in each trial."""

    arms: Floats  # trials × (treated, control)
    trial_variances: Floats
    # The trials share one target sample, so this part does not shrink as trials are added.
    target_covariance: Floats

    def in_trial(self, position: int) -> ArmsEstimate:
        treated, control = self.arms[position]
        variance = self.trial_variances[position] + self.target_covariance[position, position]
        return ArmsEstimate.of(treated - control, variance, treated=treated, control=control)

    def precision_weights(self) -> Floats:
        return pool(self.arms @ [1, -1], self.trial_variances, "reml").weights

    def combined(self, weights: Floats) -> ArmsEstimate:
        tau2 = pool(self.arms @ [1, -1], self.trial_variances, "reml").tau2
        covariance = np.diag(self.trial_variances + tau2) + self.target_covariance
        treated, control = weights @ self.arms
        variance = float(weights @ covariance @ weights)
        return ArmsEstimate.of(
            treated - control, variance, treated=treated, control=control, tau2=tau2
        )


def estimators(
    weighings: Sequence[Weighing], imputed: Floats, covariance: Floats
) -> dict[str, Estimator]:
    """`imputed` has each trial's arm means in the target. `covariance` is that of the target's
    means: of the terms, then of each trial's modelled effect."""
    trials = len(weighings)

    def estimator(contrasts: Sequence[Contrast], modelled: bool) -> Estimator:
        slopes = np.hstack([[each.slopes for each in contrasts], modelled * np.eye(trials)])
        return Estimator(
            modelled * imputed + [[each.treated, each.control] for each in contrasts],
            np.array([each.variance for each in contrasts]),
            slopes @ covariance @ slopes.T,
        )

    return {
        "unadjusted": estimator([each.unadjusted for each in weighings], modelled=False),
        "imputation": Estimator(
            imputed,
            np.array([each.imputation_variance for each in weighings]),
            covariance[-trials:, -trials:],
        ),
        "weighting": estimator([each.weighted for each in weighings], modelled=False),
        "doubly_robust": estimator([each.residual for each in weighings], modelled=True),
    }
