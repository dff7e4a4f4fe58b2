"""The last round: one steered sum over the people held out, and the estimates that it gives."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from trialweave.analyses.cate.hierarchical_result import Findings
from trialweave.analyses.cate.steering import Steering
from trialweave.analyses.cate.validation import VAGUEST_SLOPE
from trialweave.analyses.results import Estimate
from trialweave.analyses.rule.result import OVER_ALL, OVER_NONE, OVER_RANDOM, Group, QiniPoint
from trialweave.analyses.steps import Steps
from trialweave_numerics.average_effect import randomised
from trialweave_numerics.gains import Cells, variances_within
from trialweave_protocol.bases import Term
from trialweave_protocol.models import PortableModel
from trialweave_protocol.operations.gains import (
    COUNT_WEIGHT,
    GROUP_WEIGHT,
    LENGTH,
    SQUARE_WEIGHT,
    SumGains,
)
from trialweave_protocol.permits import Permit
from trialweave_protocol.policies import LEARNING_SHARE
from trialweave_protocol.wire import Floats

JUDGING_SHARE = 0.28  # of μ²
# Groups by predicted effect, with about so many people learnt from for each.
PEOPLE_PER_GROUP, FEWEST_GROUPS, MOST_GROUPS = 600, 4, 10
ODD_SHARE = 0.1  # of the people, or of their spreads' total: such odd trials do not set the noise
HEAVY_SHARE = 0.05  # nor do those who are likeliest to be lost, and so weigh most
# A mean must not be cut as the learner's residuals are. From the learner's own clip, in SDs, which
# is wider the longer one tail is, to the one here.
CLIPS = (1.5, 2.5, 4.0), (3.2, 5.0, 7.0)
UNCLIPPED = 1e12


@dataclass(frozen=True)
class Judgement:
    """`gain` is 1 where an effect above zero is a benefit, and -1 where one below zero is."""

    leaves: Cells
    groups: Cells
    treats: Floats  # by leaf
    shares: Floats  # by leaf, of the made-up people, which the held-out counts' noise would blur
    predicted: tuple[Floats, Floats]  # the model's mean effect, by leaf and by group
    gain: int
    threshold: float

    def gains(self, rationed: bool) -> dict[str, Estimate]:
        leaves, treats = self.leaves, self.treats
        found = {OVER_ALL: self._gain(leaves, treats - 1), OVER_NONE: self._gain(leaves, treats)}
        if rationed:
            found[OVER_RANDOM] = _estimate(*leaves.covariance(self.gain * treats))
        return found

    def _gain(self, cells: Cells, treated: Floats) -> Estimate:
        return _estimate(*cells.mean(self.gain * treated, self.gain * self.threshold))

    def by_leaf(self) -> list[Group]:
        return _groups(self.leaves, self.shares, self.predicted[0])

    def curves(self) -> dict[str, Any]:
        """The calibration and the Qini curve, as a result's fields."""
        groups, predicted = self.groups, self.predicted[1]
        shares, slope, area = groups.shares, None, None
        # Who is treated at each point of the curve: the best group, then the best two, and so on.
        steps = np.tri(len(shares))[:, :: -self.gain]
        if len(shares) > 1:
            spread = float(shares @ np.square(predicted - shares @ predicted))
            slope = _estimate(*groups.covariance(predicted / max(spread, 1e-100)))
            ahead = np.where(steps.sum(axis=0)[:, None] < steps.sum(axis=0), shares, 0).sum(axis=1)
            area = _estimate(*groups.covariance(-self.gain * (ahead + shares / 2)))
        return {
            "calibration": _groups(groups, shares, predicted),
            "calibration_slope": slope if slope and 0 < slope.se < VAGUEST_SLOPE else None,
            "qini": [QiniPoint(share=shares @ s, gain=self._gain(groups, s)) for s in steps],
            "qini_area": area,
        }


