"""The total that follows from a network's rows.

A member may lie in its row, so a trial's weight and its residuals are both held within limits.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import block_diag, helmert
from scipy.special import logit

from trialweave_numerics.derivations import derive
from trialweave_numerics.meta.gauging import Gauged
from trialweave_numerics.meta.newton import LONGEST_STEP
from trialweave_numerics.meta.units import STEEPEST_LINEAR, STEEPEST_LOG, part_at_weight
from trialweave_numerics.network_groups import Groups
from trialweave_numerics.network_rows import LEAST_VARIANCE, SiteRows, of_means
from trialweave_numerics.networks import Contrasts, Network, differences, pieces
from trialweave_protocol.layout import OVERALL, number_terms
from trialweave_protocol.noise import total_noise
from trialweave_protocol.operations.arms import ArmPoint, Group, ModeratedPoint, has_rough_sandwich
from trialweave_protocol.operations.products import Form, Point
from trialweave_protocol.permits import Permit
from trialweave_protocol.policies import OVERALL_FIGURES
from trialweave_protocol.record import Record
from trialweave_protocol.wire import Floats

_LARGEST_LOG = 10.0
# In people's parts. The variances and the squares together tell about as much as half a score.
_VARIANCE_PARTS, _SQUARES_PARTS = 4.0, 2.5
_SANDWICH_PARTS = 2.0  # in a slope's information, where a residual's square is times the number's
_INTERACTION_LIMIT = 4.0  # wider than an effect's, since there may be no row to start from


class TrialScore(NamedTuple):
    """By arm of the rows."""

    score: Floats
    slopes: Floats  # how it moves with the trial's contrasts
    information: Floats
    squares: float
    weights: Floats  # of its contrasts


def score_of(point: ArmPoint, arms: Sequence[str], trial: Contrasts, people: Floats) -> TrialScore:
    design, covariance = trial.design(arms), trial.covariance / point.unit**2
    least = np.linalg.eigvals(np.linalg.solve(of_means(people), covariance)).real.min()
    held = replace(trial, covariance=covariance * max(LEAST_VARIANCE / least, 1))
    residuals = np.append(0, trial.values / point.unit - design @ point.effects)
    residuals = (residuals - np.median(residuals)).clip(-point.limit, point.limit)
    weights, gaps = held.weights(point.tau2), differences(len(residuals)) @ residuals
    slopes = design.T @ weights
    squares = float(gaps @ weights @ gaps)
    return TrialScore(slopes @ gaps, slopes, slopes @ design, squares, weights)


def arm_scores(record: Record, permit: Permit, step: int) -> dict[str, Any]:
    if step:
        return _further(record, permit, step - 1)
    sites, random = SiteRows(record), bool(permit.settings["random"])
    effects, apart = _pooled(sites, list(sites.contrasts.values()), sites.unit, True)
    tau2 = apart * random
    if sites.gauge:
        effects = _crude(sites, sites.gauge)
    limit = 2 / min(sites.part, 2) + 2 * tau2**0.5
    overall = ArmPoint(effects=effects, tau2=tau2, unit=sites.unit, part=sites.part, limit=limit)
    arms = sorted({arm for name in sites.contrasts for arm in sites.shown[name]})
    fields: dict[str, Any] = {"arms": arms, "with_rows": ()}

    # What would bend the result has the first call on the room, and what sharpens it the last.
    room = record.roster.policy(permit).room(sites.in_all.sum()) + OVERALL_FIGURES
    groups, terms = list(_small(sites)), len(sites.rows.terms)
    room -= sum(len(each.arms) - 1 for each in groups)
    adjusted = terms <= room
    for names in sites.rare:
        if terms + len(shown := sites.shown[names[0]]) - 1 <= room:
            groups.append(Group(trials=names, arms=shown, rare=True))
            room -= len(shown) - 1
    room -= terms * (adjusted and bool(groups))
    if sites.blurred and len(arms) - 1 <= room:
        fields |= {"with_rows": sites.blurred, "spread_parts": _spread_parts(sites, tau2, apart)}
        room -= len(arms) - 1
    if sites.blurs_interactions and (len(arms) - 1) * (1 + len(sites.origin)) <= room:
        fields |= {"moderated": list(sites.contrasts), "origin": sites.origin.tolist()}
        fields |= {"points": list(_points(sites, random, bool(permit.settings["robust"])))}
    if groups:
        if not adjusted and sites.rows.family == "linear":
            overall = overall.model_copy(update={"part": sites.unadjusted_part})
        spreads = {term: sites.scales.spreads[term] for term in sites.rows.terms if adjusted}
        fields |= {"groups": groups, "spreads": [*spreads.values()]}
        fields |= {"together": _together(sites, groups, overall, spreads)}
    return fields | {"overall": overall}


def _small(sites: SiteRows) -> Iterator[Group]:
    has = {name: np.array(sites.arms)[sites.sizes[name] > 0].tolist() for name in sites.small}
    for piece in pieces(has.values()):
        arms = [place for place, arm in enumerate(sites.arms) if arm in piece]
        yield Group(trials=[name for name, own in has.items() if own[0] in piece], arms=arms)


def _spread_parts(sites: SiteRows, tau2: float, apart: float) -> tuple[float, ...]:
    """None for events or levels, whose counts show how much noise their rows have."""
    if not sites.rows.kind.has_scale or sites.rows.family == "cox":
        return ()
    variance = sites.variance / sites.unit**2
    widest = variance * max(of_means(sites.people(name)).max() for name in sites.blurred)
    # How much more of a row's variance a person of its smallest arm has than if arms were equal.
    lever = max(n.sum() / n.min() ** 2 / np.sum(1 / n) for n in map(sites.people, sites.blurred))
    size = variance * max(sites.part, 1) ** 2 * max(lever / 2, 1)
    if sites.rows.family != "linear":
        size = max(size, *map(sites.people_per_event, sites.blurred))
    # Trials that are weighed as if they were alike keep their weight, however far out they lie.
    beyond = np.sqrt((widest + apart) / (widest + tau2))
    return _VARIANCE_PARTS * size, _squares_part(sites.part * beyond, widest, tau2)


def _squares_part(part: float, widest: float, tau2: float) -> float:
    """In trials' squared residuals. One person moves the `widest` row's most."""
    return float(max(_SQUARES_PARTS * part * widest / (widest + tau2) ** 0.5, 1))


def _together(
    sites: SiteRows, groups: Sequence[Group], overall: ArmPoint, spreads: dict[str, float]
) -> Point:
    """Each arm's score has the same noise, so the effects' basis is of orthonormal contrasts."""
    rows, unit, part, none = sites.rows, overall.unit, overall.part, np.zeros((0, 0))
    linear, counts = rows.family == "linear", rows.family == "negative-binomial"
    rough = sites.scales.rough_slopes(linear, sites.risks) if sites.gauge else {}
    slopes = [rough.get(term, 0) for term in spreads]
    sizes = np.where(np.isin([*spreads], number_terms(rows)), [*spreads.values()], 1) * np.sqrt(2)
    contrasts = (differences(len(each.arms)) @ helmert(len(each.arms)).T for each in groups)
    alpha = sites.moments.overdispersion if counts else 0.0
    return Point(
        form=Form(name=OVERALL, few=True),
        coefficients=np.append(unit * _by_group(groups, overall.effects), slopes),
        covariance=none,
        between=none,
        dispersion=unit**2,
        basis=block_diag(*contrasts, np.diag(1 / sizes)) * unit / part,
        moment_parts=none,
        has_meat=False,
        has_squares=linear,
        event_square=part**2,
        overdispersion=alpha,
        overdispersion_parts=sites.moments.overdispersion_parts(alpha) if counts else (),
        restricted=counts,
        own_slopes=bool(spreads) and not (linear or rough),
    )


def _by_group(groups: Sequence[Group], effects: Sequence[float]) -> Floats:
    return np.concatenate([differences(len(g.arms)) @ np.take(effects, g.arms) for g in groups])


def _further(record: Record, permit: Permit, step: int) -> dict[str, Any]:
    """From where that step led. The figures keep their places, and so most of their noise."""
    last = derive(record, permit, step)
    fields = {name: getattr(last, name) for name in last.derived}
    if not (point := last.together):
        return fields
    sites, start = SiteRows(record), point.coefficients[: last.effects]
    noise = total_noise(last, permit, record.roster)
    reached = Groups(sites, last, record.total(permit, step), noise)
    effects = _pooled(sites, reached.with_rows(sites.contrasts), 1, last.random)[0]
    # Steep slopes would single people out.
    longest, steepest = LONGEST_STEP, STEEPEST_LOG / np.array(last.spreads)
    if point.has_squares:
        longest, steepest = np.inf, STEEPEST_LINEAR * sites.unit / np.array(last.spreads)
    coefficients = np.append(
        _by_group(last.groups, effects).clip(start - longest, start + longest),
        reached.coefficients[last.effects :].clip(-steepest, steepest),
    )
    changes = {"coefficients": coefficients, "overdispersion": reached.overdispersion}
    return fields | {"together": point.model_copy(update=changes | {"own_slopes": False})}


def _pooled(
    sites: SiteRows, trials: Sequence[Contrasts], unit: float, random: bool
) -> tuple[list[float], float]:
    """Each arm's effect against the first in its piece, and τ², in units."""
    effects, squares, df = dict.fromkeys(sites.arms, 0.0), 0.0, 0
    for piece in pieces(each.arms for each in trials):
        arms = [arm for arm in sites.arms if arm in piece]
        network = Network([each for each in trials if each.arms[0] in piece], arms)
        fit, own = network.fit("reml"), network.heterogeneity.df
        effects |= dict(zip(arms, (fit.effects / unit).tolist(), strict=True))
        squares, df = squares + own * fit.tau2 / unit**2, df + own
    largest = np.inf if sites.rows.family == "linear" else _LARGEST_LOG
    return np.clip([*effects.values()], -largest, largest).tolist(), squares / max(df, 1) * random


