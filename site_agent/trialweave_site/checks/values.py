"""Numbers that cannot be right, and arms that randomisation would not have made."""

import numpy as np
from scipy.special import ndtri

from trialweave_protocol.operations.characterise import Item
from trialweave_protocol.variables import Range
from trialweave_protocol.wire import Floats
from trialweave_site.checks.columns import known
from trialweave_site.cohort.cohort import Cohort

_REPDIGITS = [88, 99, 777, 888, 999, 7777, 8888, 9999, 99999, 999999, 9999999]
# Each reason for a blank may have a code of its own, as in −1 to −5 or 996 to 999.
_RUNS = [top - step for top in (99, 999, 9999) for step in (1, 2, 3, 4)]
_LARGE = [*_REPDIGITS, *_RUNS]
MISSING_CODES = np.array([*range(-9, 0), -77, 9, *_LARGE, *(-code for code in _LARGE)])
_FALSE_ALARMS = 1e-4  # in a trial, so that a hundred trials raise one in a hundred plans
_LEAST_IMBALANCE = 0.2  # standard deviations
_LEAST_MISALLOCATION = 0.05
_FEWEST_FOR_A_TEST = 11  # which is also the largest k


def out_of_range(values: Floats, plausible: Range | None) -> int:
    if plausible is None:
        return 0
    low = -np.inf if plausible.min is None else plausible.min
    high = np.inf if plausible.max is None else plausible.max
    return int(np.count_nonzero((values < low) | (values > high)))


def missing_code(values: Floats, multiply: float) -> tuple[int, int]:
    """The commonest usual code that lies well apart from all other values, and its count."""
    values = known(values)
    codes = MISSING_CODES * multiply
    if not len(values) or not np.isin([values.min(), values.max()], codes).any():
        return 0, 0
    others = values[~np.isin(values, codes)]
    distinct = len(np.unique(others))
    if distinct < 2 or len(others) < _FEWEST_FOR_A_TEST:
        return 0, 0
    low, high, step = others.min(), others.max(), abs(multiply)
    held, unsigned = codes[np.isin(codes, values)], low >= 0
    # Codes that go on from the other values a step at a time are values too.
    for code in held[np.argsort(np.maximum(low - held, held - high))]:
        if max(low - code, code - high) <= 1.5 * step:
            low, high = min(low, code), max(high, code)
    gaps = np.maximum(low - codes, codes - high)
    # Below a scale that has no negative values, a smaller gap is enough, but not a single step.
    apart = (gaps > 0.75 * (high - low)) | ((codes < 0) & unsigned & (low >= -step))
    apart &= gaps > 1.5 * step
    # A long scale, as of income, does not end a few steps below zero.
    apart |= (codes < 0) & unsigned & (high > -20 * low > 20 * step)
    # Beside two or three small values, as where a few teachers have all the pupils, 9 is a value.
    apart &= (MISSING_CODES != 9) | (distinct > 3)
    counts = [int(a and np.sum(values == c)) for c, a in zip(codes, apart, strict=True)]
    return int(MISSING_CODES[np.argmax(counts)]), max(counts)


def imbalanced(cohort: Cohort, columns: dict[Item, Floats]) -> list[str]:
    """The covariates on which the arms differ both clearly and by enough to matter."""
    baseline = {item: values for item, values in columns.items() if not item.outcome}
    if not baseline or not _randomised(cohort):
        return []
    critical, found = -ndtri(_FALSE_ALARMS / 2 / len(baseline)), []
    units, members = _units(cohort), [np.flatnonzero(cohort.treatment == arm) for arm in (0, 1)]
    for item, values in baseline.items():
        arms = [known(values[arm]) for arm in members]
        both = np.concatenate(arms)
        # A few people with a rare level, or far out in a tail, are no normal sample.
        if min(map(len, arms)) < _FEWEST_FOR_A_TEST or not (spread := both.std()):
            continue
        difference = abs(arms[1].mean() - arms[0].mean()) / spread
        error = np.sqrt(sum(1 / min(len(a), most) for a, most in zip(arms, units, strict=True)))
        if difference > max(critical * error, _LEAST_IMBALANCE) and (
            np.count_nonzero(both != np.median(both)) >= _FEWEST_FOR_A_TEST
        ):
            found.append(item.variable)
    return list(dict.fromkeys(found))


def misallocated(cohort: Cohort) -> bool:
    """Whether the treated share is far from the plan's `probability`."""
    if not _randomised(cohort):
        return False
    planned = cohort.probability
    error = np.sqrt(planned * (1 - planned) / sum(_units(cohort)))
    limit = max(-ndtri(_FALSE_ALARMS / 2) * error, _LEAST_MISALLOCATION)
    return bool(abs(cohort.treatment.mean() - planned) > limit)


def _randomised(cohort: Cohort) -> bool:
    return bool(cohort.rows.treatment) and not (cohort.rows.observational or cohort.one_armed)


def _units(cohort: Cohort) -> list[int]:
    """How many were randomised to each arm: people, or clusters."""
    arms = ~cohort.treated, cohort.treated
    if cohort.rows.cluster:
        return [len(np.unique(cohort.cluster[arm])) for arm in arms]
    return [int(arm.sum()) for arm in arms]
