"""A repeated outcome: the effect over time."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from trialweave.report.figures.visits import VisitPlot
from trialweave.report.formats import capitalised
from trialweave.report.parts import Part
from trialweave_protocol.layout import visit_key

if TYPE_CHECKING:
    from trialweave.report.report_section import ReportSection


def over_time(section: "ReportSection") -> Iterator[Part]:
    estimates, rows = section.result.estimates, section.options.rows(section.plan)
    found = {visit: estimates.get(visit_key(visit)) for visit in rows.visits}
    if rows.outcome and rows.outcome.at and sum(map(bool, found.values())) > 1:
        caption = (
            f"{section.words.treated} minus {section.words.control} at each visit, pooled over the "
            "trials. Each interval is for its own visit. The filled point is the overall effect."
        )
        plot = VisitPlot(found, rows.outcome.at, section.measure)
        yield Part("The effect over time", plot, capitalised(caption))
