"""What a steward's tables call the fields of an answer, where their names do not say."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from trialweave_protocol.cohorts import CohortDefinition

Labels = Callable[
    [CohortDefinition, str], Sequence[str]
]  # from the rows, and the key in any dictionary


@dataclass(frozen=True)
class Caption:
    """Goes in a field's `Annotated`. It changes nothing that is sent."""

    title: str
    labels: Labels | Sequence[str] | None = None
    leading: bool = False  # whether the field may stop short of its labels


def arm_names(rows: CohortDefinition, _: str = "") -> list[str]:
    if rows.treatment is None:
        return ["everyone"]
    column = rows.treatment.column
    return [f"{column} = {' or '.join(map(str, codes))}" for codes in rows.treatment.codes]


def each_by_arm(rows: CohortDefinition, names: Sequence[str]) -> list[str]:
    return [f"{name}, {arm}" for name in names for arm in arm_names(rows)]


def effect_names(rows: CohortDefinition, _: str = "") -> list[str]:
    return ["treatment", *(f"treatment × {term}" for term in rows.moderating_terms)]


def number_names(rows: CohortDefinition, _: str = "") -> list[str]:
    return [name for name, each in rows.covariates.items() if not each.levels]


def covariate_names(rows: CohortDefinition, _: str = "") -> list[str]:
    return list(rows.covariates)


def level_names(rows: CohortDefinition, key: str = "") -> list[str]:
    """Of the covariate that the key names, or else of all."""
    if key in rows.covariates:
        return rows.covariates[key].level_names
    return [cell for name, each in rows.covariates.items() for cell in each.cells(name)]
