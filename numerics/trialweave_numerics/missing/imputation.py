"""Multiple imputation by chained equations within each arm, and Rubin's rules."""

from collections.abc import Sequence

import numpy as np
from numpy.random import Generator

from trialweave_numerics.missing.draws import (
    balanced_normal,
    drawn_events,
    drawn_numbers,
    drawn_regression,
)
from trialweave_protocol.wire import Flags, Floats, Integers

_SWEEPS = 5
_FEWEST_KNOWN = 5  # in an arm, for a variable to have a regression there


def imputed_columns(
    start: Floats,
    blank: Flags,
    variables: Sequence[Sequence[int]],
    arm: Integers,
    count: int,
    random: Generator,
) -> Floats:
    """Imputations × people × columns, with the `blank` cells of each variable's columns redrawn.

    A level's indicator and a spline's terms are drawn as numbers, and not rounded. That keeps their
    means and cross-products with everything else, which are what a regression reads.
    """
    completed = np.repeat(start[None], count, axis=0)
    for own in arm == np.unique(arm)[:, None]:
        gaps = blank[own]
        drawn = [
            (columns, lacking)
            for columns in variables
            if (lacking := gaps[:, columns[0]]).any() and np.sum(~lacking) >= _FEWEST_KNOWN
        ]
        if not drawn:
            continue
        # After an intercept. The cross-products are kept up to date, so a draw reads only its gaps.
        first = np.column_stack([np.ones(len(gaps)), start[own]])
        state, products = (np.repeat(e[None], count, axis=0) for e in (first, first.T @ first))
        for columns, lacking in drawn * (_SWEEPS if len(drawn) > 1 else 1):
            _redraw(state, products, np.add(columns, 1), lacking, random)
        completed[:, own] = state[..., 1:]
    return completed


def _redraw(
    state: Floats, products: Floats, columns: Integers, lacking: Flags, random: Generator
) -> None:
    """One variable's gaps, in place."""
    count, rows = len(state), state[:, lacking]
    known = products - rows.swapaxes(1, 2) @ rows
    for place, column in enumerate(columns):
        # Given its variable's earlier columns only, so that together they are one draw.
        given = np.delete(np.arange(state.shape[-1]), columns[place:])
        order = np.append(given, column)
        slopes = np.zeros((count, state.shape[-1], 1))
        slopes[:, given, 0], sd = drawn_regression(known[:, order[:, None], order], count, random)
        noise = balanced_normal(count, len(lacking), random)[:, lacking]
        state[:, lacking, column] = rows[..., column] = (rows @ slopes)[..., 0] + sd * noise
    products[:, columns] = known[:, columns] + rows[..., columns].swapaxes(1, 2) @ rows
    products[:, :, columns] = products[:, columns].swapaxes(1, 2)


def imputed_outcomes(
    predictors: Floats, outcome: Floats, like: Integers, binary: bool, count: int, random: Generator
) -> Floats:
    """Imputations × people. A missing outcome is drawn as for the arm that the person is `like`."""
    completed, draw = np.tile(outcome, (count, 1)), drawn_events if binary else drawn_numbers
    for own in like == np.unique(like[np.isnan(outcome)])[:, None]:
        known = ~np.isnan(outcome[own])
        draws = draw(predictors[..., own, :], outcome[own], known, count, random)
        completed[:, own] = np.where(known, outcome[own], draws)
    return completed


def between(values: Floats) -> Floats:
    """What imputing adds to the covariance of the mean of these, a row for each imputation."""
    count, centred = len(values), values - values.mean(axis=0)
    return (1 + 1 / count) * centred.T @ centred / max(count - 1, 1)


def rubins_rules(fits: Sequence[tuple[Floats, Floats]]) -> tuple[Floats, Floats]:
    """From each imputation's values and covariance. No variance means no estimate, and a value has
    none unless most imputations give one."""
    if len(fits) == 1:
        return fits[0]
    values, covariances = (np.array(each) for each in zip(*fits, strict=True))
    estimated = np.einsum("mii->mi", covariances) > 0
    known = estimated.mean(axis=0) > 0.5
    whole = estimated[:, known].all(axis=1)
    if not whole.any():
        return 0 * values[0], 0 * covariances[0]
    covariance = covariances[whole].mean(axis=0) + between(values[whole])
    return values[whole].mean(axis=0) * known, covariance * np.outer(known, known)
