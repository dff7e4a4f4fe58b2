"""A repeated outcome: the effect over time, and the mixed model in words."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from trialweave.report.figures.visits import VisitPlot
from trialweave.report.formats import listed
from trialweave.report.parts import Part
from trialweave_protocol.layout import visit_key
from trialweave_protocol.variables import CohortDefinition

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
        yield Part("The effect over time", plot, caption[0].upper() + caption[1:])


def methods(rows: CohortDefinition) -> list[str]:
    if not (rows.outcome and rows.outcome.at):
        return []
    if not rows.visits:
        return [f"Only people with the outcome at visit {rows.outcome.at} were analysed."]
    sentences = [
        f"Each trial fitted a mixed model for repeated measures to the visits "
        f"{listed(list(rows.visits))}, with every term free at each visit and an unstructured "
        f"covariance, by restricted maximum likelihood. Effects are at {rows.outcome.at}."
    ]
    if rows.missing_outcomes == "jump-to-reference":
        sentences.append(
            "After a person's last visit, outcomes were imputed by their conditional means under "
            "jump to reference, and all who were randomised were then analysed by least squares."
        )
    if rows.model.jackknife:
        sentences.append("Each trial's standard errors came from the jackknife.")
    return sentences


def assumptions(rows: CohortDefinition) -> list[str]:
    if not rows.visits:
        return []
    if rows.missing_outcomes == "jump-to-reference":
        return ["Whoever drops out loses all of the treatment's effect from the next visit on."]
    return ["Missing a visit depends only on the arm, the model's covariates and the visits seen."]
