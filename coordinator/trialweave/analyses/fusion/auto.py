"""The default: the eight estimators and the trial-only learner, weighted by held-out loss.

Every candidate is fitted to, and judged on, the one regression that the trials answer. A Bayesian
model of the bias is a tenth candidate, and gives the intervals.
"""

from contextlib import suppress
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from trialweave.analyses.fusion.comparison import Compared
from trialweave.analyses.fusion.gathering import Gathered
from trialweave.analyses.fusion.implied import Implied
from trialweave.analyses.fusion.linear import about
from trialweave.analyses.fusion.recipes import Evidence, recipe_of
from trialweave.analyses.fusion.result import Candidate, Fit, Pointwise, portable
from trialweave_numerics.fusion.folds import simulated_folds, squared_loss
from trialweave_numerics.fusion.sources import Unsupported
from trialweave_numerics.terms.moments import Moments
from trialweave_protocol.wire import Floats

FOLDS = 10
BAYESIAN_SHARE = 0.5  # of the prior weight; the other candidates share the rest equally
# In residual variances. Dalalyan and Salmon's bound for averages of affine estimators needs 8.
TEMPERATURE = 8.0


class Scored(NamedTuple):
    coefficients: Floats  # on the frame's terms
    loss: float  # held out, summed over the trials' people, in residual variances
    borrowed: float


def combine(gathered: Gathered, compared: Compared) -> Fit:
    averaged, alone = compared.averaged, compared.averaged.alone
    scored = {"trials-alone": _posterior(compared, alone.mean, alone.covariance, 0.0)}
    if compared.observed is not None:
        posterior = averaged.mean, averaged.covariance
        scored["bayesian"] = _posterior(compared, *posterior, averaged.borrowed)
    for name in gathered.schedule.designs:
        # One that these data cannot support is left out, as it would fail by itself.
        with suppress(Unsupported):
            scored[name] = _cross_validated(name, gathered, compared)
    return _weighted(scored, compared)


def _cross_validated(name: str, gathered: Gathered, compared: Compared) -> Scored:
    """Only so much of a fit as the trials' columns can check is kept."""
    sources, recipe = gathered.sources, recipe_of(name, gathered)
    implied, whole = Implied(gathered.schedule.designs[name], sources, compared), compared.moments

    def fitted(moments: Moments) -> Fit:
        between = float(compared.pooled_error[0])
        return recipe(Evidence(implied.sums(moments), gathered.observational[name], between))

    fit = fitted(whole)
    columns = fit.effect.columns if isinstance(fit.effect, Pointwise) else fit.effect.basis
    weights = compared.frame.imitation(columns.evaluate(sources.trials.reference.rows))[0]
    loss = sum(
        squared_loss(held_out, weights @ fitted(training).effect.coefficients)
        for training, held_out in simulated_folds(whole, FOLDS)
    )
    return Scored(compared.frame.loadings @ weights @ fit.effect.coefficients, loss, fit.borrowed)


def _posterior(compared: Compared, mean: Floats, covariance: Floats, borrowed: float) -> Scored:
    """A posterior mean needs no refits: its covariance says how far each person moves it."""
    moments = compared.moments.combined(compared.frame.weights)
    optimism = 2 * float(np.sum(moments.gram * covariance))
    return Scored(mean, squared_loss(moments, mean) + optimism, borrowed)


def _weighted(scored: dict[str, Scored], compared: Compared) -> Fit:
    coefficients, losses, borrowed = map(np.array, zip(*scored.values(), strict=True))
    others = (1 - BAYESIAN_SHARE) / max(len(scored) - 1, 1)
    prior = np.array([BAYESIAN_SHARE if name == "bayesian" else others for name in scored])
    weights = softmax(np.log(prior) - losses / TEMPERATURE)
    mean, averaged, trials = weights @ coefficients, compared.averaged, compared.evidence
    covariance = about(mean, (averaged.mean, averaged.covariance))
    excesses = (losses - scored["trials-alone"].loss) * trials.resolution
    return Fit(
        portable(compared.frame.basis, mean, covariance, averaged.unseen),
        trials.means,
        float(weights @ borrowed.clip(0, 1)),
        candidates={
            name: Candidate(weight=weight, held_out_loss=excess, average=average)
            for name, weight, excess, average in zip(
                scored, weights, excesses, coefficients @ trials.means, strict=True
            )
        },
    )
