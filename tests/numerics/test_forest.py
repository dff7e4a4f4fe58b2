import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import pytest

from trialweave.learners import CausalForest, RegressionForest
from trialweave_numerics.compilation import kernel
from trialweave_numerics.trees.binning import MOST_BINS, Bins


def step(X):
    return 2.0 * (X[:, 0] > 0)


def trial(seed, n=1000, effect=step):
    rng = np.random.default_rng(seed)
    X, treatment = rng.normal(size=(n, 4)), rng.integers(2, size=n)
    return X, treatment, X[:, 1] + treatment * effect(X) + rng.normal(size=n)


def fitted_effects(n_jobs=1):
    X, treatment, outcome = trial(10, 400)
    forest = CausalForest(101, n_jobs=n_jobs).fit(X, treatment, outcome)
    return np.array([*forest.predict(X, True), *forest.predict_out_of_bag(True)])


def test_finds_the_moderator():
    X, treatment, outcome = trial(11, 2000)
    forest = CausalForest(300).fit(X, treatment, outcome)
    # A constant effect would have an error of 1.
    assert np.mean((forest.predict_out_of_bag() - step(X)) ** 2) < 0.1
    assert forest.feature_importances_[0] > 0.6
    assert forest.feature_importances_.sum() == pytest.approx(1)


def test_standard_errors_match_the_spread_over_trials():
    profiles = np.random.default_rng(0).uniform(-1, 1, (20, 4))
    fits = [
        CausalForest(1000, random_state=seed)
        .fit(*trial(seed, 400, lambda X: 1.0), probability=0.5)
        .predict(profiles, return_std=True)
        for seed in range(20, 50)
    ]
    effects, errors = np.swapaxes(fits, 0, 1)
    assert 0.92 <= np.mean(np.abs(effects - 1) < 1.96 * errors) <= 0.995
    # Keeping a noisy variance estimate positive inflates it a little.
    assert 0.8 < np.mean(errors**2) / np.mean((effects - 1) ** 2) < 1.8


def test_nuisance_forests_remove_confounding():
    rng = np.random.default_rng(12)
    X = rng.normal(size=(3000, 3))
    treatment = rng.random(3000) < np.where(X[:, 0] > 0, 0.8, 0.2)
    outcome = 3 * (X[:, 0] > 0) + rng.normal(size=3000)
    assert outcome[treatment].mean() - outcome[~treatment].mean() > 1.5
    assert abs(CausalForest(200).fit(X, treatment, outcome).predict(X).mean()) < 0.15


def test_results_do_not_depend_on_threads():
    expected = fitted_effects()
    np.testing.assert_array_equal(fitted_effects(n_jobs=3), expected)
    with ThreadPoolExecutor(2) as pool:
        for effects in pool.map(fitted_effects, [1, 2]):
            np.testing.assert_array_equal(effects, expected)


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_threads_work_after_a_fork():
    expected = fitted_effects(n_jobs=2)
    child = multiprocessing.get_context("fork").Process(
        target=lambda: np.testing.assert_array_equal(fitted_effects(n_jobs=2), expected),
        daemon=True,
    )
    child.start()
    child.join(timeout=60)
    assert child.exitcode == 0


def test_out_of_bag_predictions_ignore_the_rows_own_outcome():
    rng = np.random.default_rng(13)
    X, noise = rng.normal(size=(1000, 3)), rng.normal(size=1000)
    forest = RegressionForest(200, honest=False).fit(X, noise)
    assert np.corrcoef(forest.predict(X), noise)[0, 1] > 0.6
    assert abs(np.corrcoef(forest.predict_out_of_bag(), noise)[0, 1]) < 0.12


