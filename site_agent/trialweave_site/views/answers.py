"""An answer as its steward reads it: whose it is, what it tells, and all that it holds."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from trialweave_protocol.captions import arm_names
from trialweave_protocol.cohorts import CohortDefinition
from trialweave_protocol.disclosure import briefly, described, listed
from trialweave_protocol.harmonisation import Harmonisation
from trialweave_protocol.messages import Statement
from trialweave_protocol.operations.base import Sum
from trialweave_protocol.operations.standing import BRIEFLY, STANDING, Overview, Standing
from trialweave_protocol.permits import Contract, Permit
from trialweave_site.release.ledger import LedgerTransaction
from trialweave_site.release.ledger_file import Ledger
from trialweave_site.release.review import code_of
from trialweave_site.views.blocks import Block, Grid, Heading, Points, counted
from trialweave_site.views.figures import number, tables_of

ALREADY_TOLD = (
    "A run that has been told of a refusal keeps it, so the analyst must run the plan again in a "
    "new output folder."
)
_MASKED = (
    "This answer is masked: by itself it is random, so there is nothing to read. Only its total "
    "with the other sites' answers means anything."
)


@dataclass(frozen=True)
class Shown:
    code: str
    title: str
    body: Sequence[Block]

    @property
    def blocks(self) -> list[Block]:
        return [Heading(f"{self.code}  {self.title}"), *self.body]


def kept_back(ledger: Ledger) -> tuple[list[Shown], list[Shown]]:
    """The answers that await the steward, and those that the steward has refused."""
    with ledger.transaction() as transaction:
        return shown(transaction.held(), transaction), shown(
            transaction.held("declined"), transaction
        )


def shown(statements: Iterable[Statement], transaction: LedgerTransaction) -> list[Shown]:
    statements = list(statements)
    contracts = {
        digest: transaction.contract(digest) for digest in {s.contract for s in statements}
    }
    return [_shown(each, contracts[each.contract]) for each in statements]


def _shown(statement: Statement, contract: Contract) -> Shown:
    permits = contract.permits_of(statement.trial.site)
    asking = [each for each in permits if each.key == statement.permit]
    body: list[Block]
    if statement.operation == STANDING:
        subject, body = "overview", [f"{BRIEFLY}."]
    elif asking:
        subject = f"answer for {listed(dict.fromkeys(each.analysis for each in asking))}"
        body = [f"{briefly(asking[0].operation)}."]
    else:
        subject, body = "answer", []
    if statement.refusal:
        body = [f"It holds no figures, and says only this: {statement.refusal.meaning}."]
    elif statement.operation == STANDING:
        body += _standing(Standing.model_validate_json(statement.answer), permits)
    else:
        body += _answer(statement.answer, asking[0])
    return Shown(code_of(statement), f"{statement.trial}: {subject}, in “{contract.title}”", body)


def _answer(text: str, permit: Permit) -> Sequence[Block]:
    answer = permit.kind.answer.model_validate_json(text)
    if not isinstance(answer, Sum):
        return tables_of(answer, permit)
    if answer.masked:
        return [_MASKED]
    rows = [(str(place), number(value)) for place, value in enumerate(answer.values, start=1)]
    title = f"{counted(len(rows), 'sum')} over people, with noise"
    return [Grid(title, ("", "Sum"), rows, figures=True, folded=len(rows) > 20)]


def _standing(standing: Standing, permits: list[Permit]) -> Iterator[Block]:
    rows = {permit.rows.digest(): permit.rows for permit in permits}

    def analyses(digests: Iterable[str]) -> str:
        wanted = set(digests)
        return listed(dict.fromkeys(p.analysis for p in permits if p.rows.digest() in wanted))

    # Analyses of the same people have the same figures, which are shown once.
    alike: dict[Grid, list[str]] = defaultdict(list)
    for digest, overview in standing.cohorts.items():
        lines = tuple(_overview(overview, rows[digest]))
        header = "", *arm_names(rows[digest])
        alike[Grid(described(rows[digest]), header, lines, figures=True)].append(digest)
    for grid, digests in alike.items():
        yield replace(grid, title=f"For {analyses(digests)}: {grid.title}")
    yield Points(
        [
            f"The policy is {standing.policy}, and the site has {counted(standing.trials, 'trial')}"
            f". A small one joins only sums of {standing.smallest_pool} trials or more.",
            *(f"Not in {analyses([d])}: {code.meaning}." for d, code in standing.absent.items()),
            *(
                f"{name} is {listed(changes)}."
                for name, each in standing.harmonised.items()
                if (changes := _changes(each))
            ),
        ]
    )


def _overview(overview: Overview, rows: CohortDefinition) -> Iterator[tuple[str, ...]]:
    sizes = "exact" if overview.exact else "with noise"
    totals = "exact, as published" if overview.published else "with noise"
    outcome = rows.outcome.column if rows.outcome else ""
    scored = ", with the lowest level as 0" * bool(rows.outcome and rows.outcome.levels)
    lines: dict[str, Sequence[float]] = {
        f"People ({sizes})": overview.people,
        f"Clusters ({sizes})": overview.clusters,
        "Of them, lacking a covariate (with noise)": overview.incomplete,
        "Others, with no outcome (with noise)": overview.lost,
        f"Events of {outcome} ({totals})": overview.events,
        "Competing events (with noise)": overview.competing,
        "A tenth of all were followed to about": [overview.reach] * rows.arms
        if overview.reach
        else (),
        "Few in an arm were followed to the horizon": [True] * rows.arms * overview.few_followed,
        f"Mean of {outcome}{scored} ({totals})": overview.means,
        "Its standard deviation (with noise)": overview.sds,
        "Mean time at risk (with noise)": overview.exposures,
        "Standard deviation of people's rates (with noise)": overview.rate_sds,
        **{f"Stratum {n} (with noise)": each for n, each in enumerate(overview.strata, start=1)},
    }
    return ((label, *map(number, values)) for label, values in lines.items() if values)


def _changes(change: Harmonisation) -> list[str]:
    facts = {
        "renamed": change.renamed,
        "worked out from other columns": change.derived,
        f"recoded ({counted(change.recoded, 'code')})": change.recoded,
        f"missing for {counted(change.missing_codes, 'code')}": change.missing_codes,
        f"multiplied by {change.multiply:g}": change.multiply != 1,
        f"in {change.unit}": change.unit,
    }
    return [words for words, holds in facts.items() if holds]
