"""Folds drawn from a regression's sums, against real folds of its rows."""

import numpy as np
import pytest

from trialweave_numerics.fusion.folds import simulated_folds, squared_loss
from trialweave_numerics.terms.moments import Moments


def sums(design, outcome):
    return Moments(design.T @ design, outcome @ design, 0, len(outcome))


@pytest.mark.parametrize(("width", "count"), [(1, 5), (4, 10), (30, 10)])
def test_held_out_parts_add_up_to_the_whole_and_vary_as_real_ones(width, count):
    random = np.random.default_rng(width)
    design = random.normal(size=(200, width)) * np.geomspace(1e-4, 1e4, width)
    whole = sums(design, random.normal(size=200))
    folds = simulated_folds(whole, count)
    assert sum(held.cross for _, held in folds) == pytest.approx(whole.cross)
    for training, held in folds:
        assert training.cross + held.cross == pytest.approx(whole.cross)
        assert training.gram + held.gram == pytest.approx(whole.gram)
    departures = np.array([held.cross - whole.cross / count for _, held in folds])
    spread = np.trace(np.linalg.solve(whole.gram, departures.T @ departures))
    assert spread == pytest.approx(width * (count - 1) / count)


def test_folds_do_not_depend_on_which_eigenvectors_are_found():
    random = np.random.default_rng(0)
    # With equal eigenvalues, rounding error alone chooses the eigenvectors.
    designs = [np.linalg.qr(random.normal(size=(50, 6)))[0] for _ in range(2)]
    first, second = (simulated_folds(sums(each, each.sum(axis=1)), 5) for each in designs)
    assert first[0][1].cross == pytest.approx(second[0][1].cross)


@pytest.mark.parametrize("width", [4, 14])
@pytest.mark.parametrize("threshold", [0, 2])
def test_the_loss_is_that_of_real_folds_on_average(width, threshold):
    def loss(folds):
        total = 0
        for training, held in folds:
            fit = np.linalg.solve(training.gram, training.cross)
            total += squared_loss(held, fit * (fit**2 * np.diag(training.gram) > threshold**2))
        return total

    random, fold, gaps = np.random.default_rng(0), np.arange(1000) % 10, []
    for _ in range(200):
        design = random.normal(size=(1000, width))
        outcome = design[:, :2] @ [0.2, 0.06] + random.normal(size=1000)
        parts = [(fold != each, fold == each) for each in range(10)]
        real = [[sums(design[rows], outcome[rows]) for rows in pair] for pair in parts]
        gaps.append(loss(simulated_folds(sums(design, outcome), 10)) - loss(real))
    # Scoring on the training rows would be too low by 4 to 28.
    assert abs(np.mean(gaps)) < 1.5
