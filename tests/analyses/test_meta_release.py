"""Meta-analyses under `standard`: right on hard data, and no exact function of anyone's row."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import trialweave
from analyses.meta_examples import BINARY, SURVIVAL, example_results
from analyses.real_trials import assert_matches
from analyses.site_folders import site_folder
from direct_sites import analysed
from simulated import COVARIATES, analyse, plan, trial, trials

EITHER = pytest.mark.parametrize("method", ["two-stage", "one-stage"])
YEARS = {f"s{index:02}": 2000 + index % 4 for index in range(9)}
COMMON = {"two-stage": {"pooling": "common"}, "one-stage": {"effects": "common"}}


def common(sites, method, **options):
    return analyse(sites, method=method, **COMMON[method], **options)


def tables(*counts):
    """Each trial's treated events and people, and then its controls'."""
    return {
        f"t{index}": pd.DataFrame(
            {
                "arm": np.repeat([1, 0], [n1, n0]),
                "y": 1 * np.r_[np.arange(n1) < e1, np.arange(n0) < e0],
            }
        )
        for index, (e1, n1, e0, n0) in enumerate(counts)
    }


def test_open_gives_the_results_of_the_first_release():
    stored = json.loads(Path(__file__).with_name("meta_examples.json").read_text())
    for name, estimates in example_results().items():
        assert estimates.keys() == stored[name].keys()
        # Quasi-likelihood stops within a hundredth of a standard error.
        slack = 0.01 if name.startswith("random") else 1e-6
        # A restricted mean now allows for censoring by the covariates, of which there is none here.
        slack = 0.05 if name.endswith("restricted") else slack
        for key, (value, se) in stored[name].items():
            assert estimates[key] == pytest.approx([value, se], abs=slack * se), (name, key)


HUGE = tables((305, 430, 2, 430), (245, 350, 1, 170), (260, 385, 6, 190))
RARE = tables(*((e1, 200, e0, 200) for e1, e0 in [(2, 4), (1, 4), (1, 3), (3, 7), (0, 5), (1, 5)]))
ONE_EMPTY_ARM = tables((0, 200, 30, 200), *[(22, 200, 28, 200)] * 5)


@EITHER
@pytest.mark.parametrize("name", ["HUGE", "RARE", "ONE_EMPTY_ARM"])
def test_few_events_give_the_stratified_fit(method, name):
    """R's glm(y ~ arm + trial, binomial)."""
    value, se = {
        "HUGE": (5.29808, 0.34216),
        "RARE": (-1.27146, 0.40322),
        "ONE_EMPTY_ARM": (-0.49359, 0.13007),
    }[name]
    sites = globals()[name]
    # Twice the promised gap, which with nine events in an arm is half a standard error.
    for policy, slack in ("open", 0.02), ("standard", 1.0 if name == "HUGE" else 0.8):
        result = common(sites, method, binary=True, policy=policy)
        assert_matches(result["estimates"]["overall"], value, se, slack)
        assert all("overall" in result["trials"][each]["estimates"] for each in sites)


@EITHER
def test_no_censoring_is_no_obstacle(method):
    random = np.random.default_rng(0)
    sites = {
        name: frame.assign(time=random.exponential(np.exp(-0.4 * frame.arm)), died=1)
        for name, frame in trials([300] * 3).items()
    }
    exact, blurred = (common(sites, method, outcome=SURVIVAL, policy=p) for p in ("open", None))
    overall = exact["estimates"]["overall"]
    assert overall["estimate"] == pytest.approx(0.4, abs=0.15)
    assert_matches(blurred["estimates"]["overall"], overall["estimate"], overall["se"], 0.3)


