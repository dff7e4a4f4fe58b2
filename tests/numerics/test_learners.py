import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.linear_model import LinearRegression
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures

from trialweave.learners import (
    AutoLearner,
    BartLearner,
    CausalForest,
    DRLearner,
    LinearLearner,
    RLearner,
    SLearner,
    TLearner,
    XLearner,
)
from trialweave_numerics.learners.sampler import LADDER, Prior, sample_posterior

META_LEARNERS = [SLearner, TLearner, XLearner, RLearner, DRLearner]


def line(X):
    return 1 + X[:, 0]


def trial(seed, n=1000, effect=line, probability=0.3):
    rng = np.random.default_rng(seed)
    X, treatment = rng.normal(size=(n, 3)), 1.0 * (rng.random(n) < probability)
    return X, treatment, X[:, 1] + treatment * effect(X) + rng.normal(size=n)


def error(learner, effect=line):
    profiles = np.random.default_rng(0).normal(size=(1000, 3))
    return np.mean((learner.predict(profiles) - effect(profiles)) ** 2)


@pytest.mark.parametrize("probability", [0.3, None])
@pytest.mark.parametrize("learner", [*META_LEARNERS, CausalForest, AutoLearner, LinearLearner])
def test_every_learner_finds_most_of_the_variation(learner, probability):
    # The best constant has an error of 1.
    assert error(learner().fit(*trial(10), probability=probability)) < 0.35


@pytest.mark.parametrize("learner", META_LEARNERS)
def test_a_correct_scikit_learn_regressor_is_consistent_and_left_unfitted(learner):
    regressor = make_pipeline(PolynomialFeatures(2), LinearRegression())
    assert error(learner(regressor).fit(*trial(11, 8000), probability=0.3)) < 0.02
    assert not hasattr(regressor[-1], "coef_")


@pytest.mark.parametrize("learner", [RLearner, DRLearner])
def test_a_known_propensity_protects_against_a_wrong_outcome_model(learner):
    rng = np.random.default_rng(12)
    X = rng.normal(size=(20_000, 3))
    propensity = np.where(np.abs(X[:, 0]) > 1, 0.8, 0.3)
    treatment = rng.random(len(X)) < propensity
    data = X, treatment, X[:, 0] ** 2 + treatment * line(X) + rng.normal(size=len(X))
    assert error(TLearner(LinearRegression()).fit(*data)) > 0.5
    assert error(learner(LinearRegression()).fit(*data, probability=propensity)) < 0.02


def bart_errors(kind, seed, n, effect):
    """Of the risk differences in one trial, and their standard errors."""
    pytest.importorskip("stochtree")
    rng = np.random.default_rng(seed)
    X, treatment = rng.normal(size=(n, 2)), rng.integers(2, size=n)
    outcome = rng.random(n) < 0.15 + 0.15 * (X[:, 0] > 0) + treatment * effect(X)
    truth = effect(X)
    X[::10, 1] = np.nan
    learner = BartLearner(kind, n_estimators=30).fit(X, treatment, outcome)
    estimate, std = learner.predict(X, return_std=True)
    return estimate - truth, std


@pytest.mark.parametrize("kind", ["s", "t"])
def test_bart_finds_a_step_in_the_risk_difference(kind):
    errors = [bart_errors(kind, seed, 1200, lambda X: 0.5 * (X[:, 0] > 0))[0] for seed in (13, 14)]
    assert np.mean(np.square(errors)) < 0.02  # a constant has 0.0625


@pytest.mark.parametrize("kind", ["s", "t"])
def test_barts_intervals_cover_over_repeated_trials(kind):
    # The effect is constant, since the S-learner's prior shrinks interactions with treatment and
    # its standard errors leave that bias out.
    errors, stds = np.hstack([bart_errors(kind, seed, 300, lambda X: 0.3) for seed in range(8)])
    assert np.mean(np.abs(errors) < 1.96 * stds) > 0.85
    assert np.mean(stds**2) < 4 * np.mean(errors**2)


def test_linear_learner_equals_each_arms_least_squares_with_hc3():
    X, treatment, outcome = trial(14, 200)
    design, effect, variance = np.column_stack([np.ones(200), X]), 0, 0
    for arm, sign in ((0, -1), (1, 1)):
        rows, y = design[treatment == arm], outcome[treatment == arm]
        inverse = np.linalg.pinv(rows)
        hat = rows @ inverse
        effect += sign * design @ inverse @ y
        variance += np.square(design @ inverse) @ ((y - hat @ y) / (1 - hat.diagonal())) ** 2
    fitted = LinearLearner().fit(X, treatment, outcome).predict(X, return_std=True)
    np.testing.assert_allclose(fitted, [effect, np.sqrt(variance)], atol=1e-8)


