"""Secret noise on people before they are summed, so that many sums still agree with each other."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np

from trialweave_numerics.hierarchical.vocabulary import Heights
from trialweave_protocol.bases import Levels, Term
from trialweave_protocol.wire import Flags, Floats
from trialweave_site.cohort.cohort import Cohort
from trialweave_site.release.cells import (
    FEW_VALUES,
    cell_counts,
    division,
    event_size,
    few_valued,
    has_small,
    outcome_division,
)
from trialweave_site.release.policy import Policy

_BLUR = 1.5  # people
_FIRST_ROWS = 200  # show most terms to have more than two values


def blurred_outcome(
    outcome: Floats, groups: Iterable[Flags], policy: Policy, random: np.random.Generator
) -> Floats:
    """With secret noise for three people of any group whose sums would tell of a rare value.

    A mean and a variance give the counts of a few values, or the only value that is not 0. Noise on
    a few people moves both by about one person's part, and every other sum along with them.
    """
    blurred = outcome.copy()
    for people in groups if policy.guarded else ():
        counts = np.unique(outcome[people], return_counts=True)[1]
        if len(counts) <= FEW_VALUES and has_small(counts, policy):
            chosen = random.permutation(np.flatnonzero(people))[:3]
            blurred[chosen] += random.normal(0, np.ptp(outcome[people]) / 2, len(chosen))
    return blurred


class NoisyCell(NamedTuple):
    direction: Floats  # each person's part of one event
    draw: float  # standard normal


def noisy_cells(
    terms: Sequence[Term],
    covariates: Floats,
    cohort: Cohort,
    policy: Policy,
    random: Callable[[str], np.random.Generator],
) -> Iterator[NoisyCell]:
    """An event's worth of noise for each cell of a term and an arm that has few.

    The rest of the arm makes up for it, so the average effect is untouched.
    """
    if not policy.guarded or not (size := event_size(cohort)):
        return
    events, treated, seen = outcome_division(cohort)[0], cohort.treated, set[str]()
    for side in _divisions(terms, covariates):
        for arm, table in enumerate(cell_counts(treated, side, events).reshape(2, 2, 2)):
            if has_small(table, policy) and table.any(axis=1).all():
                # Named by its people, so that other terms for one cell cannot average its noise.
                people = side[treated == arm]
                people = people == people[0]
                name = hashlib.sha256(np.packbits(people).tobytes()).hexdigest() + str(arm)
                if name not in seen:
                    seen.add(name)
                    shares = np.zeros(len(cohort))
                    shares[treated == arm] = 1 / np.where(people, people.sum(), -(~people).sum())
                    yield NoisyCell(size * shares, random(f"cell {name}").normal())


def cell_noise(cells: Iterable[NoisyCell], people: int) -> Floats:
    """To add to the outcome."""
    return sum((cell.draw * cell.direction for cell in cells), np.zeros(people))


def _divisions(terms: Sequence[Term], covariates: Floats) -> Iterator[Flags]:
    """Of the terms with two values, other than a category's levels, which the swaps cover."""
    terms = [t for t in terms if len(t) > 1 or (t and not isinstance(t[0], Levels))]
    for term in compress(terms, few_valued(Heights(covariates[:_FIRST_ROWS]).design(terms), 2)):
        yield from division(Heights(covariates).design([term])[:, 0])


def blurring_weights(divisions: Floats, policy: Policy, random: np.random.Generator) -> Floats:
    """Secret factors with mean 1, where some combination of the columns' values is rare.

    Enough weighted sums over few combinations could be solved for their counts. With these, each
    count is out by a person or two, and no count can be had from the others and their total.
    """
    if not policy.guarded or not divisions.size:
        return np.ones(len(divisions))
    _, cell, counts = np.unique(divisions, axis=0, return_inverse=True, return_counts=True)
    if not has_small(counts, policy):
        return np.ones(len(divisions))
    variances = np.square(np.minimum(0.5, _BLUR / counts))
    return random.gamma(1 / variances, variances)[cell.ravel()]
