"""A cohort as a baseline table sees it."""

import numpy as np

from trialweave_protocol.wire import Floats
from trialweave_site.cohort.cohort import Cohort


def number_columns(cohort: Cohort) -> dict[str, Floats]:
    """Each variable that is measured on a scale, the outcome included, with NaN where missing."""
    covariates = dict(zip(cohort.rows.covariates, cohort.covariates.T, strict=True))
    return {name: covariates.get(name, cohort.outcome) for name in cohort.rows.numbers}


def known(values: Floats) -> Floats:
    return values[~missing] if (missing := np.isnan(values)).any() else values
