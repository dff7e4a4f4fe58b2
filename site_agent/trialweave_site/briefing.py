"""What a steward reads before approving a plan."""

import math
from collections.abc import Iterator

from trialweave_protocol.disclosure import disclosures
from trialweave_site.forecast import forecast
from trialweave_site.release.approval import DETAIL, over_budget, reservation
from trialweave_site.release.exposure import exposures, near_twins
from trialweave_site.release.ledger import Book
from trialweave_site.release.overview import is_published
from trialweave_site.release.study import Study


def briefing(study: Study) -> list[str]:
    with study.site.ledger.transaction() as book:
        cost, problem = list(costs(study, book)), over_budget(study.site, study.contract, book)
        detailed = any(each.detailed for each in exposures(study, book))
    invitation = DETAIL if detailed else "If you agree, run: trialweave-site approve PLAN"
    return [
        study.contract.title,
        f"Approval code: {study.digest}",
        f"Policy: {study.policy.name}. No person's row leaves, and every figure but a whole arm's "
        f"size carries noise. A trial with fewer than {study.policy.smallest_arm} people in an arm "
        "gives only its sizes, and a share of masked sums.",
        "",
        "WHAT WOULD LEAVE",
        *disclosures(study.contract, study.site.name),
        "",
        "ON YOUR DATA (these counts stay here)",
        *map(str, forecast(study)),
        "",
        "WHAT IT COSTS",
        *cost,
        "",
        problem or invitation,
        "Nothing was released.",
    ]


def costs(study: Study, book: Book) -> Iterator[str]:
    site = study.site
    calls, mu_squared = reservation(site, study.contract, book)
    answers = book.budget_taken({study.digest: calls})
    yield f"Budget: it needs {calls} answers, which makes {answers} of {site.budget}."
    mu = book.mu_taken(reserving={study.digest: mu_squared})
    yield (
        f"Privacy budget: it needs μ = {math.sqrt(mu_squared):.2f}, which makes {mu:.2f} of "
        f"{site.privacy_budget:g}. So far {max(book.mu_spent().values(), default=0):.2f} is spent."
    )
    public = (rows for rows in study.rows.values() if is_published(rows, site.published))
    yield from dict.fromkeys(
        f"The published totals of {rows.outcome.column} by {rows.treatment.column} leave exactly."
        for rows in public
        if rows.outcome and rows.treatment
    )
    yield from map(str, exposures(study, book))
    if twins := list(near_twins(study, book)):
        yield "Answers about nearly the same people are further looks at them:"
        yield from (f"  - {each}" for each in twins)
