"""The plan's variables in words: the data dictionary, and how sites mapped their columns to it."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from trialweave.report.formats import counted, listed, significant
from trialweave.report.parts import LONG, Part, extra
from trialweave.report.tables import Table
from trialweave_protocol.harmonisation import Harmonisation
from trialweave_protocol.plan import Plan
from trialweave_protocol.variables import Covariate, Outcome, Range, Selection, Treatment


def selection(values: Selection | None) -> str:
    if isinstance(values, Range):
        limits = {"at least": values.min, "at most": values.max}
        ends = [f"{word} {significant(end, 6)}" for word, end in limits.items() if end is not None]
        return listed(ends)
    return listed([str(value) for value in values], "or") if values else ""


def filters(cohort: Mapping[str, Selection]) -> str:
    return listed([f"{column} is {selection(values)}" for column, values in cohort.items()])


def contrast(treatment: Treatment) -> str:
    labels = treatment.labels or {}
    if treatment.arms:
        return f"the arms {listed([labels.get(name, name) for name in treatment.arms])}"
    treated, control = selection(treatment.treated), selection(treatment.control)
    if labels:
        first, second = labels.get("treated", "treatment"), labels.get("control", "control")
        return f"{first} ({treatment.column} = {treated}) with {second} ({control})"
    return f"{treatment.column} = {treated} (treatment) with {control} (control)"


def outcome_definition(outcome: Outcome) -> str:
    if not outcome.label:
        return _coded(outcome)
    coded = _coded(outcome).removeprefix("The event is that ").removeprefix("The outcome is ")
    return f"The {'event' if outcome.event else 'outcome'} is {outcome.label} ({coded[:-1]})."


def which_way(outcome: Outcome | None) -> str:
    """How the plan's `better` was read."""
    if not (outcome and outcome.better):
        return ""
    ways = {"lower": "Lower", "higher": "Higher"}
    if outcome.event:
        ways = {"lower": "A lower chance of it", "higher": "A higher chance of it"}
    return f"{ways[outcome.better]} counts as better."


def _coded(outcome: Outcome) -> str:
    if outcome.at:
        return f"The outcome is {outcome.column}, at visit {outcome.at}{_clipping(outcome)}."
    if outcome.levels:
        return f"The outcome is {outcome.column}, with {_levels(outcome)}."
    if outcome.exposure:
        counted_in = f"counted in the time at risk, {outcome.exposure}"
        return f"The outcome is {outcome.column}{_clipping(outcome)}, {counted_in}."
    if outcome.event is None:
        return f"The outcome is {outcome.column}{_clipping(outcome)}."
    time = f", and the time is {outcome.column}" if outcome.status else ""
    column = outcome.status or outcome.column
    competing = f" A competing event is that {column} is {selection(outcome.competing)}."
    sentence = f"The event is that {column} is {selection(outcome.event)}{time}."
    return sentence + competing * bool(outcome.competing)


def _levels(outcome: Outcome) -> str:
    return f"the levels {' < '.join(outcome.level_names)}"


def _clipping(outcome: Outcome) -> str:
    ends = [significant(end, 6) for end in outcome.clip or ()]
    return f", clipped at {listed(ends)}" if ends else ""


def dictionary(plan: Plan) -> Iterator[Part]:
    rows = []
    if treatment := plan.treatment:
        arms = treatment.arms or {"treated": treatment.treated, "control": treatment.control}
        coding = _codes(arms | {"not analysed": treatment.ignore})
        if treatment.probability:
            coding += f"; chance of treatment {significant(treatment.probability)}"
        rows.append([treatment.column, "treatment", coding, "", selection(treatment.missing)])
    for outcome in filter(None, [plan.outcome, *(each.outcome for each in plan.analyses.values())]):
        events = {"event": outcome.event, "competing event": outcome.competing}
        coding = _codes(events | {"no event": outcome.no_event})
        if outcome.status:
            coding = f"time, with {outcome.status} for {coding}"
        if outcome.levels:
            coding = _levels(outcome)
        if outcome.exposure:
            coding = f"{_number(outcome)}{_clipping(outcome)}; time at risk: {outcome.exposure}"
        if outcome.visits:
            visits = {visit: (column,) for visit, column in outcome.visits.items()}
            coding = f"{_number(outcome)}{_clipping(outcome)}; by visit, {_codes(visits)}"
        cells = [coding or _number(outcome) + _clipping(outcome), outcome.unit or ""]
        row = [
            _named(outcome.column, outcome),
            f"{outcome.type} outcome",
            *cells,
            selection(outcome.missing),
        ]
        rows += [row] * (row not in rows)
    for name, each in plan.covariates.items():
        cells = [_coding(each), each.unit or "", selection(each.missing)]
        rows.append([_named(name, each), "covariate", *cells])
    rows += [[name, "cohort", selection(values), "", ""] for name, values in plan.cohort.items()]
    if rows:
        table = Table.of(["Variable", "Role", "Coding", "Unit", "Missing codes"], rows)
        yield Part("Data dictionary", table, closed=len(rows) > 2 * LONG)


def _named(column: str, variable: Outcome | Covariate) -> str:
    return f"{column} ({variable.label})" if variable.label else column


def _codes(meanings: Mapping[str, Selection | None]) -> str:
    return "; ".join(f"{word}: {selection(values)}" for word, values in meanings.items() if values)


def _number(variable: Outcome | Covariate) -> str:
    limits = extra(variable, "range")
    return f"number, {selection(limits)}" if limits else "number"


def _coding(covariate: Covariate) -> str:
    if covariate.levels:
        labels = covariate.labels or {}
        first, *others = (f"{n} = {labels[n]}" if n in labels else n for n in covariate.level_names)
        return ", ".join([f"{first} (reference)", *others])
    parts = [_number(covariate)]
    if covariate.center is not None:
        parts.append(f"centred at {significant(covariate.center, 6)}")
    if covariate.scale != 1:
        parts.append(f"effects per {significant(covariate.scale, 6)}")
    return "; ".join(parts)


def mappings(harmonised: Mapping[str, Mapping[str, Harmonisation]]) -> Iterator[Part]:
    sites = defaultdict(list)
    for site, variables in harmonised.items():
        for name, each in variables.items():
            steps = {
                "renamed": each.renamed,
                "derived from other columns": each.derived,
                f"{counted(each.recoded, 'code')} recoded": each.recoded,
                f"{counted(each.missing_codes, 'code')} read as missing": each.missing_codes,
                f"multiplied by {each.multiply:.12g}": each.multiply != 1,
                f"unit confirmed as {each.unit}": each.unit,
            }
            sites[name, "; ".join(step for step, done in steps.items() if done)].append(site)
    if rows := [[*change, ", ".join(names)] for change, names in sites.items()]:
        table = Table(["Variable", "Mapping", "Sites"], rows)
        caption = "A site's own column names and codes do not leave it."
        yield Part("Sites' recodes and unit conversions", table, caption, len(rows) > LONG)
