"""The times at which anything is said of survival. They come from the plan, or are round.

Counts at two close times would tell whether an event lies between them, and enough of them would
outweigh any noise. So under a guarded policy a plan's times are kept apart.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from trialweave_protocol.permits import Permit

# Of any three times, the last is at least this many times the first. Twelve even steps pass.
_LEAST_SPAN, MOST_CHOSEN = 1.2, 12
_DECADES = 10.0 ** np.arange(-6, 10)
# To one of these a trial rounds down how long it followed people.
MARKS = np.outer(_DECADES, [1, 1.2, 1.5, 1.8, 2.4, 3, 3.6, 4.2, 5, 6, 7.2, 9]).ravel().round(9)
_STEPS = {
    "day": (1, 2, 7, 14, 30, 60, 90, 180, 365, 730, 1825),
    "week": (1, 2, 4, 8, 13, 26, 52, 104, 260),
    "month": (1, 2, 3, 6, 12, 24, 60),
}
_DECIMAL_STEPS = np.outer(_DECADES, [1, 2, 2.5, 5]).ravel().round(9).tolist()
_OVERSHOOT = 1.02  # so that 1,800 days reach five years


def round_times(end: float, most: int, unit: str | None, to_the_end: bool) -> list[float]:
    """At most so many even steps that suit the unit. With `to_the_end`, `end` is the last."""
    calendar = _STEPS.get((unit or "").casefold().removesuffix("s"), ())
    others = [s for s in _DECIMAL_STEPS if not calendar or not calendar[0] <= s <= calendar[-1]]
    for step in sorted([*calendar, *others]):
        count = max(round(end / step), 1) if to_the_end else int(end * _OVERSHOOT / step)
        if count <= most:
            times = [float(f"{step * place:.9g}") for place in range(1, count + 1)]
            return [*times[:-1], end] if to_the_end or not times else times
    return [end]


def thinned(times: Sequence[float], most: int) -> list[float]:
    """Every so many, with the last."""
    return sorted(times[:: -max(-(-len(times) // most), 1)])


def chosen_times(permit: "Permit") -> list[float]:
    """Those that the plan gives for curves, as far as the rows reach."""
    given, horizon = permit.settings.get("chosen"), permit.rows.model.horizon or np.inf
    times = np.array(given or [], dtype=float)
    return sorted(set(times[times <= horizon].tolist()))


def spaced_times(permit: "Permit") -> list[float]:
    """Those of them that a guarded policy allows. The horizon and later times have first claim."""
    kept = {permit.rows.model.horizon} if permit.rows.model.horizon else set()
    times = thinned(chosen_times(permit), MOST_CHOSEN)
    for time in reversed(times):
        if not _too_close(kept | {time}):
            kept.add(time)
    return [time for time in times if time in kept]


def crowding(permits: Iterable["Permit"]) -> str | None:
    """Why a guarded policy does not allow these analyses in one plan, if it does not.

    To thin their times instead would make one analysis's result depend on the others.
    """
    asking: dict[str, dict[float, str]] = defaultdict(dict)
    for permit in permits:
        outcome, horizon = permit.rows.outcome, permit.rows.model.horizon
        for time in filter(None, [horizon, *spaced_times(permit)]):
            for source in outcome.sources if outcome else ():
                asking[source].setdefault(time, permit.analysis)
    for analyses in asking.values():
        if close := _too_close(analyses):
            named = ", ".join(f"{time:g} (in {analyses[time]})" for time in close)
            return (
                f"The plan's horizons and times {named} are so close that they could date an "
                "event. The analyst must use the same ones in those analyses, or make the last of "
                f"any three at least {_LEAST_SPAN} times the first."
            )
    return None


def _too_close(times: Iterable[float]) -> list[float]:
    """The first three that are, if any."""
    ordered = sorted(times)
    threes = (ordered[place : place + 3] for place in range(len(ordered) - 2))
    return next((each for each in threes if each[2] < (_LEAST_SPAN - 1e-9) * each[0]), [])
