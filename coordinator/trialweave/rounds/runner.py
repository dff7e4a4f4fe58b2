"""Advances all of a plan's analyses together: one message per site per round."""

import logging
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import count
from typing import Any

from trialweave.analyses import method_module
from trialweave.analyses.federation import Federation
from trialweave.analyses.results import Failed, naming_one_armed, naming_short_follow_up
from trialweave.analyses.steps import Ask, Failure, Steps
from trialweave.checks.examination import examine, fatal_error, with_findings, with_flow
from trialweave.checks.results import Checks
from trialweave.checks.tipping_point import with_tipping_point
from trialweave.results import Results
from trialweave.rounds.courier import Carrier, hindrance
from trialweave.rounds.journal import Journal, Question, Turn
from trialweave.rounds.records import Outcome, recalled, record_of
from trialweave.rounds.releases import releases
from trialweave_protocol.envelopes import first_part, most_evidence
from trialweave_protocol.errors import Refusal
from trialweave_protocol.messages import Call, Enclosures, Query, Statement, enclosed
from trialweave_protocol.roster import Roster

_log = logging.getLogger(__name__)

# A faulty site's answer can parse and still have the wrong shape.
_UNUSABLE = ArithmeticError, LookupError, TypeError, ValueError, Refusal

Progress = Callable[[int, int, int], None]  # the round (0 is approval), sites answered, sites asked


class Waiting(Exception):
    """Some sites have not answered yet. Running again carries on from here."""

    def __init__(self, reasons: Mapping[str, str], answered: Collection[str] = ()) -> None:
        by_reason = defaultdict(list)
        for site, reason in sorted(reasons.items()):
            by_reason[reason].append(site)
        lines = [f"Waiting for {', '.join(sites)}: {why}." for why, sites in by_reason.items()]
        if answered:
            lines.insert(0, f"Answered: {', '.join(sorted(answered))}.")
        self.status = "\n".join(lines)
        super().__init__(f"{self.status}\nRun the same command again to carry on.")
        self.sites, self.answered = dict(reasons), sorted(answered)
        self.results: Results | None = None  # if some analyses have finished


@dataclass
class _Part:
    """An analysis, or its checks, under way."""

    name: str  # of the analysis
    kind: str
    federation: Federation
    steps: Steps[Any]
    turns: int = 0
    questions: list[Question] = field(default_factory=list)  # that it awaits the answers to
    outcome: Any = None  # what it returned, or the error that ended it


