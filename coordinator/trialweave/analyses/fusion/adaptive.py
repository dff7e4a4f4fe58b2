"""Cheng and Cai's mix of two kernel smoothers, which moves to the trials where bias shows."""

import numpy as np

from trialweave.analyses.fusion import shapes, strata
from trialweave.analyses.fusion.recipes import Evidence, Recipe
from trialweave.analyses.fusion.result import Fit, Pointwise, portable
from trialweave.analyses.fusion.sources import Sources
from trialweave.analyses.fusion.strata import Effects
from trialweave.analyses.fusion.sums import Regression
from trialweave_protocol.bases import Basis
from trialweave_protocol.wire import Floats

PENALTIES = np.append(0, np.geomspace(0.03, 1000, 20))


def recipe(sources: Sources) -> Recipe:
    score, lines = sources.difference, shapes.lines(sources)
    if len(lines) == 1:
        score = portable(Basis(terms=((), *lines)), np.array([0.0, 1.0]), np.zeros((2, 2)))
    columns = strata.along(sources, score, "kernels", strata.stratum_count(sources))
    regression = Regression("residual", columns)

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

    return Recipe(regression, [regression], fit)
