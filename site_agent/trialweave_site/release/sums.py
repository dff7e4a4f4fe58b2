"""The exit for sums: clipping where they are steered, then noise, rounding and any mask."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from trialweave_protocol.noise import SumRequest
from trialweave_protocol.operations.base import SteeredRequest, TotalRequest
from trialweave_protocol.wire import Floats
from trialweave_site.cohort.cohort import Cohort
from trialweave_site.release.draws import Draws, Words, uniform
from trialweave_site.release.exit import Unsafe
from trialweave_site.unreleased import Contributions, Total

BLOCK = 8192  # people at a time, whose vectors stay in the cache
STEPS_PER_DEVIATION = 16
_OFF_ROUND = 1e-3  # or a deviation of exactly 1 would lie where machines round apart
# A fixed sum's noise. Half of its variance outlasts a filter that excludes nobody, so that it
# cannot be averaged away. The rest is drawn afresh in each epoch, so that two totals do not differ
# by one member's change alone, and most of that is shared by the steps of an iteration.
LAYERS = np.sqrt([0.5, 0.35, 0.15])
# Times the scale. Two answers then leave at least 90% of the smaller noise's variance.
_NEW_DRAW_AT = 4
MOST_PARTS_EACH = 8  # that a trial's people may add to a figure on average, by its declared noise


def steered_sum(
    request: SteeredRequest,
    cohort: Cohort,
    operation: Callable[[SteeredRequest, Cohort], object],
    clipped: bool,
) -> Floats:
    """No one person moves it by more than the request's length. Nothing here looks at the data."""
    # A person can turn their cluster's vector right round, which is twice its length.
    longest = request.length / (2 if cohort.rows.cluster else 1)
    total = np.zeros(request.width)
    for block in _blocks(cohort):
        returned = operation(request, block)
        if type(returned) is not Contributions or len(returned.vectors) != len(block):
            raise Unsafe("a steered operation returns a vector for each person")
        vectors = returned.vectors
        if cohort.rows.cluster:
            vectors = np.add.reduceat(vectors, np.flatnonzero(np.diff(block.cluster, prepend=-1)))
        vectors = returned.then(vectors) if returned.then else vectors
        squares = np.einsum("ij,ij->i", vectors, vectors)
        if not (finite := np.isfinite(squares)).all():
            vectors, squares = vectors[finite], squares[finite]
        lengths = squares if returned.outer else np.sqrt(squares)
        kept = longest / np.maximum(lengths, longest) if clipped else np.ones(len(vectors))
        if returned.outer:
            vectors = vectors * np.sqrt(kept)[:, None]
            summed = (vectors.T @ vectors)[np.tri(vectors.shape[1], dtype=bool)]
        else:
            summed = kept @ vectors
        total += _of_width(summed, request.width)
    return total


def fixed_sum(request: TotalRequest, returned: object) -> Floats:
    if type(returned) is not Total:
        raise Unsafe("a fixed sum's operation returns a total")
    if not np.isfinite(returned.values).all():
        # A mask would hide it, and the site's figures and noise would be missing from the total.
        raise Unsafe("a fixed sum's figures must be finite")
    return _of_width(returned.values, len(request.parts()))


def lacking_noise(exact: Floats, parts: Floats, people: int) -> Floats:
    """Further deviations, which are zero unless the total shows that its parts are far too small.

    Scales come from other members, who may lie, or measure in other units. A figure with next to
    no noise would hold enough digits to spell out everyone's outcome.
    """
    excess = max(np.max(np.abs(exact) / parts) / people - MOST_PARTS_EACH, 0)
    # A sum of n people's random terms is about √n times one of them.
    return np.minimum(np.abs(exact) / np.sqrt(people), excess * parts)


class SumDraws(NamedTuple):
    of_epoch: Draws  # keyed by every member's data, and by the cohort's definition
    of_totals: Draws  # keyed by this site's own sizes and totals alone


def with_noise(exact: Floats, deviations: Floats, request: SumRequest, draws: SumDraws) -> Floats:
    if not (deviations > 0).all():
        raise Unsafe("every figure of a sum needs noise")
    width = len(exact)
    # By the whole request, its scales included: one draw at two scales would give the exact sum.
    noise = draws.of_epoch.about(request.digest(), deviations.tobytes()).normal(width)
    if isinstance(request, TotalRequest):
        scales, places = deviations * request.units(), np.arange(width, dtype=np.uint64)
        if names := request.figure_names():
            named = draws.of_totals.about(request.operation)
            words = np.array([named.word_for(name) for name in names], dtype=np.uint64)
            lasting = _at_scales(named, words, scales)
        else:
            lasting = _at_scales(draws.of_totals.about(request.operation, width), places, scales)
        shared = _at_scales(draws.of_epoch.about(request.planned), places, scales)
        noise = LAYERS @ [lasting, shared, noise]
    steps = steps_of(deviations)
    return np.round((exact + deviations * noise) / steps) * steps + 0.0


def _at_scales(draws: Draws, figures: Words, scales: Floats) -> Floats:
    """A standard normal draw for each figure, which turns into another as its scale changes.

    One draw at two scales would cancel. Fresh draws at like scales would average away.
    """
    knots, beyond = np.divmod(np.log(scales) / np.log(_NEW_DRAW_AT), 1)
    below, above = (
        ndtri(uniform(draws.scramble(figures, (knots + each).astype(np.int64).view(np.uint64))))
        for each in range(2)
    )
    return np.cos(angles := beyond * np.pi / 2) * below + np.sin(angles) * above


def steps_of(deviations: Floats) -> Floats:
    """To which a sum is rounded. Powers of two, so that every member has the very same."""
    return np.exp2(np.floor(np.log2(deviations / STEPS_PER_DEVIATION) + _OFF_ROUND))


def _of_width(values: Floats, width: int) -> Floats:
    if values.shape != (width,):
        raise Unsafe(f"the request is for {width} figures")
    return values


def _blocks(cohort: Cohort) -> Iterator[Cohort]:
    """Whole clusters. They are kept, so that what an operation remembers of each lasts."""
    if BLOCK not in cohort.memory:
        starts = np.unique(np.searchsorted(cohort.cluster, cohort.cluster[::BLOCK])).tolist()
        ends = [*starts[1:], len(cohort)]
        cohort.memory[BLOCK] = [
            cohort.take(slice(*each)) for each in zip(starts, ends, strict=False)
        ]
    yield from cohort.memory[BLOCK]
