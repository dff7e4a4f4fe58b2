"""Pseudo-outcomes for censored and missing outcomes, apart from the gate."""

import numpy as np
import pytest
from scipy.special import expit

from trialweave_numerics.pseudo_outcomes.censoring import without_censoring
from trialweave_numerics.pseudo_outcomes.dropout import without_dropout
from trialweave_numerics.pseudo_outcomes.nuisances import Predictors
from trialweave_protocol.outcomes.curves import incidence, restricted_mean

N = 6000


@pytest.fixture
def random():
    return np.random.default_rng(0)


def predictors(arm, *columns):
    return Predictors(np.reshape(columns, (-1, len(arm))).T, [0] * len(columns), arm)


def dropout(people, y, stayed, earlier=None, binary=False):
    earlier = np.empty((len(y), 0)) if earlier is None else earlier
    return without_dropout(people, np.where(stayed, y, np.nan), earlier, binary).values


@pytest.mark.parametrize("seed", range(6))
def test_without_covariates_the_means_are_those_of_the_curves(seed):
    """Times are tied, some fall on the horizon, and in small arms follow-up ends before it."""
    random, n, horizon = np.random.default_rng(seed), [12, 40, 300][seed % 3], 3.0
    arm, cause = np.arange(n) % 2, random.integers(0, 3, n)
    time = np.ceil(random.exponential(2, n) * 2) / 2
    event, competing = ((cause == each) & (time <= horizon) for each in (1, 2))
    time, data = np.minimum(time, horizon), (predictors(arm), np.minimum(time, horizon))
    lived = without_censoring(*data, [event, competing], time, horizon, horizon).values
    risks = without_censoring(*data, [event, competing], event * 1.0, horizon, 0).values
    for own in (arm == 0, arm == 1):
        area = restricted_mean(time[own], (event | competing)[own], horizon)
        risk = incidence(time[own], event[own], competing[own], np.array([horizon]))[0]
        assert [lived[own].mean(), risks[own].mean()] == pytest.approx([area, *risk], abs=1e-12)


def test_censoring_may_depend_on_the_covariates_and_the_arm(random):
    x, arm = random.normal(size=N), np.arange(N) % 2
    death = random.exponential(2 * np.exp(-x))
    end = random.exponential(3 * np.exp(-arm * (x + 0.5)))
    time, event = np.minimum(np.minimum(death, end), 1), death <= np.minimum(end, 1)
    treated, truth = arm == 1, np.mean(death[arm == 1] > 1)
    alive = [
        without_censoring(people, time, [event], 1.0 - event, 1, 1).values[treated].mean()
        for people in (predictors(arm, x), predictors(arm))
    ]
    assert alive[0] == pytest.approx(truth, abs=0.012)
    assert alive[1] > truth + 0.03


@pytest.mark.parametrize("shape", [np.square, np.sign, lambda x: 2 * x])
def test_dropout_that_goes_with_prognosis_biases_no_arm(random, shape):
    x, arm = random.normal(size=N), np.arange(N) % 2
    y = shape(x) * (1 + arm) + random.normal(size=N)
    stayed = random.random(N) > expit(arm * shape(x).clip(-2, 2) - 1)
    values, treated = dropout(predictors(arm, x), y, stayed), arm == 1
    assert values[treated].mean() == pytest.approx(y[treated].mean(), abs=0.06)
    assert y[treated & stayed].mean() < y[treated].mean() - 0.3


def test_earlier_visits_stand_in_for_those_who_left_after_a_poor_one(random):
    own, arm = random.normal(size=N), np.arange(N) % 2
    first, second, last = own + random.normal(0, 0.5, (3, N))
    to_second = random.random(N) > expit(first - 1.5)
    stayed = to_second & (random.random(N) > expit(second - 1.5))
    earlier = np.column_stack([first, np.where(to_second, second, np.nan)])
    earlier[::10, 0] = np.where(to_second[::10], np.nan, first[::10])
    people = predictors(arm, random.normal(size=N))
    assert dropout(people, last, stayed, earlier).mean() == pytest.approx(last.mean(), abs=0.03)
    assert dropout(people, last, stayed).mean() < last.mean() - 0.2


@pytest.mark.parametrize("n", [1, 2, 5, 40])
def test_any_trial_gets_finite_values(random, n):
    arm, columns = np.arange(n) % 2, [np.full(n, np.nan), np.ones(n), random.normal(size=n)]
    people, first = predictors(arm, *columns), np.arange(n) == 0
    for flags in (first, ~first, arm == 1, first & False):
        for binary in (False, True):
            assert np.isfinite(dropout(people, np.ones(n), flags, binary=binary)).all()
        for time in (np.zeros(n), random.random(n)):
            assert np.isfinite(without_censoring(people, time, [flags], time, 1, 1)).all()


def small_trial(seed, n=12):
    """Three visits, with a fifth lost before each of the later ones."""
    random = np.random.default_rng(seed)
    x = random.normal(size=n)
    visits = x / 2 + 0.8 * random.normal(size=n) + 0.6 * random.normal(size=(3, n))
    visits[1:][np.cumsum(random.random((2, n)) < 0.2, axis=0) > 0] = np.nan
    return predictors(np.arange(n) % 2, x), visits[2], visits[:2].T


def test_in_a_small_trial_an_outcome_counts_for_two_at_most_through_the_models_too():
    """The gate believes the weights, so an arm's total must really move by no more."""
    moves = []
    for seed in range(8):
        people, y, earlier = small_trial(seed)
        found = without_dropout(people, y, earlier, False)
        most = np.maximum(6 / np.bincount(people.arm, ~np.isnan(y)), 2)[people.arm]
        assert np.all(found.weights <= 1.01 * most)
        for person in np.flatnonzero(~np.isnan(y)):
            moved = without_dropout(people, y + 2 * (np.arange(12) == person), earlier, False)
            totals = np.bincount(people.arm, moved.values - found.values)
            moves.append(np.abs(totals).max() / 2 / max(found.weights[person], 2))
    # What is left over is from the models' own choices, which follow the outcomes.
    assert np.quantile(moves, 0.9) < 1.15
    assert max(moves) < 2


def test_trimming_does_not_depend_on_where_the_scale_starts():
    people, y, earlier = small_trial(1)
    plain, raised = (without_dropout(people, y + k, earlier + k, False).values for k in (0, 1000))
    assert raised - 1000 == pytest.approx(plain, abs=1e-6)


@pytest.mark.parametrize("n", [30, 60])
def test_small_trials_still_correct_for_losing_those_with_a_strong_prognosis(random, n):
    errors, arm = [], np.arange(n) % 2
    for _ in range(30):
        x = random.normal(size=n)
        y, stayed = 2 * x + random.normal(size=n), random.random(n) > arm * expit(1.5 * x)
        values = dropout(predictors(arm, x), y, stayed)
        errors.append(
            np.array([values[arm == 1].mean(), y[stayed & (arm == 1)].mean()]) - y[arm == 1].mean()
        )
    ours, complete_cases = np.mean(errors, axis=0)
    assert abs(ours) < 0.25 < 0.8 < abs(complete_cases)
