"""How much a trial tells of each outcome over all its plans, for the steward to weigh.

Noise protects any one answer. Many answers about the same people add up, and so do answers about
cohorts that are nearly the same.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from itertools import combinations
from typing import NamedTuple

import numpy as np

from trialweave_protocol.disclosure import described
from trialweave_protocol.errors import InputError, Refusal
from trialweave_protocol.messages import Trial
from trialweave_protocol.operations.base import FixedRequest, TotalRequest
from trialweave_protocol.operations.standing import STANDING
from trialweave_protocol.permits import Permit
from trialweave_site.cohort.cohort import Cohort
from trialweave_site.release.ledger import Disclosure, LedgerTransaction
from trialweave_site.release.lots import row_hashes
from trialweave_site.release.overview import is_tailored
from trialweave_site.release.study import Study

PEOPLE_PER_FIGURE_UNASKED = 5  # past this, the steward must agree in so many words


class Exposure(NamedTuple):
    """Figures for each person, at most, beyond the whole arms' totals."""

    trial: Trial
    outcome: str
    this_plan: float
    all_plans: float

    @property
    def detailed(self) -> bool:
        return self.all_plans * PEOPLE_PER_FIGURE_UNASKED > 1 + 1e-9

    def __str__(self) -> str:
        return (
            f"{self.trial}, {self.outcome}: at most {100 * self.this_plan:.0f} figures per 100 "
            f"people from this plan, and {100 * self.all_plans:.0f} with earlier plans."
        )


def disclosed(study: Study) -> Iterator[Disclosure]:
    """What each of the plan's fixed requests may tell of an outcome."""
    permits = {each.key: each for each in study.permits if each.rows.outcome}
    for label, trial in study.trials.items():
        for key, permit in permits.items():
            population = trial.get(permit.rows.digest())
            if population and population.overview.large:
                people = sum(population.overview.analysed())
                if (figures := _figures(permit, study.policy.room(people))) is None:
                    continue
                asked = f"{key} {population.overview.version}"
                for outcome in _outcomes_of(population.cohort):
                    yield Disclosure(study.digest, label, outcome, asked, figures / people)
        # Only the whole arms' totals come free. Enough subgroups' or horizons' would tell all.
        everyone = len(study.site.dataset.trials[label])
        for population in trial.values():
            rows = population.cohort.rows
            if population.overview.large and is_tailored(rows) and not rows.learning:
                asked = f"{STANDING} {population.overview.version}"
                for outcome in _outcomes_of(population.cohort):
                    yield Disclosure(study.digest, label, outcome, asked, rows.arms / everyone)


def _figures(permit: Permit, room: int) -> int | None:
    """None where it does not count: a steered sum, or a masked one that picks nothing out."""
    kind = permit.kind
    if permit.masked:
        picked = issubclass(kind, TotalRequest) and kind.picked_out(permit)
        return min(picked, room) if picked else None
    if not issubclass(kind, FixedRequest):
        return None
    room = int(room * kind.portion)
    return permit.calls * min(kind.most_about_outcome(permit.rows, room), room)


def exposures(study: Study, transaction: LedgerTransaction) -> list[Exposure]:
    """The same request on the same data gives the same figures, so it counts once."""
    if not study.policy.guarded:
        return []
    own: dict[tuple[str, str], dict[str, float]] = defaultdict(dict)
    everything: dict[tuple[str, str], dict[str, float]] = defaultdict(dict)
    for each in [*transaction.disclosures(), *(planned := list(disclosed(study)))]:
        everything[each.trial, each.outcome][each.asked] = each.figures_per_person
    for each in planned:
        own[each.trial, each.outcome][each.asked] = each.figures_per_person
    return [
        Exposure(
            Trial(site=study.site.name, label=label),
            outcome,
            sum(figures.values()),
            sum(everything[label, outcome].values()),
        )
        for (label, outcome), figures in own.items()
    ]


def near_twins(study: Study, transaction: LedgerTransaction) -> Iterator[str]:
    """Cohorts with one outcome that differ by fewer than k people, in this plan or across plans."""
    k, earlier = study.policy.smallest_arm, transaction.cohorts()
    titles = {contract: each.title for contract, each in transaction.approvals().items()}
    for label, trial in study.trials.items():
        where = Trial(site=study.site.name, label=label)
        whole = (each.cohort for each in trial.values() if not each.cohort.rows.learning)
        own = {cohort.rows.definition: cohort for cohort in whole if cohort.rows.outcome}
        pairs = [(*pair, 0, "this plan") for pair in combinations(own.values(), 2)]
        for each in (each for each in earlier if each.trial == label):
            # Its variables may have left the file since, and then nobody can be recognised.
            with suppress(InputError, Refusal):
                then = study.site.dataset.cohort(each.rows, label)
                hashes = row_hashes(then, study.secret.about(label))
                same = len(np.intersect1d(hashes, each.hashes, assume_unique=True))
                changed = max(len(hashes), len(each.hashes)) - same
                plan = f"the earlier plan {titles[each.contract]!r}"
                pairs += [(cohort, then, changed, plan) for cohort in own.values()]
        yield from dict.fromkeys(
            f"{where}, {outcome}: {described(first.rows)} differs by {apart} "
            f"{'person' if apart == 1 else 'people'} from {described(second.rows)} in {plan}."
            for first, second, changed, plan in pairs
            for outcome in _outcomes_of(first)
            if outcome in _outcomes_of(second)
            and 0 < (apart := changed + len(np.setxor1d(first.people, second.people, True))) < k
        )


def _outcomes_of(cohort: Cohort) -> list[str]:
    """A figure about a repeated outcome counts against every visit that it rests on."""
    rows = cohort.rows
    sources = [*(rows.outcome.sources if rows.outcome else ()), *rows.visits.values()]
    return sorted({cohort.names.get(name, name) for name in map(str.casefold, sources)})
