"""Censored times: the Cox likelihood, beside the curves that the protocol defines."""

from typing import NamedTuple

import numpy as np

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
    contributions: Floats  # people × coefficients: the score residuals, which sum to the score
    expected: Floats  # each person's cumulative hazard


def partial_likelihood(
    design: Floats, linear: Floats, time: Floats, event: Flags, efron: bool
) -> PartialLikelihood:
    """Of one stratum at the linear predictor `linear`, with Efron's or Breslow's rule for ties."""
    times, position = np.unique(time, return_inverse=True)
    linear = np.maximum(linear - linear.max(), -300)
    columns = np.column_stack([np.ones(len(time)), design - design.mean(axis=0)])
    risks = np.exp(linear)[:, None] * columns

    def by_time(values: Floats, where: Integers) -> Floats:
        return np.column_stack([np.bincount(where, each, len(times)) for each in values.T])

    # One line for each event. Efron takes a growing fraction of its ties out of the risk set.
    when = np.sort(position[event])
    ties = np.bincount(when, minlength=len(times))
    fraction = (efron * (np.arange(len(when)) - np.searchsorted(when, when)) / ties[when])[:, None]
    sums = from_the_end(by_time(risks, position))[when]
    sums -= fraction * by_time(risks[event], position[event])[when]
    means = sums / sums[:, :1]
    hazards = means / sums[:, :1]
    exposure = np.cumsum(by_time(hazards, when), axis=0)[position]
    exposure -= event[:, None] * by_time(fraction * hazards, when)[position]
    exposure *= risks[:, :1]

    expected, centred = exposure[:, 0], columns[:, 1:]
    typical = (by_time(means, when) / np.maximum(ties, 1)[:, None])[position, 1:]
    return PartialLikelihood(
        value=float(linear[event].sum() - np.log(sums[:, 0]).sum()),
        information=(centred.T * expected) @ centred - means[:, 1:].T @ means[:, 1:],
        contributions=event[:, None] * (centred - typical)
        - (expected[:, None] * centred - exposure[:, 1:]),
        expected=expected,
    )
