"""Cheng and Cai's mix of two kernel smoothers, which moves to the trials where bias shows."""

import numpy as np

from trialweave.analyses.fusion import strata
from trialweave.analyses.fusion.gathering import Gathered
from trialweave.analyses.fusion.recipes import Evidence, Recipe
from trialweave.analyses.fusion.result import Fit, Pointwise
from trialweave.analyses.fusion.strata import Effects
from trialweave_numerics.fusion.designs import Design
from trialweave_protocol.wire import Floats

PENALTIES = np.append(0, np.geomspace(0.03, 1000, 20))


def recipe(design: Design, gathered: Gathered) -> Recipe:
    columns = design.columns

    def fit(evidence: Evidence) -> Fit:
        trials, (observational,), between = evidence
        here, there = Effects.of(trials).widened(between), Effects.of(observational)
        both = np.isfinite(here.variances + there.variances)
        gaps, own = both * (there.estimates - here.estimates), np.where(both, here.variances, 0)
        penalised = PENALTIES[:, None] * gaps**2
        totals = here.variances + there.variances + penalised
        shares: Floats = own / totals
        # Stein's unbiased estimate of the loss on new trial people takes the place of folds.
        slopes = shares * (1 - 2 * penalised / totals)
        best = int((((shares * gaps) ** 2 - 2 * own * slopes) @ trials.shares).argmin())
        effects, used = strata.mixed(here, there, shares[best])
        surface = Pointwise(columns=columns, coefficients=effects)
        details = {"kernels": columns.width, "penalty": float(PENALTIES[best])}
        return Fit(surface, trials.shares, float(trials.shares @ used), details)

    return fit
