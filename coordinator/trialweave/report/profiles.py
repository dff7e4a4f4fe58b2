"""The calculator's form: a field for each covariate on which an effect depends."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from trialweave.prediction import range_in_words
from trialweave.report.baseline import spread_of
from trialweave.report.calculator import Packed
from trialweave.report.formats import capitalised, decimals_for, number
from trialweave.report.report_section import ReportSection
from trialweave_protocol.variables import Covariate
from trialweave_tables.cells import readings

# Standard deviations from the trials' mean, beyond which a value draws a caution.
_FAR = 4


class Field(NamedTuple):
    place: int  # among the covariates that the models read
    label: str
    levels: list[str]
    start: str  # a number's first value
    hint: str  # the values that are expected
    rules: dict[str, Any]  # by which calculator.js judges a number


@dataclass(frozen=True)
class Form:
    sites: list[str]
    fields: list[Field]
    idle: list[str]  # covariates that change no effect
    heading: str
    converted: bool  # whether the analysis itself is on another scale
    data: dict[str, Any]

    @classmethod
    def of(cls, account: ReportSection) -> Self | None:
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
            packed.to_json()
            | {
                "ratio": measure.ratio,
                "factor": measure.factor,
                "risk": measure.name == "risk difference",
            },
        )


def _field(account: ReportSection, place: int, name: str, covariate: Covariate) -> Field:
    label = f"{name}, {covariate.unit}" if covariate.unit else name
    if covariate.levels:
        return Field(place, label, covariate.level_names, "", "", {})
    limits, starts, hint = covariate.range, [covariate.center], ""
    rules: dict[str, Any] = {
        "name": name,
        "missing": [each for code in covariate.missing for each in readings(str(code)).values()],
    }
    if spread := spread_of(account.checks, name):
        decimals = decimals_for(10 * spread.sd)
        starts.append(round(spread.mean, decimals))
        hint = f"Mean {number(spread.mean, decimals)}, SD {number(spread.sd, decimals)}"
        rules["usual"] = [spread.mean - _FAR * spread.sd, spread.mean + _FAR * spread.sd]
    if limits:
        hint = rules["range"] = range_in_words(limits)
        rules |= limits.model_dump(exclude_none=True)
    low, high = rules.get("min", -math.inf), rules.get("max", math.inf)
    start = next(
        (f"{each:.12g}" for each in starts if each is not None and low <= each <= high), ""
    )
    return Field(place, label, [], start, hint, rules)
