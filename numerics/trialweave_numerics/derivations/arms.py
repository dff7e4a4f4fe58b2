"""The total that follows from a network's rows.

A member may lie in its row, so a trial's weight and its residuals are both held within limits.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from scipy.special import logit

from trialweave_numerics.derivations import derive
from trialweave_numerics.meta.gauging import Gauged
from trialweave_numerics.meta.units import STEEPEST_LINEAR, STEEPEST_LOG, part_at_weight
from trialweave_numerics.network_rows import LEAST_VARIANCE, SiteRows, of_means
from trialweave_numerics.network_scores import Together
from trialweave_numerics.networks import Contrasts, Network, differences, pieces
from trialweave_protocol.layout import number_terms
from trialweave_protocol.noise import total_noise
from trialweave_protocol.operations.arms import ArmPoint, ArmScores
from trialweave_protocol.permits import Permit
from trialweave_protocol.policies import OVERALL_FIGURES
from trialweave_protocol.record import Record
from trialweave_protocol.wire import Floats

_LARGEST_LOG = 10.0
# Of an effect's step, and of a slope, which would otherwise single people out.
_LINEAR_LIMITS, _LOG_LIMITS = (np.inf, STEEPEST_LINEAR), (2.0, STEEPEST_LOG)
_INTERACTION_LIMIT = 4.0  # wider than an effect's, since there may be no row to start from


class TrialScore(NamedTuple):
    """By arm of the rows."""

    score: Floats
    slopes: Floats  # how it moves with the trial's contrasts
    information: Floats
    squares: float


def score_of(point: ArmPoint, arms: Sequence[str], trial: Contrasts, people: Floats) -> TrialScore:
    design, covariance = trial.design(arms), trial.covariance / point.unit**2
    least = np.linalg.eigvals(np.linalg.solve(of_means(people), covariance)).real.min()
    held = replace(trial, covariance=covariance * max(LEAST_VARIANCE / least, 1))
    residuals = np.append(0, trial.values / point.unit - design @ point.effects)
    residuals = (residuals - np.median(residuals)).clip(-point.limit, point.limit)
    weights, gaps = held.weights(point.tau2), differences(len(residuals)) @ residuals
    slopes = design.T @ weights
    return TrialScore(slopes @ gaps, slopes, slopes @ design, float(gaps @ weights @ gaps))


def arm_scores(record: Record, permit: Permit, step: int) -> dict[str, Any]:
    if step:
        return _further(record, permit, step - 1)
    sites, random = SiteRows(record), bool(permit.settings["random"])
    effects, tau2 = _pooled(sites, list(sites.contrasts.values()), sites.unit, random)
    if sites.gauge:
        effects = _crude(sites, sites.gauge)
    limit = 2 / min(sites.part, 2) + 2 * tau2**0.5
    overall = ArmPoint(effects=effects, tau2=tau2, unit=sites.unit, part=sites.part, limit=limit)
    if sites.rows.kind.is_whole:
        overall = overall.model_copy(update={"overdispersion": sites.moments.overdispersion})
    scored = sites.contrasts if sites.blurred or sites.rare or sites.blurs_interactions else {}
    present = {arm for name in scored for arm in sites.shown[name]}
    present |= {int(arm) for name in sites.small for arm in np.flatnonzero(sites.sizes[name])}
    fields: dict[str, Any] = {"with_rows": sites.blurred, "small": sites.small}
    room = record.roster.policy(permit).room(sites.in_all.sum()) + OVERALL_FIGURES
    blocks = int(room // max(len(present) - 1, 1)) - 2
    fields |= {"arms": sorted(present), "rare": sites.rare[: max(blocks, 0)]}
    if sites.blurs_interactions and len(sites.rows.moderating_terms) < blocks - len(fields["rare"]):
        fields |= {"moderated": list(sites.contrasts), "origin": sites.origin.tolist()}
        fields |= {"points": list(_points(sites, random))}
    request = permit.request(step, overall=overall, **fields)
    assert isinstance(request, ArmScores)
    if request.groups:
        fields |= {"start": effects}
        if sites.rows.family == "negative-binomial":
            parts = sites.moments.overdispersion_parts(overall.overdispersion)
            fields |= {"overdispersion_parts": parts}
        if request.about_outcome() + len(sites.rows.terms) <= room:
            fields |= {"slopes": sites.rough_slopes.tolist(), "scales": sites.scales.tolist()}
        elif sites.rows.family == "linear":
            overall = overall.model_copy(update={"part": sites.unadjusted_part})
    return fields | {"overall": overall}


def _further(record: Record, permit: Permit, step: int) -> dict[str, Any]:
    """From where that step led. The figures keep their places, and so most of their noise."""
    last = derive(record, permit, step)
    fields = {name: getattr(last, name) for name in last.derived}
    if not last.groups:
        return fields
    sites, start = SiteRows(record), np.array(last.start)
    noise = total_noise(last, permit, record.roster)
    reached = Together(sites, last, record.total(permit, step), noise)
    effects = _pooled(sites, reached.with_rows(sites.contrasts), sites.unit, last.random)[0]
    longest, steepest = _LINEAR_LIMITS if reached.linear else _LOG_LIMITS
    return fields | {
        "start": np.clip(effects, start - longest, start + longest).tolist(),
        "slopes": reached.slopes.clip(-steepest, steepest).tolist(),
        "overall": last.overall.model_copy(update={"overdispersion": reached.overdispersion}),
    }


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
    risks = (gauge.events.clip(0, sites.in_all) + 0.5) / (sites.in_all + 1)
    links = {"logistic": logit(risks), "cox": np.log(-np.log1p(-risks))}
    linked = links.get(sites.rows.family, np.log(risks))
    return list(linked - linked[0])


def _points(sites: SiteRows, random: bool) -> Iterator[ArmPoint]:
    """Each part's unit gives its estimates about the variances of the overall ones."""
    numbers = np.isin(sites.rows.moderating_terms, number_terms(sites.rows))
    distances = np.square((sites.origin - sites.means) / sites.spreads)
    widening = np.sqrt(1 + distances.sum())
    sizes = np.where(numbers, 1, np.hypot(sites.means, 1 - sites.means) / sites.spreads)
    units = sites.unit * np.append(widening, 1 / sites.spreads)
    parts = sites.part * np.append(widening / np.sqrt(1 + distances[numbers].sum()), sizes)
    # Variation between trials takes weight from every person, and least in the smallest trial.
    widest = max(np.diag(each.covariance).max() for each in sites.contrasts.values())
    for place, (unit, part) in enumerate(zip(units.tolist(), parts.tolist(), strict=True)):
        own = [each.parts[place] for each in sites.interactions.values() if place in each.parts]
        effects, tau2 = _pooled(sites, own, unit, random)
        kept = 1 / (1 + tau2 * sites.unit**2 / widest)
        if place and numbers[place - 1]:
            kept *= part_at_weight(sites.excess_variances(place, unit)).max()
        limit = _INTERACTION_LIMIT + 2 * tau2**0.5
        yield ArmPoint(effects=effects, tau2=tau2, unit=unit, part=part * kept, limit=limit)
