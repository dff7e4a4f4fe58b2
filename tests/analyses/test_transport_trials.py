"""Transport from several trials, and its frequentist properties on a few replicates.

benchmarks/transport_coverage.py has the full simulations.
"""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from analyses import transport_helpers
from analyses.transport_helpers import assert_near, effect
from simulated import COVARIATES, trial, trials
from transport_coverage import DESIGNS, PARAMETRIC, Design, line, shifted, simulate
from trialweave.analyses.steps import Failure

PERIOD = COVARIATES | {"period": {"type": "category", "levels": ["early", "late"]}}


def moved(sites, mean_age=62, **options):
    clinic = trial(2000, 99, mean_age=mean_age)[["age", "sex"]]
    clinic["period"] = ["early", "late"] * 1000
    return transport_helpers.moved(sites | {"clinic": clinic}, **options)


def test_trials_that_differ_only_in_their_people_agree():
    sites = {f"aged{age}": trial(800, age, slope=1, mean_age=age) for age in (55, 60, 68)}
    result = moved(sites)
    assert result["agreement"]["p"] > 0.05
    assert_near(effect(result), 0.7, 0.07)
    for each in result["trials"].values():
        assert_near(effect(each), 0.7, 0.13)
    assert sum(each["weight"] for each in result["trials"].values()) == pytest.approx(1)


def test_trials_that_disagree_change_the_interval_only_if_the_plan_says_so():
    shifts = [-0.6, -0.2, 0.1, 0.7]
    sites = {f"s{i}": trial(800, i, effect=0.5 + shift) for i, shift in enumerate(shifts)}
    result, common, random = (
        moved(sites, pooling=p, **PARAMETRIC) for p in ("auto", "common", "reml")
    )
    assert result["agreement"]["p"] < 1e-6
    assert effect(result)["se"] == pytest.approx(effect(common)["se"], rel=0.05)
    assert effect(random)["tau2"] == pytest.approx(np.var(shifts, ddof=1), rel=0.4)
    assert effect(random)["se"] > 5 * effect(result)["se"]
    assert effect(random)["df"] == pytest.approx(3, abs=0.3)
    wider = result["random_effects"]
    assert wider["se"] == pytest.approx(effect(random)["se"], rel=0.15)
    assert any(f"{wider['lower']:.3g} to" in line for line in result["warnings"])


def test_random_effects_even_out_the_trials():
    sites = {"large": trial(3000, 1, effect=1.5), "a": trial(300, 2), "b": trial(300, 3, effect=0)}
    common, random = (moved(sites, pooling=each, **PARAMETRIC) for each in ("common", "reml"))
    assert common["trials"]["large"]["weight"] == pytest.approx(3000 / 3600, abs=0.02)
    assert random["trials"]["large"]["weight"] == pytest.approx(1 / 3, abs=0.05)
    assert effect(random)["estimate"] == pytest.approx(2 / 3 + 0.06, abs=0.2)


def by_sex(n, seed):
    """The effect is 1 higher in men, so 1.06 in the target."""
    rows = trial(n, seed)
    return rows.assign(y=rows.y + rows.arm * (rows.sex == "M"))


@pytest.mark.parametrize("options", [{}, PARAMETRIC], ids=["default", "parametric"])
def test_a_trial_of_men_and_one_of_women_reach_the_target_together(options):
    men, women = by_sex(4000, 1).query("sex == 'M'"), by_sex(1500, 2).query("sex == 'F'")
    result = moved({"men": men, "women": women}, **options)
    assert not any(each["reaches_target"] for each in result["trials"].values())
    assert result["trials"]["men"]["weight"] == pytest.approx(0.5, abs=0.04)
    assert_near(effect(result), 1.06, 0.07)
    with pytest.raises(Failure, match=r"sex\[M\]"):
        moved({"men": men, "more": men[::2]}, **options)


def test_a_young_and_an_old_trial_cover_a_curved_effect_together():
    rows = trial(6000, 3, slope=0, mean_age=62)
    rows["y"] += rows.arm * np.square((rows.age - 62) / 10)
    result = moved({"young": rows[rows.age < 60], "old": rows[rows.age > 64]})
    assert_near(effect(result), 1.5, 0.08)


def biased(errors):
    return abs(errors.mean()) > 3.5 * errors.sem()


def test_the_parametric_estimator_is_doubly_robust_and_says_when_imputation_fails():
    wrong_effect = replace(DESIGNS["1 of 600, effect wrong, parametric"], sizes=(8000,))
    wrong_ratio = Design(line, shifted(0.7), sizes=(8000,), options=PARAMETRIC)
    for design in (wrong_effect, wrong_ratio):
        runs, truth = simulate(replace(design, n_target=4000), 8, seed=1000), design.truth()
        assert not biased(runs.doubly_robust - truth)
        assert biased(runs.imputation - truth) == (design is wrong_effect)
        assert runs.disagree.mean() == pytest.approx(1.0 * (design is wrong_effect), abs=0.25)


@pytest.mark.parametrize("weights", ["entropy", "learned"])
def test_the_super_learner_holds_where_both_linear_models_fail(weights):
    design = replace(DESIGNS["1 of 600, both wrong"], options={"weights": weights})
    runs, truth = simulate(design, 16, seed=1000), design.truth()
    assert biased(runs.pooled - truth)
    assert not biased(runs.estimate - truth)
    assert 0.6 < runs.estimate.std() / runs.se.mean() < 1.5


