"""Further noise in a fixed sum, where it would otherwise be one more look at a few events.

Each sum has noise of its own, so a plan's many sums could be averaged. That matters for a count of
a few events that no other trial hides. Every sum then moves as if that count were wrong by one
draw, the same in all of them and in the trial's clear answers.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from trialweave_protocol.permits import Permit
from trialweave_protocol.roster import Roster, remembered
from trialweave_protocol.wire import Flags, Floats, Integers
from trialweave_site.cohort.cohort import Cohort
from trialweave_site.release.blur import LASTING, Blur
from trialweave_site.release.draws import Draws

FEW = 6  # events, or people without one. Counts up to 4 are promised, and they need neighbours
MOST_CELLS = 4  # the sparsest, since each costs the operation's time again
MOST_PARTS = 6  # that a made-up event may move a figure by, should a fit leap


def errors_in_few_events(
    blur: Blur, permit: Permit, roster: Roster | None, trial: str, secret: Draws
) -> Iterator[tuple[Flags, float]]:
    """Groups of people, and the error to add to each one's number of events."""
    cohort, arms = blur.cohort, blur.cohort.rows.arms
    if not (cohort.rows.kind.has_events or cohort.rows.kind.is_whole):
        return
    *levels, whole = blur.groupings()
    if roster and (others := hiding(permit, roster, trial)):
        # Other trials hide this one's events, but nothing hides the few of all trials together.
        draws = secret.about("few events", whole.draws.tolist()).normal(arms)
        for arm in _rare_in_all_trials(roster, permit):
            yield cohort.arm == arm, LASTING * draws[arm] / math.sqrt(others)
        return
    by_arm = LASTING * whole.draws * (_off_a_level(whole.totals, whole.sizes) <= FEW)
    sparse = [
        (_off_a_level(each.totals, each.sizes)[cell], place, cell)
        for place, each in enumerate(levels)
        for cell in np.flatnonzero(
            (each.sizes > 0) & (each.sizes < np.tile(whole.sizes, len(each.sizes) // arms))
        )
    ]
    for _, place, cell in sorted(each for each in sparse if each[0] <= FEW)[:MOST_CELLS]:
        within, error = levels[place].cell == cell, LASTING * levels[place].draws[cell]
        yield within, error
        # The rest of the arm makes up for it, which spares the overall effect.
        yield (cohort.arm == cell % arms) & ~within, -error
    for arm in np.flatnonzero(by_arm).tolist():
        yield cohort.arm == arm, by_arm[arm]


def moved_by_an_event(
    cohort: Cohort, among: Flags, total: Callable[[Cohort], Floats], now: Floats, parts: Floats
) -> Floats:
    """How far the sum would move with one more event among those people."""
    if not among.any():
        return np.zeros(len(now))
    # People come in a secret order, so the first will do.
    person = np.argmax(among & ~cohort.event) if (among & ~cohort.event).any() else np.argmax(among)
    event = cohort.event.copy()
    event[person] ^= True
    outcome = cohort.rows.kind.outcome_with(cohort.outcome, event)
    moved = total(replace(cohort, event=event, outcome=outcome, memory={})) - now
    return np.clip(moved if event[person] else -moved, -MOST_PARTS * parts, MOST_PARTS * parts)


def _off_a_level(totals: Floats, sizes: Floats | Integers) -> Floats:
    """How far each total is from that of people who are all alike: none with an event, or all."""
    return np.abs(totals - sizes * np.round(totals / np.maximum(sizes, 1)))


def hiding(permit: Permit, roster: Roster | None, trial: str) -> int:
    """The trials left in the sum once any one other site takes its own out; 0 if only this one."""
    if not (roster and permit.masked):
        return 0
    trials, largest = _trials_by_site(roster, permit)
    left = trials - next((n for site, n in largest if site != roster.trials[trial].site), 0)
    return left if left > 1 else 0


@remembered
def _trials_by_site(roster: Roster, permit: Permit) -> tuple[int, list[tuple[str, int]]]:
    """In all, and at the two sites that have most."""
    sites = Counter(roster.trials[name].site for name in roster.answering(permit))
    return sites.total(), sites.most_common(2)


@remembered
def _rare_in_all_trials(roster: Roster, permit: Permit) -> list[int]:
    """By the released counts, if those are of most of the people."""
    overviews = roster.answering(permit).values()
    counted = [each for each in overviews if each.events or each.means]
    if 2 * sum(sum(each.people) for each in counted) < sum(sum(e.people) for e in overviews):
        return []
    events = np.sum(
        [np.array(e.events or np.multiply(e.means, e.analysed())) for e in counted], axis=0
    )
    people = np.sum([e.people if e.events else e.analysed() for e in counted], axis=0)
    few = _off_a_level(events.clip(0), people) <= FEW + 2 * math.sqrt(len(counted))
    return np.flatnonzero(few).tolist()
