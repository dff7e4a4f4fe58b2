"""Rosenman, Basse, Owen and Baiocchi's κ1: each stratum moves toward the observational effect."""

import numpy as np

from trialweave.analyses.fusion import strata
from trialweave.analyses.fusion.gathering import Gathered
from trialweave.analyses.fusion.recipes import Evidence, Recipe
from trialweave.analyses.fusion.result import Fit, Pointwise
from trialweave.analyses.fusion.strata import Effects
from trialweave_numerics.fusion.designs import Design


def recipe(design: Design, gathered: Gathered) -> Recipe:
    columns = design.columns

    def fit(evidence: Evidence) -> Fit:
        trials, (observational,), between = evidence
        here, there = Effects.of(trials).widened(between), Effects.of(observational)
        both = np.isfinite(here.variances + there.variances)
        sizes, gaps = trials.shares[both], (there.estimates - here.estimates)[both]
        noise, distance = sizes @ here.variances[both], sizes @ gaps**2
        factor = float(noise / distance) if distance > noise else 1.0
        effects, shares = strata.mixed(here, there, np.full(len(both), factor))
        surface = Pointwise(columns=columns, coefficients=effects)
        details = {"strata": columns.width, "shrinkage": factor}
        return Fit(surface, trials.shares, float(trials.shares @ shares), details)

    return fit
