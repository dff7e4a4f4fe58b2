"""Who is in each analysis and each sum. Both sides work it out from the signed standings."""

import hashlib
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from functools import wraps
from typing import Any, TypeVar, cast

from trialweave_protocol.cohorts import CohortDefinition
from trialweave_protocol.envelopes import read
from trialweave_protocol.errors import Code
from trialweave_protocol.messages import Statement
from trialweave_protocol.operations.standing import Overview, Standing, evident
from trialweave_protocol.permits import Contract, Permit, Sites
from trialweave_protocol.policies import Policy, tightest

# At most one member colludes, so one of two is honest, and without its share there is no total.
WITNESSES = 2
_CLEAR = 3  # standard deviations of the noise, under which a total of counts may be nobody

Found = TypeVar("Found")
About = TypeVar("About", bound=Hashable)


def members_digest(contract: Contract, analysis: str, members: Collection[str]) -> str:
    """Of those members that an analysis names."""
    named = contract.terms[analysis], contract.sites_in(analysis, members)
    return hashlib.sha256(repr(named).encode()).hexdigest()[:32]


def not_collected(names: Sequence[str]) -> str:
    return f"{' and '.join(names)} {'is' if len(names) == 1 else 'are'} not collected there"


def by_name(standings: Sequence[Statement]) -> dict[str, Statement]:
    """A trial goes by its label, or by its site's name where it has none."""
    ordered = sorted(standings, key=lambda each: (each.trial.site, each.trial.label))
    uses = Counter(each.trial.label or each.trial.site for each in ordered)
    return {
        (each.trial.label if uses[each.trial.label] == 1 else str(each.trial)): each
        for each in ordered
    }


def remembered(find: Callable[["Roster", About], Found]) -> Callable[["Roster", About], Found]:
    """For what goes through all the trials, and is asked again and again. Callers share it."""

    @wraps(find)
    def recall(roster: "Roster", about: About) -> Found:
        key = (
            find,
            (about.key, about.sites, about.small_trials) if isinstance(about, Permit) else about,
        )
        if key not in roster.memory:
            roster.memory[key] = find(roster, about)
        return cast(Found, roster.memory[key])

    return recall


