"""Censored times: the Cox likelihood, beside the curves that the protocol defines."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from trialweave_numerics.tall_matrices import weighted_products
from trialweave_protocol.outcomes.curves import (
    from_the_end,
    kaplan_meier,
    pseudo_values,
    restricted_mean,
)
from trialweave_protocol.wire import Flags, Floats, Integers

__all__ = ["kaplan_meier", "partial_likelihood", "pseudo_values", "restricted_mean"]


class PartialLikelihood(NamedTuple):
    value: float
    information: Floats
    score: Floats
    # People × coefficients: the score residuals. Only a sandwich needs them, and they are costly.
    contributions: Callable[[], Floats]
    expected: Floats  # each person's cumulative hazard


def partial_likelihood(
    design: Floats, linear: Floats, time: Floats, event: Flags, efron: bool
) -> PartialLikelihood:
    """Of one stratum at the linear predictor `linear`, with Efron's or Breslow's rule for ties."""
    times, position = np.unique(time, return_inverse=True)
    linear = np.maximum(linear - linear.max(), -300)
    # Arrays have a row for each coefficient, so that each one's values stay together.
    centred, risks = (design - design.mean(axis=0)).T, np.exp(linear)

    def by_time(values: Floats, where: Integers) -> Floats:
        return np.bincount(where, values, len(times)).astype(np.float64, copy=False)

    # One line for each event. Efron takes a growing fraction of its ties out of the risk set.
    events = np.flatnonzero(event)
    own, when = position[events], np.sort(position[events])
    ties = np.bincount(when, minlength=len(times))
    fraction = efron * (np.arange(len(when)) - np.searchsorted(when, when)) / ties[when]

    def at_risk(values: Floats) -> Floats:
        tied = by_time(values[events], own)[when]
        return from_the_end(by_time(values, position))[when] - fraction * tied

    def exposure(hazards: Floats) -> Floats:
        passed = np.cumsum(by_time(hazards, when))[position]
        passed[events] -= by_time(fraction * hazards, when)[own]
        return passed * risks

    sums = at_risk(risks)
    means = np.reshape(
        [at_risk(risks * each) / sums for each in centred], (len(centred), len(when))
    )
    expected = exposure(1 / sums)

    def contributions() -> Floats:
        parts = centred * (event - expected)
        for part, mean in zip(parts, means, strict=True):
            part += exposure(mean / sums)
            part[events] -= by_time(mean, when)[own] / ties[own]
        return parts.T

    return PartialLikelihood(
        value=float(linear[events].sum() - np.log(sums).sum()),
        information=weighted_products(centred.T, expected.clip(0)) - means @ means.T,
        score=centred @ (event - expected),
        contributions=contributions,
        expected=expected,
    )
