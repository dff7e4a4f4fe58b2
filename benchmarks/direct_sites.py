"""Runs an analysis several times as fast as a simulation does, for coverage.

The sites' cohorts, operations and noise are the real ones. What changes no figure is left out:
signatures, masks, the ledger, the journal and the integrity checks.
"""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
import pandas as pd

from trialweave.analyses import method_module
from trialweave.analyses.federation import Answers, Federation, Summed
from trialweave.running import read_plan
from trialweave_numerics.derivations import derive
from trialweave_protocol.messages import Trial
from trialweave_protocol.noise import own_noise, total_noise
from trialweave_protocol.plan import Plan
from trialweave_protocol.policies import POLICIES
from trialweave_protocol.roster import Roster
from trialweave_site.cohort.dataset import Dataset
from trialweave_site.release import answers
from trialweave_site.release.admission import Admitted
from trialweave_site.release.standing import standing
from trialweave_site.release.study import Study
from trialweave_site.site import Site


class DirectFederation(Federation):
    def __init__(self, roster: Roster, analysis: str, studies: Mapping[str, Study]) -> None:
        super().__init__(roster, analysis)
        self.studies, self.given = studies, dict[tuple[str, int], Any]()

    def answers(self, kind: Any, permit: Any = None, step: int = 0) -> Any:
        return self.given[(permit or self.permit(kind)).key, step]

    def total(self, permit: Any, step: int = 0) -> Any:
        return self.given[permit.key, step]

    def ask(self, kind: Any, permit: Any = None, step: int = 0) -> Any:
        yield from ()
        permit = permit or self.permit(kind)
        admitted = Admitted(derive(self, permit, step), permit, self.roster)
        self.given[permit.key, step] = given = {
            name: answers.in_the_clear(admitted, self.studies[name], "")
            for name in self.roster.answering(permit)
        }
        return Answers(given, {})

    def steer_each(self, requests: Mapping[str, Any]) -> Any:
        yield from ()
        summed = {}
        for name, request in requests.items():
            study, admitted = (
                self.studies[name],
                Admitted(request, self._permit_for(request), self.roster),
            )
            answer: Any = answers.in_the_clear(admitted, study, "")
            summed[name] = Summed(np.array(answer.values), own_noise(request, study.policy))
        return summed

    def _masked(self, permit: Any, request: Any) -> Any:
        yield from ()
        roster, step = self.roster, request.step
        admitted = Admitted(request, permit, roster)
        shares = [answers.part_of_sum(admitted, self.studies[s]) for s in roster.holders(permit)]
        self.given[permit.key, step] = total = np.sum(shares, axis=0)
        return Summed(total, total_noise(request, permit, roster))


def federation_of(
    plan: Plan, frames: Mapping[str, pd.DataFrame], policy: Any, analysis: str
) -> DirectFederation:
    """The plan's seed keys the noise."""
    contract, unused = plan.contract(), list[Any]([None, None])
    studies, statements = {}, list[Any]()
    for name, frame in frames.items():
        dataset = Dataset.bare(frame, [each.rows for each in contract.permits_of(name)], name)
        site = Site(name, dataset, unused[0], unused[1], f"{plan.seed} {name}".encode())
        studies[name] = Study(site, contract, POLICIES[policy])
        said = standing(studies[name], "", frames).to_bytes().decode()
        statements.append(SimpleNamespace(trial=Trial(site=name), answer=said, refusal=None))
    return DirectFederation(Roster(contract, statements), analysis, studies)


def analysed(
    plan: dict[str, Any], frames: Mapping[str, pd.DataFrame], policy: Any = "standard"
) -> dict[str, Any]:
    """Each analysis's result."""
    parsed, results = read_plan(plan), {}
    first = federation_of(parsed, frames, policy, "")
    for name, options in parsed.analyses.items():
        federation = DirectFederation(first.roster, name, first.studies)
        try:
            next(method_module(options.method).analyse(options, parsed, federation))
        except StopIteration as stop:
            results[name] = stop.value
    return results
