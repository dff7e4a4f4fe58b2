"""From the shared surface and the sites' last answers to one portable model per site."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from trialweave_numerics.hierarchical.averaging import average_models
from trialweave_numerics.hierarchical.deviations import Deviations, fit_deviations
from trialweave_numerics.hierarchical.moments import Moments
from trialweave_numerics.hierarchical.reference import reference_of
from trialweave_numerics.hierarchical.surface import Surface
from trialweave_numerics.hierarchical.vocabulary import Vocabulary
from trialweave_numerics.regression import expit
from trialweave_protocol.bases import Basis, Combination, Term
from trialweave_protocol.models import PortableModel
from trialweave_protocol.wire import Floats

FEW_COVARIATES = 8
OWN_STEPS = 240
OWN_ODDS = 0.02  # that a site needs a term of its own, times the usual penalty for fitting one
# A sparse posterior overlooks terms too faint to find, and the more it finds, the more of those
# there tend to be. Intervals allow for so many coefficients' worth of them, set by simulation.
UNSEEN_ALWAYS, UNSEEN_PER_SHAPE, UNSEEN_PER_DEVIATION = 2.0, 1.5, 2.0
UNSEEN_GROWTH = 0.25  # each shape found adds this much to the next one's allowance


@dataclass(frozen=True)
class SiteAnswer:
    """A site's regression on the leading columns of the surface, then on terms of its own."""

    moments: Moments
    own_terms: Sequence[Term]

    @property
    def shared(self) -> int:
        return len(self.moments.cross) - len(self.own_terms)


class Effect(NamedTuple):
    terms: list[Term]
    mean: Floats
    covariance: Floats


@dataclass(frozen=True)
class Effects:
    sites: dict[str, Effect]
    shared: Effect
    new_setting: Effect
    varies: Floats  # each column's probability of varying among sites
    unusual: dict[str, float]  # each site's probability of standing apart


def site_effects(
    vocabulary: Vocabulary,
    surface: Surface,
    answers: Mapping[str, SiteAnswer],
    silent_share: float,
    level_spread: float,
    rng: np.random.Generator,
) -> Effects:
    """`silent_share` of the people are at sites that gave no answer of their own.

    `level_spread` is the SD of the average effect among all sites. It is used for a new setting
    where fewer than three sites answered.
    """
    posterior, loadings, width = surface.posterior, surface.loadings, len(surface.offset)
    level_variance = np.zeros_like(posterior.covariance)
    level_variance[0, 0] = level_spread**2 * (len(answers) < 3 and silent_share > 0)
    if not answers:
        shared = Effect(posterior.terms, posterior.mean, posterior.covariance)
        new_setting = shared._replace(covariance=shared.covariance + level_variance)
        return Effects({}, shared, new_setting, np.zeros(width), {})
    fit = _deviations(surface, list(answers.values()), silent_share, rng)

    # To a site, an error in the shared surface looks like this combination of the columns.
    narrow = loadings.T @ posterior.gram @ loadings
    ridge = np.diag(0.02 * np.diag(narrow) + 1e-9 * narrow.max())
    ridge[0, 0] = 0
    echo = np.linalg.solve(narrow + ridge, loadings.T @ posterior.gram)

    def deviated(mean: Floats, covariance: Floats, response: Floats) -> Effect:
        left = np.eye(len(posterior.terms)) - loadings @ response @ echo
        total = left @ posterior.covariance @ left.T + loadings @ covariance @ loadings.T
        return Effect(posterior.terms, posterior.mean + loadings @ mean, total)

    shape_covariance = deviated(fit.common, np.zeros((width, width)), np.eye(width)).covariance
    sites, unusual = {}, {}
    for place, (name, answer) in enumerate(answers.items()):
        sites[name] = deviated(fit.means[place], fit.covariances[place], fit.responses[place])
        unusual[name] = 1 - (1 - fit.unusual[place]) * (1 - _needs_own_term(vocabulary, answer))
        if unusual[name] > 0.08:
            apart = _stand_apart(vocabulary, surface, answer, shape_covariance, rng)
            sites[name] = _mixture(sites[name], apart, unusual[name])
    shared = deviated(fit.common, fit.common_covariance, fit.common_response)
    between = loadings @ fit.between @ loadings.T + level_variance
    new_setting = shared._replace(covariance=shared.covariance + between)
    return Effects(sites, shared, new_setting, fit.varies, unusual)


def unseen_coefficients(
    vocabulary: Vocabulary, surface: Surface, effects: Effects, sites: int
) -> float:
    """In units of the variance of the average effect over all sites."""
    posterior = surface.posterior
    shapes = float(posterior.inclusion @ [vocabulary.kind(term) for term in posterior.terms])
    deviations = float(effects.varies @ [vocabulary.kind(c.term) > 0 for c in surface.columns])
    shared = UNSEEN_ALWAYS + (UNSEEN_PER_SHAPE + UNSEEN_GROWTH * shapes) * shapes
    # Among many covariates a term must be larger to be found, and more can stay hidden.
    hiding = max(np.log(len(vocabulary.axes) + 1) / np.log(FEW_COVARIATES + 1), 1) ** 2
    return hiding * shared + UNSEEN_PER_DEVIATION * min(deviations, 1) * sites


