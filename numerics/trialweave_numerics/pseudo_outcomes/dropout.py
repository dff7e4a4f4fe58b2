"""Outcomes that are missing at random, given the arm, the covariates and any earlier visits."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from trialweave_numerics.pseudo_outcomes.nuisances import (
    LARGEST_WEIGHT,
    NOTABLE_LOSS,
    Predictors,
    PseudoOutcomes,
    mean_model,
)
from trialweave_numerics.pseudo_outcomes.trimming import Chain, most_weight, trimmed
from trialweave_protocol.bases import Term
from trialweave_protocol.wire import Flags, Floats, Integers

_MOST_LEVERAGE = 0.7

# From what the pseudo-outcomes count for in some totals, to what the outcomes then count for.
Carry = Callable[[Floats], Floats]


class Augmented(NamedTuple):
    values: Floats
    expected: Floats
    weights: Floats


def without_dropout(
    people: Predictors, values: Floats, earlier: Floats, binary: bool, trims: bool = True
) -> PseudoOutcomes:
    """`values` is NaN for those who left, and `earlier` has a column per visit before it."""
    chain = _back_from_last_visit(people, values, earlier, binary, None)
    most = most_weight(chain, values, people.arm, one_model=not earlier.shape[1])
    if not (trims and (np.abs(np.vstack([chain.weights, chain.influence])) > most).any()):
        return PseudoOutcomes(chain.values, chain.weights)
    # Whoever was heavy is still given as heavy, up to the limit.
    weights = np.minimum(np.abs(chain.weights), most)
    chain = _back_from_last_visit(people, values, earlier, binary, most)
    chain = chain._replace(weights=np.maximum(np.abs(chain.weights), weights))
    return trimmed(chain, values, people.arm, most)


def _back_from_last_visit(
    people: Predictors, values: Floats, earlier: Floats, binary: bool, most: Floats | None
) -> Chain:
    """Each step stands in for the people who left at that visit."""
    values, stayed = values.copy(), visits_stayed(values, earlier)
    weights, expected = np.ones(len(values)), np.zeros(len(values))
    steps: list[tuple[Flags, Carry]] = []
    for visit in reversed(range(earlier.shape[1] + 1)):
        present = stayed >= visit
        if not np.isnan(values[present]).any():
            continue
        history = carried_forward(earlier[present, :visit])
        covariates = np.column_stack([people.covariates[present], history])
        known = Predictors(covariates, [*people.levels, *[0] * visit], people.arm[present])
        # The latest visit foretells the outcome, however few people there are to show it.
        latest: list[Term] = [(line,) for line in known.library.shapes[-1].lines] if visit else []
        left = None if most is None else (most / np.abs(weights).clip(1))[present]
        found, carry = _step(known, values[present], latest, binary, left)
        values[present], weights[present] = found.values, weights[present] * found.weights
        if not steps:
            expected[present] = found.expected
        steps.append((present, carry))
        binary = False
    influence = (people.arm == np.unique(people.arm)[:, None]).astype(np.float64)
    for present, carry in reversed(steps):
        influence[:, present] = carry(influence[:, present])
    return Chain(np.nan_to_num(values), weights, expected, influence)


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
    return _step(people, values, given, binary, None)[0]


def _step(
    people: Predictors, values: Floats, given: list[Term], binary: bool, most: Floats | None
) -> tuple[Augmented, Carry]:
    stayed, everyone = ~np.isnan(values), np.ones(len(values), dtype=bool)
    if not stayed.any():
        return Augmented(values, values, stayed * 1.0), np.zeros_like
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
    own = weights if most is None else weights.clip(-most, most)
    # Each person is predicted as if by the others alone. Their outcome still moves their own
    # pseudo-outcome by `own` at most, since it moves the prediction too.
    weights = stayed * (1 + (own - 1) / (1 - leverages))
    columns = design.columns

    def carry(counts: Floats) -> Floats:
        through_model = (counts * (1 - weights) * slopes) @ columns @ covariance @ columns.T
        return counts * weights + stayed * through_model

    values = means + weights * np.nan_to_num(values - means)
    return Augmented(values, means, weights if most is None else own), carry
