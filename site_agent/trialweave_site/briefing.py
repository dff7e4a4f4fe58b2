"""What a steward reads before approving a plan."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import NormalDist

from trialweave_protocol.disclosure import answers, briefly, listed, readings
from trialweave_protocol.operations.standing import STANDING
from trialweave_protocol.permits import Permit
from trialweave_site.forecast import forecast
from trialweave_site.release.approval import granted, obstacle, reservation
from trialweave_site.release.exposure import exposures, near_twins
from trialweave_site.release.ledger import LedgerTransaction
from trialweave_site.release.overview import is_published
from trialweave_site.release.study import Study
from trialweave_site.views.blocks import Block, Grid, Heading, Points

_ROUTES = {
    (False, True): "Your own figures, to the coordinator and the plan's other sites:",
    (False, False): "Your own figures, to the coordinator alone:",
    (True, True): "Masked, so that only the total over all the sites can be read:",
}


@dataclass(frozen=True)
class Briefing:
    blocks: list[Block]
    obstacle: str | None  # why it cannot be approved
    detailed: bool  # whether the steward must agree to more than one figure per 5 people


def briefing(study: Study) -> Briefing:
    with study.site.ledger.transaction() as transaction:
        cost, problem = list(costs(study, transaction)), obstacle(study, transaction)
        settled = granted(study, transaction)
        detailed = any(each.detailed for each in exposures(study, transaction))
    blocks: list[Block] = [f"Approval code: {study.digest}"]
    if not study.permits:
        blocks.append("This plan asks nothing of your site.")
        return Briefing(blocks, problem, detailed)
    new = [permit for permit in study.permits if permit.analysis not in settled]
    if settled:
        blocks.append(
            f"You have approved {listed(settled)} already, on these data. "
            + ("Only what is new is described here." if new else "Nothing in this plan is new.")
        )
    # With nothing new, the steward has come to read again what was approved.
    permits = new or study.permits
    blocks += [
        Heading("What it reads"),
        Points(list(readings(permits))),
        Heading("What would leave"),
        "No person's row leaves. Every figure but a whole arm's size carries random noise, under "
        f"the {study.policy.name} policy.",
        *_what_leaves(permits),
        Heading("On your data (these counts stay here)"),
        *_on_own_data(study, {permit.analysis for permit in permits}),
        Heading("What it costs"),
        Points(cost),
    ]
    return Briefing(blocks, problem, detailed)


def _what_leaves(permits: list[Permit]) -> Iterator[Block]:
    """A line for each kind of answer, by who can read it."""
    kinds: dict[tuple[bool, bool], dict[str, None]] = {route: {} for route in _ROUTES}
    kinds[False, True][briefly(STANDING)] = None
    for permit in permits:
        shared = permit.masked or permit.recipients.only != ()
        kinds[permit.masked, shared][briefly(permit.operation)] = None
    for route, lines in kinds.items():
        if lines:
            yield from (_ROUTES[route], Points(list(lines)))
    yield Points(list(answers(permits)), fold="Each of these in detail, and how often it is asked")


def _on_own_data(study: Study, analyses: set[str]) -> Iterator[Block]:
    """Analyses that fare alike at a trial share a row, and each note is given once."""
    rows: dict[tuple[str, ...], list[str]] = defaultdict(list)
    notes: dict[str, dict[str, None]] = defaultdict(dict)
    for each in (each for each in forecast(study) if each.analysis in analyses):
        rows[str(each.trial), f"{each.people:,} people", each.verdict].append(each.analysis)
        for note in each.notes:
            notes[note][str(each.trial)] = None
    table = [(trial, ", ".join(names), *rest) for (trial, *rest), names in rows.items()]
    yield Grid("", ("Trial", "Analyses", "Size", "Its part"), table)
    several = len(study.trials) > 1
    yield Points([f"{listed(trials)}: " * several + note for note, trials in notes.items()])


def costs(study: Study, transaction: LedgerTransaction) -> Iterator[str]:
    site = study.site
    calls, mu_squared = reservation(site, study.contract, transaction)
    taken = transaction.budget_taken({study.digest: calls})
    yield f"Budget: it needs {calls} answers, which makes {taken} of {site.budget}."
    own, mu = math.sqrt(mu_squared), transaction.mu_taken(reserving={study.digest: mu_squared})
    if own:
        found = NormalDist().cdf(own + NormalDist().inv_cdf(0.05))
        yield (
            f"Privacy budget: it needs μ = {own:.2f}, which makes {mu:.2f} of "
            f"{site.privacy_budget:g}. From the sums that the coordinator chooses, a test that "
            f"wrongly picks 5% of outsiders finds at most {found:.0%} of your participants."
        )
    else:
        yield "Privacy budget: it needs none, since it adds no sum that the coordinator chooses."
    public = (rows for rows in study.rows.values() if is_published(rows, site.published))
    yield from dict.fromkeys(
        f"The published totals of {rows.outcome.column} by {rows.treatment.column} leave exactly."
        for rows in public
        if rows.outcome and rows.treatment
    )
    yield from map(str, exposures(study, transaction))
    if twins := list(near_twins(study, transaction)):
        yield from (*twins, "Answers about nearly the same people are further looks at them.")
