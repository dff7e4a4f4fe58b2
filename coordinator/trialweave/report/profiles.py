"""The calculator's form: a field for each covariate on which an effect depends."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from trialweave.report.account import Account
from trialweave.report.baseline import spread_of
from trialweave.report.calculator import Packed
from trialweave.report.formats import capitalised, decimals_for
from trialweave_protocol.variables import Covariate
from trialweave_tables.cells import readings


class Field(NamedTuple):
    place: int  # among the covariates that the models read
    label: str
    levels: list[str]
    start: str  # a number's first value
    missing: list[float]  # the plan's codes


@dataclass(frozen=True)
class Form:
    sites: list[str]
    fields: list[Field]
    idle: list[str]  # covariates that change no effect
    heading: str
    converted: bool  # whether the analysis itself is on another scale
    data: dict[str, Any]

    @classmethod
    def of(cls, account: Account) -> Self | None:
        settings = account.settings()
        if not settings:
            return None
        sites = [name for name in settings if name is not None]
        packed = Packed({name: settings[name] for name in (None, *sites)})
        rows = getattr(account.result, "profile_rows", None) or account.options.rows(account.plan)
        every = list(enumerate(rows.covariates.items()))
        used, measure = packed.covariates, account.profile_measure
        return cls(
            sites,
            [_field(account, place, *each) for place, each in every if place in used],
            [name for place, (name, _) in every if place not in used],
            capitalised(measure.heading),
            measure != account.measure,
            packed.to_json() | {"ratio": measure.ratio, "factor": measure.factor},
        )


def _field(account: Account, place: int, name: str, covariate: Covariate) -> Field:
    start = covariate.center
    if start is None and not covariate.levels and (spread := spread_of(account.checks, name)):
        start = round(spread.mean, decimals_for(10 * spread.sd))
    return Field(
        place,
        f"{name}, {covariate.unit}" if covariate.unit else name,
        covariate.level_names,
        "" if start is None else f"{start:.12g}",
        [number for code in covariate.missing for number in readings(str(code)).values()],
    )
