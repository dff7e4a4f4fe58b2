"""Outcomes that are missing at random, given the arm, the covariates and any earlier visits."""

from typing import NamedTuple

import numpy as np

from trialweave_numerics.pseudo_outcomes.nuisances import (
    LARGEST_WEIGHT,
    NOTABLE_LOSS,
    Predictors,
    PseudoOutcomes,
    mean_model,
)
from trialweave_protocol.bases import Term
from trialweave_protocol.wire import Floats, Integers

_MOST_LEVERAGE = 0.7


class Augmented(NamedTuple):
    values: Floats
    expected: Floats
    weights: Floats


def without_dropout(
    people: Predictors, values: Floats, earlier: Floats, binary: bool
) -> PseudoOutcomes:
    """`values` is NaN for those who left, and `earlier` has a column per visit before it.

    Going back from the last visit, each step stands in for the people who left at that one.
    """
    values, stayed = values.copy(), visits_stayed(values, earlier)
    weights = np.ones(len(values))
    for visit in reversed(range(earlier.shape[1] + 1)):
        present = stayed >= visit
        if not np.isnan(values[present]).any():
            continue
        history = carried_forward(earlier[present, :visit])
        covariates = np.column_stack([people.covariates[present], history])
        known = Predictors(covariates, [*people.levels, *[0] * visit], people.arm[present])
        # The latest visit foretells the outcome, however few people there are to show it.
        latest: list[Term] = [(line,) for line in known.library.shapes[-1].lines] if visit else []
        found = augmented(known, values[present], latest, binary)
        values[present], weights[present] = found.values, weights[present] * found.weights
        binary = False
    return PseudoOutcomes(np.nan_to_num(values), weights)


def visits_stayed(values: Floats, earlier: Floats) -> Integers:
    """The number of the last visit that each person came to, which is 0 for none."""
    seen = ~np.isnan(np.column_stack([earlier, values]))
    return np.max(seen * np.arange(1, seen.shape[1] + 1), axis=1)


def carried_forward(visits: Floats) -> Floats:
    """A visit that someone skipped takes the value of their previous one."""
    latest = np.maximum.accumulate(~np.isnan(visits) * np.arange(visits.shape[1]), axis=1)
    return np.take_along_axis(visits, latest, axis=1)


def augmented(people: Predictors, values: Floats, given: list[Term], binary: bool) -> Augmented:
    """m + w·(y − m), with m the outcome's model and w the inverse chance of staying, or 0."""
    stayed, everyone = ~np.isnan(values), np.ones(len(values), dtype=bool)
    if not stayed.any():
        return Augmented(values, values, stayed * 1.0)
    of_outcome, of_staying = given, []
    if np.mean(~stayed) >= NOTABLE_LOSS:
        of_outcome = list(dict.fromkeys([*given, *people.evident(values, stayed, binary)]))
        of_staying = people.evident(stayed * 1.0, everyone, True)
    # What predicts either one is a suspect in the other, since bias takes an error in both.
    design = people.design(of_staying, of_outcome, stayed * 1.0, everyone)
    chance = mean_model(design, stayed * 1.0, everyone, True).means
    weights = stayed / np.maximum(chance, min(1 / LARGEST_WEIGHT, stayed.mean() / 3))

    design = people.design(of_outcome, of_staying, values, stayed)
    means, slopes, covariance = mean_model(design, values, stayed, binary)
    moving = design.columns @ covariance
    # Through the model, an outcome also stands for whomever the weights leave unmatched. With that
    # in its weight, the pseudo-outcomes' spread shows the cost of any extrapolation.
    weights += stayed * (moving @ (((1 - weights) * slopes) @ design.columns))
    leverages = np.minimum(slopes * np.sum(moving * design.columns, axis=1), _MOST_LEVERAGE)
    # Each person is predicted as if by the others alone.
    weights = stayed * (1 + (weights - 1) / (1 - leverages))
    return Augmented(means + weights * np.nan_to_num(values - means), means, weights)
