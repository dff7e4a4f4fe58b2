"""Groups of people, in the plan's own words."""

from trialweave_numerics.trees.boxes import binding
from trialweave_protocol.bases import Factor, Levels, Ramp
from trialweave_protocol.cohorts import CohortDefinition


def describe(box: tuple[Factor, ...], rows: CohortDefinition) -> str:
    """A product of steps and level sets, such as "AGE > 70 and SEX is M"."""
    return " and ".join(conditions(box, rows)) or "everyone"


def conditions(box: tuple[Factor, ...], rows: CohortDefinition) -> list[str]:
    return [_condition(factor, rows) for factor in binding(box)]


def _condition(factor: Factor, rows: CohortDefinition) -> str:
    name, covariate = list(rows.covariates.items())[factor.covariate]
    if isinstance(factor, Levels):
        values = [covariate.level_names[level] for level in factor.levels]
        return f"{name} is {' or '.join(values + ['missing'] * factor.blank)}"
    if isinstance(factor, Ramp):
        side = f"{name} {'≤' if factor.falling else '>'} {factor.low:g}"
        return f"({side} or missing)" if factor.missing else side
    raise TypeError("a box is made of steps and level sets")
