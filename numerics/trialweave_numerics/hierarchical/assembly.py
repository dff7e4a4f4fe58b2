"""From the shared surface and the sites' last answers to one portable model per site."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from trialweave_numerics.hierarchical.deviations import Deviations, Evidence, fit_deviations
from trialweave_numerics.hierarchical.fitting import INERTIA
from trialweave_numerics.hierarchical.looks import Figures, moments_of
from trialweave_numerics.hierarchical.outlying_trials import Apart, Effect, SiteAnswer
from trialweave_numerics.hierarchical.surface import Surface
from trialweave_numerics.hierarchical.working_model import Model, Trial
from trialweave_numerics.terms.library import TermLibrary
from trialweave_numerics.terms.model_averaging import FAINT_SQUARE
from trialweave_numerics.terms.moments import Moments
from trialweave_numerics.terms.reference import reference_of
from trialweave_numerics.terms.screening import SCATTER_ROWS
from trialweave_numerics.terms.search import orthonormal
from trialweave_protocol.bases import Basis, Combination, Term
from trialweave_protocol.models import PortableModel
from trialweave_protocol.wire import Floats

LEAST_APART = 0.04  # a smaller chance of standing apart is not worth a fit of the site's own
WELL_MEASURED = 0.3  # the least share of a term that a trial's own fit must span to count for it


@dataclass(frozen=True)
class Effects:
    sites: dict[str, Effect]
    shared: Effect
    new_setting: Effect
    varies: Floats  # each column's probability of varying among sites
    unusual: dict[str, float]  # each site's probability of standing apart


def site_effects(
    library: TermLibrary,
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
    aparts = [Apart(library, surface, answer) for answer in answers.values()]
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
    varying = float(fit.varies @ [library.kind(each.term) > 0 for each in surface.columns])
    for place, name in enumerate(answers):
        sites[name] = deviated(fit.means[place], fit.covariances[place], fit.responses[place])
        if unusual[name] > LEAST_APART:
            own = aparts[place].effect(shape_covariance, rng)
            sites[name] = sites[name].mixed(own, unusual[name])
        # Each curve or product that varies among sites makes the prior expect one more.
        expected = min(varying + unusual[name], 1)
        sites[name].covariance[0, 0] += expected * FAINT_SQUARE / aparts[place].moments.gram[0, 0]
    shared = deviated(fit.common, fit.common_covariance, fit.common_response)
    between = loadings @ fit.between @ loadings.T + level_variance
    new_setting = shared._replace(covariance=shared.covariance + between)
    return Effects(sites, shared, new_setting, fit.varies, unusual)


def portable(
    library: TermLibrary,
    effect: Effect,
    allowances: tuple[float, float],
    log_odds: Combination | None,
) -> PortableModel:
    """With the covariance cut to the directions that carry all but a thousandth of it."""
    values, vectors = np.linalg.eigh((effect.covariance + effect.covariance.T) / 2)
    root = vectors * np.sqrt(np.maximum(values, 0))
    values, vectors = np.linalg.eigh(root.T @ reference_of(library).gram(effect.terms) @ root)
    kept = np.cumsum(np.maximum(values, 0)) >= 1e-3 * values.sum()
    return PortableModel(
        basis=Basis(terms=tuple(effect.terms), log_odds=log_odds),
        coefficients=effect.mean,
        covariance_root=root @ vectors[:, kept],
        approximation_variance=allowances[0],
        relative_variance=allowances[1],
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


def variation(trials: Sequence[Trial], shared: Model, terms: Sequence[Term]) -> Floats:
    """Scatters of each term's coefficient beyond the shared effect, from the trials' own fits.

    The first term is the intercept, and the others are taken beyond it.
    """
    scatters = np.zeros((SCATTER_ROWS, len(terms)))
    for trial in trials:
        relative, (response, values) = trial.relative(shared), trial.effect_figures
        values = values - (relative * shared.effect.on(trial.heights)) @ response
        design = trial.heights.design(terms) * relative[:, None]
        slopes = response.T @ design
        if not (level := slopes[:, 0] @ slopes[:, 0]) > 0:
            continue
        slopes[:, 1:] -= np.outer(slopes[:, 0], slopes[:, 0] @ slopes[:, 1:] / level)
        information = np.square(slopes).sum(axis=0)
        seen = information > WELL_MEASURED * level * design.var(axis=0) / np.mean(relative**2)
        seen = (seen & (information > 1e-9 * level)) | (np.arange(len(terms)) == 0)
        scores, information = values @ slopes * seen, information * seen
        squares = scores**2 / np.where(seen, information, 1)
        scatters += [scores, information, squares, information**2, seen]
    return scatters


def site_answer(trial: Trial, shared: Model, surface: Surface, more: Figures | None) -> SiteAnswer:
    """From the trial's own fit and any `more` figures, which are along other directions."""
    assert trial.own
    heights, columns = trial.heights, {column.term for column in surface.columns}
    own = [term for term in trial.own.effect.basis.terms if term not in columns]
    design = np.hstack(
        [heights.design(surface.posterior.terms) @ surface.loadings, heights.design(own)]
    )
    design *= trial.relative(shared)[:, None]
    figures = trial.effect_figures
    if more:
        figures = Figures(*(np.hstack(pair) for pair in zip(figures, more, strict=True)))
    moments = moments_of(figures, design)
    # As in the shared fit, this keeps what no figure measures from growing without bound.
    roots = np.sqrt(trial.contrast_variance)[:, None]
    measured = orthonormal(figures.response / np.where(roots > 0, roots, 1))
    design *= roots * np.sqrt(
        INERTIA * moments.gram[0, 0] / (np.sum((roots[:, 0] * design[:, 0]) ** 2) + 1e-300)
    )
    unmeasured = design - measured @ (measured.T @ design)
    rows = Moments.of_rows(unmeasured, unmeasured[:, : len(surface.offset)] @ surface.offset)
    moments += replace(rows, freedom=0)
    return SiteAnswer(moments.steadied(trial.size), own)
