"""Censored times as one number each, whose mean is the rows' measure at their horizon."""

import numpy as np

from trialweave_protocol.outcomes.curves import horizon_values, kaplan_meier
from trialweave_protocol.wire import Floats
from trialweave_site.cohort.cohort import Cohort


def at_the_horizon(cohort: Cohort) -> Floats:
    """Of people who all have a time. Each value depends on the others' rows."""
    return cohort.shifted(cohort.remember(uncensored)[0])


def uncensored(cohort: Cohort) -> tuple[Floats, Floats]:
    """Those values, and each person's weight when their follow-up ended."""
    rows, horizon = cohort.rows, cohort.rows.model.horizon
    assert horizon
    if rows.covariates and len(cohort):
        # A regression with no horizon need not pay for these imports.
        from trialweave_numerics.pseudo_outcomes.censoring import without_censoring
        from trialweave_numerics.pseudo_outcomes.nuisances import Predictors

        people = Predictors(cohort.covariates, rows.levels, cohort.arm)
        causes, values = (cohort.event, cohort.competing & ~cohort.event), rows.kind.score(cohort)
        return without_censoring(
            people, cohort.outcome, causes, values, horizon, rows.scale.event_free
        )
    # With nothing for censoring to depend on, the usual pseudo-values give the usual errors.
    values, weights = np.empty((2, len(cohort)))
    for own in cohort.arm == np.unique(cohort.arm)[:, None]:
        time, event, competing = cohort.outcome[own], cohort.event[own], cohort.competing[own]
        values[own] = horizon_values(time, event, competing, horizon, rows.measure)
        times, staying = kaplan_meier(time, ~(event | competing))
        weights[own] = 1 / np.append(1, staying)[np.searchsorted(times, time)]
    return values, weights
