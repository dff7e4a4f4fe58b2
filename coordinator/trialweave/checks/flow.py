"""The flow of participants, from the trials' standings, in numbers that add up."""

import math
from collections.abc import Collection, Sequence

import numpy as np

from trialweave.analyses.federation import Federation
from trialweave.checks.results import Flow
from trialweave_protocol.operations.characterise import Characterise, CharacteriseSmall
from trialweave_protocol.operations.standing import Overview

_CLEAR = 3  # standard deviations of the noise, under which a total of losses may be nobody


def flow_of(federation: Federation, left_out: Collection[str]) -> Flow | None:
    roster = federation.roster
    # The sum, where there is one, comes last and has the small trials too.
    permits = [
        each
        for each in federation.permits
        if each.kind in (Characterise, CharacteriseSmall)
        if each.rows.treatment and not each.rows.observational
    ]
    answering = roster.answering(permits[-1]) if permits else {}
    trials = {name: each for name, each in answering.items() if name not in left_out}
    if not trials:
        return None
    rows, overviews = permits[-1].rows, list(trials.values())
    noise = math.sqrt(sum(roster.standings[name].policy != "open" for name in trials))
    analysed = analysed_by_arm(overviews, roster.people(rows, trials))
    with_outcome = np.maximum(np.sum([each.people for each in overviews], axis=0), analysed)
    lost = np.sum([each.lost for each in overviews], axis=0)
    lost = lost.clip(0) * (lost.sum() > _CLEAR * noise * math.sqrt(len(lost)))
    return Flow(
        trials=list(trials),
        randomised=(with_outcome + lost).tolist(),
        with_outcome=with_outcome.tolist(),
        analysed=tuple(analysed),
        subgroup=bool(rows.cohort),
        noise=noise,
    )


def analysed_by_arm(overviews: Sequence[Overview], total: int) -> list[int]:
    """Each arm's people, less its part of those who lack a covariate, so that they make `total`."""
    people = np.sum([each.people for each in overviews], axis=0).clip(0)
    gone = np.sum([each.incomplete or 0 * people for each in overviews], axis=0).clip(0)
    shares = gone if gone.any() else people + 1
    kept = (people - (people.sum() - total) * shares / shares.sum()).clip(0)
    running = np.round(total * kept.cumsum() / (kept.sum() or 1))
    return [int(count) for count in np.diff(running, prepend=0)]
