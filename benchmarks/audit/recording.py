"""An ordinary run, with a note of every request that a gate admitted, to be asked again."""

from dataclasses import dataclass, replace
from unittest.mock import patch

import trialweave
from trialweave.exchange import simulation
from trialweave_protocol.errors import Refusal
from trialweave_site.cohort.dataset import Dataset
from trialweave_site.release import gate
from trialweave_site.release.admission import Admitted
from trialweave_site.release.answers import in_the_clear, part_of_sum
from trialweave_site.release.study import Study
from trialweave_tables import read_table


@dataclass(frozen=True)
class Asked:
    admitted: Admitted
    study: Study
    answer: object

    @property
    def request(self):
        return self.admitted.request

    @property
    def site(self):
        return self.study.site.name

    @property
    def cohort(self):
        """As the operation had it, or None if the site has no such rows."""
        population = self.study.trials[""].get(self.request.rows.digest())
        if population is None:
            return None
        room = self.study.policy.room(sum(population.overview.analysed()))
        portion = getattr(self.request, "portion", 0)
        cohort = population.cohort_for(self.request, self.study.policy)
        cohort = cohort.everyone() if self.request.of_everyone else cohort
        return replace(cohort, room=int(room * portion), trial=self.site, memory={})


def recorded_run(plan, sites, policy="standard"):
    """The results, and what was asked. The site `target` is never a trial."""
    named = {"sites": [name for name in sites if name != "target"]}
    plan = plan | {"analyses": {name: named | each for name, each in plan["analyses"].items()}}
    asked, compute = [], gate._Sitting._compute

    def noting(sitting, admitted, blank):
        answer = compute(sitting, admitted, blank)
        asked.append(Asked(admitted, sitting.study, answer))
        return answer

    with (
        patch.object(gate._Sitting, "_compute", noting),
        patch.object(simulation, "usable_cores", lambda: 1),
    ):
        results = trialweave.run(plan, local=sites, policy=policy, key="audit")
    assert not results.failed, results.failed
    return results, asked


def on_other_rows(study, frame, secret):
    dataset = Dataset(read_table(frame, name="rows"))
    site = replace(study.site, dataset=dataset, seed=repr(secret).encode())
    return Study(site, study.contract, study.policy)


def asked_again(asked, study):
    """The answer from other rows, with any mask taken off, or the refusal's code."""
    try:
        if asked.request.masked:
            return part_of_sum(asked.admitted, study)
        return in_the_clear(asked.admitted, study, "")
    except Refusal as refusal:
        return refusal.code
