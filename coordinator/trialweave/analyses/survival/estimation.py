"""From the trials' life table to curves, and to hazard ratios by period."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.polynomial import Chebyshev
from scipy.special import chdtrc

from trialweave.analyses.results import Estimate, critical_value
from trialweave.analyses.survival.result import Constancy, Curve, Period
from trialweave_protocol.operations.curves import LifeTable
from trialweave_protocol.wire import Floats

_FEWEST_ENTERING = 3  # deviations of their noise. With fewer a hazard is mostly noise
_MULTINOMIAL_ERROR = 0.3  # how far weights and censoring commonly take a variance from that one
_LEAST_SCORE = 2.5  # about five of an arm's events, short of which a period joins its neighbour


class Chances(NamedTuple):
    """By time: of being free of every event, and then of having had each cause."""

    values: Floats
    variances: Floats

    def curve(self, which: int) -> Curve:
        """Limits are symmetric in log(−log) of the chance of not having had the event."""
        values, errors = self.values[which], np.sqrt(self.variances[which])
        free, margin = 1 - values if which else values, critical_value(None) * errors
        inside = free.clip(1e-9, 1 - 1e-9)
        powers = np.exp(np.outer([1, -1], margin / -(inside * np.log(inside))).clip(-50, 50))
        # Near 0 or 1 that scale would turn a little noise into a very wide band.
        limits = np.clip(inside**powers, free - 2 * margin, free + 2 * margin).clip(0, 1)
        lower, upper = (1 - limits[::-1] if which else limits).tolist()
        return Curve(estimate=values.tolist(), se=errors.tolist(), lower=lower, upper=upper)

    def less(self, control: "Chances", which: int) -> list[Estimate | None]:
        gaps = self.values[which] - control.values[which]
        variances = self.variances[which] + control.variances[which]
        return [Estimate.of(*each) if each[1] > 0 else None for each in np.c_[gaps, variances]]


def followed(table: LifeTable, noise: LifeTable, tiny_trials: bool) -> int:
    """How many of the times every arm reaches. Without noise, a curve that is at 0 stays there."""
    tiny = 1e-7 * table.entering.max()
    ends, blur = np.diff(table.events.sum(axis=1), prepend=0), noise.events[:, 0]
    over = np.cumsum((ends > table.entering - tiny) & (ends > tiny), axis=1) * (blur == 0)
    least = _FEWEST_ENTERING * np.hypot(noise.kept, blur) + tiny
    # Tiny trials count for the part of an interval that they saw, even if nobody saw its end.
    unseen = tiny_trials & (table.at_risk <= 2 * noise.at_risk) & (table.entering - ends > least)
    enough = ((table.entering > least) & ~unseen) | (over > 0)
    return int(np.argmin(np.append(enough.all(axis=0), False)))


def design_effect(table: LifeTable, noise: LifeTable) -> float:
    """By how much clusters widen the variances."""
    if not table.clustering.size:
        return 1.0
    people, clusters = table.clustering.sum(axis=0)
    return float(max(clusters / max(people, noise.clustering[:, 0].sum(), 1e-300), 1))


def chances(table: LifeTable, noise: LifeTable, arm: int, count: int) -> Chances:
    """The product of the first `count` intervals' pooled chances, with the delta method."""
    entering, causes = table.entering[arm, :count].clip(1e-100), table.events.shape[1]
    steps = np.eye(count) - np.eye(count, k=-1)
    hazards = [steps @ _rising(each) for each in table.events[arm, :, :count]] / entering
    hazards /= np.maximum(hazards.sum(axis=0), 1)
    staying = (1 - hazards.sum(axis=0)).clip(0)
    free = np.cumprod(staying)
    before = np.append(1, free[:-1])
    incidence = np.cumsum(before * hazards, axis=1)

    # Curves × times × causes × intervals: how each chance moves with each interval's events.
    earlier = np.tri(count) / entering
    to_come = (incidence[:, :, None] - incidence[:, None]) / np.where(staying > 0, staying, np.inf)
    slopes = (np.eye(causes)[:, None, :, None] * before - to_come[:, :, None]) * earlier[:, None]
    slopes = np.concatenate([-slopes.sum(axis=0, keepdims=True), slopes])
    covariance = _covariance(table, noise, arm, hazards)
    sampling = np.einsum("ktci,cdi,ktdi->kt", slopes, covariance, slopes).clip(0)
    by_entering = np.einsum("ktci,ci->kti", slopes, hazards)
    by_events = slopes @ steps + (by_entering @ np.eye(count, k=-1))[:, :, None]
    variances = design_effect(table, noise) * sampling
    variances += by_entering**2 @ noise.kept[arm, :count] ** 2
    variances += np.einsum("ktci,ci->kt", by_events**2, noise.events[arm, :, :count] ** 2)
    return Chances(np.vstack([free, incidence]).clip(0, 1), variances)