@EITHER
@pytest.mark.parametrize("binary", [False, True])
def test_centres_of_five_with_no_large_trial_all_count(method, binary):
    sites = trials([5] * 30, binary=binary)
    if not binary:
        sites = {name: frame.assign(y=1e6 + 1e4 * frame.y) for name, frame in sites.items()}
    whole = plan(binary=binary, only={"method": method, "moderators": ["age"] * (not binary)})
    exact, results = (trialweave.run(whole, local=sites, policy=p) for p in ("open", None))
    result, overall = (
        results.to_dict()["analyses"]["only"],
        exact.analyses["only"].estimates["overall"],
    )
    assert (result["n"], result["trials"], result["small_trials"]) == (150, {}, 30)
    assert result["sites_pooled"] == list(sites)
    assert 29 <= result["estimates"]["overall"]["df"] <= 29**3 / 16  # at most, where τ² is 0
    # With 150 people the noise is up to 0.4 standard errors.
    assert_matches(result["estimates"]["overall"], overall.estimate, overall.se, 1)
    assert results.rounds <= (3 if binary and method == "one-stage" else 2) + binary


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("two-stage", {"measure": "risk-ratio", "trial_moderators": {"year": YEARS}}),
        ("two-stage", {"cluster": "ward", "joint": True, "pooling": "dl"}),
        ("two-stage", {"outcome": SURVIVAL, "horizon": 0.5}),
        ("one-stage", {"outcome": SURVIVAL, "splines": {"age": [50, 60, 70]}}),
        ("one-stage", {"intercept": "random", "centering": "none", "variance": "robust"}),
    ],
    ids=str,
)
def test_tiny_trials_beside_large_ones_change_little(method, options):
    random, sizes = np.random.default_rng(5), [300, 200, 150, *[8] * 6]
    sites = {
        name: frame.assign(time=random.exponential(size=len(frame)), died=1, ward=frame.index // 2)
        for name, frame in trials(sizes, binary=True).items()
    }
    options = {"binary": True, "method": method, "moderators": "age"} | options
    exact, blurred = (analyse(sites, policy=policy, **options) for policy in ("open", None))
    assert (blurred["n"], blurred["sites_left_out"]) == (exact["n"], {})
    assert len(blurred["trials"]) + blurred["small_trials"] == len(sizes)
    for key, each in exact["estimates"].items():
        assert_matches(blurred["estimates"][key], each["estimate"], each["se"], 0.7)


def test_small_trials_can_be_left_out():
    result = analyse(trials([100, 100, 6]), method="two-stage", small_sites="leave-out")
    assert (result["n"], list(result["sites_left_out"])) == (200, ["s02"])


def test_a_second_outcome_changes_no_digit_of_the_first():
    sites = {
        name: frame.assign(event=1 * (frame.y > 2.5)) for name, frame in trials([90] * 4).items()
    }
    options = {"method": "two-stage"}
    both = trialweave.run(plan(only=options, rare=options | {"outcome": BINARY}), local=sites)
    assert both.to_dict()["analyses"]["only"] == analyse(sites, **options)
    assert both.rounds == 1


def test_each_trial_has_its_own_slope_for_a_moderator():
    """Trials differ in allocation and in how age predicts the outcome. R's lm(y ~ trial * age +
    arm + arm:within + arm:mean) is the model; a slope common to all would give 0.14."""
    random, sites = np.random.default_rng(0), {}
    for index, (share, slope) in enumerate([(0.5, 0.02)] * 2 + [(0.75, 0.08)] * 2):
        age, arm = random.normal(60, 10, 1000), 1 * (random.random(1000) < share)
        y = slope * age + 0.5 * arm + random.normal(size=1000)
        sites[f"t{index}"] = pd.DataFrame({"arm": arm, "age": age, "y": y})
    rows = pd.concat(frame.assign(trial=name) for name, frame in sites.items())
    mean, own = rows.groupby("trial").age.transform("mean"), pd.get_dummies(rows.trial, dtype=float)
    columns = [
        rows.arm * (rows.age - mean) / 10,
        rows.arm * mean,
        rows.arm,
        own,
        own.mul(rows.age, axis=0),
    ]
    expected = np.linalg.lstsq(np.column_stack(columns), rows.y, rcond=None)[0][0]
    for policy, slack in ("open", 1e-9), ("standard", 0.02):
        found = common(sites, "one-stage", moderators="age", policy=policy)["estimates"]
        assert found["treatment:age"]["estimate"] == pytest.approx(expected, abs=slack)
    assert abs(expected) < 0.07


@EITHER
@pytest.mark.parametrize("outcome", [{"column": "y", "type": "continuous"}, BINARY, SURVIVAL])
def test_each_stratum_has_its_own_intercept(method, outcome):
    """Later, more people were treated and all did worse. So strata are as good as trials."""
    random, period = np.random.default_rng(1), np.arange(600) % 2
    arm = 1 * (random.random(600) < 0.25 + 0.5 * period)
    y = 2 * period - 1 + random.logistic(size=600)
    time = random.exponential(np.exp(-2 * period))
    frame = pd.DataFrame(
        {"arm": arm, "period": period, "y": y, "event": 1 * (y > 0), "time": time, "died": 1}
    )
    apart = common(
        dict(list(frame.groupby(frame.period.astype(str)))),
        "one-stage",
        outcome=outcome,
        policy="open",
    )
    whole = plan(only={"method": method, "outcome": outcome, "variance": "model"})
    whole["treatment"]["strata"] = "period"
    expected = apart["estimates"]["overall"]
    for policy, slack in ("open", 1e-4), ("standard", 0.5):
        result = trialweave.run(whole, local={"a": frame}, policy=policy).to_dict()["analyses"][
            "only"
        ]
        assert_matches(result["estimates"]["overall"], expected["estimate"], expected["se"], slack)


def test_a_separated_trial_stays_in_and_the_cause_is_named_where_it_may_be():
    sites = trials([300] * 4, binary=True)
    sites["s00"]["y"] = 1 * (sites["s00"].age > 60)
    options = {"method": "two-stage", "binary": True, "moderators": "age"}
    exact, blurred = (analyse(sites, policy=policy, **options) for policy in ("open", None))
    assert exact["n"] == blurred["n"] == 1200
    assert any("separation" in each and each.endswith("s00") for each in exact["warnings"])
    assert not any("s00" in each for each in blurred["warnings"])


@EITHER
def test_collinear_moderators_are_named(method):
    sites = {name: frame.assign(months=12 * frame.age) for name, frame in trials([200] * 3).items()}
    covariates = COVARIATES | {"months": {"type": "number"}}
    result = analyse(sites, covariates=covariates, method=method, moderators=["age", "months"])
    assert "treatment:age" in result["estimates"]
    assert any(
        "months" in each and "age" in each and "collinear" in each for each in result["warnings"]
    )


def followed(n, seed, controls_end):
    frame = trial(n, seed)
    death, last = (
        np.random.default_rng(seed).exponential(20, n),
        np.where(frame.arm, 40, controls_end),
    )
    return frame.assign(time=np.minimum(death, last), died=1 * (death <= last))


@EITHER
def test_a_trial_with_an_arm_that_ends_before_the_horizon_is_left_out_and_named(method):
    sites = {"long": followed(400, 1, 40), "brief": followed(400, 2, 12)}
    options = {"method": method, "outcome": SURVIVAL, "horizon": 30}
    result = analyse(sites, **options)
    assert (result["n"], list(result["sites_left_out"])) == (400, ["brief"])
    assert any("horizon" in each and "brief" in each for each in result["warnings"])
    assert result["estimates"]["overall"]["p"] > 0.01
    assert "horizon" in analyse({"brief": sites["brief"]}, **options)["error"]


def test_tiny_trials_that_end_before_the_horizon_are_noticed_together():
    sites = {f"s{seed}": followed(6, seed, 12) for seed in range(12)}
    assert (
        "follow-up ends before the horizon"
        in analyse(sites, method="two-stage", outcome=SURVIVAL, horizon=30)["error"]
    )


@EITHER
def test_a_trial_with_neither_arm_is_not_counted(method):
    sites = trials([100] * 4)
    sites["s03"]["arm"] = 2
    whole = plan(only={"method": method})
    whole["treatment"]["ignore"] = 2
    result = trialweave.run(whole, local=sites).analyses["only"]
    assert (result.estimates["overall"].df, list(result.sites_left_out)) == (2, ["s03"])
    assert (list(result.trials), result.small_trials) == (["s00", "s01", "s02"], 0)


def test_a_published_outcome_has_an_exact_row_and_the_others_are_marked(tmp_path):
    for name, frame in tables((12, 60, 20, 50), (15, 60, 22, 60)).items():
        settings = site_folder(tmp_path, name, frame, "standard") / "site.toml"
        settings.write_text('published = ["y"]\n' * (name == "t0") + settings.read_text())
    results = trialweave.run(plan(binary=True, only={"method": "two-stage"}), local=tmp_path)
    exact, blurred = results.analyses["only"].trials.values()
    assert (exact.events_treated, exact.events_control, exact.blurred_events) == (12, 20, False)
    assert exact.estimates["overall"].estimate == pytest.approx(np.log(12 / 48 / (20 / 30)))
    assert (blurred.blurred_events, blurred.blurred_effect, exact.blurred_effect) == (
        True,
        True,
        False,
    )
    [name] = [each for each in results.figures() if "forest" in each]
    texts = [
        each.get_text() for each in results.figure(name).findobj(lambda a: hasattr(a, "get_text"))
    ]
    assert {"12/60", f"≈{blurred.events_treated}/60"} <= set(texts)


def test_a_row_does_not_solve_for_a_small_cell_a_lone_event_time_or_a_rare_level():
    """Under `open` each of these is an exact function of one person's row."""
    frame = trial(100, 1, binary=True).assign(time=120.0, died=0, sex="F")
    frame.loc[:1, "sex"], frame.loc[frame.arm.idxmax(), ["time", "died"]] = "M", [97, 1]
    sites = {f"s{copy}": frame for copy in range(8)} | {"none": frame.assign(sex="F")}
    two_stage = {"method": "two-stage"}
    whole = plan(
        binary=True,
        cells=two_stage | {"adjust": "sex"},
        level=two_stage | {"moderators": "sex"},
        time=two_stage | {"outcome": SURVIVAL, "horizon": 110},
    )
    exact, blurred = (trialweave.run(whole, local=sites, policy=p).analyses for p in ("open", None))
    assert 110 + 50 * exact["time"].trials["s0"].estimates["overall"].estimate == pytest.approx(97)
    for name, part in ("cells", 0.08), ("time", 0.5):
        rows = [blurred[name].trials[f"s{copy}"].estimates["overall"] for copy in range(8)]
        errors = np.array([each.se for each in rows])
        assert np.std([each.estimate for each in rows]) > part / 2
        assert errors.std() / errors.mean() > 0.005
    assert not any("s0" in each or "none" in each for each in blurred["level"].warnings)
    assert {tuple(each.estimates) for each in blurred["level"].trials.values()} == {("overall",)}


def test_the_steps_of_a_sparse_model_do_not_follow_the_noise_in_its_heterogeneity():
    """Three trials differ, and have 11 events on placebo."""
    sites = tables((312, 433, 2, 431), (250, 350, 1, 167), (283, 384, 8, 193))
    sparse = plan(binary=True, covariates={}, a={"method": "one-stage"})
    wanted = analysed(sparse, sites, "open")["a"].estimates["overall"]
    found = [analysed(sparse | {"seed": s}, sites)["a"].estimates["overall"] for s in range(30, 70)]
    assert max(abs(each.estimate - wanted.estimate) for each in found) < 1.5 * wanted.se
    assert max(each.se for each in found) < 2.2 * wanted.se


def test_the_heterogeneity_of_few_events_does_not_follow_the_noise_in_the_start():
    sites = tables((312, 433, 2, 431), (250, 350, 1, 167), (283, 384, 8, 193))
    sparse = plan(binary=True, covariates={}, a={"method": "two-stage"})
    wanted = analysed(sparse, sites, "open")["a"].estimates["overall"]
    found = [analysed(sparse | {"seed": s}, sites)["a"].estimates["overall"] for s in range(40)]
    assert np.sqrt(np.mean([(each.se / wanted.se - 1) ** 2 for each in found])) < 0.2


def test_a_huge_effect_on_a_number_does_not_add_to_a_rows_noise():
    rows = trial(200, 0)
    sites = {"only": rows.assign(y=rows.y + 50 * rows.arm)}
    huge = plan(covariates={}, a={"method": "two-stage"})
    wanted = analysed(huge, sites, "open")["a"].trials["only"].estimates["overall"]
    found = [analysed(huge | {"seed": s}, sites)["a"].trials["only"] for s in range(8)]
    assert all(abs(e.estimates["overall"].estimate - wanted.estimate) < wanted.se for e in found)


@EITHER
def test_an_interval_allows_for_the_noise_on_someone_far_out(method):
    rows = trial(120, 0)
    sites = {"only": rows.assign(age=rows.age.mask(rows.index == 0, 150))}
    options = {"method": method, "moderators": "age", "variance": "model", **COMMON[method]}

    def slope(seed, policy="standard"):
        found = analysed(plan(a=options) | {"seed": seed}, sites, policy)["a"]
        return found.estimates["treatment:age"]

    wanted, found = slope(0, "open"), [slope(seed) for seed in range(32)]
    gaps = np.mean([(each.estimate - wanted.estimate) ** 2 for each in found])
    assert gaps > 0.1 * wanted.se**2
    assert np.mean([each.se**2 for each in found]) - wanted.se**2 > gaps / 3


def test_the_noise_in_a_small_lopsided_trials_row_does_not_pass_for_heterogeneity():
    sites = {name: each.assign(period=0) for name, each in trials([1200, 500, 30], 3).items()}
    small = sites["s02"]
    small["period"] = small.arm.where(small.index > 1, 1 - small.arm)
    whole = plan(a={"method": "one-stage"})
    whole["treatment"] = whole["treatment"] | {"strata": ["period"]}
    wanted = analysed(whole, sites, "open")["a"].estimates["overall"]
    found = [analysed(whole | {"seed": s}, sites)["a"].estimates["overall"] for s in range(40)]
    # The noise's own tail can still do so, now and then.
    assert sum(each.se > 1.5 * wanted.se for each in found) <= 3


def test_the_common_effect_does_not_follow_a_small_trials_pull_on_the_random_one():
    sites = {
        f"s{i}": trial(n, i, effect=e) for i, (n, e) in enumerate([(900, 0), (600, 1), (8, 6)])
    }
    whole = plan(a={"method": "two-stage"}, b={"method": "two-stage", "pooling": "common"})
    found = {name: each.estimates["overall"] for name, each in analysed(whole, sites).items()}
    assert found["a"].common.estimate == pytest.approx(found["b"].estimate, abs=found["b"].se)
