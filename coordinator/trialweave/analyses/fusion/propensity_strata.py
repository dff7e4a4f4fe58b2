"""Rosenman, Owen, Baiocchi and Banack's strata of the observational site's propensity score."""

import numpy as np

from trialweave.analyses.fusion import strata
from trialweave.analyses.fusion.gathering import Gathered
from trialweave.analyses.fusion.recipes import Evidence, Recipe
from trialweave.analyses.fusion.result import Fit, Pointwise
from trialweave.analyses.fusion.strata import Effects
from trialweave_numerics.fusion.designs import Design
from trialweave_numerics.fusion.sums import Sums
from trialweave_numerics.likelihoods import pseudo_inverse
from trialweave_protocol.wire import Floats


def recipe(design: Design, gathered: Gathered) -> Recipe:
    columns, combination = design.columns, gathered.options.combination or "dynamic"

    def fit(evidence: Evidence) -> Fit:
        trials, (observational, adjusted), between = evidence
        here, there = _contrasts(trials).widened(between), _contrasts(observational)
        sizes = [_counts(each).sum(axis=1) for each in (trials, observational)]
        shares = sizes[1] / np.maximum(sizes[0] + sizes[1], 1)
        if combination == "dynamic":
            # What adjusting within a stratum would change is the confounding that is left in it.
            left = there.estimates - Effects.of(adjusted).estimates
            own = np.where(np.isfinite(here.variances), here.variances, 0)
            shares = own / (here.variances + there.variances + left**2)
        effects, shares = strata.mixed(here, there, shares)
        if combination == "spiked-in":
            pooled = _contrasts(trials + observational)
            effects = np.where(np.isfinite(pooled.variances), pooled.estimates, effects)
        means = sizes[0] / sizes[0].sum()
        details = {
            "strata": columns.width,
            "observational_average": float(np.average(effects, weights=sizes[1])),
        }
        surface = Pointwise(columns=columns, coefficients=effects)
        return Fit(surface, means, means @ shares, details, reads_confounders=True)

    return fit


def _counts(sums: Sums) -> Floats:
    """Strata × arms."""
    return np.diag(sums.moments.gram).reshape(-1, 2)


def _contrasts(sums: Sums) -> Effects:
    """Differences of means, with one residual variance for the source."""
    moments, counts = sums.moments, _counts(sums)
    explained = float(moments.cross @ pseudo_inverse(moments.gram) @ moments.cross)
    noise = max(moments.total - explained, 0) / (moments.freedom - np.count_nonzero(counts))
    seen = counts.min(axis=1) > 1e-6
    counts = np.where(seen[:, None], counts, 1)
    means = moments.cross.reshape(-1, 2) / counts
    return Effects(seen * (means @ [-1, 1]), np.where(seen, (noise / counts).sum(axis=1), np.inf))
