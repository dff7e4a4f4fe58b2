"""Everything in the report, in order and numbered. The page and the exported files both read it."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from trialweave.report import paper, participants, variables
from trialweave.report.baseline import baseline_parts, randomised
from trialweave.report.disclosures import disclosures
from trialweave.report.estimates import credibility, estimates_table
from trialweave.report.figures import Figure
from trialweave.report.integrity import integrity
from trialweave.report.methods import account_of
from trialweave.report.missing import missing_table, tipping_figure
from trialweave.report.parts import Part, extra
from trialweave.report.report_section import ReportSection
from trialweave.stored_results import StoredResults


class Exhibit(NamedTuple):
    kind: str  # Figure or Table
    number: int
    part: Part
    analysis: str

    @property
    def label(self) -> str:
        return f"{self.kind} {self.number}"


class Contents:
    def __init__(self, results: StoredResults) -> None:
        self.results = results
        self.accounts = {name: account_of(name, results) for name in results.succeeded}
        self.exhibits: list[Exhibit] = []
        self._counts: Counter[str] = Counter()
        keys = {name: _key_figure(account) for name, account in self.accounts.items()}
        self.key_figures = {
            name: self._numbered([part], name)[0] for name, part in keys.items() if part
        }
        self.people = self._numbered(self._people())
        self.analyses = {
            name: self._numbered(_analysis(account, keys[name]), name)
            for name, account in self.accounts.items()
        }
        self.released = self._numbered(disclosures(results.released, results.policies))
        self.variables = self._numbered(
            [*variables.dictionary(results.plan), *variables.mappings(results.harmonised)]
        )
        self.paper = []
        if self.accounts:
            self.paper = self._numbered([paper.analyses_part(self.accounts.values())])
            known = {each.label: each.part for each in self.exhibits}
            self.paper += self._numbered([paper.prisma_part(known)])

    def _numbered(self, parts: Iterable[Part], analysis: str = "") -> list[Exhibit]:
        start = len(self.exhibits)
        for part in parts:
            kind = "Figure" if isinstance(part.content, Figure) else "Table"
            self._counts[kind] += 1
            self.exhibits.append(Exhibit(kind, self._counts[kind], part, analysis))
        return self.exhibits[start:]

    def _people(self) -> Iterator[Part]:
        yield from participants.flows(self.accounts.values())
        # Analyses of the same people share a table: that of the one with most variables.
        fullest = {_population(each): each for each in sorted(self.accounts.values(), key=_detail)}
        for account in self.accounts.values():
            if fullest[_population(account)] is account and account.checks.baseline:
                covariates = list(account.options.rows(account.plan).covariates)
                arms = list(extra(account.result, "arms") or ())
                yield from baseline_parts(
                    account.checks, account.name, account.words, covariates, arms
                )
            if fullest[_population(account)] is account:
                yield from missing_table(account.checks, account.words, account.name)
        yield from integrity(self.results.checks)


def _population(account: ReportSection) -> str:
    options = account.options
    observational = any(group.role == "observational" for group in account.checks.baseline)
    return repr((account.treatment, account.outcome, options.cohort, options.sites, observational))


def _detail(account: ReportSection) -> tuple[int, int]:
    return len(randomised(account.checks).keys()), account.result.n


def _key_figure(account: ReportSection) -> Part | None:
    return account.key_figure() or (account.survival.main_figure() if account.survival else None)


def _analysis(account: ReportSection, key: Part | None) -> Iterator[Part]:
    if account.result.estimates:
        yield Part("Estimates", estimates_table(account))
    curves = account.survival.parts() if account.survival else ()
    own = [*account.forests(), *curves, *account.parts()]
    yield from (part for part in own if not (key and part.title == key.title))
    yield from tipping_figure(account.result, account.words, account.measure)
    yield from credibility(account)
    yield from participants.by_trial(account)
