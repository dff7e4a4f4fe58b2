"""Yang, Zeng and Wang's joint estimate of the effect and of a simpler bias beside it."""

import numpy as np

from trialweave.analyses.fusion.gathering import Gathered
from trialweave.analyses.fusion.linear import Paired, paired, solved
from trialweave.analyses.fusion.recipes import Recipe
from trialweave.analyses.fusion.result import Fit
from trialweave_numerics.fusion.designs import Design
from trialweave_numerics.terms.library import covariates_of
from trialweave_numerics.terms.moments import Moments


def recipe(design: Design, gathered: Gathered) -> Recipe:
    sources, biased = gathered.sources, design.biased

    def fit(pair: Paired) -> Fit:
        # The unknowns are the effect's coefficients and then the bias's.
        spanned = pair.frame.spanned
        unit = np.eye(1 + len(spanned))
        moderates = [max(covariates_of(next(iter(s)))) < sources.moderators for s in spanned]
        effect = unit[:, [True, *moderates]]
        bias = unit[:, [True, *(shape in biased for shape in spanned)]]
        only_effect = np.hstack([effect, 0 * bias])
        here = pair.trials.combined(only_effect)
        there = pair.observational.combined(np.hstack([effect, bias]))
        mean, covariance = solved(Moments(here.gram + there.gram, here.cross + there.cross, 0, 0))
        borrowed = 1 - np.sum(covariance * here.gram) / effect.shape[1]
        details = {"effect_terms": effect.shape[1], "bias_terms": float(bias.shape[1])}
        covariance = only_effect @ covariance @ only_effect.T
        unseen = sources.difference.approximation_variance
        return pair.fit(only_effect @ mean, covariance, borrowed, details, unseen)

    return paired(design, fit)
