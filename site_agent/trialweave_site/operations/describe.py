"""Each covariate's blurred counts. The points follow from figures that were blurred first."""

from typing import Any

import numpy as np

from trialweave_numerics.marginals import splitting
from trialweave_protocol.operations.describe import Describe, Marginal
from trialweave_protocol.wire import Floats
from trialweave_site.checks.columns import known
from trialweave_site.cohort.cohort import Cohort
from trialweave_site.unreleased import Counts, Deciding, Means


def describe(request: Describe, cohort: Cohort) -> Deciding:
    people = Counts(["people"], [len(cohort)])
    (blurred,) = yield people
    marginals = []
    for place, (name, covariate) in enumerate(request.rows.covariates.items()):
        present = known(values := cohort.covariates[:, place])
        marginal: dict[str, Any] = {"missing": Counts([f"{name}[]"], [len(values) - len(present)])}
        if covariate.levels:
            marginal["levels"] = Counts(covariate.cells(name), cohort.level_counts(place))
        else:
            marginal["moments"] = Means([name], values[:, None])
            fractional = np.count_nonzero(present != present.round())
            marginal["fractional"] = Counts([f"{name} not whole"], [fractional])
            seen = {}
            for field, statistic in marginal.items():
                seen[field] = yield statistic
            ordered = np.sort(present)
            marginal["splits"] = yield from _splits(name, ordered, blurred, Marginal(**seen))
        marginals.append(marginal)
    return {"people": people, "marginals": marginals}


def _splits(name: str, ordered: Floats, people: int, seen: Marginal) -> Deciding:
    names: list[str] = []
    counts: list[int] = []
    steps = splitting(people, seen)
    splits = next(steps, None)
    while splits:
        start = len(names)
        firsts, lasts = ordered.searchsorted(splits, "right").T.tolist()
        ties = ordered.searchsorted([each.point for each in splits], "left").tolist()
        for (low, point), first, tied, last in zip(splits, firsts, ties, lasts, strict=True):
            names += [f"{name} between {low!r} and {point!r}", f"{name} at {point!r}"]
            counts += [tied - first, last - tied]
        blurred = yield Counts(names[start:], counts[start:])
        try:
            splits = steps.send(blurred)
        except StopIteration:
            break
    return Counts(names, counts)
