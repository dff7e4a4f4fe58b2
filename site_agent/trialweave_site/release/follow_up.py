"""How far a trial's follow-up reaches. Only a verdict leaves, and not the counts behind it."""

from typing import Any

import numpy as np

from trialweave_protocol.layout import falls_short
from trialweave_protocol.operations.standing import SURELY_SOMEONE, Overview
from trialweave_protocol.outcomes.curves import CONVERSION_ERROR, kaplan_meier
from trialweave_protocol.public_times import MARKS
from trialweave_protocol.wire import Floats
from trialweave_site.release.exit import Exit
from trialweave_site.unreleased import Counts

# A tiny trial's arms have too few people to show, so it is judged as a whole too.
_FEWEST_IN_A_TRIAL = 3
_MARKS_TRIED = 48  # four decades, down from the longest time


def ends_early(exit_: Exit, arms: tuple[int, ...]) -> bool:
    """Whether a curve would have to be carried on to the horizon, which would invent an effect.

    `arms` are those that are compared, or none for all.
    """
    cohort, exact = exit_.blur.cohort, not exit_.policy.guarded
    kept = list(arms or range(cohort.rows.arms))
    followed, censored = cohort.follow_up().reshape(2, -1)[:, kept]
    unseen = np.zeros(len(kept))  # people whom the curve takes to be free of events by then
    for place, own in enumerate(cohort.arm == np.array(kept)[:, None]):
        if own.any():
            curve = kaplan_meier(cohort.outcome[own], (cohort.event | cohort.competing)[own])[1]
            unseen[place] = max(np.ceil(own.sum() * curve[-1] - 1e-9) - followed[place], 0)

    def blurred(what: str, counts: Floats) -> Floats:
        groups = [*(f"arm {arm}" for arm in kept), "all arms"]
        names = [f"{what} {cohort.rows.model.horizon} in {group}" for group in groups]
        return np.array(exit_.counts(Counts(names, np.append(counts, counts.sum()))), dtype=float)

    followed, unseen = blurred("followed to", followed), blurred("unseen at", unseen)
    censored = blurred("censored before", censored)
    least = np.append(np.full(len(kept), SURELY_SOMEONE), _FEWEST_IN_A_TRIAL)
    least = np.ones(len(least)) if exact else least
    return bool(((followed < least) & (unseen >= least)).any()) or falls_short(
        [followed[:-1], censored[:-1]], cohort.sizes[kept], exact
    )


def with_follow_up(exit_: Exit, overview: Overview) -> Overview:
    """What a large trial adds of a time to an event, from which its curves are laid out."""
    cohort, rows, found = exit_.blur.cohort, exit_.blur.cohort.rows, dict[str, Any]()
    if rows.outcome and rows.outcome.competing:
        names = [f"competing {exit_.blur.outcome_name(arm)}" for arm in range(rows.arms)]
        counts = exit_.counts(Counts(names, np.bincount(cohort.arm, cohort.competing, rows.arms)))
        shown = np.greater_equal(overview.analysed(exit_.policy.guarded), exit_.policy.smallest_arm)
        found["competing"] = tuple(np.multiply(counts, shown).tolist())
    if not rows.model.horizon:
        found["reach"] = _reach(exit_)
    return overview.model_copy(update=found)


def _reach(exit_: Exit) -> float | None:
    """The last round time to which a tenth of the people were followed, for a curve to end at."""
    times = exit_.blur.cohort.outcome
    marks = MARKS[2 * times.max(initial=0) >= MARKS][-_MARKS_TRIED:]
    counts = len(times) - np.searchsorted(np.sort(times), marks * (1 - CONVERSION_ERROR))
    blurred = exit_.counts(Counts([f"followed to {mark} in all arms" for mark in marks], counts))
    reached = marks[np.greater_equal(blurred, max(len(times) / 10, SURELY_SOMEONE))]
    return float(reached[-1]) if len(reached) else None
