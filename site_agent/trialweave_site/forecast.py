"""What a plan would release at a site and what it would withhold, without releasing anything."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from trialweave_protocol.errors import Code, Refusal
from trialweave_protocol.messages import Trial
from trialweave_protocol.operations import requests
from trialweave_protocol.operations.regress import Regress, Score
from trialweave_protocol.permits import Permit
from trialweave_site.operations.regress import fit_models
from trialweave_site.release.cells import require_cells
from trialweave_site.release.ledger import Book
from trialweave_site.release.routes import across_plans, earlier_routes
from trialweave_site.release.standing import role_in, standing
from trialweave_site.release.study import Study

_CURES = {
    Code.NOT_COLLECTED: "If the site has it, map it under [variables] in site.toml.",
    Code.ONE_ARM: "Check the plan's treatment codes and cohort against the site's.",
    Code.TOO_SMALL: "A wider cohort or fewer variables may let it take part.",
}


@dataclass
class Forecast:
    """Of one analysis at one trial. It holds exact counts, so it is for the site's own eyes."""

    trial: Trial
    analysis: str
    people: int = 0
    verdict: str = "answers alone"
    notes: list[str] = field(default_factory=list)  # what is withheld, why, and the cure

    def __str__(self) -> str:
        head = f"{self.trial}, in {self.analysis}, {self.verdict} ({self.people:,} people)."
        return "\n".join([head, *(f"  - {note[0].upper()}{note[1:]}" for note in self.notes)])


def forecast(study: Study) -> list[Forecast]:
    with study.site.ledger.transaction() as book:
        return [each for label in study.trials for each in _of_trial(study, label, book)]


def _of_trial(study: Study, label: str, book: Book) -> Iterator[Forecast]:
    stance, trial = standing(study, label, book), Trial(site=study.site.name, label=label)
    for analysis in dict.fromkeys(permit.analysis for permit in study.permits):
        permits = [
            permit
            for permit in study.permits
            if permit.analysis == analysis and permit.sites.includes(trial.site)
        ]
        if not permits:
            continue
        rows, result = permits[0].rows.digest(), Forecast(trial, analysis)
        try:
            _alone(result, study, permits)
        except Refusal as refusal:
            result.verdict = "is left out"
            result.notes.append(
                f"{refusal.detail.rstrip('.')}. {_CURES.get(refusal.code, '')}".strip()
            )
            if rows not in stance.absent and any(permit.masked for permit in permits):
                result.verdict = "answers only inside a masked sum"
                result.notes[-1] = f"Alone it would be refused: {refusal.detail}."
        if rows not in stance.absent and Score.operation in {p.operation for p in permits}:
            if stance.earlier_pool:
                result.verdict = "answers only inside a masked sum"
                result.notes.append(
                    "It was pooled in an earlier plan, and can join only that pool."
                )
            elif stance.role == "pooled":
                result.verdict = "answers only inside a masked sum"
            elif stance.role == "either":
                result.verdict = "joins the pool if one forms, and else answers alone"
            elif earlier_routes(across_plans("regression", permits[0].rows), label, book)[0] and (
                role_in(study, label, rows)[0] == "pooled"
            ):
                result.verdict = "is left out"
                result.notes.append("It answered an earlier plan alone, so it cannot be pooled.")
        yield result


def _alone(result: Forecast, study: Study, permits: list[Permit]) -> None:
    """Note what answering in the clear would cost. Raises if it would be refused."""
    label, rows = result.trial.label, permits[0].rows
    trial, digest, k = study.trials[label], rows.digest(), study.policy.smallest_cell
    cohort = study.clear_cohort(label, digest)
    result.people = len(cohort)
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
    operations = {permit.operation for permit in permits}
    require_cells(
        cohort, study.policy, outcome=any(requests()[op].reads_outcome for op in operations)
    )
    if Regress.operation in operations:
        models = study.context(label, digest, cohort).remember(fit_models)
        if withheld := [t for t in rows.terms_of(rows.moderators) if t not in models.interactions]:
            result.notes.append(
                f"Alone it withholds the effect by {', '.join(withheld)}, which rests on fewer "
                f"than {k} people in a cell. Broader levels or fewer moderators would cure it."
            )
