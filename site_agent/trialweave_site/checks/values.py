"""Numbers that cannot be right, and arms that randomisation would not have made."""

import numpy as np

from trialweave_numerics.randomisation import (
    FEWEST_FOR_A_TEST,
    UNEVEN_ALLOCATION,
    is_imbalance,
    is_misallocation,
)
from trialweave_protocol import suspicions
from trialweave_protocol.variables import Range
from trialweave_protocol.wire import Floats, Integers
from trialweave_site.checks.columns import known
from trialweave_site.cohort.cohort import Cohort

MISSING_CODES = np.array(suspicions.MISSING_CODES)


def out_of_range(values: Floats, plausible: Range | None) -> int:
    if plausible is None:
        return 0
    low = -np.inf if plausible.min is None else plausible.min
    high = np.inf if plausible.max is None else plausible.max
    return int(np.count_nonzero((values < low) | (values > high)))


def missing_code(values: Floats, multiply: float) -> tuple[int, int]:
    """The commonest usual code that lies well apart from all other values, and its count."""
    counts = code_counts(values, multiply)
    return int(MISSING_CODES[counts.argmax()] * counts.any()), int(counts.max())


def code_counts(values: Floats, multiply: float) -> Integers:
    """For each usual code, the people who have it, if it lies well apart from all other values."""
    values, nobody = known(values), np.zeros(len(MISSING_CODES), dtype=np.intp)
    codes = MISSING_CODES * multiply
    if not len(values) or not (values.min() in codes or values.max() in codes):
        return nobody
    others = values[~np.isin(values, codes)]
    distinct = len(np.unique(others))
    if distinct < 2 or len(others) < FEWEST_FOR_A_TEST:
        return nobody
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
    return np.array([a and np.sum(values == c) for c, a in zip(codes, apart, strict=True)], np.intp)


def imbalanced(cohort: Cohort) -> list[str]:
    """The covariates on which the arms differ both clearly and by enough to matter."""
    if not _randomised(cohort) or np.ptp(cohort.chance) > UNEVEN_ALLOCATION:
        return []
    columns = []
    for (name, each), values in zip(
        cohort.rows.covariates.items(), cohort.covariates.T, strict=True
    ):
        levels = [np.where(np.isnan(values), np.nan, values == i) for i in range(len(each.levels))]
        columns += [(name, column) for column in levels or [values]]
    units, members = _units(cohort), [np.flatnonzero(cohort.arm == arm) for arm in (0, 1)]
    found = []
    for name, values in columns:
        arms = [known(values[arm]) for arm in members]
        both = np.concatenate(arms)
        # A few people with a rare level, or far out in a tail, are no normal sample.
        if min(map(len, arms)) < FEWEST_FOR_A_TEST or not (sd := both.std()):
            continue
        sizes = [min(len(arm), most) for arm, most in zip(arms, units, strict=True)]
        unusual = np.count_nonzero(both != np.median(both))
        difference = (arms[1].mean() - arms[0].mean()) / sd
        if unusual >= FEWEST_FOR_A_TEST and is_imbalance(difference, sizes, len(columns)):
            found.append(name)
    return list(dict.fromkeys(found))


def misallocated(cohort: Cohort) -> bool:
    planned = cohort.rows.treatment and cohort.rows.treatment.probability
    if not planned or not _randomised(cohort):
        return False
    return is_misallocation(cohort.treatment.mean(), planned, sum(_units(cohort)))


def _randomised(cohort: Cohort) -> bool:
    rows = cohort.rows
    return bool(rows.treatment and not rows.observational and cohort.sizes.all())


def _units(cohort: Cohort) -> list[int]:
    """How many were randomised to each arm: people, or clusters."""
    arms = ~cohort.treated, cohort.treated
    if cohort.rows.cluster:
        return [len(np.unique(cohort.cluster[arm])) for arm in arms]
    return [int(arm.sum()) for arm in arms]
