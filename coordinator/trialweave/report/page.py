"""The report: one HTML file that needs no other."""

import base64
import hashlib
from functools import cache
from importlib.resources import files

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from trialweave.report import formats, notes, paper, variables
from trialweave.report.contents import Contents
from trialweave.report.figures.sheet import house_style
from trialweave.report.plates import Plates
from trialweave.report.profiles import Form
from trialweave.report.tables import Aside, Blank, Table, unwieldy
from trialweave.stored_results import StoredResults
from trialweave_protocol.text import printable


def render(results: StoredResults) -> str:
    with house_style():
        return render_plates(Plates(Contents(results)))


def render_plates(plates: Plates) -> str:
    """Call it within `house_style`."""
    contents = plates.contents
    forms = {name: Form.of(account) for name, account in contents.accounts.items()}
    script = _asset("calculator.js") if any(forms.values()) else ""
    return (
        _environment()
        .get_template("page.html")
        .render(
            contents=contents,
            results=contents.results,
            forms=forms,
            plates=plates.by_label,
            style=Markup(_asset("style.css")),
            script=Markup(script),
            script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        )
    )


def _asset(name: str) -> str:
    return (files("trialweave.report") / "templates" / name).read_text(encoding="utf-8")


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("trialweave.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_without_controls,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    environment.globals.update(formats=formats, notes=notes, paper=paper, variables=variables)
    environment.tests.update(
        table=lambda content: isinstance(content, Table),
        blank=lambda cell: isinstance(cell, Blank),
        unwieldy=unwieldy,
        aside=lambda cell: isinstance(cell, Aside),
    )
    return environment


def _without_controls(value: object) -> object:
    """Escaping leaves direction overrides in, and one in a label would reverse its row."""
    return printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value
