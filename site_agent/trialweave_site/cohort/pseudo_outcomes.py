"""Each person's outcome as one number, whether it was seen, censored or missed."""

from dataclasses import replace

import numpy as np

from trialweave_numerics.pseudo_outcomes.dropout import (
    carried_forward,
    visits_stayed,
    without_dropout,
)
from trialweave_numerics.pseudo_outcomes.nuisances import Predictors
from trialweave_numerics.pseudo_outcomes.released import Course, from_released
from trialweave_protocol.operations.losses import Losses, stages_of
from trialweave_protocol.wire import Floats
from trialweave_site.cohort.at_the_horizon import at_the_horizon
from trialweave_site.cohort.cohort import Cohort, SiteCohort


def scored(cohort: Cohort) -> Cohort:
    """With pseudo-outcomes from models of the trial's own rows, so only for a fixed request."""
    if isinstance(cohort, SiteCohort):
        trials = {name: scored(each) for name, each in cohort.trials.items()}
        outcome = np.concatenate([each.outcome for each in trials.values()])
        return replace(cohort, outcome=outcome, trials=trials, recorded=cohort)
    return replace(cohort, outcome=cohort.remember(pseudo_outcomes), recorded=cohort)


def pseudo_outcomes(cohort: Cohort) -> Floats:
    rows, observed = cohort.rows, cohort.observed
    values, binary = rows.kind.steadied(cohort), rows.scale.binary
    if rows.model.horizon:
        values = values.copy()
        values[observed] = at_the_horizon(cohort if observed.all() else cohort.take(observed))
        binary &= bool(np.isin(values[observed], (0, 1)).all())
    if observed.all():
        return values
    values = np.where(observed, values, np.nan)
    people = Predictors(cohort.covariates, rows.levels, cohort.arm)
    return without_dropout(people, values, cohort.earlier, binary)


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
