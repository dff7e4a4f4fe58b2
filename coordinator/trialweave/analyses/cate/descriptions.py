"""Groups of people, in the plan's own words."""

from collections.abc import Sequence

from trialweave_protocol.bases import Factor, Levels, Ramp
from trialweave_protocol.variables import CohortDefinition


def describe(box: tuple[Factor, ...], rows: CohortDefinition) -> str:
    """A product of steps and level sets, such as "AGE > 70 and SEX is M"."""
    return " and ".join(conditions(box, rows)) or "everyone"


def conditions(box: tuple[Factor, ...], rows: CohortDefinition) -> list[str]:
    return [_condition(factor, rows) for factor in binding(box)]


def binding(box: Sequence[Factor]) -> list[Factor]:
    """Without those that a later one makes idle, as "AGE > 70" does "AGE > 60"."""
    return [
        factor
        for place, factor in enumerate(box)
        if not any(_implies(later, factor) for later in box[place + 1 :])
    ]


def _implies(later: Factor, earlier: Factor) -> bool:
    """For the factors of one branch, where a later cut on the same side is always the tighter."""
    if later.covariate != earlier.covariate:
        return False
    if isinstance(later, Ramp) and isinstance(earlier, Ramp):
        return later.falling == earlier.falling and later.missing <= earlier.missing
    if isinstance(later, Levels) and isinstance(earlier, Levels):
        return set(later.levels) <= set(earlier.levels) and later.blank <= earlier.blank
    return False


def _condition(factor: Factor, rows: CohortDefinition) -> str:
    name, covariate = list(rows.covariates.items())[factor.covariate]
    if isinstance(factor, Levels):
        values = [covariate.level_names[level] for level in factor.levels]
        return f"{name} is {' or '.join(values + ['missing'] * factor.blank)}"
    if isinstance(factor, Ramp):
        side = f"{name} {'≤' if factor.falling else '>'} {factor.low:g}"
        return f"({side} or missing)" if factor.missing else side
    raise TypeError("a box is made of steps and level sets")
