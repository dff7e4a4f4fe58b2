"""Measures, variances, splines and moderators. R's values come from benchmarks/meta_oracle.R."""

import numpy as np
import pandas as pd
import pytest

import trialweave
from analyses.real_trials import assert_matches
from simulated import COVARIATES, analyse, plan, trial, trials

BINARY = {"column": "event", "type": "binary", "event": 1, "no_event": 0}
SURVIVAL = {"column": "time", "type": "survival", "status": "event", "event": 1, "no_event": 0}
X = {"x": {"type": "number", "center": 0}}
METHODS = [{"method": "two-stage"}, {"method": "one-stage", "effects": "common"}]
EITHER = pytest.mark.parametrize("method", METHODS, ids=lambda each: each["method"])


def worked_trial():
    i = np.arange(1, 121)
    group, arm, x = i // 6, i // 6 % 2, np.round(10 * np.sin(i * 1.7)) / 5
    y = np.round(100 * (np.cos(i * i) + 0.4 * arm + 0.3 * x + 0.5 * np.sin(group))) / 100
    columns = {"event": (y > 0.3) * 1, "time": 1 + i * 7 % 13 + 2 * arm}
    return {"a": pd.DataFrame({"group": group, "arm": arm, "x": x, "y": y, **columns})}


@EITHER
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"cluster": "group"}, (0.427258604651, 0.242911289995)),
        ({"cluster": "group", "outcome": BINARY}, (0.665471932681, 0.564972092182)),
        ({"cluster": "group", "outcome": SURVIVAL}, (-0.127571716376, 0.257491637359)),
        ({"measure": "risk-ratio", "outcome": BINARY}, (0.298953742736, 0.184096063445)),
        ({"measure": "risk-difference", "outcome": BINARY}, (0.143353266888, 0.0864091794309)),
    ],
)
def test_measures_and_clusters_match_r(method, options, expected):
    result = analyse(worked_trial(), covariates=X, policy="open", adjust="x", **method, **options)
    assert_matches(result["estimates"]["overall"], *expected)


@EITHER
def test_a_restricted_mean_is_the_area_between_the_curves(method):
    # Unless they are named as clusters, the groups look like people with six visits each.
    sites = {"a": worked_trial()["a"].drop(columns="group")}
    result = analyse(sites, policy="open", outcome=SURVIVAL, horizon=10, **method)
    assert (result["measure"], result["horizon"]) == ("restricted-mean-difference", 10)
    assert result["estimates"]["overall"]["estimate"] == pytest.approx(0.377175906973)
    # R's is Greenwood's variance, and ours the jackknife's, which is a little larger.
    assert result["estimates"]["overall"]["se"] == pytest.approx(0.440812010513, rel=0.04)


@EITHER
def test_a_spline_gives_the_effects_and_test_of_rs_natural_spline(method):
    options = {"moderators": "x", "splines": {"x": [-1.5, 0, 1.5]}, "variance": "model"}
    whole = plan(covariates=X, only=method | options)
    results = trialweave.run(whole, local=worked_trial(), policy="open")
    effects = results.predict(pd.DataFrame({"x": [-2, 0.5], "site": "a"}))
    assert list(effects.cate) == pytest.approx([0.139134593671, 0.781656518295])
    tests = results.analyses["only"].tests
    assert [tests[name].df for name in ("x", "x (curvature)")] == [2, 1]
    # With one trial, two-stage refers the same statistic to chi-squared.
    assert tests["x"].p == pytest.approx(0.248821577889, rel=1e-6 if "effects" in method else 0.03)


def test_a_penalty_keeps_a_trial_with_no_events_in_one_arm():
    sites = trials([150] * 3, binary=True)
    sites["s00"].loc[sites["s00"].arm == 1, "y"] = 0
    options = {"method": "two-stage", "moderators": "sex", "binary": True, "policy": "open"}
    assert "treatment:sex[M]" not in analyse(sites, **options)["trials"]["s00"]["estimates"]
    own = analyse(sites, penalty="firth", **options)["trials"]["s00"]["estimates"]
    assert -8 < own["overall"]["estimate"] < -3
    assert "treatment:sex[M]" in own


