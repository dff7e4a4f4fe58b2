"""The times at which anything is said of survival. They come from the plan, or are round.

Counts at two close times would tell whether an event lies between them, and enough of them would
outweigh any noise. So under a guarded policy a plan's times are kept apart.
"""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from trialweave_protocol.permits import Contract, Permit
    from trialweave_protocol.variables import CohortDefinition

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


def uncrowded(contract: "Contract", rows: "CohortDefinition") -> set[float]:
    """The plan's times for these rows' outcome that may be used. Horizons have the first claim."""
    sources = set(rows.outcome.sources if rows.outcome else ())
    same = [p for p in contract.permits if p.rows.outcome and sources & {*p.rows.outcome.sources}]
    horizons = {p.rows.model.horizon for p in same if p.rows.model.horizon}
    others = {time for p in same for time in thinned(chosen_times(p), MOST_CHOSEN)}
    return _apart([*sorted(horizons, reverse=True), *sorted(others, reverse=True)])


def _apart(times: Iterable[float]) -> set[float]:
    kept: set[float] = set()
    for time in times:
        tried = np.array(sorted(kept | {time}))
        if (tried[2:] >= (_LEAST_SPAN - 1e-9) * tried[:-2]).all():
            kept.add(time)
    return kept
