"""Rough scales and a starting point from one masked total, whose noise needs no scale."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from trialweave_numerics.likelihoods import Outcomes
from trialweave_numerics.meta.rough_slopes import RoughFit, rough_fit
from trialweave_protocol.layout import number_terms
from trialweave_protocol.operations.products import OCTAVES, Gauge
from trialweave_protocol.wire import Flags, Floats, Integers

_EVIDENT = 2.5  # people; fewer in an octave may be noise
_FEWEST_PAIRS = 15  # with fewer, noise could pass for the commonest octave
_OCTAVES_BELOW = 4  # the commonest, under which values add nothing to a total
# Of a size within its octave, beside the octave's upper end. Sizes thin out in the highest.
_MEAN_SQUARE, _HIGHEST_MEAN_SQUARE = 0.54, 0.4


class Gauged(NamedTuple):
    ratio_sums: Floats  # Mantel and Haenszel's
    events: Floats  # by arm
    means: dict[str, float]  # by term, and the outcome's under ""
    spreads: dict[str, float]
    differences: Floats  # of a measurement's mean in each later arm from the first's
    regression: RoughFit | None


def gauge_sums(
    outcomes: Outcomes, in_arm: Flags, levels: Floats, measured: Sequence[Floats], top: int
) -> Floats:
    """One trial's figures. Its people come in a secret order, so neighbours are random pairs.

    `in_arm` is people × arms, and the ratio is of the first two. `top` is the place of an ordinal
    outcome's highest level.
    """
    treated, events = in_arm[:, 1], in_arm[outcomes.event].sum(axis=0, dtype=float)
    if outcomes.family == "cox":
        order = np.argsort(-outcomes.values, kind="stable")
        arm, event = treated[order], outcomes.event[order]
        share = np.cumsum(arm) / np.arange(1, len(arm) + 1)
        sums = np.array([(1 - share) @ (event & arm), share @ (event & ~arm)])
    elif outcomes.family == "proportional-odds":
        # Pairs of a treated person and a control that each wins. With two levels it is the same.
        place = outcomes.values.astype(np.intp)
        table = np.array([np.bincount(place[arm], minlength=top + 1) for arm in in_arm.T])
        sums = (table[1::-1] * (table.cumsum(axis=1) - table)[:2]).sum(axis=1) / len(place)
        events = table @ np.arange(top + 1) / top
    else:
        sums = ratio_sums(events[:2], in_arm[:, :2].sum(axis=0), outcomes.family == "logistic")
    figures = [sums, events, np.nansum(levels, axis=0)]
    for column in measured:
        values = column[known := ~np.isnan(column)]
        gaps = np.abs(values - _neighbours(values, in_arm[known]))
        figures.append(np.bincount(_octave(gaps), gaps > 0, len(OCTAVES)))
        figures.append(_sizes(values))
    return np.concatenate(figures)


def difference_sums(values: Floats, in_arm: Flags) -> Floats:
    """A trial's figures for each later arm's rough effect. Nobody is in two of one arm's pairs."""
    control, *later = (values[arm] for arm in in_arm.T)
    pairs = [own[: len(control)] - control[: len(own)] for own in later]
    return np.concatenate([np.append(_sizes(each), len(each)) for each in pairs])


def _sizes(values: Floats) -> Floats:
    """The totals of the positive values and then of the negative, by octave and in its unit."""
    sizes, octave = np.abs(values), _octave(np.abs(values))
    shares = np.minimum(sizes / 2.0 ** OCTAVES[octave], 1)
    return np.bincount(octave + len(OCTAVES) * (values < 0), shares, 2 * len(OCTAVES)).astype(float)


def _total(sizes: Floats) -> float:
    above, below = sizes.reshape(2, -1)
    used = _occupied(above + below)
    return float((above - below)[used] @ 2.0 ** OCTAVES[used])


def _neighbours(values: Floats, in_arm: Flags) -> Floats:
    """In the same arm where there is one, so that the effect does not pass for spread."""
    others = np.roll(values, 1)
    for arm in in_arm.T[in_arm.sum(axis=0) > 1]:
        others[arm] = np.roll(values[arm], 1)
    return others


def ratio_sums(events: Floats, sizes: Floats | Integers, odds: bool) -> Floats:
    """A trial's part in the numerator and denominator of Mantel and Haenszel's ratio."""
    return (events * (sizes - odds * events)[::-1])[::-1] / max(sizes.sum(), 1)


def gauged(request: Gauge, total: Floats, people: float) -> Gauged:
    rows, numbers = request.rows, number_terms(request.rows)
    levels = [term for term in rows.terms if term not in numbers]
    widths = [2, rows.arms, len(levels), len(request.gapped), 3 * len(OCTAVES) * request.measured]
    widths.append(request.differences * (2 * len(OCTAVES) + 1))
    sums, events, counts, having, rest, pairs, crossed = np.split(total, np.cumsum(widths))
    known = dict.fromkeys([*rows.terms, ""], people)
    for name, count in zip(request.gapped, having.tolist(), strict=True):
        known |= dict.fromkeys(rows.terms_of([name]), min(max(count, 1), people))
    shares = counts / [known[term] for term in levels]
    means = dict(zip(levels, shares.clip(0, 1).tolist(), strict=True))
    spreads = {}
    by_number = rest.reshape(request.measured, 3, len(OCTAVES))
    for term, own in zip([*numbers, ""], by_number, strict=False):
        used = _occupied(gaps := own[0])
        typical = _MEAN_SQUARE * 4.0 ** OCTAVES[used]
        typical[-1] *= _HIGHEST_MEAN_SQUARE / _MEAN_SQUARE if len(typical) > 1 else 1
        if not term and rows.kind.is_whole:
            # Whole numbers lie low in an octave: that from 1 to 2 holds only 1.
            typical = np.square(np.maximum(np.sqrt(typical) - 0.5, 1) * (OCTAVES[used] > 0)) + 1e-9
        squares = max(gaps[used] @ typical, typical.max())
        spreads[term] = float(np.sqrt(squares / 2 / known[term]))
        means[term] = _total(own[1:]) / known[term]
    differences = np.zeros(rows.arms - 1)
    for arm, own in enumerate(pairs.reshape(request.differences, 2 * len(OCTAVES) + 1)):
        if own[-1] >= _FEWEST_PAIRS:
            differences[arm] = _total(own[:-1]) / own[-1]
    regression = rough_fit(request, crossed) if request.slopes else None
    return Gauged(sums, events, means, spreads, differences, regression)


def _octave(sizes: Floats) -> Integers:
    return (np.frexp(sizes)[1] - OCTAVES[0]).clip(0, len(OCTAVES) - 1).astype(np.intp)


def _occupied(counts: Floats) -> slice:
    """The octaves about the commonest. Noise in a higher one would swamp them."""
    top = commonest = int(np.argmax(np.convolve(counts, [1, 2, 1], "same")))
    while top + 1 < len(counts) and counts[top + 1] > _EVIDENT:
        top += 1
    return slice(max(commonest - _OCTAVES_BELOW, 0), top + 1)
