"""Awkward data. Each test is a situation that has troubled users of comparable tools."""

import json

import numpy as np
import pandas as pd
import pytest

import trialweave
from consortium import numbers_in
from simulated import analyse, plan, trial, trials

EITHER = pytest.mark.parametrize("method", ["two-stage", "one-stage"])
STAGES = ["I", "II", "III"]
STAGE = {"stage": {"type": "category", "levels": STAGES}}
LEARNER = {"method": "cate", "diagnostics": False}


def test_one_site_lists_a_categorys_levels_in_reverse_order(tmp_path):
    sites = trials([300] * 3)
    for frame in sites.values():
        frame["stage"] = pd.Categorical(np.resize(STAGES, 300), STAGES)
        frame["y"] += frame.arm * frame.stage.cat.codes
    options = {"covariates": STAGE, "method": "two-stage", "moderators": "stage"}
    expected = analyse(sites, **options)

    turned = sites["s01"].assign(stage=sites["s01"].stage.cat.reorder_categories(STAGES[::-1]))
    turned.to_stata(tmp_path / "labelled.dta", write_index=False)
    for source in turned, turned.sort_values("stage"), tmp_path / "labelled.dta":
        found = analyse(sites | {"s01": source}, **options)
        assert numbers_in(found) == pytest.approx(numbers_in(expected), rel=1e-6, abs=1e-9)


@pytest.mark.parametrize("joint", [False, True])
def test_a_level_does_not_occur_at_one_site(joint):
    sites = trials([300] * 4)
    for number, frame in enumerate(sites.values()):
        frame["stage"] = np.resize(STAGES[: 2 + (number > 1)], 300)
        frame["y"] += 3 * frame.arm * (frame.stage == "III")
    result = analyse(sites, covariates=STAGE, method="two-stage", moderators="stage", joint=joint)
    assert "treatment:stage[III]" not in result["trials"]["s00"]["estimates"]
    assert result["estimates"]["treatment:stage[III]"]["estimate"] == pytest.approx(3, abs=0.6)
    assert result["tests"]["stage"]["df"] == 2


def test_one_site_never_measured_a_variable(tmp_path):
    sites = trials([200] * 3)
    options = {"method": "two-stage", "moderators": "age"}
    sites["s01"].drop(columns="age").to_csv(tmp_path / "rows.csv", index=False)
    (tmp_path / "site.toml").write_text(
        'name = "s01"\n[data]\nfile = "rows.csv"\n[variables]\narm = {}\ny = {}\nsex = {}\n'
    )
    for source in tmp_path, sites["s01"].assign(age=np.nan):
        result = analyse(sites | {"s01": source}, **options, missing_covariates="drop")
        assert result["sites_used"] == ["s00", "s02"]
        assert result["sites_left_out"] == {"s01": "age is not collected there"}
        assert analyse(sites | {"s01": source}, **options)["n"] == 600
    with pytest.raises(trialweave.InputError, match=r"rows\.csv.*'age'.*not collected"):
        analyse(sites | {"s01": tmp_path / "rows.csv"}, **options)


def test_one_row_has_a_blank_outcome_and_another_a_blank_arm():
    sites = trials([200] * 3)
    blanks = sites["s00"].astype({"arm": float})
    blanks.loc[0, "y"] = blanks.loc[1, "arm"] = np.nan
    whole = plan(regression={"method": "two-stage"}, learner=LEARNER)
    results = trialweave.run(whole, local=sites | {"s00": blanks})
    json.dumps(results.to_dict(), allow_nan=False)
    assert [each.n for each in results.analyses.values()] == [598, 598]
    found = results.analyses["regression"]
    assert max(*found.trials["s00"].lost_treated, *found.trials["s00"].lost_control) <= 6
    without = analyse(sites | {"s00": sites["s00"][2:]}, method="two-stage")
    ours = found.estimates["overall"]
    assert ours.estimate == pytest.approx(
        without["estimates"]["overall"]["estimate"], abs=ours.se / 3
    )


def test_a_modifier_is_a_tenth_missing():
    sites = trials([300] * 3)
    for frame in sites.values():
        for arm in 0, 1:
            frame.loc[frame.index[frame.arm == arm][:15], "age"] = np.nan
    complete = {"method": "two-stage", "moderators": "age", "missing_covariates": "drop"}
    whole = plan(regression=complete, learner=LEARNER)
    results = trialweave.run(whole, local=sites)
    regression, learner = results.analyses.values()
    assert (regression.n, learner.n) == (pytest.approx(810, abs=8), 900)
    for own in regression.trials.values():
        assert [np.mean(own.lost_control), np.mean(own.lost_treated)] == pytest.approx(
            [15, 15], abs=5
        )
    ages = results.baseline().query("analysis == 'learner' and variable == 'age'")
    assert ages.missing.mean() == pytest.approx(0.1, abs=0.03)


@pytest.mark.parametrize("options", [{"method": "two-stage"}, {"method": "one-stage"}, LEARNER])
def test_a_site_has_only_one_arm(options):
    sites = trials([100] * 3)
    results = trialweave.run(plan(a=options), local=sites | {"single": trial(60, 7).assign(arm=1)})
    found, without = results.analyses["a"], analyse(sites, **options)["estimates"]["overall"]
    told = [found.sites_left_out.get("single", ""), *(w for w in found.warnings if "single" in w)]
    assert any("one arm only" in each for each in told)
    assert found.estimates["overall"].estimate == pytest.approx(
        without["estimate"], abs=without["se"]
    )
    assert list(results.releases().query("site == 'single' and not masked").operation) == [
        "standing"
    ]


@EITHER
def test_a_three_arm_trial_has_one_shared_control_group(method):
    frame = trial(300, 1).assign(arm=np.resize(["control", "low", "high"], 300))
    whole = plan(a={"method": method, "variance": "model"})
    arms = {"column": "arm", "control": "control"}

    def overall(**treatment):
        arranged = whole | {"treatment": arms | treatment}
        results = trialweave.run(arranged, local={"a": frame}, policy="open")
        return results.analyses["a"].n, results.analyses["a"].estimates["overall"].se

    n, se = overall(treated=["low", "high"])
    residuals = frame.y - frame.groupby(frame.arm == "control").y.transform("mean")
    assert n == 300
    assert se == pytest.approx(np.sqrt(residuals @ residuals / 298 * (1 / 100 + 1 / 200)))
    assert overall(treated="high", ignore="low")[0] == 200
    with pytest.raises(trialweave.InputError, match="'low' is not a listed value"):
        overall(treated="high")
