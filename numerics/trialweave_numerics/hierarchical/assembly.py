"""From the shared surface and the sites' last answers to one portable model per site."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from trialweave_numerics.hierarchical.apart import Apart, Effect, SiteAnswer
from trialweave_numerics.hierarchical.averaging import Posterior
from trialweave_numerics.hierarchical.deviations import Deviations, Evidence, fit_deviations
from trialweave_numerics.hierarchical.reference import reference_of
from trialweave_numerics.hierarchical.surface import Surface
from trialweave_numerics.hierarchical.vocabulary import Vocabulary
from trialweave_protocol.bases import Basis, Combination
from trialweave_protocol.models import PortableModel
from trialweave_protocol.wire import Floats

FEW_COVARIATES = 8
LEAST_APART = 0.04  # a smaller chance of standing apart is not worth a fit of the site's own
# A sparse posterior overlooks terms too faint to find, and the more it finds, the more of those
# there tend to be. Intervals allow for so many coefficients' worth of them, set by simulation.
UNSEEN_ALWAYS, UNSEEN_PER_SHAPE, UNSEEN_PER_DEVIATION = 3.5, 2.2, 2.0
UNSEEN_GROWTH = 0.25  # each shape found adds this much to the next one's allowance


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
    aparts = [Apart(vocabulary, surface, answer) for answer in answers.values()]
    fit = _deviations(surface, aparts, silent_share, rng)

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
    sites, unusual = {}, dict(zip(answers, fit.apart.tolist(), strict=True))
    for place, name in enumerate(answers):
        sites[name] = deviated(fit.means[place], fit.covariances[place], fit.responses[place])
        if unusual[name] > LEAST_APART:
            own = aparts[place].effect(shape_covariance, rng)
            sites[name] = sites[name].mixed(own, unusual[name])
    shared = deviated(fit.common, fit.common_covariance, fit.common_response)
    between = loadings @ fit.between @ loadings.T + level_variance
    new_setting = shared._replace(covariance=shared.covariance + between)
    return Effects(sites, shared, new_setting, fit.varies, unusual)


def unseen_coefficients(
    vocabulary: Vocabulary, surface: Surface, effects: Effects, sites: int
) -> float:
    """In units of the variance of the average effect over all sites."""
    deviations = float(effects.varies @ [vocabulary.kind(c.term) > 0 for c in surface.columns])
    own = UNSEEN_PER_DEVIATION * min(deviations, 1) * sites
    return unseen_shared(vocabulary, surface.posterior) + own


def unseen_shared(vocabulary: Vocabulary, posterior: Posterior) -> float:
    """The part of them that belongs to the shared surface."""
    shapes = float(posterior.inclusion @ [vocabulary.kind(term) for term in posterior.terms])
    shared = UNSEEN_ALWAYS + (UNSEEN_PER_SHAPE + UNSEEN_GROWTH * shapes) * shapes
    # Among many covariates a term must be larger to be found, and more can stay hidden.
    hiding = max(np.log(len(vocabulary.axes) + 1) / np.log(FEW_COVARIATES + 1), 1) ** 2
    return float(hiding * shared)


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
    surface: Surface, sites: Sequence[Apart], silent_share: float, rng: np.random.Generator
) -> Deviations:
    width = len(surface.offset)
    information, scores = np.zeros((len(sites), width, width)), np.zeros((len(sites), width))
    apart = np.zeros(len(sites))
    for place, site in enumerate(sites):
        count = site.answer.shared
        gram, cross = site.moments.gram[:count, :count], site.moments.cross[:count]
        offset = surface.offset[:count]
        information[place, :count, :count], scores[place, :count] = gram, cross - gram @ offset
        apart[place] = site.log_likelihood - offset @ (cross - gram @ offset / 2)
    # The shared intercept adds to these answers only what the silent sites told it.
    corrections = surface.priors.correction_variances.copy()
    corrections[0] /= max(silent_share, 1e-3)
    priors = replace(surface.priors, correction_variances=corrections)
    if len(sites) == 1 and not silent_share:
        priors, apart = replace(priors, odds=np.full(width, 1e-9)), np.full(1, -np.inf)
    return fit_deviations(Evidence(information, scores, apart), priors, rng)
