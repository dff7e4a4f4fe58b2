"""A cohort as a baseline table sees it."""

import numpy as np

from trialweave_protocol.operations.characterise import Item, items_of
from trialweave_protocol.wire import Floats
from trialweave_site.cohort.cohort import Cohort


def item_columns(cohort: Cohort) -> dict[Item, Floats]:
    """Each number as measured and each level as 0 or 1, with NaN where missing."""
    rows = cohort.rows
    covariates = dict(zip(rows.covariates, cohort.covariates.T, strict=True))
    columns: dict[Item, Floats] = {}
    for item in items_of(rows):
        if item.outcome:
            columns[item] = cohort.event.astype(np.float64) if item.level else cohort.outcome
            continue
        columns[item] = values = covariates[item.variable]
        if item.level is not None:
            level = rows.covariates[item.variable].level_names.index(item.level)
            columns[item] = np.where(np.isnan(values), np.nan, values == level)
    return columns


def known(values: Floats) -> Floats:
    return values[~missing] if (missing := np.isnan(values)).any() else values