def test_leaving_a_trial_out_is_the_analysis_of_the_others():
    sites = trials([100, 200, 150, 120])
    sites["s00"]["y"] += sites["s00"].arm
    options = {"method": "two-stage", "policy": "open"}
    whole = analyse(sites, **options)["estimates"]["overall"]
    others = analyse(dict(list(sites.items())[1:]), **options)["estimates"]["overall"]
    blurred = analyse(sites, method="two-stage")["estimates"]["overall"]["leave_one_out"]["s00"]
    assert_matches(blurred, others["estimate"], others["se"], 0.5)
    assert whole["leave_one_out"]["s00"].items() <= others.items()


def test_trial_level_moderators_come_from_the_plan_or_from_a_column():
    doses = {f"s{dose}": dose for dose in range(6)}
    sites = {
        name: trial(200, dose, effect=dose / 2).assign(dose=dose) for name, dose in doses.items()
    }
    options = {
        "method": "two-stage",
        "covariates": {"dose": {"type": "number", "scales_differ": True}},
    }
    given = analyse(sites, trial_moderators={"dose": doses}, **options)
    read = analyse(sites, trial_moderators=["dose"], **options)
    slope = given["estimates"]["treatment:dose"]
    assert slope["lower"] < 0.5 < slope["upper"] < 0.7
    assert_matches(read["estimates"]["treatment:dose"], slope["estimate"], slope["se"], 0.3)
    assert given["meta_regression"]["r2"] > 0.9
    assert not read["warnings"]
    assert (
        "did you mean 's1'"
        in analyse(sites, trial_moderators={"dose": {"s11": 1}}, **options)["error"]
    )


def ecological_trials():
    """Age does not matter within a trial, but trials of older people have larger effects."""
    ages = np.linspace(45, 75, 8)
    return {f"s{a:.0f}": trial(300, int(a), effect=a / 10, slope=0, mean_age=a) for a in ages}


def test_interactions_within_and_across_trials_are_kept_apart():
    options = {"method": "one-stage", "moderators": "age", "effects": "common"}
    apart = analyse(ecological_trials(), **options)
    assert apart["estimates"]["treatment:age"]["estimate"] == pytest.approx(0, abs=0.12)
    assert apart["across"]["age"]["gap"]["estimate"] == pytest.approx(1, abs=0.15)
    mixed = analyse(ecological_trials(), centering="none", **options)
    assert mixed["estimates"]["treatment:age"]["estimate"] > 0.3


def test_a_moderator_that_is_constant_in_each_trial_has_only_an_interaction_across_them():
    sites = {
        name: frame.assign(age=frame.age.mean()) for name, frame in ecological_trials().items()
    }
    result = analyse(sites, method="one-stage", moderators="age")
    assert "treatment:age" not in result["estimates"]
    assert result["across"]["age"]["across"]["estimate"] == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize("method", ["two-stage", "one-stage"])
def test_results_do_not_depend_on_units_or_origins(method):
    sites, options = trials([150] * 5), {"method": method, "moderators": "age", "policy": "open"}
    if method == "one-stage":
        options["intercept"] = "random"
    moved = {n: f.assign(y=1e9 + 1e4 * f.y, age=1e6 + f.age / 100) for n, f in sites.items()}
    covariates = {"age": {"type": "number", "center": 1e6 + 0.6, "scale": 0.1}}
    theirs = analyse(moved, covariates=covariates, **options)["estimates"]
    blurred = analyse(moved, covariates=covariates, **options | {"policy": None})["estimates"]
    for key, ours in analyse(sites, **options)["estimates"].items():
        assert_matches(theirs[key], 1e4 * ours["estimate"], 1e4 * ours["se"])
        assert_matches(blurred[key], 1e4 * ours["estimate"], 1e4 * ours["se"], 0.5)


