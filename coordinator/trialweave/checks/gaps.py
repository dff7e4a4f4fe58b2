"""Variables that trials never collected, and losses that are heavy or unequal."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from trialweave.analyses.federation import Federation
from trialweave.checks.flow import randomised_trials, total_lost
from trialweave.checks.results import SMALL_TRIALS, Finding, Gaps, Group
from trialweave_protocol.cohorts import CohortDefinition
from trialweave_protocol.operations.arms import CompareArms
from trialweave_protocol.operations.regress import Regress
from trialweave_protocol.operations.standing import Overview
from trialweave_protocol.roster import Roster

# Shares of the people randomised. A trial is named for the second, if all together are not heavy.
_HEAVY, _HEAVY_IN_A_TRIAL, _UNEQUAL = 0.2, 0.3, 0.05
_BEYOND_CHANCE = 2.5  # standard errors
_FEWEST_RANDOMISED = 40  # for a trial's own share to mean much
_ARMS = "control", "treated"


def uncollected_findings(federation: Federation) -> Iterator[Finding]:
    """Of the trials that take part all the same. The others are listed as left out."""
    roster, lacking = federation.roster, defaultdict[str, set[str]](set)
    read: dict[str, set[str]] = defaultdict(set)
    for permit in federation.permits:
        for trial in roster.overviews(permit.rows, permit.sites):
            for name in (*permit.rows.modelled, *permit.rows.visits.values()):
                read[name].add(trial)
            for name in roster.uncollected(permit.rows, trial):
                lacking[name].add(trial)
    # A learner can do without a variable, but a regression would not be the one that was planned.
    regression = any(permit.kind in (Regress, CompareArms) for permit in federation.permits)
    for name, trials in sorted(lacking.items()):
        nowhere = trials == read[name]
        message = (
            f"{name} was not collected at any site: {', '.join(sorted(trials))}. Check its "
            "spelling and each site's columns, or remove it from the analysis."
            if nowhere
            else f"{name} was not collected (if it was, check its column's name) at: "
            + ", ".join(sorted(trials))
        )
        fatal = nowhere and regression
        yield Finding(
            check="missing", trials=sorted(trials), variable=name, fatal=fatal, message=message
        )


def loss_findings(federation: Federation) -> Iterator[Finding]:
    rows, trials = randomised_trials(federation)
    roster = federation.roster
    if not (rows and rows.outcome and trials):
        return
    lost = total_lost(roster, trials)
    randomised = np.sum([each.people for each in trials.values()], axis=0).clip(0) + lost
    shares, what = lost / randomised.clip(1), _lacked(rows)
    about = "about " * any(roster.standings[name].policy != "open" for name in trials)
    named, problems = list(trials), []
    if (whole := lost.sum() / max(randomised.sum(), 1)) >= _HEAVY:
        problems.append(f"{about}{whole:.0%} of the people randomised lack {what}")
    elif heavy := [name for name, each in trials.items() if _is_heavy(each)]:
        problems.append(f"over {_HEAVY_IN_A_TRIAL:.0%} lack {what} at {', '.join(heavy)}")
        named = heavy
    # A network's arms are of different trials, so their losses cannot be compared.
    if rows.arms == 2 and _is_unequal(shares, randomised, len(trials) * bool(about)):
        each = " against ".join(f"{shares[arm]:.0%} of the {_ARMS[arm]} arm" for arm in (1, 0))
        opening = "loss is unequal," if problems else f"the arms lack {what} unequally,"
        problems.append(f"{opening} {about}{each}")
        named = list(trials)
    if problems:
        text = "; ".join(problems)
        message = f"{text[0].upper()}{text[1:]}. The result rests on what is assumed of them."
        yield Finding(check="missing", trials=named, variable=rows.outcome.column, message=message)


def _lacked(rows: CohortDefinition) -> str:
    return "the outcome" + " or a covariate" * bool(rows.cohort and rows.complete and rows.terms)


def _is_heavy(overview: Overview) -> bool:
    randomised = sum(overview.people) + sum(overview.lost)
    return randomised >= _FEWEST_RANDOMISED and sum(overview.lost) > _HEAVY_IN_A_TRIAL * randomised


def _is_unequal(shares: np.ndarray, randomised: np.ndarray, noise_variance: int) -> bool:
    if not randomised.all():
        return False
    share, gap = np.average(shares, weights=randomised), np.ptp(shares)
    variance = np.sum(share * (1 - share) / randomised + noise_variance / randomised**2)
    return bool(gap >= max(_UNEQUAL, _BEYOND_CHANCE * math.sqrt(variance)))


def gaps_by_trial(federation: Federation, baseline: Sequence[Group]) -> list[Gaps]:
    """The small trials have one row together. So that it adds up, one alone does too."""
    rows, trials = randomised_trials(federation)
    if rows is None:
        return []
    groups = {name: {name: each} for name, each in trials.items() if each.large}
    if small := {name: each for name, each in trials.items() if not each.large}:
        groups[SMALL_TRIALS] = small
    gaps = [_gaps(federation.roster, rows, name, own, baseline) for name, own in groups.items()]
    return gaps if any(each.outcome or each.covariates or each.uncollected for each in gaps) else []


def _gaps(
    roster: Roster,
    rows: CohortDefinition,
    name: str,
    trials: Mapping[str, Overview],
    baseline: Sequence[Group],
) -> Gaps:
    people = max(sum(sum(each.people) for each in trials.values()), 0)
    lost = int(total_lost(roster, trials).sum())
    arms = [group for group in baseline if group.trial == name]
    uncollected = set.intersection(*({*roster.uncollected(rows, trial)} for trial in trials))
    lacking = {
        variable: min(max(sum(group.lacking.get(variable, 0) for group in arms), 0), people)
        for variable in rows.covariates
        if variable not in uncollected and any(variable in group.lacking for group in arms)
    }
    return Gaps(
        trial=name,
        randomised=people + lost,
        outcome=lost,
        covariates=lacking,
        uncollected=sorted(uncollected),
    )
