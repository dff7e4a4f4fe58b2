"""How the arms compare in competing events, from the counts in the large trials' standings."""

from collections.abc import Iterator, Mapping
from itertools import combinations

import numpy as np

from trialweave.analyses.federation import Federation
from trialweave.analyses.results import AnalysisResult, Estimate
from trialweave.checks.flow import randomised_trials
from trialweave.checks.results import CompetingEvents
from trialweave_protocol.wire import Floats


def competing_events(federation: Federation, result: AnalysisResult) -> list[CompetingEvents]:
    rows, trials = randomised_trials(federation)
    if not (rows and rows.treatment):
        return []
    counts, standings = [], federation.roster.standings
    for name, each in trials.items():
        if each.competing and name not in result.sites_left_out:
            guarded = standings[name].policy != "open"
            shown = np.isin(range(rows.arms), each.shown or range(rows.arms))
            people = each.analysed(guarded) * shown
            counts.append((each.competing, each.events, people, [guarded] * rows.arms))
    if not counts:
        return []
    names = dict(enumerate(rows.treatment.named))
    return list(_compared(names, *np.array(counts, dtype=float).swapaxes(0, 1)))


def _compared(
    names: Mapping[int, str], events: Floats, others: Floats, people: Floats, noise: Floats
) -> Iterator[CompetingEvents]:
    """Each array is by trial and arm, and `noise` is a count's variance.

    Least squares with a level for each trial, so that arms are compared only within trials. For two
    arms that is Mantel and Haenszel's risk difference.
    """
    sizes, arms = people.clip(1), np.eye(len(names))
    shares, steadied = events / sizes, (events.clip(0, sizes) + 0.5) / (sizes + 1)
    variances = steadied * (1 - steadied) / sizes + noise / sizes**2
    weights = people[:, :, None] * (arms - (people / people.sum(axis=1, keepdims=True))[:, None])
    information = weights.sum(axis=0)
    inverse = np.linalg.pinv(information, rcond=1e-10, hermitian=True)
    covariance = inverse @ np.einsum("kab,kb,kcb->ac", weights, variances, weights) @ inverse

    def by_arm(values: Floats) -> Floats:
        effects = inverse @ np.einsum("kab,kb->a", weights, values)
        return np.asarray(effects + np.average(values - effects, weights=people), dtype=float)

    risks, either = by_arm(shares), by_arm(shares + others / sizes)
    for control, treated in combinations(names, 2):
        contrast = arms[treated] - arms[control]
        if np.allclose(information @ inverse @ contrast, contrast):  # some trials link the two
            yield CompetingEvents(
                arms=(names[treated], names[control]),
                risks=risks[[treated, control]].clip(0, 1).tolist(),
                difference=Estimate.of(contrast @ risks, contrast @ covariance @ contrast),
                either=either[[treated, control]].clip(0, 1).tolist(),
            )
