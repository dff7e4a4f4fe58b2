"""Transport from several trials, and its frequentist properties on a few replicates.

benchmarks/transport_coverage.py has the full simulations.
"""

from dataclasses import replace

import numpy as np
import pytest

from analyses.site_folders import site_folder
from simulated import analyse, trial, trials
from transport_coverage import DESIGNS, simulate

PARAMETRIC = {"nuisance": "parametric", "folds": 1}


def moved(sites, n_target=2000, mean_age=62, **options):
    clinic = trial(n_target, 99, mean_age=mean_age)[["age", "sex"]]
    return analyse(sites | {"clinic": clinic}, method="transport", target="clinic", **options)


def effect(result):
    assert result["status"] == "ok", result["error"]
    return result["estimates"]["doubly_robust"]


def test_trials_that_differ_only_in_their_people_agree():
    sites = {f"aged{age}": trial(800, age, slope=1, mean_age=age) for age in (55, 60, 68)}
    result = moved(sites)
    assert result["agreement"]["p"] > 0.05
    assert effect(result)["tau2"] == 0
    assert abs(effect(result)["estimate"] - 0.7) < 3 * effect(result)["se"] < 0.2


def test_trials_that_disagree_get_random_effects():
    shifts = [-0.6, -0.2, 0.1, 0.7]
    sites = {f"s{i}": trial(800, i, effect=0.5 + shift) for i, shift in enumerate(shifts)}
    result, common = moved(sites, **PARAMETRIC), moved(sites, pooling="common", **PARAMETRIC)
    assert result["agreement"]["p"] < 1e-6
    assert effect(result)["tau2"] == pytest.approx(np.var(shifts, ddof=1), rel=0.4)
    assert result["estimates"]["weighting"]["tau2"] == effect(result)["tau2"]
    assert effect(result)["se"] > 5 * effect(common)["se"]
    assert effect(result)["df"] == pytest.approx(3, abs=0.3)
    assert any("more than chance" in line for line in result["warnings"])


def test_a_noisy_trial_weighs_less():
    noisy = trial(800, 2)
    noisy["y"] += np.random.default_rng(0).normal(0, 4, 800)
    assert moved({"calm": trial(800, 1), "noisy": noisy})["trials"]["noisy"]["weight"] < 0.15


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
    assert abs(effect(result)["estimate"] - 1.06) < 3 * effect(result)["se"] < 0.2
    assert "sex[M]" in moved({"men": men, "more": men[::2]}, **options)["error"]


def test_a_trial_that_cannot_reach_the_target_still_adds_precision():
    both, men = by_sex(600, 1), by_sex(4000, 2).query("sex == 'M'")
    alone, helped = moved({"both": both}), moved({"both": both, "men": men})
    assert helped["n"] == len(both) + len(men)
    assert abs(effect(helped)["estimate"] - 1.06) < 3 * effect(helped)["se"]
    # The men's half of the variance falls to an eighth of what it was, or so.
    assert effect(helped)["se"] / effect(alone)["se"] == pytest.approx(0.76, abs=0.08)


def test_a_young_and_an_old_trial_cover_a_curved_effect_together():
    rows = trial(6000, 3, slope=0, mean_age=62)
    rows["y"] += rows.arm * np.square((rows.age - 62) / 10)
    result = moved({"young": rows[rows.age < 60], "old": rows[rows.age > 64]})
    assert abs(effect(result)["estimate"] - 1.5) < 3 * effect(result)["se"] < 0.25


def errors(name, replicates, **changes):
    design = replace(DESIGNS[name], **changes)
    runs = simulate(design, replicates, seed=1000)
    runs["error"] = runs.estimate - design.truth()
    return dict(list(runs.groupby(["analysis", "term"])))


def biased(rows):
    return abs(rows.error.mean()) > 3.5 * rows.error.sem()


def test_the_parametric_estimator_is_doubly_robust():
    """Imputation fails with a wrong effect model, and the doubly robust estimator does not."""
    for name in ("effect wrong", "ratio wrong"):
        runs = errors(name, 8, n=4000, n_target=4000)
        assert not biased(runs["parametric", "doubly_robust"])
        assert biased(runs["parametric", "imputation"]) == (name == "effect wrong")


def test_the_default_holds_where_both_linear_models_fail():
    runs = errors("both wrong", 20)
    default, parametric = (runs[each, "doubly_robust"] for each in ("default", "parametric"))
    assert biased(parametric)
    assert not biased(default)
    assert np.square(default.error).mean() < np.square(parametric.error).mean() / 4
    assert 0.65 < default.error.std() / default.se.mean() < 1.4


def test_trials_with_few_events_are_pooled_rather_than_dropped():
    sites = trials([200] * 12, binary=True, baseline=-3.2, effect=0.3, slope=0)
    everyone = moved(sites, mean_age=60, binary=True, policy="open", **PARAMETRIC)
    pooling, dropping = (
        moved(sites, mean_age=60, binary=True, small_sites=each, **PARAMETRIC)
        for each in ("pool", "leave-out")
    )
    assert len(pooling["sites_pooled"]) == len(dropping["sites_left_out"]) + 1 > 3
    assert pooling["sites_left_out"] == {}
    assert pooling["n"] > 0.99 * everyone["n"]
    pooled, dropped = (
        abs(effect(each)["control"] - effect(everyone)["control"]) for each in (pooling, dropping)
    )
    assert pooled < dropped / 3
    # One small anchor's adjustment stands for the whole pool's, which costs some precision.
    assert 0.9 < effect(pooling)["se"] / effect(everyone)["se"] < 1.35


def test_a_trial_without_events_in_an_arm_is_pooled_with_the_only_other():
    sites = trials([1500, 500], binary=True, baseline=-2)
    sites["s01"].loc[sites["s01"].arm == 1, "y"] = 0
    result = moved(sites, binary=True, **PARAMETRIC)
    alone = moved({"s00": sites["s00"]}, binary=True, **PARAMETRIC)
    assert (result["sites_pooled"], list(result["trials"])) == (["s00", "s01"], ["(pool)"])
    assert effect(result)["treated"] == pytest.approx(0.75 * effect(alone)["treated"], abs=0.015)


def test_a_small_strict_trial_gets_a_strict_anchor(tmp_path):
    sites = trials([500, 1500, 400], binary=True, baseline=-1)
    sites["s02"].loc[sites["s02"].arm == 1, "y"] = 0
    for name in ("s01", "s02"):
        sites[name] = site_folder(tmp_path, name, sites[name], "strict")
    result = moved(sites, binary=True, **PARAMETRIC)
    assert (result["sites_pooled"], result["sites_left_out"]) == (["s01", "s02"], {})
