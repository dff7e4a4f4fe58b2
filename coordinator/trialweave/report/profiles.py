"""The calculator's form: a field for each covariate on which an effect depends."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from trialweave.prediction import bound_of, chance_of, profile_measure, range_in_words
from trialweave.report.baseline import spread_of
from trialweave.report.calculator import Packed, Setting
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
    chooser: str  # what `choices` are
    choices: list[str]
    fields: list[Field]
    baseline: Field | None  # the control arm's risk, where the models have none by profile
    idle: list[str]  # covariates that change no effect
    heading: str
    converted: bool  # whether the analysis itself is on another scale
    data: dict[str, Any]

    @classmethod
    def of(cls, account: ReportSection) -> Self | None:
        if not (settings := _settings(account)):
            return None
        result, words, packed = account.result, account.words, Packed(settings)
        rows = getattr(result, "profile_rows", None) or account.options.rows(account.plan)
        every = list(enumerate(rows.covariates.items()))
        used, measure = packed.covariates, account.profile_measure
        chance = chance_of(result, account.outcome)
        event = (words.of_outcome and words.of_outcome.label) or "the event"
        risk = capitalised(account.at_horizon or f"risk of {event}")
        asked = chance and not getattr(result, "prognoses", None)
        return cls(
            "Setting" if None in settings else "Comparison",
            ["A new setting" if name is None else name for name in settings],
            [_field(account, place, *each) for place, each in every if place in used],
            _baseline(risk, next(iter(settings.values())), words.control) if asked else None,
            [words.covariate(name) for place, (name, _) in every if place not in used],
            capitalised(measure.heading),
            measure.name != account.measure.name,
            packed.to_json()
            | {
                "measure": profile_measure(result),
                "ratio": measure.ratio,
                "factor": measure.factor,
                "bound": bound_of(result, account.options.rows(account.plan)),
                "risk": risk if chance else None,
                "arms": [words.treated, words.control],
                "gain": words.gain,
                "doubted": sorted(words.doubted),
            },
        )


def _settings(account: ReportSection) -> dict[str | None, Setting]:
    """A new setting first. A site that has no model is offered too, and told so."""
    own, result = account.settings(), account.result
    settings = {None: own[None]} | own if None in own else own
    if None in own and len(own) > 1:
        for name in (*result.trials, *result.sites_pooled):
            note = f"{name} has no estimate of its own, so this is the one for a new setting."
            settings.setdefault(name, own[None]._replace(note=note))
    if not chance_of(result, account.outcome):
        return settings
    return {
        name: each._replace(
            prognosis=result.prognosis(name), control_risk=result.control_risk(name)
        )
        for name, each in settings.items()
    }


def _baseline(risk: str, first: Setting, control: str) -> Field:
    label = f"{risk} with {first.arms[1] if first.arms else control},\xa0%"
    hint = "Optional: your own estimate"
    if first.prognosis or first.control_risk is not None:
        hint = "Blank to use the trials' own"
    rules = {"name": "The risk", "missing": [], "min": 0, "max": 100, "range": "0 to 100"}
    return Field(-1, label, [], "", hint, rules | {"whose": "the"})


def _field(account: ReportSection, place: int, name: str, covariate: Covariate) -> Field:
    words = account.words
    label = ", ".join(filter(None, [words.covariate(name), covariate.unit]))
    if covariate.levels:
        levels = [words.level(name, level) for level in covariate.level_names]
        return Field(place, label, levels, "", "", {})
    limits, starts, hint = covariate.range, [covariate.center], ""
    rules: dict[str, Any] = {
        "name": words.covariate(name),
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
