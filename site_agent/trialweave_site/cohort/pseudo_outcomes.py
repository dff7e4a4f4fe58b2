"""Each person's outcome as one number, whether it was seen, censored or missed."""

from dataclasses import replace

import numpy as np

from trialweave_numerics.pseudo_outcomes.dropout import (
    carried_forward,
    visits_stayed,
    without_dropout,
)
from trialweave_numerics.pseudo_outcomes.nuisances import Predictors, PseudoOutcomes
from trialweave_numerics.pseudo_outcomes.released import Course, from_released
from trialweave_protocol.operations.losses import Losses, stages_of
from trialweave_protocol.wire import Floats
from trialweave_site.cohort.at_the_horizon import uncensored
from trialweave_site.cohort.cohort import Cohort, SiteCohort


def scored(cohort: Cohort) -> Cohort:
    """With pseudo-outcomes from models of the trial's own rows, so only for a fixed request."""
    if isinstance(cohort, SiteCohort):
        trials = {name: scored(each) for name, each in cohort.trials.items()}
        outcome = np.concatenate([each.outcome for each in trials.values()])
        return replace(cohort, outcome=outcome, trials=trials, recorded=cohort)
    outcome = cohort.shifted(cohort.remember(pseudo_outcomes).values)
    return replace(cohort, outcome=outcome, recorded=cohort)


def pseudo_outcomes(cohort: Cohort) -> PseudoOutcomes:
    rows, observed = cohort.rows, cohort.observed
    values, binary, weights = rows.kind.steadied(cohort), rows.scale.binary, np.ones(len(cohort))
    if rows.model.horizon:
        values, timed = values.copy(), cohort if observed.all() else cohort.take(observed)
        values[observed], weights[observed] = timed.remember(uncensored)
        binary &= bool(np.isin(values[observed], (0, 1)).all())
    if observed.all():
        return PseudoOutcomes(values, weights)
    people = Predictors(cohort.covariates, rows.levels, cohort.arm)
    # A regression weights or imputes by itself, with no limit, and the gate must allow for that.
    values, trims = np.where(observed, values, np.nan), not rows.outcome_handling
    found = without_dropout(people, values, cohort.earlier, binary, trims)
    return found._replace(weights=weights * found.weights)


def steered_outcomes(cohort: Cohort, losses: Losses | None, expected: Floats) -> Floats:
    """Each uses the person's own row, and what the request says is `expected` of them."""
    values = cohort.rows.kind.score(cohort)
    return from_released(cohort.rows, course_of(cohort), values, expected, losses)


def course_of(cohort: Cohort) -> Course:
    stages, people = stages_of(cohort.rows), (cohort.covariates, cohort.arm)
    latest = np.full((len(cohort), stages), np.nan)
    if horizon := cohort.rows.model.horizon:
        time = np.nan_to_num(cohort.outcome)
        censored = ~cohort.event & ~cohort.competing & (time < horizon)
        return Course(*people, time / horizon * stages, censored, latest)
    latest[:, 1:] = carried_forward(cohort.earlier)
    stayed = visits_stayed(cohort.outcome, cohort.earlier)
    return Course(*people, stayed.astype(np.float64), stayed < stages, latest)
