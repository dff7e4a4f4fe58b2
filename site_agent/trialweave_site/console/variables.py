"""The screen on which a steward maps one column, and its codes, to a plan's variable."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

from starlette.responses import Response

from trialweave_protocol.errors import InputError
from trialweave_protocol.permits import Permit
from trialweave_protocol.variables import Covariate, Outcome, Range, Selection
from trialweave_site.cohort.mapping import read_mapped
from trialweave_site.console.data import columns_of, summary
from trialweave_site.console.desk import Desk, Form
from trialweave_site.console.editing import Edit, as_number, as_written
from trialweave_site.settings import Settings, Variable
from trialweave_site.views.blocks import Grid

_MOST_CODES = 40  # that are listed unasked
_SPARE_ROWS = 2


def needs(permits: Iterable[Permit]) -> dict[str, str]:
    """Each variable that a plan reads, with the codes or the unit that it expects."""
    expected: dict[str, dict[str, None]] = defaultdict(dict)

    def add(name: str, *selections: Selection | None) -> None:
        for each in filter(None, selections):
            codes = ["a number"] if isinstance(each, Range) else map(str, each)
            expected[name] |= dict.fromkeys(codes)

    for rows in (permit.rows for permit in permits):
        expected |= {name: expected[name] for name in rows.columns}
        if rows.treatment:
            add(rows.treatment.column, *rows.treatment.codes, rows.treatment.ignore)
        if outcome := rows.outcome:
            add(outcome.status or outcome.column, outcome.no_event, outcome.event)
            add(outcome.column, *outcome.levels)
        for name, covariate in rows.covariates.items():
            add(name, *covariate.levels)
        for name, allowed in rows.cohort.items():
            add(name, allowed)
        measured: dict[str, Covariate | Outcome] = rows.numbers
        measured |= dict.fromkeys(rows.visits.values(), outcome) if outcome else {}
        measured |= {outcome.exposure: outcome} if outcome and outcome.exposure else {}
        for name, variable in measured.items():
            expected[name] = {"a number" + f", in {variable.unit}" * bool(variable.unit): None}
        if outcome and rows.kind.is_whole and not outcome.levels:
            expected[outcome.column] = {"a whole number, 0 or more": None}
    return {name: ", ".join(words) or "any values" for name, words in expected.items()}


def editor(desk: Desk, form: Form) -> Response:
    settings, old = desk.settings, form["variable"]
    posted, contract = bool(form["csrf"]), desk.plans.get(form["plan"])
    name = form["name"] if posted else old
    fields = (
        _typed(form, settings) if posted else as_written(settings.variables.get(old, Variable()))
    )
    columns = columns_of(desk.folder, settings)
    known = {each.casefold(): each for each in columns}
    column = fields.get("column") or known.get(name.casefold(), "")
    counts, preview = Counter[str](), None
    try:
        if column:
            candidate = _edited(desk, "", "mapped", fields | {"column": column}).settings()
            counts, preview = _preview(desk, candidate, name)
    except InputError as error:
        desk.complain(error)
    recode, missing = fields.get("recode", {}), [str(each) for each in fields.get("missing", [])]
    codes = [
        *dict.fromkeys([*sorted(filter(None, counts)), *recode, *missing]),
        *[""] * _SPARE_ROWS,
    ]
    return desk.page(
        "variable",
        old=old,
        name=name,
        plan=form["plan"],
        expected=needs(contract.permits_of(settings.name)).get(name) if contract else None,
        fields=fields,
        column=column,
        columns=columns,
        joins=settings.data.join is not None,
        codes=[
            (code, counts[code] if code else 0, recode.get(code, ""), code in missing)
            for code in codes
        ],
        preview=preview,
    )


def _preview(desk: Desk, candidate: Settings, name: str) -> tuple[Counter[str], Grid]:
    """By the very code that prepares the rows for a plan."""
    variable = candidate.variables["mapped"]
    plain = Variable(column=variable.column, joined=variable.joined, visit=variable.visit)
    both = {"own": plain, "mapped": variable}
    table = read_mapped(desk.folder, candidate.model_copy(update={"variables": both}))[0].holding(
        "own"
    )
    own, mapped = table.labels("own").tolist(), table.labels("mapped").tolist()
    counts, header = Counter(own), (f"Your {variable.column}", f"The plan's {name}")
    if len(counts) > _MOST_CODES or variable.multiply != 1:
        row = summary(table, "own"), summary(table, "mapped", variable.multiply)
        return Counter() if len(counts) > _MOST_CODES else counts, Grid("", header, [row])
    pairs = sorted(Counter(zip(own, mapped, strict=True)).items())
    rows = [(before or "(blank)", after or "(missing)", f"{n:,}") for (before, after), n in pairs]
    return counts, Grid("", (*header, "People"), rows)


def _typed(form: Form, settings: Settings) -> dict[str, Any]:
    """The form's fields, on top of those that only site.toml can set."""
    codes, gone = [each.strip() for each in form.all("code")], form.all("missing")
    pairs = zip(codes, (each.strip() for each in form.all("becomes")), strict=False)
    factor = as_number(form["multiply"] or "1")
    fields = as_written(settings.variables.get(form["variable"], Variable())) | {
        "column": form["column"] if form["column"] != form["name"] else "",
        "since": form["since"],
        "unit": form["unit"],
        "multiply": "" if factor == 1 else factor,
        "joined": {"true": True, "false": False}.get(form["joined"], ""),
        "recode": {code: new for code, new in pairs if code and new},
        "missing": [code for place, code in enumerate(codes) if code and str(place) in gone],
    }
    return {key: value for key, value in fields.items() if value not in ("", {}, [])}


def _edited(desk: Desk, old: str, name: str, fields: dict[str, Any]) -> Edit:
    edit = Edit(desk.folder)
    edit.put("variables", {old: None, name: fields})
    return edit


def save(desk: Desk, form: Form) -> Response:
    if form["do"] != "save":
        return editor(desk, form)
    settings, old, name = desk.settings, form["variable"], form["name"]
    if not (name and form["column"]):
        raise InputError("Give the variable a name, and choose its column.")
    if name != old and name in settings.variables:
        raise InputError(f"There is a variable {name!r} already. Change that one, or withdraw it.")
    edit = _edited(desk, old, name, _typed(form, settings))
    candidate = edit.settings()
    only = {name: candidate.variables[name]}
    read_mapped(desk.folder, candidate.model_copy(update={"variables": only}))
    edit.save()
    if form["plan"] in desk.plans:
        return desk.go("plan", f"Saved {name}.", plan=form["plan"])
    return desk.go("data", f"Saved {name}.")
