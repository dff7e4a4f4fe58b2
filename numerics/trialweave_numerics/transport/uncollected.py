"""Covariates that some sites never collected, and so fill in from the others' regressions.

That takes such a site to be like the others in the covariate, given the rest. Where sites differ
in it, the site counts for less, and the intervals allow for how far off it may be.
"""

from typing import Any, NamedTuple

import numpy as np

from trialweave_numerics.missing.filling import filled
from trialweave_numerics.transport.noisy_products import crowding, floored
from trialweave_numerics.transport.populations import Population
from trialweave_numerics.transport.setting import Setting, remembered, setting_of
from trialweave_protocol.features import Features
from trialweave_protocol.missing import FEWEST_TO_SAY_NOT_COLLECTED
from trialweave_protocol.operations.membership import Relate
from trialweave_protocol.operations.summarise import Relations
from trialweave_protocol.wire import Floats

_MOST_PREDICTORS = 12  # the terms in which the trials and the target differ most
_LEAST_VARIANCE = 1e-3  # in any direction, in people's parts, so that no slope is steep
# What a lacked term is feared to do before any outcome is seen: the change in the effect over one
# of its deviations, in the outcome's. It sets only how much a trial counts.
_FEARED_SLOPE = 0.5


def lacked_terms(setting: Setting, of_target: bool) -> dict[str, tuple[int, ...]]:
    rows = setting.comparison.rows
    lacking = setting.lacking(of_target).items()
    return {site: tuple(map(rows.terms.index, rows.terms_of(names))) for site, names in lacking}


def borrows(setting: Setting, of_target: bool) -> bool:
    """A tiny site never says that it lacks a covariate, so it may."""
    tiny = min(setting.sizes(of_target).values(), default=np.inf) < FEWEST_TO_SAY_NOT_COLLECTED
    return tiny or bool(setting.lacking(of_target))


def stated_relations(setting: Setting, people: Population, of_target: bool) -> Relations | None:
    """From a population's means and deviations alone, which are known from the start."""
    if not borrows(setting, of_target):
        return None
    features, lacked = setting.features, lacked_terms(setting, of_target)
    leading = setting_of(setting.record).order[:_MOST_PREDICTORS]
    terms = sorted({*leading}.union(*lacked.values()))
    means = np.where(np.isnan(people.means), setting.comparison.target.means, people.means)
    means = ((means - features.centres) / features.scales)[terms]
    variances = np.nan_to_num(people.deviations / features.scales, nan=1)[terms] ** 2
    return Relations(
        terms=tuple(terms),
        means=np.tile(means, (len(terms), 1)),
        covariance=np.diag(np.maximum(variances, _LEAST_VARIANCE)),
        lacked=lacked,
    )


def shared_fields(setting: Setting, of_target: bool, related: bool = True) -> dict[str, Any]:
    """Of a sum. Those of the first round are asked before the terms have been `related`."""
    people = setting.comparison.target if of_target else setting.comparison.trials
    relations = stated_relations(setting, people, of_target)
    if relations and related:
        relations = _related(setting_of(setting.record), of_target)
    return setting.shared | {"relations": relations}


