"""How far a trial's follow-up reaches. Only a verdict leaves, and not the counts behind it."""

from typing import Any

import numpy as np

from trialweave_protocol.errors import Code, Refusal
from trialweave_protocol.layout import falls_short
from trialweave_protocol.operations.standing import SURELY_SOMEONE, Overview
from trialweave_protocol.outcomes.curves import CONVERSION_ERROR
from trialweave_protocol.public_times import MARKS
from trialweave_protocol.wire import Flags, Floats
from trialweave_site.release.exit import Exit
from trialweave_site.unreleased import Counts

# A tiny trial's arms have too few people to show, so it is judged as a whole too.
_FEWEST_IN_A_TRIAL = 3
# Chance seldom censors so many at the very end, or so many in all while nobody lasts.
_PLAIN_CUT_OFF, _MANY_CENSORED = 6, 50
_MARKS_TRIED = 48  # four decades, down from the longest time


def judged_at_horizon(exit_: Exit, overview: Overview) -> Overview:
    """Refuses a trial whose curve would be carried on to the horizon, which invents an effect.

    Few people at the horizon are no proof of that, since deaths leave few too. Only the censoring
    can show it. A trial in doubt stays, and the coordinator judges it together with the others.
    """
    cohort, exact = exit_.blur.cohort, not exit_.policy.guarded
    rows, arms = cohort.rows, list(overview.shown or range(cohort.rows.arms))
    horizon, in_arm = rows.model.horizon or 0.0, cohort.arm == np.array(arms)[:, None]
    lost = ~(cohort.event | cohort.competing) & (cohort.outcome < horizon)
    groups = [*in_arm, in_arm.any(axis=0)]

    def blurred(what: str, counts: list[int]) -> Floats:
        labels = [*(f"arm {arm}" for arm in arms), "all arms"]
        names = [f"{what} {horizon} in {label}" for label in labels]
        return np.array(exit_.counts(Counts(names, counts)), dtype=float)

    followed = blurred("followed to", [np.sum(cohort.outcome[g] >= horizon) for g in groups])
    censored = blurred("censored before", [np.sum(lost[g]) for g in groups])
    cut = blurred("cut off before", [cut_off(cohort.outcome[g], lost[g], horizon) for g in groups])
    least = 1 if exact else np.append(np.full(len(arms), SURELY_SOMEONE), _FEWEST_IN_A_TRIAL)
    counts, sizes = np.array([followed[:-1], censored[:-1]]), cohort.sizes[arms]
    nobody, many = followed < least, falls_short(counts, sizes, exact, _MANY_CENSORED)
    doubtful = falls_short(counts, sizes, exact) or bool(np.any(nobody & (cut >= least)))
    # No total judges a network's trials or a registry.
    alone = rows.networked or rows.observational
    if many or np.any(nobody & (cut >= _PLAIN_CUT_OFF)) or (doubtful and alone):
        raise Refusal(Code.SHORT_FOLLOW_UP, Code.SHORT_FOLLOW_UP.meaning)
    exactly = tuple(cohort.follow_up().tolist()) if exact else ()
    return overview.model_copy(
        update={"few_followed": doubtful and overview.large, "follow_up": exactly}
    )


def cut_off(time: Floats, censored: Flags, horizon: float) -> int:
    """The most people censored just before any time, less all who were seen after it.

    "Just before" is half as long as from then to the horizon, so the count is large where a curve
    would be carried far, and small where follow-up thins out near the horizon. One person changes
    it by one at most.
    """
    ends = np.sort(time[censored])
    starts = ends - (horizon - ends) / 2
    within = np.searchsorted(ends, ends, "right") - np.searchsorted(ends, starts)
    later = len(time) - np.searchsorted(np.sort(time), ends, "right")
    return int(np.max(within - later, initial=0))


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