def test_auto_leans_on_whichever_candidate_suits_the_truth():
    def box(X):
        return 4.0 * (X > -0.3).all(axis=1)

    smooth = AutoLearner().fit(*trial(15, 4000), probability=0.3)
    rough = AutoLearner().fit(*trial(15, 4000, box), probability=0.3)
    assert smooth.weights_["smoother"] > 0.4 > 0.1 > rough.weights_["smoother"]
    assert error(smooth) < error(CausalForest(300).fit(*trial(15, 4000), probability=0.3)) / 2


def test_the_sampler_matches_the_exact_posterior_of_one_group():
    rng = np.random.default_rng(16)
    n, design = 200, rng.normal(size=(200, 3)) @ rng.normal(size=(3, 3))
    y = design @ [0.1, 0, -0.05] + rng.normal(size=n)
    urn = np.linspace(2, 0.2, len(LADDER))
    means, evidence = [], []
    for scale in LADDER:
        covariance = np.eye(n) + scale**2 * design @ design.T
        whitened = np.linalg.solve(covariance, y)
        means.append(scale**2 * design.T @ whitened)
        evidence.append(-np.linalg.slogdet(covariance)[1] / 2 - n / 2 * np.log(y @ whitened))
    chances = urn * np.exp(evidence - np.max(evidence)) * np.where(LADDER > 0, 0.5, 1)
    joint = np.column_stack([design, y])
    prior = Prior(np.array([0, 3]), np.array([0]), np.array([0.5]), urn[None])
    mean, draws = sample_posterior(joint.T @ joint, n, prior, 20_000, rng)
    np.testing.assert_allclose(mean, chances @ means / chances.sum(), atol=1e-3)
    assert (~draws.any(axis=1)).mean() == pytest.approx(chances[0] / chances.sum(), abs=0.02)


def test_data_frames_clone_and_parameters():
    X, treatment, outcome = trial(17, 200)
    X[0, 0] = np.nan
    frame = pd.DataFrame(X, columns=["a", "b", "c"]).astype("Float64")
    forest = clone(CausalForest().set_params(n_estimators=20))
    expected = CausalForest(20).fit(X, treatment, outcome).predict(X)
    forest.fit(frame, pd.Series(treatment > 0), list(outcome))
    np.testing.assert_array_equal(forest.predict(frame), expected)
    assert forest.predict(frame[:0], return_std=True)[1].shape == (0,)
    with pytest.raises(ValueError, match="the fit's columns"):
        forest.predict(frame[["c", "b", "a"]])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"X": np.zeros(50)}, "reshape"),
        ({"X": np.full((50, 2), "a")}, "must hold numbers"),
        ({"X": np.full((50, 2), np.inf)}, "infinite"),
        ({"treatment": np.arange(50) % 2 + 1}, "0 for control"),
        ({"treatment": np.ones(50)}, "each arm"),
        ({"outcome": np.zeros(49)}, "each of 50 rows"),
        ({"outcome": np.full(50, np.nan)}, "drop those rows"),
        ({"probability": 1}, "strictly between"),
        ({"sample_weight": -np.ones(50)}, "negative"),
        ({"clusters": np.zeros(50)}, "four clusters"),
    ],
)
def test_bad_data_is_named(change, message):
    arguments = dict(zip(["X", "treatment", "outcome"], trial(18, 50), strict=True))
    with pytest.raises(ValueError, match=message):
        CausalForest(10).fit(**arguments | change)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda X, *rest: CausalForest().predict(X), "not fitted"),
        (lambda *data: CausalForest(0).fit(*data), "n_estimators"),
        (lambda *data: CausalForest().set_params(trees=1), "unknown parameter"),
        (lambda X, *rest: LinearLearner().fit(X, *rest).predict(X[:, :2]), "2 columns"),
        (lambda X, *rest: TLearner().fit(X, *rest).predict(X, True), "no standard errors"),
        (lambda *data: TLearner("forest").fit(*data), "fit and predict"),
        (lambda *data: RLearner(KNeighborsRegressor()).fit(*data), "use DRLearner"),
        (lambda *data: BartLearner("x").fit(*data), "'s' or 't'"),
    ],
)
def test_misuse_is_named(misuse, message):
    with pytest.raises(ValueError, match=message):
        misuse(*trial(19, 50))


def test_the_default_path_imports_no_heavy_library():
    script = (
        "import sys, trialweave_numerics.ensembles;"
        "print({'sklearn', 'stochtree', 'pandas', 'scipy.stats'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"
