"""What the regression methods say about their sources: trials' answers and published studies."""

from collections.abc import Collection, Mapping

import numpy as np

from trialweave.analyses.federation import Federation
from trialweave.analyses.meta.result import key_of
from trialweave.analyses.meta.seating import POOL
from trialweave.analyses.results import alterations, grouped
from trialweave.analyses.steps import Failure
from trialweave_protocol.operations.products import Summaries
from trialweave_protocol.operations.regress import Regressions
from trialweave_protocol.plan.meta import Regression
from trialweave_protocol.plan.published import Study
from trialweave_protocol.variables import Rows

_LARGE_POOL = 1 / 3

Answers = Mapping[str, Regressions | Summaries]


def published_beside(options: Regression, federation: Federation) -> dict[str, Study]:
    studies = options.published.studies if options.published else {}
    for name in studies.keys() & federation.trials.keys():
        if options.trial_sites.includes(federation.trials[name].site):
            raise Failure(
                f"{name!r} is both a trial here and a study in {options.table}, so it would count "
                "twice. Remove its rows from the table, or rename it if it is another trial."
            )
    return studies


def pooled_means(answers: Answers) -> dict[str, float]:
    """Each term's mean over the people of the trials that give it."""
    means = {}
    for term in {term for answer in answers.values() for term in answer.means}:
        giving = [answer for answer in answers.values() if term in answer.means]
        sizes = [answer.participants.n for answer in giving]
        means[term] = float(np.average([answer.means[term] for answer in giving], weights=sizes))
    return means


def unestimated(rows: Rows, keys: Collection[str]) -> list[str]:
    """About the moderators that have none of their interactions among these keys."""
    return [
        f"No trial shows within itself how the effect varies with {name}. If each trial has one "
        "value of it, use two-stage with `trial_moderators`; otherwise its groups may be too small"
        for name in rows.moderators
        if not any(key_of(term) in keys for term in rows.terms_of([name]))
    ]


def source_warnings(options: Regression, answers: Answers, random: bool) -> list[str]:
    unadjusted = grouped(
        (name, f"Not adjusted for {term} (constant there, or withheld) at")
        for name, answer in answers.items()
        for term in answer.unadjusted_for
    )
    altered = alterations({name: answer.participants for name, answer in answers.items()})
    warnings = [*unadjusted, *altered, *(options.published.notes if options.published else ())]
    sizes = {name: answer.participants.n for name, answer in answers.items()}
    if random and (share := sizes.get(POOL, 0) / sum(sizes.values())) > _LARGE_POOL:
        warnings.append(
            f"The pool holds {share:.0%} of the people and counts as one trial, so variation "
            "between its members is not measured. A trial that is too small for one of the plan's "
            "regressions is pooled in all, so rare outcomes and many variables enlarge the pool"
        )
    return warnings
