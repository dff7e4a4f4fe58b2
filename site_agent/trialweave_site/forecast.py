"""What a plan would release at a site, without releasing anything."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from trialweave_protocol.errors import Code
from trialweave_protocol.messages import Trial
from trialweave_protocol.permits import Permit
from trialweave_site.checks.notes import own_findings
from trialweave_site.release.study import Study


@dataclass
class Forecast:
    """Of one analysis at one trial. It holds exact counts, so it is for the site's own eyes."""

    trial: Trial
    analysis: str
    people: int = 0
    verdict: str = "answers alone"
    notes: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        head = f"{self.trial}, in {self.analysis}, {self.verdict} ({self.people:,} people)."
        return "\n".join([head, *(f"  - {note}" for note in self.notes)])


def forecast(study: Study) -> list[Forecast]:
    return [each for label in study.trials for each in _of_trial(study, label)]


def _of_trial(study: Study, label: str) -> Iterator[Forecast]:
    own = [permit for permit in study.contract.permits if permit.sites.includes(study.site.name)]
    for analysis in dict.fromkeys(permit.analysis for permit in own):
        result = Forecast(Trial(site=study.site.name, label=label), analysis)
        _fill(result, study, [permit for permit in own if permit.analysis == analysis])
        yield result


def _fill(result: Forecast, study: Study, permits: list[Permit]) -> None:
    label, rows = result.trial.label, permits[0].rows
    if refusal := study.absent[label].get(rows.digest()):
        result.verdict = "is left out"
        if refusal.code == Code.NOT_COLLECTED:
            result.notes.append(f"The variable {refusal.detail}. If the site has it, map it.")
        else:
            result.notes.append(f"{refusal.detail[0].upper()}{refusal.detail[1:].rstrip('.')}.")
        return
    population = study.trials[label][rows.digest()]
    cohort = population.cohort
    result.people = len(cohort)
    if not population.overview.large:
        summed = any(permit.masked and permit.small_trials for permit in permits)
        result.verdict = "answers only inside masked sums" if summed else "is left out"
        k = study.policy.smallest_arm
        arms = "two arms" if rows.networked else "each arm"
        result.notes.append(f"To answer alone it needs {k} people in {arms}.")
    if not len(cohort):
        result.notes.append("Nobody is analysed. Check the plan's codes and cohort against yours.")
    elif sum(cohort.sizes > 0) < min(rows.arms, 2):
        result.notes.append("It has one arm only. Check the plan's treatment codes against yours.")
    if cohort.uncollected:
        names = ", ".join(cohort.uncollected)
        result.notes.append(f"It takes part without {names}. If the site has that, map it.")
    result.notes += own_findings(cohort)