def _covariance(table: LifeTable, noise: LifeTable, arm: int, hazards: Floats) -> Floats:
    """Of each interval's events. Where noise swamps it, it is drawn towards a multinomial's."""
    causes, count = hazards.shape
    upper, entering = np.triu_indices(causes), table.entering[arm, :count]
    multinomial = (np.eye(causes)[..., None] - hazards) * hazards[:, None] * entering
    # The noise in a count of events is about one person's weight.
    expected = np.cumsum(multinomial[upper], axis=1) * noise.events[arm, 0, 0]
    released, blur = table.variances[arm, :, :count], noise.variances[arm, :, :count] ** 2
    doubt = blur / (blur + (_MULTINOMIAL_ERROR * expected) ** 2 + 1e-300)
    covariance = np.zeros_like(multinomial)
    summed = released + doubt * (expected - released)
    covariance[upper] = covariance[upper[::-1]] = np.diff(summed, prepend=0)
    return covariance


def _rising(values: Floats) -> Floats:
    """The nearest figures that never fall, as noise can make them."""
    if (np.diff(values, prepend=0) >= 0).all():
        return values
    from scipy.optimize import isotonic_regression

    return np.asarray(isotonic_regression(values).x.clip(0))


def periods_of(
    scores: Floats, noise: Floats, cuts: Sequence[float], log_ratios: Floats, widening: float
) -> Iterator[Period]:
    """`scores` and their `noise` are one arm's of `LifeTable.hazards`."""
    middle, starts, edges = len(log_ratios) // 2, [0], [0, *cuts, None]
    for place in range(1, len(scores)):
        sides = scores[starts[-1] : place, middle], scores[place:, middle]
        if min(each.sum(axis=0).min() for each in sides) >= _LEAST_SCORE:
            starts.append(place)
    for start, end in zip(starts, [*starts[1:], len(scores)], strict=True):
        own, blur = scores[start:end].sum(axis=0), np.sum(noise[start:end, middle] ** 2, axis=0)
        ratio = None
        if own.min() > 0 and (found := _log_ratio(own, log_ratios)):
            value, variance = found
            ratio = Estimate.of(value, widening * variance + np.sum(blur / own[middle] ** 2))
        yield Period(start=edges[start] or 0, end=edges[end], log_hazard_ratio=ratio)


def _log_ratio(scores: Floats, at: Floats) -> tuple[float, float] | None:
    """The root of the score, and its variance."""
    if len(at) == 1:
        return at[0] + np.log(scores[0, 0] / scores[0, 1]), float(np.mean(1 / scores))
    score = Chebyshev.fit(at, scores @ [1, -1], len(at) - 1)
    every = np.asarray(score.roots(), dtype=complex).tolist()
    roots = [r.real for r in every if abs(r.imag) < 1e-9 and at.min() < r.real < at.max()]
    return (roots[0], -1 / score.deriv()(roots[0])) if roots else None


def proportional_hazards(periods: Sequence[Period]) -> Constancy | None:
    ratios = [each.log_hazard_ratio for each in periods if each.log_hazard_ratio]
    if len(ratios) < 2:
        return None
    values, weights = np.array([[each.estimate, each.se**-2] for each in ratios]).T
    squares = weights @ (values - np.average(values, weights=weights)) ** 2
    return Constancy(statistic=squares, df=len(ratios) - 1, p=chdtrc(len(ratios) - 1, squares))
