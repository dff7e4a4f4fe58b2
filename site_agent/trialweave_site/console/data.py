"""The screen on which a steward says where the rows are, and which columns plans may use."""

from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
from starlette.responses import Response

from trialweave_protocol.errors import InputError
from trialweave_protocol.variables import Range
from trialweave_site.cohort.mapping import read_mapped
from trialweave_site.console.desk import Desk, Form
from trialweave_site.console.editing import Edit, as_written
from trialweave_site.settings import Data, Settings, Source
from trialweave_site.views.blocks import counted
from trialweave_site.views.figures import number
from trialweave_tables import Table, read_table

_FEW = 8  # values, which are then listed
# Every setting that is a piece of text gets a field, so a new one needs nothing here.
TEXTS = {
    name: field.description
    for name, field in Data.model_fields.items()
    if field.annotation in (str, str | None)
}


def overview(desk: Desk, form: Form) -> Response:
    settings, columns, summaries, size = desk.settings, [], {}, ""
    try:
        columns = columns_of(desk.folder, settings)
        people, _ = read_mapped(desk.folder, settings)
        size = f"{len(people.table):,} people in {counted(len(people.trials), 'trial')}"
        for name, variable in settings.variables.items():
            summaries[name] = summary(people.holding(name), name, variable.multiply)
    except InputError as error:
        desk.complain(error)
    used = {variable.column or name for name, variable in settings.variables.items()}
    return desk.page(
        "data",
        settings=settings,
        size=size,
        summaries=summaries,
        columns=columns,
        unused=[each for each in columns if each not in used and each not in settings.variables],
        texts=TEXTS,
        filters=[_filters(source) for source in (settings.data, settings.data.join)],
    )


def columns_of(folder: Path, settings: Settings) -> list[str]:
    data, columns = settings.data, list[str]()
    expected = [each.column or name for name, each in settings.variables.items()]
    for source in filter(None, (data, data.join)):
        path, encoding = folder / source.file, source.encoding or data.encoding
        columns += read_table(path, expected, sheet=source.sheet, encoding=encoding).columns
    return list(dict.fromkeys(filter(None, columns)))


def summary(table: Table, name: str, factor: float = 1.0) -> str:
    counts = Counter(table.labels(name).tolist())
    blank = counts.pop("", 0)
    missing = f"; {blank:,} missing" * bool(blank)
    if not counts:
        return "missing for everyone"
    if len(counts) <= _FEW and factor == 1:
        return ", ".join(f"{code} ({n:,})" for code, n in sorted(counts.items())) + missing
    try:
        low, middle, high = np.nanquantile(table.numbers(name) * factor, [0, 0.5, 1])
    except InputError:
        return f"{len(counts):,} different values, not all of them numbers{missing}"
    return f"{number(low)} to {number(high)}, median {number(middle)}{missing}"


def _filters(source: Source | None) -> dict[str, str]:
    def bound(value: float | None) -> str:
        return "any" if value is None else f"{value:g}"

    return {
        column: f"from {bound(allowed.min)} to {bound(allowed.max)}"
        if isinstance(allowed, Range)
        else " or ".join(map(str, allowed))
        for column, allowed in (source.keep if source else {}).items()
    }


def save_source(desk: Desk, form: Form) -> Response:
    data, edit = desk.settings.data, Edit(desk.folder)
    join = None
    if form["join-file"]:
        join = as_written(data.join) if data.join else {}
        join |= {"file": form["join-file"], "sheet": form["join-sheet"]}
        join["keep"] = _kept(data.join, form, "join-")
        join = {key: value for key, value in join.items() if value}
    texts = {name: form[name] or None for name in TEXTS}
    edit.put("data", {**texts, "keep": _kept(data, form, "") or None, "join": join})
    columns_of(desk.folder, edit.settings())
    edit.save()
    return desk.go("data", "Saved.")


def _kept(source: Source | None, form: Form, prefix: str) -> dict[str, Any]:
    earlier = as_written(source).get("keep", {}) if source else {}
    kept = {column: each for column, each in earlier.items() if column in form.all(f"{prefix}keep")}
    column, values = form[f"{prefix}filter"], form[f"{prefix}values"]
    if bool(column) != bool(values):
        raise InputError("A filter needs both a column and the values to keep.")
    return kept | ({column: [each.strip() for each in values.split(";")]} if column else {})


def offer(desk: Desk, form: Form) -> Response:
    current, edit = desk.settings.variables, Edit(desk.folder)
    # By what the steward saw, so that a page left open cannot withdraw a later variable.
    withdrawn = set(form.all("shown")) - set(form.all("offered"))
    edit.put("variables", dict.fromkeys(withdrawn))
    edit.put("variables", {name: {} for name in form.all("offered") if name not in current})
    edit.save()
    return desk.go("data", f"Plans may use {counted(len(edit.settings().variables), 'variable')}.")
