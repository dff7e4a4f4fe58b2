"""Faults within one trial's rows, judged from its blurred counts."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import combinations

import numpy as np
from scipy.special import ndtri

from trialweave.checks.descriptions import ArmSummary, Description
from trialweave.checks.results import Finding
from trialweave_numerics.randomisation import (
    FEWEST_FOR_A_TEST,
    UNEVEN_ALLOCATION,
    is_imbalance,
    is_misallocation,
)
from trialweave_protocol.operations.characterise import Item, items_of
from trialweave_protocol.operations.standing import SURELY_SOMEONE
from trialweave_protocol.suspicions import MISSING_CODES, Suspicion, Suspicions, worded

_FALSE_ALARMS = 1e-3  # from the noise, over all of an analysis's counts
_THINNING = 0.1  # of the people randomised


def noise_limit(counts: int, blur: float) -> float:
    """What none of so many blurred counts of nobody is likely to pass."""
    return 0.5 - float(ndtri(_FALSE_ALARMS / max(counts, 1))) * blur


def fault_findings(described: Sequence[Description]) -> Iterator[Finding]:
    counts = sum(len(each.repeats) + len(each.implausible) + len(each.coded) for each in described)
    places: dict[Suspicion, list[Description]] = defaultdict(list)
    for each in described:
        for suspicion in worded(_suspicions(each, noise_limit(counts, each.blur)), each.rows):
            places[suspicion].append(each)
    for (check, variable, problem, cure), found in places.items():
        names = (
            f"some of the small trials ({', '.join(each.trials)})"
            if each.role == "pool"
            else each.name
            for each in found
        )
        message = f"{problem}, at {', '.join(names)}. {cure}"
        trials = [trial for each in found for trial in each.trials]
        yield Finding(check=check, trials=trials, variable=variable, message=message)


def _suspicions(trial: Description, limit: float) -> Suspicions:
    items = [item for item in items_of(trial.rows) if not item.outcome]
    comparable = trial.role == "trial" and not (_uneven(trial) or _thinned(trial))
    imbalanced = (
        item.variable for item in items if comparable and _differ(trial, item, len(items))
    )
    return Suspicions(
        repeated_rows=trial.repeats[0] > limit,
        repeated_ids=trial.repeats[1] > limit,
        out_of_range=[name for name, count in trial.implausible.items() if count > limit],
        missing_codes={n: _code(trial, n) for n, count in trial.coded.items() if count > limit},
        imbalanced=list(dict.fromkeys(imbalanced)),
        allocation=trial.role == "trial" and not _thinned(trial) and _misallocated(trial),
    )


def _code(trial: Description, name: str) -> int | None:
    counts = trial.codes.get(name, (0,))
    return MISSING_CODES[np.argmax(counts)] if max(counts) >= SURELY_SOMEONE else None


def _thinned(trial: Description) -> bool:
    """Only those with an outcome are described, and losses can leave their arms unlike."""
    lost = sum(trial.overview.lost) if trial.overview else 0
    return lost >= max(_THINNING * (trial.n + lost), 2 * SURELY_SOMEONE * trial.blur)


def _uneven(trial: Description) -> bool:
    strata = np.clip(trial.overview.strata if trial.overview else (), 0, None)
    return (
        bool(len(strata))
        and np.ptp(strata.T / strata.sum(axis=1), axis=1).max() > UNEVEN_ALLOCATION
    )


def _differ(trial: Description, item: Item, tests: int) -> bool:
    pairs = combinations([arm for arm in trial.arms if arm.n], 2)
    tests *= math.comb(sum(arm.n > 0 for arm in trial.arms), 2)
    return any(_pair_differs(trial, pair, item, tests) for pair in pairs)


def _pair_differs(trial: Description, arms: Sequence[ArmSummary], item: Item, tests: int) -> bool:
    sizes = [arm.known(item.variable) for arm in arms]
    if min(sizes) < FEWEST_FOR_A_TEST or not all(item.key in arm.moments for arm in arms):
        return False
    one, other = (arm.moments[item.key] for arm in arms)
    share, gap = sizes[1] / sum(sizes), other.mean - one.mean
    mean = one.mean + share * gap
    if item.level is None:
        first, second = math.sqrt(1 - share), math.sqrt(share)
        sd = math.hypot(first * (one.sd or 0), second * (other.sd or 0), first * second * gap)
        part = 2 * sd
    elif min(mean, 1 - mean) * sum(sizes) < FEWEST_FOR_A_TEST:
        return False
    else:
        # The first level has the noise of all the others.
        levels = trial.rows.covariates[item.variable].level_names
        sd, part = (
            math.sqrt(mean * (1 - mean)),
            math.sqrt(len(levels) if item.level == levels[0] else 1),
        )
    units = [min(n, arm.units or n) for n, arm in zip(sizes, arms, strict=True)]
    noise = trial.blur * part * math.hypot(1 / sizes[0], 1 / sizes[1])
    return sd > 0 and is_imbalance(gap / sd, units, tests, noise / sd)


def _misallocated(trial: Description) -> bool:
    planned = trial.rows.treatment and trial.rows.treatment.probability
    units = sum(arm.units or arm.n for arm in trial.arms)
    share = trial.arms[1].n / trial.n
    return bool(planned and is_misallocation(share, planned, units, trial.blur / trial.n))
