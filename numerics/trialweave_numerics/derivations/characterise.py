"""The scales on which small trials add up their baseline figures."""

import math
from statistics import median
from typing import Any

from trialweave_protocol.operations.characterise import Characterise, Yardstick
from trialweave_protocol.permits import Permit
from trialweave_protocol.record import Record

NORMAL_SPREAD = 0.6  # a normal variable's typical distance from its median, in SDs
_SDS_IN_A_RANGE = 6


def characterise_small(record: Record, permit: Permit, step: int) -> dict[str, Any]:
    """Medians over the larger trials, so that one of them cannot set a scale."""
    rows, trials = permit.rows, record.roster.answering(permit)
    told = record.answers(Characterise, record.permit(Characterise, rows)).values()
    yardsticks = {}
    for name, number in rows.numbers.items():
        if name in rows.covariates:
            arms = [arm.numbers[name] for each in told for arm in each.arms if name in arm.numbers]
            pairs = [(arm.means[0], arm.sds[0]) for arm in arms]
        else:
            pairs = [p for each in trials.values() for p in zip(each.means, each.sds, strict=True)]
        logarithms = [each.spreads[name].means[0] for each in told if name in each.spreads]
        limits = number.range if name in rows.covariates else None
        low, high = (limits.min, limits.max) if limits else (None, None)
        if usable := [(mean, sd) for mean, sd in pairs if mean is not None and sd and sd > 0]:
            mean, sd = map(median, zip(*usable, strict=True))
        elif low is not None and high is not None and high > low:
            mean, sd = (low + high) / 2, (high - low) / _SDS_IN_A_RANGE
        else:
            continue
        spreads = [math.exp(each) for each in logarithms if each is not None]
        spread = min(median(spreads), sd) if spreads else NORMAL_SPREAD * sd
        yardsticks[name] = Yardstick(mean=mean, sd=sd, spread=spread)
    small = tuple(name for name, each in trials.items() if not each.large)
    return {"trials": small, "yardsticks": yardsticks}
