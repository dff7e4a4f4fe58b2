"""The flow of participants, from the trials' standings, in numbers that add up."""

from collections.abc import Mapping, Sequence

import numpy as np

from trialweave.analyses.federation import Federation
from trialweave.analyses.results import AnalysisResult, DifferenceResult
from trialweave.checks.results import Flow
from trialweave_protocol.cohorts import CohortDefinition
from trialweave_protocol.operations.characterise import Characterise, CharacteriseSmall
from trialweave_protocol.operations.standing import Overview
from trialweave_protocol.permits import Permit
from trialweave_protocol.roster import Roster
from trialweave_protocol.wire import Integers


def randomised_trials(
    federation: Federation,
) -> tuple[CohortDefinition | None, dict[str, Overview]]:
    """What an analysis reads of its trials, and each one that has those variables."""
    permits = _described(federation)
    if not permits:
        return None, {}
    return permits[0].rows, federation.roster.overviews(permits[0].rows, permits[0].sites)


def _described(federation: Federation) -> list[Permit]:
    """The sum, where there is one, comes last and has the small trials too."""
    return [
        each
        for each in federation.permits
        if each.kind in (Characterise, CharacteriseSmall)
        if each.rows.treatment and not each.rows.observational
    ]


def total_lost(roster: Roster, trials: Mapping[str, Overview]) -> Integers:
    """By arm. So few that they may be mere noise count as none."""
    lost = {name: each.lost for name, each in trials.items()}
    return np.asarray(np.sum([*lost.values()], axis=0).clip(0) * roster.stand_out(lost))


def flow_of(federation: Federation, result: AnalysisResult) -> Flow | None:
    roster, permits = federation.roster, _described(federation)
    answering = roster.answering(permits[-1]) if permits else {}
    trials = {name: each for name, each in answering.items() if name not in result.sites_left_out}
    rows, every = randomised_trials(federation)
    if not (rows and trials):
        return None
    # Leaving out a trial that lost a whole arm must not hide its losses.
    emptied = {
        name: each
        for name, each in every.items()
        if name not in trials and each.exact and not rows.networked
        if any(lost > 0 and not n for n, lost in zip(each.people, each.lost, strict=True))
    }
    analysed = analysed_by_arm(list(trials.values()), roster.people(rows, trials))
    uncompared = sum((np.array(each.people) for each in emptied.values()), np.zeros(rows.arms, int))
    with_outcome = np.maximum(np.sum([each.people for each in trials.values()], axis=0), analysed)
    with_outcome += uncompared
    stand_ins: int = getattr(result, "n_without_outcome", 0)
    # Other methods than regressions give such people a pseudo-outcome, and count them apart.
    modelled = roster.dropouts(rows, () if isinstance(result, DifferenceResult) else trials)
    dropouts = sum(map(np.array, modelled.values()), np.zeros(rows.arms, int))
    if rows.networked:
        apart, unmodelled = _arms_set_aside(roster, rows, result, modelled)
        analysed, uncompared = (analysed - apart).clip(0).tolist(), apart
        dropouts -= unmodelled
    lost = np.maximum(total_lost(roster, trials | emptied), dropouts)
    return Flow(
        trials=list(trials),
        randomised=(with_outcome + lost).tolist(),
        with_outcome=with_outcome.tolist(),
        analysed=(analysed + dropouts).tolist(),
        dropouts=dropouts.tolist() if dropouts.any() else (),
        subgroup=bool(rows.cohort),
        noise=roster.noise(trials | emptied),
        uncompared=uncompared.tolist() if uncompared.any() else (),
        allowed_for=bool(stand_ins or rows.outcome_handling),
    )


def _arms_set_aside(
    roster: Roster,
    rows: CohortDefinition,
    result: AnalysisResult,
    dropouts: Mapping[str, Sequence[int]],
) -> Integers:
    """By arm, the people with an outcome and the dropouts of arms too small for a trial's row."""
    assert rows.treatment
    counts = np.zeros((2, rows.arms), int)
    for name in dropouts.keys() & result.trials.keys():
        standing, compared = roster.standings[name], getattr(result.trials[name], "arms", ())
        people = standing.cohorts[rows.digest()].analysed(standing.policy != "open")
        aside = [arm not in compared for arm in rows.treatment.named]
        counts += np.multiply([people, dropouts[name]], aside)
    return counts


def analysed_by_arm(overviews: Sequence[Overview], total: int) -> list[int]:
    """Each arm's people, less its part of those who lack a covariate, so that they make `total`."""
    people = np.sum([each.people for each in overviews], axis=0).clip(0)
    gone = np.sum([each.incomplete or 0 * people for each in overviews], axis=0).clip(0)
    shares = gone if gone.any() else people + 1
    kept = (people - (people.sum() - total) * shares / shares.sum()).clip(0)
    running = np.round(total * kept.cumsum() / (kept.sum() or 1))
    return [int(count) for count in np.diff(running, prepend=0)]