def test_few_events_a_trial_cost_no_precision():
    sites = trials([500] * 12, binary=True, baseline=-4.2, effect=0, slope=0)
    assert min(each.groupby("arm").y.sum().min() for each in sites.values()) <= 2
    found = moved(sites, mean_age=65, binary=True)
    together = {"all": pd.concat(sites.values())}
    pooled = effect(moved(together, mean_age=65, binary=True, policy="open", **PARAMETRIC))
    assert (found["n"], found["sites_left_out"], len(found["trials"])) == (6000, {}, 12)
    # The variance itself rests on about 130 events, and is blurred.
    assert effect(found)["se"] == pytest.approx(pooled["se"], rel=0.1)
    assert abs(effect(found)["estimate"] - pooled["estimate"]) < pooled["se"]


@pytest.mark.parametrize("skewed", [False, True])
def test_a_covariate_that_explains_nearly_everything_costs_no_precision(skewed):
    def people(random, n, shift=0):
        age = random.normal(shift, 1, n)
        age = np.exp(age) / 2 if skewed else age
        arm, sex = random.permutation(n) % 2, random.choice(["F", "M"], n)
        y = 4 * age + arm + random.normal(size=n)
        return pd.DataFrame({"age": 60 + age, "sex": sex, "arm": arm, "y": y})

    pairs = []
    for random in map(np.random.default_rng, range(6)):
        sites = {name: people(random, 120) for name in "abcd"}
        sites["clinic"] = people(random, 1000, shift=0.4)
        found = (transport_helpers.moved(sites, policy=each) for each in ("standard", "open"))
        pairs.append([(effect(each)["estimate"], effect(each)["se"]) for each in found])
    (blurred, wider), (exact, se) = np.transpose(pairs, (1, 2, 0))
    assert np.mean(wider / se) < 1.15
    # In a long tail, those who are far out have noise of their own.
    assert np.sqrt(np.mean(((blurred - exact) / se) ** 2)) < (1 if skewed else 0.35)


def test_tiny_trials_count_unless_they_are_left_out():
    sites = trials([100] + [8] * 25)
    everyone, large = (moved(sites, small_sites=each) for each in ("pool", "leave-out"))
    assert (everyone["n"], len(everyone["sites_pooled"]), list(everyone["trials"])) == (
        300,
        25,
        ["s00"],
    )
    assert (large["n"], len(large["sites_left_out"])) == (100, 25)
    assert_near(effect(everyone), 0.56, 0.7 * effect(large)["se"])
    del sites["s00"]
    with pytest.raises(Failure, match="`range`"):
        moved(sites)
    outcome = {"column": "y", "type": "continuous", "range": [-4, 5]}
    assert_near(effect(moved(sites, outcome=outcome)), 0.56, 0.25)


def test_a_risk_difference_and_its_limits_stay_within_one():
    sites = {name: d.assign(y=d.arm) for name, d in trials([40, 60]).items()}
    result = moved(sites, binary=True)
    for found in (result, *result["trials"].values()):
        for each in found["estimates"].values():
            assert -1 <= each["lower"] < each["estimate"] <= each["upper"] <= 1


def in_periods(late_chance):
    """The effect is 1, and outcomes are 2 higher in the late period."""
    sites, late = trials([800] * 2, effect=0, slope=0), np.arange(800) >= 400
    for seed, rows in enumerate(sites.values()):
        arm = np.random.default_rng(seed).random(800) < np.where(late, late_chance, 0.5)
        rows["arm"], rows["period"] = arm * 1, np.where(late, "late", "early")
        rows["y"] += 2 * late + arm
    return sites


@pytest.mark.parametrize("known", [{"covariates": PERIOD}, {"strata": "period"}], ids=str)
def test_allocation_that_changes_is_allowed_for(known):
    result = moved(in_periods(0.75), **known)
    for key in ("imputation", "weighting", "doubly_robust"):
        assert_near(effect(result, key), 1, 0.1)


def test_estimators_that_disagree_are_named():
    result = moved(in_periods(0.75), covariates=PERIOD, **PARAMETRIC)
    assert_near(effect(result), 1, 0.07)
    [warning] = result["warnings"]
    assert warning.startswith("The weighting and doubly robust estimates disagree")


@pytest.mark.parametrize("options", [{}, {"weights": "logistic"}], ids=str)
def test_a_group_with_one_arm_gives_no_effect(options):
    with pytest.raises(Failure, match=r"period\[late\] is in one arm"):
        moved(in_periods(0), covariates=PERIOD, **options)
    result = moved(in_periods(0), strata="period", **options)
    assert_near(effect(result), 1, 0.12)
    assert_near(effect(result, "unadjusted"), 1, 0.12)


def test_trials_with_unlike_baselines_and_allocations_are_not_confounded():
    rows = trial(1500, 1, baseline=5)
    sites = {"uneven": rows[(rows.arm == 1) | (rows.index % 4 == 0)], "even": trial(900, 2)}
    result = moved(sites)
    assert_near(effect(result), 0.56, 0.07)
    assert_near(effect(result, "imputation"), 0.56, 0.08)