def test_clusters_are_drawn_whole():
    X, treatment, outcome = trial(14, 200)
    copies = np.repeat(np.arange(200), 8)

    def leak(**options):
        forest = RegressionForest(200).fit(X[copies], outcome[copies] - X[copies, 1], **options)
        return np.corrcoef(forest.predict_out_of_bag(), outcome[copies] - X[copies, 1])[0, 1]

    assert leak(clusters=copies) < 0.55 < 0.8 < leak()

    def error(**options):
        forest = CausalForest(600).fit(
            X[copies], treatment[copies], outcome[copies],
            probability=0.5, expected_outcome=X[copies, 1], **options,
        )  # fmt: skip
        return np.median(forest.predict(trial(15, 100)[0], return_std=True)[1])

    assert error(clusters=copies.astype(str)) > 1.2 * error()


@pytest.mark.parametrize("side", [-1, 1])
def test_missing_values_join_the_side_that_they_resemble(side):
    rng = np.random.default_rng(16)
    X = rng.normal(size=(2000, 1))
    missing = rng.random(2000) < 0.2
    y = np.where(missing, side, np.sign(X[:, 0]))
    X[missing, 0] = np.nan
    # Leaves so large allow one split only.
    forest = RegressionForest(20, min_samples_leaf=170).fit(X, y)
    predictions = forest.predict([[np.nan], [-1], [1]])
    np.testing.assert_allclose(predictions, [side, -1, 1], atol=0.05)


def test_weights_choose_the_population_and_their_scale_is_immaterial():
    X, treatment, outcome = trial(17, 2000, lambda X: 0.0)
    responders = np.arange(2000) % 2
    outcome += 2 * treatment * responders

    def effects(weights):
        return CausalForest(100).fit(X, treatment, outcome, sample_weight=weights).predict(X)

    assert effects(responders).mean() == pytest.approx(2, abs=0.25)
    assert effects(1 - responders).mean() == pytest.approx(0, abs=0.25)
    np.testing.assert_allclose(effects(1 + responders), effects(1024 * (1 + responders)))


def test_a_large_offset_costs_no_precision():
    X, _, y = trial(18, 300)
    plain, shifted = (RegressionForest(50).fit(X, y + c).predict(X) - c for c in (0, 1e6))
    assert np.abs(plain - shifted).mean() < 0.02


def test_a_long_tail_is_not_one_bin():
    values = np.random.default_rng(0).lognormal(size=(50_000, 1))
    codes = Bins.of(values).codes(values)[0]
    means = np.bincount(codes, values[:, 0]) / np.bincount(codes).clip(1)
    assert np.var(values[:, 0] - means[codes]) < 0.01 * values.var()


@pytest.mark.parametrize("distinct", [1, 2, 255, 256, 5000])
def test_bins_keep_order_and_reserve_zero_for_missing(distinct):
    values = np.append(np.arange(5000.0) * distinct // 5000, np.nan)[:, None]
    codes = Bins.of(values).codes(values)[0].astype(int)
    assert (codes[0], codes[-1]) == (1, 0)
    assert (np.diff(codes[:-1]) >= 0).all()
    assert min(distinct, MOST_BINS - 2) <= len(set(codes[:-1])) <= min(distinct, MOST_BINS)


def test_kernels_are_cached_for_the_user_when_their_folder_cannot_be_written(tmp_path):
    (tmp_path / "__pycache__").touch()  # blocks the folder for root too, which permissions do not
    (tmp_path / "doubling.py").write_text(
        "from trialweave_numerics.compilation import kernel\n"
        "@kernel\ndef double(x):\n    return 2 * x\n"
    )
    script = "from doubling import double; double(1); print(len(double.stats.cache_hits))"
    home = str(tmp_path / "home")
    environment = os.environ | {"HOME": home, "XDG_CACHE_HOME": home, "NUMBA_CACHE_DIR": ""}
    hits = [
        subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=environment)
        for _ in range(2)
    ]
    assert [int(count) for count in hits] == [0, 1]


def test_kernels_run_where_nothing_can_be_cached():
    namespace = {}
    exec("def double(x): return 2 * x", namespace)
    with pytest.raises(RuntimeError):
        numba.jit(cache=True)(namespace["double"])
    assert kernel(namespace["double"])(2) == 4
