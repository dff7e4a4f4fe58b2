"""A round saved: two expansions of a likelihood show how its information changes along the way.

Newton's method creeps where a level is nearly separated, and then keeps to one direction. Carrying
the information on along it gives most of the next round's answer.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from trialweave_protocol.operations.products import Products
from trialweave_protocol.wire import Floats

_FURTHEST = 0.6  # of the step before


class Path(NamedTuple):
    """One trial's last two expansions, the points that they were at, and the next point."""

    earlier: Products
    latest: Products
    points: Sequence[Floats]


def extrapolated(paths: Mapping[str, Path]) -> dict[str, Products]:
    """By trial, what it would answer at the next point."""
    along = length = 0.0
    for _, latest, (start, middle, end) in paths.values():
        direction = latest.within[:-1, :-1] @ (middle - start)
        along += float(direction @ (end - middle))
        length += float(direction @ (middle - start))
    if not abs(along) < _FURTHEST * length:
        return {}
    share, ahead = along / length, {}
    for trial, (earlier, latest, (_, middle, end)) in paths.items():
        # The information changes by T, and the score at `end` falls by half of T times the step.
        columns = np.column_stack([np.eye(len(end)), (middle + end) / 2])
        change = share * (latest.within - earlier.within)[:-1, :-1]
        update = {"within": latest.within + columns.T @ change @ columns}
        if latest.meat is not None and earlier.meat is not None:
            update["meat"] = latest.meat + share * (latest.meat - earlier.meat)
        if (np.diag(update["within"]) >= 0).all():
            ahead[trial] = latest.model_copy(update=update)
    return ahead
