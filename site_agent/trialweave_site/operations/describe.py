"""Each covariate's blurred counts. The points follow from figures that were blurred first."""

from typing import Any

import numpy as np

from trialweave_numerics.marginals import splitting
from trialweave_protocol.operations.describe import Describe, Marginal
from trialweave_protocol.wire import Floats
from trialweave_site.cohort.cohort import Cohort
from trialweave_site.unreleased import Counts, Deciding, Means


def describe(request: Describe, cohort: Cohort) -> Deciding:
    people = Counts(["people"], [len(cohort)])
    (blurred,) = yield people
    marginals = []
    for (name, covariate), values in zip(
        request.rows.covariates.items(), cohort.covariates.T, strict=True
    ):
        known = values[~np.isnan(values)]
        marginal: dict[str, Any] = {"missing": Counts([f"{name}[]"], [len(values) - len(known)])}
        if covariate.levels:
            names = covariate.cells(name)
            counts = np.bincount(known.astype(np.intp), minlength=len(names))
            marginal["levels"] = Counts(names, counts)
        else:
            marginal["moments"] = Means([name], values[:, None])
            marginal["fractional"] = Counts([f"{name} not whole"], [np.sum(known != known.round())])
            seen = {}
            for field, statistic in marginal.items():
                seen[field] = yield statistic
            marginal["splits"] = yield from _splits(name, np.sort(known), blurred, Marginal(**seen))
        marginals.append(marginal)
    return {"people": people, "marginals": marginals}


def _splits(name: str, ordered: Floats, people: int, seen: Marginal) -> Deciding:
    names: list[str] = []
    counts: list[int] = []
    steps = splitting(people, seen)
    splits = next(steps, None)
    while splits:
        start = len(names)
        for low, point in splits:
            first, last = ordered.searchsorted([low, point], "right")
            tied = ordered.searchsorted(point, "left")
            names += [f"{name} between {low!r} and {point!r}", f"{name} at {point!r}"]
            counts += [tied - first, last - tied]
        blurred = yield Counts(names[start:], counts[start:])
        try:
            splits = steps.send(blurred)
        except StopIteration:
            break
    return Counts(names, counts)