class Runner:
    """Without a courier, it replays the journal and asks nobody."""

    def __init__(
        self, journal: Journal, courier: Carrier | None = None, progress: Progress | None = None
    ) -> None:
        self._journal, self._courier, self._progress = journal, courier, progress
        self._plan, self._contract = journal.plan(), journal.contract()
        marks = journal.manifest().marks
        self._members = {site: marks[site] for site in marks if self._contract.permits_of(site)}
        self._checks: dict[str, Checks] = {}
        self._evidence: Enclosures = {}  # for the round in hand
        self._awaited: dict[str, str] = {}  # why, by site. They are not asked again in this run
        self._answered: set[str] = set()

    def run(self) -> Results:
        plan, records = self._plan, self._journal.records()
        finished = self._lockstep([name for name in plan.analyses if name not in records])
        for name in plan.analyses.keys() & records.keys():
            finished[name] = recalled(records[name], partial(self._replay, name))
            mended = records[name].failed and not isinstance(finished[name], Failed)
            if (checks := records[name].checks) is not None and not mended:
                self._checks[name] = Checks.model_validate(checks)
        if unfinished := plan.analyses.keys() - finished.keys():
            waiting = Waiting(self._awaited, self._answered - self._awaited.keys())
            for name in unfinished:
                sites = ", ".join(self._contract.sites_in(name, self._awaited))
                error = f"It has not finished, and waits for {sites}."
                finished[name] = Failed(method=plan.analyses[name].method, error=error)
            waiting.results = self._results(finished) if len(unfinished) < len(finished) else None
            raise waiting
        return self._results(finished)

    def _results(self, finished: Mapping[str, Outcome]) -> Results:
        plan, roster = self._plan, self._roster
        standings = {roster.trials[name].site: each for name, each in roster.standings.items()}
        return Results(
            plan=plan,
            plan_hash=self._contract.plan_hash,
            rounds=self._journal.rounds,
            policies={site: standing.policy for site, standing in standings.items()},
            analyses={name: finished[name] for name in plan.analyses},
            checks={name: self._checks[name] for name in plan.analyses if name in self._checks},
            released=releases(self._journal.answered(), roster.signed, self._contract),
            harmonised={site: s.harmonised for site, s in standings.items() if s.harmonised},
            simulated=self._journal.simulated,
        )

    def examine(self) -> dict[str, Checks]:
        """The integrity checks alone."""
        self._lockstep(list(self._plan.analyses), analyse=False)
        return self._checks

    @cached_property
    def _roster(self) -> Roster:
        heard = {statement.trial.site for statement in self._journal.standings()}
        self._exchange(0, {site: [] for site in self._members if site not in heard}, self._members)
        return Roster(self._contract, self._journal.standings())

    @cached_property
    def _standings(self) -> Enclosures:
        return enclosed(self._roster.signed.values())

    def _replay(self, name: str) -> Outcome:
        return self._lockstep([name])[name]

    def _lockstep(self, names: Sequence[str], analyse: bool = True) -> dict[str, Outcome]:
        """Each analysis goes as far as its own sites allow."""
        unheard = self._members.keys() - self._roster.sites_of(self._roster.trials)
        ready = (name for name in names if not self._contract.sites_in(name, unheard))
        running = {name: self._parts(name, analyse) for name in ready}
        finished: dict[str, Outcome] = {}
        for step in count(1):
            self._evidence.clear()
            for name, (checking, *analysis) in list(running.items()):
                self._advance(checking, step)
                if not checking.questions:
                    self._checks[name] = self._checks_of(checking)
                checks = None if checking.questions else self._checks[name]
                for part in analysis:
                    if checks and (error := fatal_error(checks)):
                        part.questions, part.outcome = [], Failure(error)
                    self._advance(part, step)
                    if checks and not part.questions:
                        finished[name] = with_findings(self._outcome_of(part), checks)
                        checks = with_flow(checks, finished[name], part.federation)
                        self._checks[name] = checks
                        self._journal.store_record(name, record_of(finished[name], checks))
                if not any(part.questions for part in running[name]):
                    del running[name]
            if not running:
                break
            self._ask(step, [q for parts in running.values() for p in parts for q in p.questions])
            running = {n: ps for n, ps in running.items() if all(map(self._is_answered, ps))}
        return finished

    def _parts(self, name: str, analyse: bool) -> list[_Part]:
        options, federation = self._plan.analyses[name], Federation(self._roster, name)
        parts = [_Part(name, "checks", federation, examine(federation))]
        if analyse:
            steps = method_module(options.method).analyse(options, self._plan, federation)
            parts.append(_Part(name, "analysis", federation, steps))
        return parts

    def _advance(self, part: _Part, step: int) -> None:
        """As far as it goes on what the sites sent with their standings, and one round further."""
        while part.outcome is None:
            reply: Any = list(map(self._answer, part.questions)) if part.turns else None
            try:
                asks = part.steps.send(reply)
                asked = self._questions(part, asks)
            except StopIteration as stop:
                part.questions, part.outcome = [], stop.value
            except (Failure, *_UNUSABLE) as error:
                part.questions, part.outcome = [], error
            else:
                part.turns += 1
                opening = all(each.permit.opens for each in asks)
                turn = Turn(part.name, part.kind, part.turns)
                part.questions = self._journal.settle(turn, 0 if opening else step, asked)
                if not opening:
                    return
                # They are in the journal, unless they did not all fit in the site's first message.
                self._ask(0, part.questions)
                if not self._is_answered(part):
                    return

    def _is_answered(self, part: _Part) -> bool:
        awaited = (each for each in part.questions if each.site in self._awaited)
        return not any(map(self._journal.lacks, awaited))

    def _outcome_of(self, part: _Part) -> Outcome:
        method, outcome = self._plan.analyses[part.name].method, part.outcome
        if isinstance(outcome, Failure):
            return Failed(method=method, error=str(outcome), sites_left_out=outcome.left_out)
        if isinstance(outcome, Exception):
            _log.debug("%s failed", part.name, exc_info=outcome)
            return Failed(method=method, error=f"The sites' answers give no estimate: {outcome}")
        outcome = naming_one_armed(naming_short_follow_up(outcome), part.federation)
        return with_tipping_point(outcome, part.federation)

    def _checks_of(self, part: _Part) -> Checks:
        if not isinstance(part.outcome, Exception):
            return part.outcome
        _log.debug("the checks of %s failed", part.name, exc_info=part.outcome)
        reason = f"the sites' descriptions could not be compared ({part.outcome})"
        return Checks(unchecked=dict.fromkeys(self._roster.trials, reason))

    def _questions(self, part: _Part, asks: list[Ask]) -> list[Question]:
        roster, questions = self._roster, []
        shared: dict[int, tuple[str, tuple[str, ...], Sequence[str]]] = {}
        calls: dict[tuple[int, str, tuple[str, ...]], Call] = {}
        for trial, request, permit in asks:
            if id(request) not in shared:
                witnesses = roster.witnesses(permit)
                checked = permit.follows and (witnesses or not permit.masked)
                evidence = part.federation.evidence(permit) if checked else {}
                self._evidence |= evidence
                if not self._fits(evidence):
                    raise Failure(
                        "The answers by which sites check the next request are too large to send "
                        "them. Give this analysis fewer covariates or sites."
                    )
                # A site writes an opening request by itself, and both must have the same text.
                text = request.canonical() if permit.opens else request.to_bytes().decode()
                shared[id(request)] = text, tuple(evidence), witnesses
            text, names, witnesses = shared[id(request)]
            shown = names if not permit.masked or trial.site in witnesses else ()
            # Sites share a call where they can, since a long request is slow to fingerprint.
            if (same := (id(request), trial.label, shown)) not in calls:
                calls[same] = Call(
                    label=trial.label,
                    operation=request.operation,
                    request=text,
                    analysis=part.name,
                    epoch="" if permit.opens else roster.epoch(part.name),
                    evidence=shown,
                )
            questions.append(Question(trial.site, calls[same]))
        return questions

    def _ask(self, step: int, questions: Sequence[Question]) -> None:
        """Send what the journal cannot answer, equal requests once."""
        distinct = {each.key: each for each in questions}.values()
        # Each pass brings every site's next answers, or ends in waiting.
        while lacking := [
            each
            for each in distinct
            if each.site not in self._awaited and self._journal.lacks(each)
        ]:
            calls = defaultdict(list)
            for site, call in lacking:
                calls[site].append(call)
            parts = {site: first_part(self._with_room(each)) for site, each in calls.items()}
            self._exchange(step, parts, {question.site for question in questions})

    def _with_room(self, calls: Sequence[Call]) -> Iterator[Call]:
        """Those whose evidence fits in one message."""
        taken: set[str] = set()
        for call in calls:
            if self._fits(taken.union(call.evidence)):
                taken.update(call.evidence)
                yield call

    def _fits(self, evidence: Iterable[str]) -> bool:
        return sum(len(self._evidence[name]) for name in evidence) <= most_evidence()

    def _answer(self, question: Question) -> Statement:
        statement = self._journal.answer(question)
        if statement is None:
            raise Waiting({question.site: "its reply left a request unanswered"})
        return statement

    def _exchange(self, step: int, calls: Mapping[str, list[Call]], asked: Collection[str]) -> None:
        """`asked` also has the sites whose answers the journal held already."""
        courier = self._courier
        standings = self._standings if step else {}
        queries = {
            site: Query(
                contract=self._contract.digest(),
                calls=tuple(each),
                members=self._members,
                revision=self._journal.manifest().revision,
                plan="" if each else self._plan.for_stewards(),
                standings=next(iter(standings), ""),
                enclosures=standings | {n: self._evidence[n] for c in each for n in c.evidence},
            )
            for site, each in calls.items()
        }
        waiting: dict[str, str | None] = dict.fromkeys(queries)
        for site, reply in courier.deliver(queries) if courier else ():
            if code := hindrance(reply):
                waiting[site] = code.meaning
                continue
            self._journal.store_answers(reply.statements)
            del waiting[site]
            if self._progress:
                self._progress(step, len(asked) - len(waiting), len(asked))
        for site, reason in waiting.items():
            self._awaited[site] = (
                reason or (courier or self._journal).why_silent(site) or "no answer"
            )
        if waiting and courier:
            self._journal.store_waits(self._awaited)
        if waiting:
            self._answered |= set(asked)
