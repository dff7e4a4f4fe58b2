"""The report: one HTML file that needs no other."""

from functools import cache
from typing import TYPE_CHECKING

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from trialweave.report import formats, notes, tables
from trialweave.report.forest import forests
from trialweave.report.methods import account_of
from trialweave_protocol.text import printable

if TYPE_CHECKING:
    from trialweave.results import Results


def render(results: "Results") -> str:
    accounts = {
        name: account_of(name, result, results.plan) for name, result in results.succeeded.items()
    }
    return _environment().get_template("page.html").render(results=results, accounts=accounts)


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
    environment.globals.update(formats=formats, notes=notes, tables=tables, forests=forests)
    return environment


def _without_controls(value: object) -> object:
    """Escaping leaves direction overrides in, and one in a label would reverse its row."""
    return printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value
