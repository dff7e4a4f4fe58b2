"""A cohort as a baseline table sees it."""

import numpy as np

from trialweave_protocol.wire import Floats
from trialweave_site.cohort.cohort import Cohort


def number_columns(cohort: Cohort) -> dict[str, Floats]:
    """Each variable that is measured on a scale, the outcome included, with NaN where missing."""
    covariates = dict(zip(cohort.rows.covariates, cohort.covariates.T, strict=True))
    return {name: covariates.get(name, cohort.outcome) for name in cohort.rows.numbers}


def suspect_columns(cohort: Cohort) -> dict[str, Floats]:
    """Those, to search for codes and implausible values. One visit stands for a repeated outcome:
    the farthest out, so that a person still counts once."""
    columns, visits = number_columns(cohort), cohort.randomised().visits
    if cohort.rows.outcome and visits is not None and len(seen := known(visits.ravel())):
        farthest = np.nan_to_num(np.abs(visits - np.median(seen)), nan=-1).argmax(axis=1)
        columns[cohort.rows.outcome.column] = visits[np.arange(len(visits)), farthest]
    return columns


def known(values: Floats) -> Floats:
    return values[~missing] if (missing := np.isnan(values)).any() else values