def judge(
    steering: Steering,
    findings: Findings,
    model: PortableModel,
    rule: Sequence[tuple[Term, bool]],
    gain: int,
    threshold: float,
) -> Steps[Judgement]:
    crowd, federation = findings.crowd, steering.federation
    permit, (boxes, treats) = federation.permit(SumGains), zip(*rule, strict=True)
    fitted, people = model.effect(crowd.heights.covariates), crowd.people
    edges, centre = _edges(fitted, people), float(np.average(fitted, weights=people))
    counted = people * randomised(crowd.chance) + 1e-9
    rarer, guarded = (
        np.minimum(crowd.chance, 1 - crowd.chance),
        federation.roster.policy(permit).guarded,
    )
    least = max(_quantile(rarer, counted, ODD_SHARE), 0.02)
    if crowd.bounded:
        unweighted = _quantile(crowd.unit / crowd.inflation.unit, people, 0.995) / least
        longest = max(
            unweighted, _quantile(crowd.unit / rarer.clip(least), people, 1 - HEAVY_SHARE)
        )
    else:
        opening = findings.opening
        longest = max(opening.clip, float(np.interp(opening.moderation.clip, *CLIPS)))
        longest *= max(opening.scale, steering.residuals.scale)
        longest = max(longest, _balanced_clip(steering, opening.scale, permit))
        longest *= _quantile(crowd.unit, people * crowd.unit, 1 - ODD_SHARE) / least
    unit = float(longest + np.abs(fitted - centre).max())
    scores = steering.request(
        permit, findings.shared, steering.trials, boxes, np.eye(len(boxes)), True, 1.0
    )
    request = SumGains(
        **{name: getattr(scores, name) for name in type(scores).model_fields}
        | {"share": JUDGING_SHARE, "length": LENGTH}
        | {"clip": 1.0 if guarded else UNCLIPPED},
        treats=treats,
        ranking=model.model_copy(update={"covariance_root": model.covariance_root[:, :1] * 0}),
        edges=tuple(edges.tolist()),
        centre=centre,
        unit=unit,
        least_chance=least,
        longest=longest if crowd.bounded and guarded else None,
    )
    values, noise = yield from federation.steer(request)
    members = crowd.heights.design(boxes), np.eye(len(edges) + 1)[np.searchsorted(edges, fitted)]
    by_leaf, by_group = ((people * fitted) @ each / (people @ each).clip(1e-9) for each in members)
    cells = _cells(request, values, float(noise[0]))
    shares = people @ members[0] / people.sum()
    return Judgement(*cells, np.array(treats, float), shares, (by_leaf, by_group), gain, threshold)


def _balanced_clip(steering: Steering, sd: float, permit: Permit) -> float:
    """Where the most that cutting residuals can take from a gain equals the noise that it saves.

    Of a variance T in the tails, a cut at c loses a mean of T / 4c at most. The noise grows as c.
    """
    tails = max(sd**2 - steering.residuals.scale**2, 0)  # Huber's scale leaves them out
    held_out = steering.crowd.people.sum() * (1 - LEARNING_SHARE) / LEARNING_SHARE
    mu = min(steering.federation.roster.policy(permit).mu, 1) * JUDGING_SHARE**0.5
    return float(np.sqrt(tails * held_out * mu / LENGTH / 4))


def _quantile(values: Floats, weights: Floats, share: float) -> float:
    return float(np.quantile(values, share, weights=weights, method="inverted_cdf"))


def _edges(fitted: Floats, people: Floats) -> Floats:
    """Each lies between two people's effects, so that no tie falls by rounding error."""
    count = int(np.clip(people.sum() // PEOPLE_PER_GROUP, FEWEST_GROUPS, MOST_GROUPS))
    order = np.argsort(fitted, kind="stable")
    ordered, reached = fitted[order], np.cumsum(people[order]) / people.sum()
    gaps = np.flatnonzero(np.diff(ordered) > 1e-7 * np.abs(ordered).max())
    if not len(gaps):
        return np.zeros(0)
    wanted = np.arange(1, count)[:, None] / count
    nearest = np.unique(gaps[np.abs(reached[gaps] - wanted).argmin(axis=1)])
    return (ordered[nearest] + ordered[nearest + 1]) / 2


def _cells(request: SumGains, values: Floats, noise: float) -> tuple[Cells, Cells]:
    """By leaf and by group."""
    leaves, unit, side = request.columns, request.unit, np.array(request.treats, dtype=np.intp)
    totals, people, squares = np.split(values, [request.cells, 2 * request.cells])
    people = (people / COUNT_WEIGHT).clip(1e-3)
    # Only the leaves' totals and their people are needed, to take the squares about their means.
    between = np.bincount(side, (totals**2 / people.clip(1 + 3 * noise / COUNT_WEIGHT))[:leaves], 2)
    sizes, there = people[:leaves] @ np.eye(2)[side], np.isin([0, 1], side)
    within = (squares / SQUARE_WEIGHT - between) * there
    variances = unit**2 * variances_within(sizes, within, noise / SQUARE_WEIGHT)

    def cells(own: slice, weight: float, variance: Floats) -> Cells:
        sums, blur = unit * totals[own] / weight, (noise / COUNT_WEIGHT, unit * noise / weight)
        return Cells(people[own], sums, request.centre, variance, *blur)

    pooled = np.full(request.cells - leaves, np.average(variances, weights=sizes))
    return (
        cells(slice(leaves), 1.0, variances[side]),
        cells(slice(leaves, None), GROUP_WEIGHT, pooled),
    )


def _groups(cells: Cells, shares: Floats, predicted: Floats) -> list[Group]:
    return [
        Group(
            share=shares[place],
            predicted=predicted[place],
            effect=_estimate(*cells.effect(place)) if cells.measured[place] else None,
        )
        for place in range(len(predicted))
    ]


def _estimate(value: float, variance: float) -> Estimate:
    """A rule that treats everyone gains exactly nothing over doing so."""
    if variance > 0:
        return Estimate.of(value, variance)
    return Estimate(estimate=0, se=0, lower=0, upper=0, p=1)