def _crude(sites: SiteRows, gauge: Gauged) -> list[float]:
    """From totals over all trials. It is only where Newton's method starts."""
    if gauge.regression and sites.rows.family != "linear":
        return [0.0, *gauge.regression.effects.clip(-_LARGEST_LOG, _LARGEST_LOG).tolist()]
    if sites.rows.family == "linear" or not sites.rows.kind.has_events:
        return [0.0, *(gauge.differences / sites.unit).tolist()]
    risks = sites.risks
    links = {"logistic": logit(risks), "cox": np.log(-np.log1p(-risks))}
    linked = links.get(sites.rows.family, np.log(risks))
    return list(linked - linked[0])


def _points(sites: SiteRows, random: bool, robust: bool) -> Iterator[ModeratedPoint]:
    """Each part's unit gives its estimates about the variances of the overall ones."""
    terms, scales = sites.rows.moderating_terms, sites.scales
    means, spreads = np.array([[scales.means[term], scales.spreads[term]] for term in terms]).T
    numbers = np.isin(terms, number_terms(sites.rows))
    distances = np.square((sites.origin - means) / spreads)
    widening = np.sqrt(1 + distances.sum())
    sizes = np.where(numbers, 1, np.hypot(means, 1 - means) / spreads)
    units = sites.unit * np.append(widening, 1 / spreads)
    parts = sites.part * np.append(widening / np.sqrt(1 + distances[numbers].sum()), sizes)
    # Variation between trials takes weight from every person, and least in the smallest trial.
    widest = max(np.diag(each.covariance).max() for each in sites.contrasts.values())
    for place, (unit, part) in enumerate(zip(units.tolist(), parts.tolist(), strict=True)):
        own = [each.parts[place] for each in sites.interactions.values() if place in each.parts]
        effects, tau2 = _pooled(sites, own, unit, random)
        kept = 1 / (1 + tau2 * sites.unit**2 / widest)
        if slope := place and numbers[place - 1]:
            kept *= part_at_weight(sites.excess_variances(place, unit)).max()
        rough = slope and robust and has_rough_sandwich(sites.rows)
        yield ModeratedPoint(
            effects=effects,
            tau2=tau2,
            unit=unit,
            part=part * kept,
            information_part=(part * kept) ** 2 / 2 * (_SANDWICH_PARTS if rough else 1),
            squares_part=_squares_part(part, widest / sites.unit**2, tau2),
            limit=_INTERACTION_LIMIT + 2 * tau2**0.5,
        )
