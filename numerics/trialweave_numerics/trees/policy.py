"""The shallow tree whose treated leaves hold the most benefit, on cuts that a clinic could use.

Every tree on a few cuts of each covariate is tried. The best is then improved one node at a time,
on all the cuts, which also brings it within any limit on the share that is treated.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from trialweave_numerics.marginals import rounded
from trialweave_numerics.trees.boxes import Cut
from trialweave_protocol.axes import Axis
from trialweave_protocol.bases import Levels, Ramp, Term
from trialweave_protocol.wire import Flags, Floats

DEPTH = 3
# A question must earn this share of the most that any rule could gain, and more if its cut is less
# round: by the coarsest step, in standard deviations, of which the cut is a multiple.
QUESTION_COST = 0.02
ROUNDNESS = {1.0: 1.0, 0.5: 1.15, 0.2: 1.3}
UNROUND = 1.5
FIRST_CUTS = 10  # of each covariate, among which every tree is tried


class Question(NamedTuple):
    cut: int
    no: "Tree"
    yes: "Tree"


Tree = Question | bool  # a leaf says whether to treat


def best_rule(
    axes: dict[int, Axis],
    people: Floats,
    weights: Floats,
    benefit: Floats,
    most_share: float,
    least_gain: float,
) -> list[tuple[Term, bool]]:
    """Each leaf's answers from the root down, and whether to treat. `benefit` is net of any
    threshold, and `axes` are those that may be cut, by covariate."""
    weights, order = weights / weights.sum(), np.argsort(-benefit, kind="stable")
    gains, reached = weights * benefit, np.cumsum(weights[order])
    offered = [list(_cuts(place, axis, people[:, place], benefit)) for place, axis in axes.items()]
    if not any(offered):
        return [((), bool(gains.sum() > 0 and most_share >= 1))]
    cuts, premiums = zip(*(each for own in offered for each in own), strict=True)
    attainable = gains[order][reached <= most_share + 1e-9].clip(0).sum()
    attainable -= max(gains.sum(), 0) * (most_share >= 1)
    search = _Search(
        np.array([yes.evaluate(people[:, yes.covariate]) for _, yes in cuts]),
        np.array(premiums) * max(QUESTION_COST * attainable, least_gain),
        gains,
        weights,
        most_share,
    )
    starts = np.cumsum([0, *map(len, offered)])
    first = [
        start + place
        for start, own in zip(starts.tolist(), offered, strict=False)
        for place in {int((n + 0.5) * len(own) / FIRST_CUTS) for n in range(FIRST_CUTS) if own}
    ]
    # Where not all who gain can be treated, the benefit of the last one treated acts as a price.
    lasts = np.searchsorted(reached, most_share * np.array([0.8, 1, 1.25])).clip(max=len(order) - 1)
    prices = {0.0, *(benefit[order][lasts].clip(0) * (most_share < 1)).tolist()}
    trees = [
        replace(search, gains=gains - price * weights).exhaustive(sorted(first))
        for price in sorted(prices)
    ]
    best = max(map(search.improved, [False, *trees]), key=search.worth)
    return list(_leaves(best, cuts, ()))


@dataclass(frozen=True)
class _Search:
    yes: Floats  # cuts × people, 0 or 1
    costs: Floats
    gains: Floats  # from treating each person
    weights: Floats
    most_share: float

    def exhaustive(self, cuts: list[int]) -> Tree:
        trees = [self._two_deep(cuts, np.ones(len(self.gains), dtype=bool))]
        for cut in cuts:
            yes = self.yes[cut] > 0
            trees.append(Question(cut, self._two_deep(cuts, ~yes), self._two_deep(cuts, yes)))
        return max(trees, key=replace(self, most_share=1).worth)

    def _two_deep(self, cuts: list[int], inside: Flags) -> Tree:
        yes, gains, costs = self.yes[cuts][:, inside], self.gains[inside], self.costs[cuts]
        both, whole = (yes * gains) @ yes.T, gains.sum()
        totals = np.array([whole - np.diag(both), np.diag(both)])  # by first answer and first cut
        second_yes = np.array([np.diag(both) - both, both])  # and then by second cut
        second_no = totals[:, :, None] - second_yes
        split = second_no.clip(0) + second_yes.clip(0) - costs
        worths = np.maximum(totals.clip(0), split.max(axis=2)).sum(axis=0) - costs
        if worths[first := _best(worths)] <= max(whole, 0):
            return bool(whole > 0)

        def branch(side: int) -> Tree:
            at = side, first, _best(split[side, first])
            if split[at] <= max(totals[side, first], 0):
                return bool(totals[side, first] > 0)
            return Question(cuts[at[2]], bool(second_no[at] > 0), bool(second_yes[at] > 0))

        return Question(cuts[first], branch(0), branch(1))

    def improved(self, tree: Tree) -> Tree:
        while True:
            everyone, treated = np.ones(len(self.gains)), self._treated(tree)
            best = max(self._changes(tree, everyone, treated, DEPTH), key=self.worth)
            if self.worth(best) <= self.worth(tree) + 1e-9 * self.costs.min():
                return tree
            tree = best

    def _changes(self, tree: Tree, inside: Floats, treated: Floats, depth: int) -> Iterator[Tree]:
        """The branch that holds the people `inside`, with one node removed, added or recut."""
        yield from (False, True)
        pairs: list[tuple[Tree, Tree]] = [(False, True), (True, False)] * bool(depth)
        if isinstance(tree, Question):
            pairs = [(tree.no, tree.yes), (tree.yes, tree.no)]
            yield from pairs[0]
            yes = inside * self.yes[tree.cut]
            for each in self._changes(tree.no, inside - yes, treated, depth - 1):
                yield tree._replace(no=each)
            for each in self._changes(tree.yes, yes, treated, depth - 1):
                yield tree._replace(yes=each)
        for pair in pairs:
            if_no, if_yes = (np.where(inside, self._treated(each), treated) for each in pair)
            shares = self.weights @ if_no + self.yes @ (self.weights * (if_yes - if_no))
            worths = self.yes @ (self.gains * (if_yes - if_no)) - self.costs
            yield Question(
                _best(np.where(shares <= self.most_share + 1e-9, worths, -np.inf)), *pair
            )

    def worth(self, tree: Tree) -> float:
        treated = self._treated(tree)
        if self.weights @ treated > self.most_share + 1e-9:
            return -np.inf
        return float(self.gains @ treated) - self._cost(tree)

    def _treated(self, tree: Tree) -> Floats:
        if isinstance(tree, Question):
            return np.where(self.yes[tree.cut], self._treated(tree.yes), self._treated(tree.no))
        return np.full(len(self.gains), float(tree))

    def _cost(self, tree: Tree) -> float:
        if isinstance(tree, Question):
            return float(self.costs[tree.cut]) + self._cost(tree.no) + self._cost(tree.yes)
        return 0.0


def _best(worths: Floats) -> int:
    """The first of any that tie, which rounding error would choose among anew on each machine."""
    return int((worths >= worths.max() - 1e-9 * abs(worths.max())).argmax())


def _leaves(tree: Tree, cuts: Sequence[Cut], path: Term) -> Iterator[tuple[Term, bool]]:
    if isinstance(tree, Question):
        no, yes = cuts[tree.cut]
        yield from _leaves(tree.yes, cuts, (*path, yes))
        yield from _leaves(tree.no, cuts, (*path, no))
    else:
        yield path, tree


def _cuts(place: int, axis: Axis, values: Floats, benefit: Floats) -> Iterator[tuple[Cut, float]]:
    """Each with its premium. An unknown value goes with most people, unless the trials have some
    people whose own benefit can settle it."""

    def unknown(yes: Flags) -> list[bool]:
        return [False, True] if axis.blanks else [bool(yes.mean() > 0.5)]

    present = [level for level in range(axis.levels) if (values == level).any()]
    ranked = sorted(present, key=lambda level: benefit[values == level].mean())
    groups = [ranked[at:] for at in range(1, len(ranked))]
    groups += [[level] for level in ranked[1:-1]]
    for group in groups:
        others = sorted(set(range(axis.levels)) - set(group))
        few, many = sorted([tuple(sorted(group)), tuple(others)], key=len)
        for blank in unknown(np.isin(values, few)):
            no = Levels(covariate=place, levels=many, blank=not blank)
            yield (no, Levels(covariate=place, levels=few, blank=blank)), 1.0
    for at, premium in sorted(_points(axis).items()):
        for blank in unknown(values > at):
            below = Ramp(covariate=place, low=at, high=at, falling=True, missing=float(not blank))
            yield (below, Ramp(covariate=place, low=at, high=at, missing=float(blank))), premium


def _points(axis: Axis) -> dict[float, float]:
    if not (knots := axis.quantiles):
        return {}
    spread = float(np.ptp(np.quantile(knots, [0.16, 0.84])) / 2 or np.std(knots))
    least = 0 if any(knot % 1 for knot in knots) else 1
    points = dict.fromkeys(knots[1:] if knots[0] < knots[1] else knots, UNROUND)
    for step, premium in sorted(ROUNDNESS.items()):
        points |= {rounded(knot, max(step * spread, least)) + 0.0: premium for knot in knots}
    return {at: premium for at, premium in points.items() if knots[0] <= at < knots[-1]}