class Roster:
    def __init__(self, contract: Contract, statements: Sequence[Statement]) -> None:
        self.contract, self.signed = contract, by_name(statements)
        self.trials = {name: each.trial for name, each in self.signed.items()}
        self.names = {trial: name for name, trial in self.trials.items()}
        self.standings = {
            name: read(Standing, each.answer) for name, each in self.signed.items() if each.answer
        }
        self.at_site: dict[str, list[str]] = defaultdict(list)  # its trials' names
        for name, trial in self.trials.items():
            self.at_site[trial.site].append(name)
        self.memory: dict[Hashable, Any] = {}

    @remembered
    def members(self, analysis: str) -> str:
        return members_digest(self.contract, analysis, self.sites_of(self.trials))

    @remembered
    def _at(self, sites: Sites) -> dict[str, Standing]:
        return {
            name: standing
            for name, standing in self.standings.items()
            if sites.includes(self.trials[name].site)
        }

    def overviews(self, rows: CohortDefinition, sites: Sites) -> dict[str, Overview]:
        """Of the trials at these sites that have such rows."""
        digest = rows.digest()
        return {
            name: standing.cohorts[digest]
            for name, standing in self._at(sites).items()
            if digest in standing.cohorts
        }

    def absent(self, rows: CohortDefinition, sites: Sites) -> dict[str, str]:
        """Why the other trials at these sites have none."""
        reasons, digest = {}, rows.digest()
        for name, statement in self.signed.items():
            code = statement.refusal or self.standings[name].absent.get(digest)
            if code not in (None, Code.NOT_A_TRIAL) and sites.includes(statement.trial.site):
                reasons[name] = Code(code or "").meaning
                if code == Code.NOT_COLLECTED and (names := self.uncollected(rows, name)):
                    reasons[name] = not_collected(names)
        return reasons

    def uncollected(self, rows: CohortDefinition, trial: str) -> list[str]:
        """Only the plan's own names, whatever a site says."""
        standing = self.standings.get(trial)
        said = standing.uncollected.get(rows.digest(), ()) if standing else ()
        absent = standing and rows.digest() not in standing.cohorts
        spared = {*rows.covariates, *rows.visits.values()}
        return [n for n in said if n in spared or (absent and n in rows.columns)]

    @remembered
    def answering(self, permit: Permit) -> Mapping[str, Overview]:
        """The trials whose people a permit's answers are about."""
        present = self.overviews(permit.rows, permit.sites)

        def joins(name: str) -> bool:
            # Two is the least that a site can ask for, and asks nothing: the noise is in any sum.
            wanted = self.standings[name].smallest_pool
            return permit.masked and permit.small_trials and (wanted == 2 or wanted <= len(present))

        def answers(name: str, overview: Overview) -> bool:
            guarded = self.standings[name].policy != "open"
            return overview.may_answer(permit.kind.one_arm_answers, guarded) or joins(name)

        return {name: each for name, each in present.items() if answers(name, each)}

    @remembered
    def people_in(self, permit: Permit) -> int:
        return self.people(permit.rows, self.answering(permit))

    @remembered
    def without_largest_site(self, permit: Permit) -> int:
        """The people in a sum that its largest member cannot take out."""
        people = Counter[str]()
        for name, overview in self.answering(permit).items():
            people[self.trials[name].site] += sum(overview.analysed())
        return people.total() - (max(people.values()) if len(people) > 1 else 0)

    @remembered
    def holders(self, permit: Permit) -> Sequence[str]:
        """The sites that add noise and masks to a sum, whether or not they have rows for it."""
        return self.sites_of(self._at(permit.sites))

    def witnesses(self, permit: Permit) -> Sequence[str]:
        """Those that check a fixed sum's request. Where all are `open`, nothing is at stake."""
        return self.holders(permit)[: WITNESSES * self.policy(permit).guarded]

    @remembered
    def policy(self, permit: Permit) -> Policy:
        """A masked sum has the noise that its most careful member demands."""
        names = {standing.policy for standing in self._at(permit.sites).values()}
        return tightest(self.contract.policy, *names)

    def people(self, rows: CohortDefinition, trials: Iterable[str]) -> int:
        """How many are analysed in these trials together."""
        standings, digest = [self.standings[name] for name in trials], rows.digest()
        cohorts = [each.cohorts[digest] for each in standings]
        guarded = any(each.policy != "open" for each in standings)
        gone = evident((count for each in cohorts for count in each.incomplete), guarded)
        return max(sum(sum(each.people) for each in cohorts) - gone, 0)

    def stood_in_for(self, rows: CohortDefinition, trials: Iterable[str]) -> int:
        """How many more lack the outcome, and are given a pseudo-outcome."""
        standings = [self.standings[name] for name in trials]
        guarded = any(each.policy != "open" for each in standings)
        counts = (n for s in standings for n in s.cohorts[rows.digest()].stood_in_for(guarded))
        return max(evident(counts, guarded), 0)

    def noise(self, trials: Iterable[str]) -> float:
        """The standard deviation of a total of these trials' counts."""
        return math.sqrt(sum(self.standings[name].policy != "open" for name in trials))

    def stand_out(self, counts: Mapping[str, Sequence[int]]) -> bool:
        """Whether counts by trial and arm are in all too many to be mere noise."""
        arms = max(map(len, counts.values()), default=0)
        return sum(map(sum, counts.values())) > _CLEAR * self.noise(counts) * math.sqrt(arms)

    def dropouts(self, rows: CohortDefinition, trials: Iterable[str]) -> dict[str, list[int]]:
        """By trial and arm, who lack the chosen visit and are in the mixed model all the same."""
        own = {name: self.standings[name].cohorts[rows.digest()] for name in trials}
        unmodelled = self.stand_out({name: each.unmodelled for name, each in own.items()})
        counts = {
            name: [n - m * unmodelled for n, m in zip(each.lost, each.unmodelled, strict=False)]
            for name, each in own.items()
        }
        kept = self.stand_out(counts)
        return {name: each if kept and each else [0] * rows.arms for name, each in counts.items()}

    def everyone(self, rows: CohortDefinition, trials: Collection[str]) -> int:
        return self.people(rows, trials) + self.stood_in_for(rows, trials)

    @remembered
    def epoch(self, analysis: str) -> str:
        """Commits to an analysis's trials and each one's data. With it, all noise is drawn afresh.

        Otherwise two totals would differ by one member's change, with almost no noise.
        """
        permits = self.contract.permits_in(analysis)
        read_ = {(each.rows.digest(), each.sites, each.small_trials) for each in permits}
        states = {
            (str(self.trials[name]), standing.policy, standing.smallest_pool, small)
            + ((each.version,) if each else ())
            for rows, sites, small in read_
            for name, standing in self._at(sites).items()
            for each in [standing.cohorts.get(rows)]
        }
        return hashlib.sha256(repr(sorted(states)).encode()).hexdigest()[:32]

    def sites_of(self, trials: Iterable[str]) -> list[str]:
        return sorted({self.trials[name].site for name in trials})