@pytest.mark.parametrize("method", ["two-stage", "one-stage"])
def test_predictions_follow_the_estimates_and_each_trial(method):
    sites = {f"s{k}": trial(400, k, effect=k / 2) for k in range(5)} | {"tiny": trial(8, 9)}
    options = {"method": method, "moderators": "age", "adjust": "sex"}
    results = trialweave.run(plan(only=options), local=sites)
    profiles = pd.DataFrame(
        {"age": [60, 70, 60, 60, None], "site": [None, None, "s4", "tiny", "s4"]}
    )
    effects, result = results.predict(profiles), results.analyses["only"]
    centre = getattr(result, "average_trial", None) or result.estimates["treatment"]
    slope = result.estimates["treatment:age"].estimate
    assert list(effects.cate[:2]) == pytest.approx([centre.estimate, centre.estimate + slope])
    assert effects.lower[2] < 2 < effects.upper[2]
    assert effects.se[2] < effects.se[0] / 3
    # A trial too small for a row of its own is shown a new setting's effect.
    assert effects.se[3] == effects.se[0]
    assert np.isnan(effects.cate[4])


@pytest.mark.parametrize("method", ["two-stage", "one-stage"])
def test_a_binary_outcomes_predictions_are_risk_differences(method):
    sites = trials([500] * 4, binary=True, effect=1.5)
    whole = plan(binary=True, covariates=COVARIATES, only={"method": method, "moderators": "sex"})
    effects = trialweave.run(whole, local=sites).predict(pd.DataFrame({"sex": ["F", "M"]}))
    risks = pd.concat(sites.values()).groupby(["arm", "sex"]).y.mean()
    assert list(effects.cate) == pytest.approx(list(risks[1] - risks[0]), abs=0.015)


def test_separation_in_all_trials_fails_a_one_stage_model_with_advice():
    sites = {n: f.assign(y=f.y * (1 - f.arm)) for n, f in trials([100] * 3, binary=True).items()}
    for effects in ("common", "random"):
        result = analyse(sites, binary=True, policy="open", method="one-stage", effects=effects)
        assert "firth" in result["error"]


@pytest.mark.parametrize(
    ("options", "cure"),
    [
        ({"measure": "risk-ratio"}, "measure is mean-difference"),
        ({"horizon": 3}, 'type = "survival"'),
        ({"measure": "rmst", "outcome": SURVIVAL}, "needs `horizon`"),
        ({"cluster": "group", "variance": "model"}, "remove variance"),
        ({"splines": {"sex": [1, 2, 3]}, "moderators": "sex"}, "must be a number"),
        ({"splines": {"age": [3, 2, 1]}, "moderators": "age"}, "knots must ascend"),
        ({"columns": {"study": "name"}}, "add `table`"),
        ({"penalty": "firth"}, "odds ratios and hazard ratios"),
        ({"method": "one-stage", "intercept": "random", "outcome": SURVIVAL}, "by-site"),
    ],
)
def test_options_that_do_not_go_together_are_refused(options, cure):
    with pytest.raises(trialweave.InputError, match=cure):
        analyse({}, **{"method": "two-stage"} | options)


@pytest.mark.parametrize("effects", ["common", "random"])
def test_a_moderator_that_no_control_has_is_a_slope_and_no_interaction(effects):
    """As in R, where the interaction's column is the slope's and so gets no coefficient."""
    rows = worked_trial()["a"].drop(columns="group").assign(x=lambda d: d.arm * (d.x + 3))
    sites = {f"s{place}": rows[place::3] for place in range(3)}
    options = {"method": "one-stage", "effects": effects, "centering": "none", "moderators": "x"}
    result = analyse(sites, covariates=X, policy="open", **options)
    assert "treatment:x" not in result["estimates"]
    assert any("varies with x" in each for each in result["warnings"])
    if effects == "common":
        design = np.column_stack([rows.x, rows.arm, np.eye(3)[rows.index % 3]])
        slope, effect, *_ = np.linalg.lstsq(design, rows.y)[0]
        assert result["coefficients"]["x"]["estimate"] == pytest.approx(slope)
        assert result["estimates"]["treatment"]["estimate"] == pytest.approx(effect)
