"""What a plan would release at a site and what it would withhold, without releasing anything."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from trialweave_protocol.errors import Code, Refusal
from trialweave_protocol.layout import pooled_rows
from trialweave_protocol.messages import Trial
from trialweave_protocol.operations import requests
from trialweave_protocol.operations.regress import FAMILY
from trialweave_protocol.operations.standing import Standing
from trialweave_protocol.permits import Permit
from trialweave_site.checks.notes import own_findings
from trialweave_site.release.cells import require_cells
from trialweave_site.release.ledger import Book
from trialweave_site.release.standing import standing, withheld_alone
from trialweave_site.release.study import Study

_ALONE, _MASKED, _LEFT_OUT = "answers alone", "answers only inside a masked sum", "is left out"
_EITHER = "joins the pool if one forms, and else answers alone"
_CURES = {
    Code.NOT_COLLECTED: "If the site has it, map it under [variables] in site.toml.",
    Code.NOBODY: "Check the plan's cohort against the site's codes.",
    Code.ONE_ARM: "Check the plan's treatment codes and cohort against the site's.",
    Code.TOO_SMALL: "A wider cohort or fewer variables may let it take part.",
}


@dataclass
class Forecast:
    """Of one analysis at one trial. It holds exact counts, so it is for the site's own eyes."""

    trial: Trial
    analysis: str
    people: int = 0
    verdict: str = _ALONE
    notes: list[str] = field(default_factory=list)  # what is withheld, why, and the cure

    def __str__(self) -> str:
        head = f"{self.trial}, in {self.analysis}, {self.verdict} ({self.people:,} people)."
        return "\n".join([head, *(f"  - {note[0].upper()}{note[1:]}" for note in self.notes)])


def forecast(study: Study) -> list[Forecast]:
    with study.site.ledger.transaction() as book:
        return [each for label in study.trials for each in _of_trial(study, label, book)]


def _of_trial(study: Study, label: str, book: Book) -> Iterator[Forecast]:
    stance, trial = standing(study, label, book), Trial(site=study.site.name, label=label)
    own = [permit for permit in study.permits if permit.sites.includes(trial.site)]
    for analysis in dict.fromkeys(permit.analysis for permit in own):
        permits = [permit for permit in own if permit.analysis == analysis]
        result, refusal = Forecast(trial, analysis), None
        try:
            _alone(result, study, permits)
        except Refusal as error:
            refusal = error
        result.verdict, reason = _verdict(stance, permits, refusal)
        result.notes += filter(None, [reason])
        if (shorter := stance.horizons.get(permits[0].rows.digest())) is not None:
            result.notes.append(
                "Too few people were followed to the horizon, so the analysis would fail. Ask for "
                f"a shorter one: horizon = {shorter:g} would work here."
            )
        yield result


def _verdict(stance: Standing, permits: list[Permit], refusal: Refusal | None) -> tuple[str, str]:
    """How the trial takes part, given any refusal of an answer in the clear, and the reason."""
    present = permits[0].rows.digest() not in stance.absent
    pools = present and bool(pooled_rows(permits))
    if pools and stance.earlier_pool:
        return _MASKED, "It was pooled in an earlier plan, and can join only that pool."
    if refusal is None:
        if pools and stance.role == "pooled":
            return _MASKED, "Another of the plan's regressions needs it to be pooled."
        if pools and stance.role == "either":
            return _EITHER, ""
        may_anchor = pools and permits[0].rows.digest() in stance.anchors
        return _ALONE, "If small trials need a pool, it may join as their anchor." * may_anchor
    problem = refusal.detail.rstrip(".")
    if pools and stance.role == "alone":
        earlier = "It answered an earlier plan alone, so it cannot be pooled."
        return _LEFT_OUT, f"{problem}. {earlier * (stance.policy != 'open')}".strip()
    if present and any(permit.masked for permit in permits):
        return _MASKED, f"Alone it would be refused: {problem}."
    return _LEFT_OUT, f"{problem}. {_CURES.get(refusal.code, '')}".strip()


def _alone(result: Forecast, study: Study, permits: list[Permit]) -> None:
    """Note what answering in the clear would cost. Raises if it would be refused."""
    label, rows = result.trial.label, permits[0].rows
    trial, digest, k = study.trials[label], rows.digest(), study.policy.smallest_cell
    cohort = study.clear_cohort(label, digest)
    result.people = len(cohort)
    result.notes += own_findings(study.cohort(label, digest), study.site.dataset)
    if lost := len(trial.usable[digest]) - len(cohort):
        cause = "an earlier plan's" if trial.set_aside else "another analysis's"
        result.notes.append(
            f"{lost} left out, since these people would differ from {cause} by fewer than {k} in "
            "an arm. Analyses that use the same people lose nobody."
        )
    result.notes += [
        f"{name} has a few rare or extreme values, which are replaced. Check them for errors, or "
        "ask for broader levels."
        for name in cohort.altered
    ]
    kinds = [requests()[permit.operation] for permit in permits]
    require_cells(cohort, study.policy, outcome=any(kind.reads_outcome for kind in kinds))
    if any(kind.family == FAMILY for kind in kinds):
        withheld = withheld_alone(study.context(label, digest, cohort)).interactions
        if withheld:
            result.notes.append(
                f"Alone it withholds the effect by {', '.join(withheld)}, which rests on too few "
                "people. Broader levels or fewer moderators would cure it."
            )