def portable(
    vocabulary: Vocabulary, effect: Effect, allowance: float, log_odds: Combination | None
) -> PortableModel:
    """With the covariance cut to the directions that carry all but a thousandth of it."""
    values, vectors = np.linalg.eigh((effect.covariance + effect.covariance.T) / 2)
    root = vectors * np.sqrt(np.maximum(values, 0))
    values, vectors = np.linalg.eigh(root.T @ reference_of(vocabulary).gram(effect.terms) @ root)
    kept = np.cumsum(np.maximum(values, 0)) >= 1e-3 * values.sum()
    return PortableModel(
        basis=Basis(terms=tuple(effect.terms), log_odds=log_odds),
        coefficients=effect.mean,
        covariance_root=root @ vectors[:, kept],
        approximation_variance=allowance,
    )


def _deviations(
    surface: Surface, answers: Sequence[SiteAnswer], silent_share: float, rng: np.random.Generator
) -> Deviations:
    width = len(surface.offset)
    information, scores = np.zeros((len(answers), width, width)), np.zeros((len(answers), width))
    for place, answer in enumerate(answers):
        moments, count = answer.moments, answer.shared
        gram, cross = moments.gram[:count, :count], moments.cross[:count]
        left = moments.total - float(cross @ np.linalg.lstsq(gram, cross, rcond=1e-10)[0])
        dispersion = max(left / max(moments.freedom - count, 1), 1)
        information[place, :count, :count] = gram / dispersion
        scores[place, :count] = (cross - gram @ surface.offset[:count]) / dispersion
    # The shared intercept adds to these answers only what the silent sites told it.
    corrections = surface.priors.correction_variances.copy()
    corrections[0] /= max(silent_share, 1e-3)
    priors = replace(surface.priors, correction_variances=corrections)
    if len(answers) == 1 and not silent_share:
        priors = replace(priors, odds=np.full(width, 1e-9))
    return fit_deviations(information, scores, priors, rng)


def _needs_own_term(vocabulary: Vocabulary, answer: SiteAnswer) -> float:
    """The probability that the site needs a term which none of the shared columns supplies."""
    gram, cross, count = answer.moments.gram, answer.moments.cross, answer.shared
    given = np.linalg.lstsq(gram[:count, :count], gram[:count, count:], rcond=1e-10)[0]
    lengths = np.diag(gram)[count:]
    information = lengths - (given * gram[:count, count:]).sum(axis=0)
    scores = cross[count:] - cross[:count] @ given
    squares = scores**2 / np.maximum(information, 1e-6 * lengths + 1e-100)
    log_odds = np.array([vocabulary.log_weight(term) for term in answer.own_terms]) + squares / 2
    return float(expit(np.logaddexp.reduce(log_odds, initial=-np.inf) + np.log(OWN_ODDS)))


def _stand_apart(
    vocabulary: Vocabulary,
    surface: Surface,
    answer: SiteAnswer,
    shape_covariance: Floats,
    rng: np.random.Generator,
) -> Effect:
    """The site's sparse fit on its own data, to which the shared columns are only candidates."""
    count, own = answer.shared, len(answer.own_terms)
    named = [*(column.term for column in surface.columns[:count]), *answer.own_terms]
    own_variances = reference_of(vocabulary).variances([(), *answer.own_terms])[1:]
    variances = np.append(np.ones(count), own_variances)
    fit = average_models(vocabulary, named, answer.moments, variances, OWN_STEPS, rng)
    expand = np.pad(surface.loadings[:, :count], (0, own))
    expand[len(surface.loadings) :, count:] = np.eye(own)
    # The shared shape is uncertain too, in proportion to how much of it the site takes.
    taken = np.clip(fit.mean[1] / surface.offset[1], 0, 1) if count > 1 else 0.0
    covariance = expand @ fit.covariance @ expand.T + np.pad(taken**2 * shape_covariance, (0, own))
    return Effect([*surface.posterior.terms, *answer.own_terms], expand @ fit.mean, covariance)


def _mixture(usual: Effect, apart: Effect, share: float) -> Effect:
    """The mean and covariance of `apart` with probability `share`, and otherwise of `usual`."""
    extra = (0, len(apart.terms) - len(usual.terms))
    gap = apart.mean - np.pad(usual.mean, extra)
    covariance = (1 - share) * (np.pad(usual.covariance, extra) + share * np.outer(gap, gap))
    return Effect(
        apart.terms, apart.mean - (1 - share) * gap, covariance + share * apart.covariance
    )
