"""A population's means and counts, weighted if it is a survey."""

from typing import Any

import numpy as np

from trialweave_protocol.operations.summarise import Summarise
from trialweave_site.cohort.cohort import Cohort
from trialweave_site.unreleased import Counts, Means, Unreleased


def summarise(request: Summarise, cohort: Cohort) -> Unreleased:
    rows, weights = request.rows, np.ones(len(cohort))
    weighted = f" weighted by {rows.weights}" if rows.weights else ""
    if cohort.weight is not None and cohort.weight.any():
        weights = cohort.weight / cohort.weight.mean()
    numbers, varied, levels = {}, {}, dict[str, float]()
    for place, (name, covariate) in enumerate(rows.covariates.items()):
        if covariate.levels:
            counts = cohort.level_counts(place) * 1.0
            if cohort.weight is not None:
                level = cohort.cells(place) // rows.arms
                counts = np.bincount(level, weights, len(counts) + 1)[:-1] * 1.0
            names = [cell + weighted for cell in covariate.cells(name)]
            levels |= dict(zip(names, counts.round(), strict=True))
            continue
        known = ~np.isnan(values := cohort.covariates[:, place])
        present = values if known.all() else values[known]
        half = (len(present) - 1) // 2
        middle = np.partition(present, half)[half] if len(present) else 0
        varied[f"{name} not at its median"] = np.count_nonzero(present != middle)
        numbers[name + weighted] = values
        if weighted and weights[known].any():
            # Values whose plain mean and spread are the weighted ones.
            mean = np.average(values[known], weights=weights[known])
            spread = np.sqrt(weights / weights[known].mean()) * (values - mean)
            numbers[name + weighted] = mean + spread - spread[known].mean()
    missing = np.isnan(cohort.covariates).sum(axis=0)
    columns = np.reshape(list(numbers.values()), (len(numbers), len(cohort))).T
    # Of all the people, or the noise would tell whether the heaviest has a level.
    part = max(1 + 2 * weights.std(), weights.max() / 2) if len(weights) else 1.0
    summary: dict[str, Any] = {
        "numbers": Means(list(numbers), columns),
        "varied": Counts(list(varied), list(varied.values())),
        "levels": Counts(list(levels), list(levels.values()), part=part),
        "missing": Counts([f"{name}[]" for name in rows.covariates], missing),
    }
    if rows.weights and cohort.weight is not None:
        summary["weights"] = Means([rows.weights], cohort.weight[:, None])
    return summary
