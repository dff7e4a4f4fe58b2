"""Results made by hand, and a reader for the page."""

from dataclasses import dataclass, field
from html.parser import HTMLParser
from unittest.mock import patch

import simulated
from trialweave.analyses.meta.pooling import pool_estimates
from trialweave.analyses.meta.two_stage import Result
from trialweave.analyses.results import Estimate, TrialResult
from trialweave.report.contents import Contents
from trialweave.report.page import render
from trialweave.report.tables import Table
from trialweave.results import Results
from trialweave_protocol.plan import Plan

LABELS = (
    '</script></text><b onclick="alert(1)">{{ 7 * 7 }}&amp;',
    "=1+2*cmd()",
    '#panic("x") $y$',
    "unbroken_" * 12,
    "Москва Αθήνα القاهرة",
)
AGREEING = {"a": (0.5, 0.1), "b": (0.55, 0.2), "c": (0.45, 0.2), "d": (0.5, 0.15)}


def meta_analysis(effects=AGREEING, keys=("overall",), **fields):
    """`effects` has each trial's estimate and standard error, which serve for every key."""
    own = {name: Estimate.of(estimate, se**2) for name, (estimate, se) in effects.items()}
    defaults = {
        "method": "two-stage",
        "measure": "log-odds-ratio",
        "n": 100 * len(own),
        "sites_used": list(own),
        "sites_left_out": {},
        "warnings": [],
        "estimates": dict.fromkeys(keys, pool_estimates(own, "reml", "hksj")),
        "trials": {
            name: TrialResult(n=100, estimates=dict.fromkeys(keys, estimate))
            for name, estimate in own.items()
        },
    }
    fields = defaults | fields
    return Result(
        **fields | {"trials": {name: dict(own) for name, own in fields["trials"].items()}}
    )


def results_of(result, name="only", title="Synthetic", policies=None, options=None, **fields):
    options = {"method": "cate" if result.method == "cate" else "two-stage"} | (options or {})
    plan = Plan.model_validate(simulated.plan(title=title, **{name: options}))
    return Results(plan, "ab" * 32, 1, policies or {"a": "standard"}, {name: result}, **fields)


def parts_of(results, title):
    return [each.part for each in Contents(results).exhibits if title in each.part.title]


def rows_of(results, title):
    """The text of each row of the first table or figure that has these words in its title."""
    content = parts_of(results, title)[0].content
    table = content if isinstance(content, Table) else content.table()
    return [" ".join(filter(None, row)) for row in table.rows]


@dataclass
class Element:
    tag: str
    attributes: dict
    children: list = field(default_factory=list)

    def all(self, selector="*"):
        """The descendants that have this tag, or with a leading dot this class."""
        found = []
        for child in self.children:
            if isinstance(child, Element):
                classes = [f".{name}" for name in child.attributes.get("class", "").split()]
                found += [child] * (selector in ["*", child.tag, *classes]) + child.all(selector)
        return found

    @property
    def text(self):
        parts = (child if isinstance(child, str) else child.text for child in self.children)
        return " ".join(" ".join(parts).split())


class _Reader(HTMLParser):
    def __init__(self):
        super().__init__()
        self.open = [Element("document", {})]

    def handle_starttag(self, tag, attributes):
        element = Element(tag, dict(attributes))
        self.open[-1].children.append(element)
        if tag not in ("meta", "input"):
            self.open.append(element)

    def handle_endtag(self, tag):
        assert self.open.pop().tag == tag

    def handle_data(self, data):
        self.open[-1].children.append(data)


def parsed(markup):
    reader = _Reader()
    reader.feed(markup)
    [document] = reader.open
    return document


def without_figures(results):
    """The page, in a fraction of the time."""
    with patch("trialweave.report.plates.FigurePlate.inline", lambda _: ""):
        return render(results)


def page_of(results):
    return parsed(render(results))
