"""The first round of whatever needs public axes: who takes part, and how their covariates lie."""

from dataclasses import dataclass

from trialweave.analyses.cate.pooled_regressions import Trials, masking_pool
from trialweave.analyses.federation import Federation
from trialweave.analyses.results import nobody_left
from trialweave.analyses.steps import Steps, ask
from trialweave_numerics.hierarchical.axes import pool_axis
from trialweave_numerics.hierarchical.moderation import untested_covariates
from trialweave_numerics.hierarchical.reference import Reference, reference_of
from trialweave_numerics.hierarchical.vocabulary import vocabulary_of
from trialweave_protocol.axes import Axis
from trialweave_protocol.operations.base import Participants
from trialweave_protocol.operations.surfaces import Describe
from trialweave_protocol.plan.cate import Cate
from trialweave_protocol.variables import Rows

PEOPLE_PER_TERM = 10
MOST_TERMS = 200


@dataclass(frozen=True)
class Survey:
    trials: Trials
    participants: dict[str, Participants]  # of the trials that can answer alone
    left_out: dict[str, str]

    @property
    def axes(self) -> tuple[Axis, ...]:
        return self.trials.vocabulary.axes

    @property
    def reference(self) -> Reference:
        return reference_of(self.trials.vocabulary)

    @property
    def room(self) -> int:
        """For terms in one regression over all trials."""
        sizes = [people.n for people in self.participants.values()]
        people = sum(sizes) if self.trials.pool else max(sizes)
        return min(max(people // PEOPLE_PER_TERM, 2), MOST_TERMS)

    def test_warnings(self) -> list[str]:
        names = list(self.trials.rows.covariates)
        missed = [names[place] for place in untested_covariates(self.trials.vocabulary, self.room)]
        if not missed:
            return []
        return [
            f"The test of whether the effect varies has room for {self.room - 1} terms, taken in "
            f"the plan's order, so it misses all or some levels of: {', '.join(missed)}"
        ]


def take_survey(options: Cate, rows: Rows, federation: Federation) -> Steps[Survey]:
    present, absent = federation.taking_part(rows, options.trial_sites)
    answers = yield from ask(dict.fromkeys(present, Describe(rows=rows)))
    left_out, given = absent | answers.reasons, answers.given
    if not given:
        raise nobody_left(left_out)
    sizes = [answer.participants.n for answer in given.values()]
    axes = tuple(
        pool_axis([answer.marginals[place] for answer in given.values()], sizes, levels)
        for place, levels in enumerate(rows.levels)
    )
    pool = masking_pool(federation, rows, present if options.small_sites == "pool" else list(given))
    trials = Trials(federation, rows, vocabulary_of(axes), list(given), pool)
    return Survey(trials, {name: answer.participants for name, answer in given.items()}, left_out)
