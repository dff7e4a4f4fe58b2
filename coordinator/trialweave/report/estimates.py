"""An analysis's estimates, and the facts by which to judge its interactions."""

from collections.abc import Iterator

from trialweave.analyses.results import Estimate
from trialweave.report.formats import capitalised, counted, p_value, percent
from trialweave.report.parts import LONG, Part, extra
from trialweave.report.report_section import LEVEL, ReportSection
from trialweave.report.tables import Aside, Blank, Table
from trialweave_protocol.plan.base import Modifier


def estimates_table(account: ReportSection, *, narrow: bool = False) -> Table:
    """A `narrow` one has no interval for a ratio's logarithm."""
    measure = account.measure
    scales = [measure, measure.stored] if measure.ratio else [measure]

    headings = [capitalised(measure.heading), "95% CI"]
    if measure.ratio:
        headings += [capitalised(measure.stored.heading), *["95% CI of the log"] * (not narrow)]
    width = 1 + len(headings)

    def row(name: str, estimate: Estimate, pooled: Estimate) -> list[str]:
        cells = [name]
        for scale in scales:
            decimals = scale.decimals(pooled)
            cells += [scale.point(estimate, decimals), scale.span(estimate, decimals)]
        return [*cells[:width], p_value(estimate.p), _inconsistency(estimate)]

    rows = []
    for key, estimate in account.distinct.items():
        rows.append(row(account.label(key), estimate, estimate))
        if common := extra(estimate, "common"):
            rows.append(row(Aside("common effect"), common, estimate))
    return Table.of(["Estimate", *headings, "p", "I²"], rows)


def _inconsistency(estimate: Estimate) -> str:
    # One trial's I² is zero by construction, which would read as agreement.
    alone = len(extra(estimate, "weights") or ()) == 1
    i2 = None if alone else extra(estimate, "i2")
    return "" if i2 is None else percent(i2)


def planning(prespecified: object) -> str:
    if prespecified is None:
        return Blank("pre-specified?")
    return "pre-specified" if prespecified else "exploratory"


def credibility(account: ReportSection) -> Iterator[Part]:
    """What ICEMAN asks about. The rating is a person's to give."""
    modifiers = account.options.modifiers(account.plan)
    if not modifiers:
        return

    def row(modifier: Modifier) -> list[str]:
        stated = [
            account.words.term(modifier.term),
            planning(modifier.prespecified),
            modifier.expected or "not stated",
        ]
        if (found := account.interaction(modifier.term)) is None:
            return [*stated, "", "", "", "", ""]
        p, estimate, own = found
        sign, worth_rating = estimate.estimate if estimate else 0, p <= 2 * LEVEL
        direction = "increases" if sign > 0 else "decreases" if sign < 0 else "varies"
        return [
            *stated,
            direction if worth_rating else "unclear",
            p_value(p),
            f"{sum(each * sign > 0 for each in own)} of {len(own)}" if len(own) > 1 else "",
            _inconsistency(estimate) if estimate else "",
            Blank("rate") if worth_rating else "",
        ]

    headings = ["Modifier", "Planned as", "Expected", "Observed", "p", "Trials that agree", "I²"]
    variables = len({modifier.variable for modifier in modifiers})
    caption = [f"This analysis examined {counted(variables, 'modifier')}."]
    if any(account.interaction(modifier.term) for modifier in modifiers):
        caption += [
            *account.interaction_facts(),
            "Directions are of treated less control as a number rises, or against a first level.",
            "ICEMAN's rating applies where p is about 0.1 or less, and cannot show that an effect "
            "is the same for all.",
        ]
    else:
        caption.append("It has no test of any one by itself.")
    table = Table.of([*headings, "Credibility"], map(row, modifiers))
    yield Part("Modifiers examined (for ICEMAN)", table, " ".join(caption), len(modifiers) > LONG)