@remembered
def _related(setting: Setting, of_target: bool) -> Relations:
    permit = setting.permit(Relate, of_target)
    request = permit.request(**shared_fields(setting, of_target, related=False))
    assert isinstance(request, Relate)
    assert request.relations
    (people, totals, products), noise = map(request.read, setting.total(request, permit))
    reach, width = request.features.reaches[list(request.relations.terms)], len(people)
    people = np.maximum((people + people.T) / 2, 1 + noise[0])
    limits = np.outer(reach, reach)
    covariance = ((products + products.T) / 2 / people).clip(-4 * limits, 4 * limits)
    error = np.max(noise[2] / limits) * crowding(width**2 // 2, width) / people.max()
    found = {
        "means": (totals / people).clip(-4 * reach, 4 * reach),
        "covariance": floored(covariance, reach, max(error, _LEAST_VARIANCE)),
    }
    return request.relations.model_copy(update=found)


def borrowed_design(features: Features, terms: Floats, relations: Relations, site: str) -> Floats:
    """A site's design, with what is expected of the terms that it lacks. Other gaps stay NaN."""
    related = np.array(relations.terms)
    lacks = np.isin(related, relations.lacked.get(site, ())) | np.isnan(terms[:, related]).all(0)
    if not lacks.any():
        return features.design(terms)
    has, lacked, covariance = ~lacks, related[lacks], relations.covariance
    lines = features.design(terms)[:, np.append(0, 1 + related[has])]
    slopes = np.linalg.solve(covariance[np.ix_(has, has)], covariance[np.ix_(has, lacks)])
    # Each regression passes through the means of the people who have its term.
    through = np.sum(relations.means[np.ix_(lacks, has)] * slopes.T, axis=1)
    expected = np.diag(relations.means)[lacks] - through
    expected = expected + filled(lines, lines.shape[1])[:, 1:] @ slopes
    unsure, left = np.zeros(terms.shape, dtype=bool), np.zeros((terms.shape[1],) * 2)
    unsure[:, lacked], terms = np.isnan(terms[:, lacked]), terms.copy()
    left[np.ix_(lacked, lacked)] = covariance[lacks][:, lacks] - covariance[lacks][:, has] @ slopes
    expected = features.centres[lacked] + features.scales[lacked] * expected
    terms[:, lacked] = np.where(unsure[:, lacked], expected, terms[:, lacked])
    return features.expected_design(terms, unsure, left)


class Scatter(NamedTuple):
    """Of the sites' own means, by term."""

    between: Floats  # their variance beyond chance, in the term's own variances
    sites: Floats  # the large ones that have the term
    people: Floats  # and their people


@remembered
def scatter_of(setting: Setting, of_target: bool) -> Scatter:
    """Few sites show little, so the other terms' scatter counts as one more of them."""
    parts, spreads = setting.parts(of_target), setting.comparison.spreads
    shape = len(parts), len(spreads)
    means = np.reshape([each.means for each in parts], shape) / spreads
    has, sizes = ~np.isnan(means), np.array([max(each.n, 1) for each in parts])
    sites = has.sum(axis=0)
    centred = np.nan_to_num(means - np.nansum(means, axis=0) / sites.clip(1))
    df = (sites - 1).clip(0)
    squares = (np.sum(centred**2, axis=0) - df * (1 / sizes @ has) / sites.clip(1)).clip(0)
    others = (squares.sum() - squares) / (df.sum() - df).clip(1)
    return Scatter((squares + others) / (df + 1), sites.clip(1), (sizes @ has).clip(1))


def borrowers_counts(setting: Setting) -> dict[str, float]:
    """The share of such a trial's mean squared error that is sampling, of 4σ²/n."""
    sizes, counts = setting.sizes(), {}
    for name, terms in lacked_terms(setting, False).items():
        between = scatter_of(setting, False).between[list(terms)].max()
        counts[name] = float(1 / (1 + sizes[name] * between * _FEARED_SLOPE**2 / 4))
    return counts


def unseen_variances(setting: Setting, of_target: bool, shares: dict[str, float]) -> Floats:
    """By standardised term: of the error in its mean, where sites with these shares borrow it."""
    each, scatter = np.zeros((len(shares), len(setting.rare))), scatter_of(setting, of_target)
    lacked = lacked_terms(setting, of_target)
    for own, (name, share) in zip(each, shares.items(), strict=True):
        own[list(lacked.get(name, ()))] = share
    # They share the error in the others' mean. A trial's own sampling is in its residuals.
    shared = each.sum(axis=0) ** 2 * (scatter.between / scatter.sites + 1 / scatter.people)
    sizes = np.array([max(setting.sizes(of_target)[name], 1) for name in shares])
    own = np.sum(each**2 * (scatter.between + of_target / sizes[:, None]), axis=0)
    return (shared + own) * (setting.comparison.spreads / setting.features.scales) ** 2
