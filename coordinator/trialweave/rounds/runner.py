"""Advances all of a plan's analyses together: one message per site per round."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from itertools import count

from trialweave.analyses import method_module
from trialweave.analyses.federation import Federation
from trialweave.analyses.results import AnalysisResult, Failed
from trialweave.analyses.steps import Ask, Failure, Steps
from trialweave.checks.examination import examine, fatal_error, with_exact_sizes, with_findings
from trialweave.checks.results import Checks
from trialweave.results import Results
from trialweave.rounds.courier import Carrier, hindrance
from trialweave.rounds.journal import Journal, Question
from trialweave.rounds.records import Outcome, recalled, record_of
from trialweave.rounds.releases import releases
from trialweave_protocol.envelopes import first_part
from trialweave_protocol.errors import Refusal
from trialweave_protocol.messages import Call, Query, Statement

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
        super().__init__("\n".join([*lines, "Run the same command again to carry on."]))
        self.sites, self.answered = dict(reasons), sorted(answered)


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

    def run(self) -> Results:
        plan, federation = self._plan, self._enrol()
        records = self._journal.records()
        finished = self._lockstep([n for n in plan.analyses if n not in records], federation)
        for name in plan.analyses.keys() & records.keys():
            if (checks := records[name].checks) is not None:
                self._checks[name] = Checks.model_validate(checks)
            finished[name] = recalled(records[name], partial(self._replay, name, federation))
        return Results(
            plan=plan,
            plan_hash=self._contract.plan_hash,
            rounds=self._journal.rounds,
            policies={federation.trials[t].site: s.policy for t, s in federation.standings.items()},
            analyses={name: finished[name] for name in plan.analyses},
            checks={
                name: with_exact_sizes(self._checks[name], finished[name])
                for name in plan.analyses
                if name in self._checks
            },
            released=releases(self._journal.answered(), federation),
            harmonised={
                federation.trials[trial].site: standing.harmonised
                for trial, standing in federation.standings.items()
                if standing.harmonised
            },
        )

    def examine(self) -> dict[str, Checks]:
        """The integrity checks alone."""
        self._examine(list(self._plan.analyses), self._enrol())
        return self._checks

    def _replay(self, name: str, federation: Federation) -> Outcome:
        return self._lockstep([name], federation)[name]

    def _lockstep(self, names: Sequence[str], federation: Federation) -> dict[str, Outcome]:
        plan = self._plan
        running: dict[str, Steps[AnalysisResult]] = {
            name: method_module(options.method).analyse(options, plan, federation)
            for name, options in plan.analyses.items()
            if name in names
        }
        finished: dict[str, Outcome] = {}
        replies: dict[str, list[Statement] | None] = dict.fromkeys(running)
        for step in count(1):
            questions = {}
            for name, reply in replies.items():
                outcome = self._advance(name, running[name], reply)
                if isinstance(outcome, list):
                    asked = self._questions(name, outcome, federation)
                    questions[name] = self._journal.settle(name, step, asked)
                else:
                    finished[name] = with_findings(outcome, self._checks.get(name, Checks()))
                    self._journal.store_record(
                        name, record_of(finished[name], self._checks.get(name))
                    )
            if not questions:
                break
            everything = [each for asked in questions.values() for each in asked]
            if step == 1:
                self._examine(
                    [n for n in questions if n not in self._checks], federation, everything
                )
            else:
                self._ask(step, everything)
            replies = {name: list(map(self._answer, asked)) for name, asked in questions.items()}
        return finished

    def _examine(
        self, names: Sequence[str], federation: Federation, beside: Sequence[Question] = ()
    ) -> None:
        """Take the first round, with the checks' requests after the analyses' own."""
        examinations, questions = (
            {name: examine(name, self._plan, federation) for name in names},
            {},
        )
        for name, examination in examinations.items():
            if asks := next(examination, None):
                questions[name] = self._journal.settle(
                    name, 0, self._questions(name, asks, federation)
                )
        self._ask(1, [*beside, *(each for asked in questions.values() for each in asked)])
        for name, asked in questions.items():
            try:
                examinations[name].send(list(map(self._answer, asked)))
            except StopIteration as stop:
                self._checks[name] = stop.value
            except _UNUSABLE as error:
                reason = f"the sites' descriptions could not be compared ({error})"
                self._checks[name] = Checks(unchecked=dict.fromkeys(federation.trials, reason))

    def _enrol(self) -> Federation:
        heard = {statement.trial.site for statement in self._journal.standings()}
        self._exchange(0, {site: [] for site in self._members if site not in heard}, self._members)
        return Federation(self._contract, self._journal.standings())

    def _advance(
        self, name: str, steps: Steps[AnalysisResult], reply: list[Statement] | None
    ) -> list[Ask] | Outcome:
        method = self._plan.analyses[name].method
        if reply is not None and (error := fatal_error(self._checks.get(name, Checks()))):
            return Failed(method=method, error=error)
        try:
            return next(steps) if reply is None else steps.send(reply)
        except StopIteration as stop:
            return stop.value
        except Failure as failure:
            return Failed(method=method, error=str(failure), sites_left_out=failure.left_out)
        except _UNUSABLE as error:
            return Failed(method=method, error=f"The sites' answers give no estimate: {error}")

    def _questions(self, name: str, asks: list[Ask], federation: Federation) -> list[Question]:
        permits = [p for p in self._contract.permits + self._contract.checks if p.analysis == name]
        texts: dict[int, str] = {}
        questions = []
        for trial_name, request in asks:
            trial = federation.trials[trial_name]
            if not any(permit.allows(request, trial.site) for permit in permits):
                raise RuntimeError(f"{name} declared no permit for {request.operation} at {trial}")
            if id(request) not in texts:
                texts[id(request)] = request.to_bytes().decode()
            call = Call(label=trial.label, operation=request.operation, request=texts[id(request)])
            questions.append(Question(trial.site, call))
        return questions

    def _ask(self, step: int, questions: Sequence[Question]) -> None:
        """Send what the journal cannot answer, equal requests once."""
        distinct = {each.key: each for each in questions}.values()
        # Each pass brings every site's next answers, or ends in waiting.
        while lacking := list(filter(self._journal.lacks, distinct)):
            calls = defaultdict(list)
            for site, call in lacking:
                calls[site].append(call)
            parts = {site: first_part(each) for site, each in calls.items()}
            self._exchange(step, parts, {question.site for question in questions})

    def _answer(self, question: Question) -> Statement:
        statement = self._journal.answer(question)
        if statement is None:
            raise Waiting({question.site: "its reply left a request unanswered"})
        return statement

    def _exchange(self, step: int, calls: Mapping[str, list[Call]], asked: Collection[str]) -> None:
        """`asked` also has the sites whose answers the journal held already."""
        contract, courier = self._contract.digest(), self._courier
        queries = {
            site: Query(contract=contract, calls=tuple(each), members=self._members)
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
        if waiting:
            reasons = {
                site: reason or (courier and courier.why_silent(site)) or "no answer"
                for site, reason in waiting.items()
            }
            raise Waiting(reasons, set(asked) - waiting.keys())
