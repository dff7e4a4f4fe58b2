"""What each estimator does on a published design, and what the default does on hard inputs."""

import tomllib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import commandline
import trialweave
from direct_sites import analysed
from fusion_designs import DESIGNS, fusion, wu_yang
from trialweave.results import Results
from trialweave_protocol.errors import InputError

LINEAR = DESIGNS["linear"]
CATE = {"method": "cate", "diagnostics": False}
POINTWISE = ["shrinkage", "propensity-strata", "adaptive", "r-learner", "cornet"]
OTHERS = [*POINTWISE, "elastic", "confounding-function", "kallus"]


def run(design, sites, policy="standard", **analyses):
    return trialweave.run(design.plan(**analyses or {"f": fusion()}), local=sites, policy=policy)


def pair(design, kind, seed=0, trials=(300,), registry=3000):
    random = np.random.default_rng(seed)
    sites = {f"t{place}": design.sample(n, random) for place, n in enumerate(trials)}
    return sites | {"registry": design.sample(registry, random, kind)}


def scored(design, results, name="f", **columns):
    random = np.random.default_rng(99)
    x = design.covariates(1000, random, trial=True)
    found, truth = results.predict(design.frame(x, random).assign(**columns), name), design.truth(x)
    covered = (found.lower <= truth) & (truth <= found.upper)
    return np.mean((found.cate - truth) ** 2), covered.mean()


def confounded_sites():
    """Wu and Yang's design: the trial spans −1 to 1, and the registry's bias is x."""
    random = np.random.default_rng(1)
    return {"trial": wu_yang(600, random, True), "registry": wu_yang(6000, random, False)}


@pytest.fixture(scope="module")
def confounded():
    sites = confounded_sites()
    analyses = {name: fusion(name) for name in ["auto", *OTHERS]}
    analyses["confounding-function"]["bias_varies_with"] = ["x0"]
    return run(replace(LINEAR, width=1), sites, **analyses)


def error_between(results, name, low, high):
    x = np.linspace(low, high, 81)
    found = results.predict(pd.DataFrame({"x0": x}), name).cate
    return np.mean((found - (1 + 2 * x + 0.75 * x**2)) ** 2)


@pytest.mark.parametrize("name", sorted({"auto", *OTHERS} - {"propensity-strata", "cornet"}))
def test_estimators_that_allow_for_bias_remove_most_of_it(confounded, name):
    # Following the registry would cost the mean of x², which is 1/3.
    # Ten strata of 60 people have a sampling error of 0.1 by themselves, give or take 0.04.
    assert error_between(confounded, name, -1, 1) < (0.18 if name == "shrinkage" else 0.12)
    assert confounded.analyses[name].confounding.shape_p < 0.01


def test_cornet_removes_most_of_the_bias_on_average():
    """How much depends on the spread of the network's units, which its random start decides."""
    plan, sites = replace(LINEAR, width=1).plan(f=fusion("cornet")), confounded_sites()
    runs = [trialweave.run(plan | {"seed": seed}, local=sites) for seed in range(5)]
    assert np.mean([error_between(each, "f", -1, 1) for each in runs]) < 1 / 3 / 2


@pytest.mark.parametrize("name", ["kallus", "confounding-function"])
def test_a_linear_correction_carries_the_curve_beyond_the_trial(confounded, name):
    assert error_between(confounded, name, -2, 2) < error_between(confounded, "elastic", -2, 2) / 5


def test_elastic_and_adaptive_turn_to_the_trial_where_bias_shows(confounded):
    assert confounded.analyses["elastic"].borrowed == 0
    assert confounded.analyses["adaptive"].borrowed < 0.5
    assert confounded.rounds == 2


def test_propensity_strata_follow_the_registry_and_warn_of_it(confounded):
    result = confounded.analyses["propensity-strata"]
    assert result.borrowed > 0.7
    assert any("disagrees with the trials" in each for each in result.warnings)


@pytest.mark.parametrize("name", OTHERS)
def test_an_estimator_without_valid_intervals_gives_none_and_says_so(confounded, name):
    result, found = confounded.analyses[name], confounded.predict(pd.DataFrame({"x0": [0]}), name)
    says = any("no valid interval" in each for each in result.warnings)
    assert says == found[["se", "lower", "upper"]].isna().all(axis=None) == (name in POINTWISE)
    assert (result.estimates["overall"] == result.trials_alone) == (name in POINTWISE)


def test_results_survive_saving_and_every_estimator_has_a_report(confounded, tmp_path):
    confounded.save(tmp_path)
    again, profiles = Results.load(tmp_path), pd.DataFrame({"x0": [-0.5, np.nan, 9]})
    for name in confounded.analyses:
        assert again.predict(profiles, name).equals(confounded.predict(profiles, name))
    page = (tmp_path / "report.html").read_text()
    for words in ("Overlap", "Balance", "Hidden confounding", "Borrowed", "no valid interval"):
        assert words in page
    profiles.to_csv(tmp_path / "profiles.csv")
    for name in ("auto", "shrinkage"):
        ran = commandline.trialweave(
            "predict", tmp_path, tmp_path / "profiles.csv", "--analysis", name
        )
        assert ("no valid interval" in ran.err) == (name in POINTWISE)


@pytest.mark.parametrize(
    ("kind", "most", "leading"),
    [
        ("none", 0.5, {"no-bias"}),
        ("constant", 0.7, {"constant-bias"}),
        ("non-linear", 1.15, {"shapes-only", "trials-alone"}),
    ],
)
def test_the_default_borrows_as_much_as_the_registry_deserves(kind, most, leading):
    # Where the registry has little to add, the two errors are close, and chance needs more runs.
    design, seeds = DESIGNS["curved"], range(11 if most > 1 else 2)
    runs = [run(design, pair(design, kind, seed), f=fusion(), alone=CATE) for seed in seeds]
    error, coverage = np.mean([scored(design, each) for each in runs], axis=0)
    assert error < most * np.mean([scored(design, each, "alone")[0] for each in runs])
    assert coverage > 0.9
    for each in runs:
        result = each.analyses["f"]
        assert max(result.accounts, key=result.accounts.get) in leading
        assert (result.confounding.p < 0.01) == (kind != "none")
        assert each.analyses["alone"].sites_used == ["t0"]


def test_the_bias_is_estimated_and_weighting_balances_the_arms():
    result = run(LINEAR, pair(LINEAR, "constant")).analyses["f"]
    assert result.bias.lower < LINEAR.constant < result.bias.upper
    site = result.observational
    assert site.balance["x0"].before > 0.4
    assert max(abs(each.after) for each in site.balance.values()) < 0.02
    assert np.argmax(site.overlap.treated) > np.argmax(site.overlap.control)
    assert result.n == 3300


def test_moderation_too_faint_for_a_small_registry_is_not_called_confounding():
    design = replace(LINEAR, effect=lambda x: 1 + 0.25 * x[:, :3].sum(axis=1), width=3)
    sites = [pair(design, "none", seed, (1500,), registry=150) for seed in range(8)]
    tests = [analysed(design.plan(f=fusion("kallus")), each)["f"].confounding for each in sites]
    assert sum(test.shape_p < 0.05 for test in tests) <= 1


def test_a_registry_of_other_people_is_named_and_its_effect_is_doubted():
    design = replace(LINEAR, effect=lambda x: 1 + 0.2 * x[:, 1], width=3)
    near, far = (
        run(design, pair(replace(design, shift=shift), "none"), f=fusion("kallus")).analyses["f"]
        for shift in (0, 4)
    )
    assert not any("few people" in each for each in near.warnings)
    assert any("few people like the trials' in x0, x1," in each for each in far.warnings)
    assert far.observational.effect.lower < 1.8 < far.observational.effect.upper


def test_the_r_learner_claims_no_borrowing_of_moderation_that_it_took_for_bias():
    design = replace(LINEAR, noise=4.5)
    drawn = (pair(design, "none", seed, registry=6000) for seed in range(12))
    results = (analysed(design.plan(f=fusion("r-learner")), sites)["f"] for sites in drawn)
    # With so noisy an outcome it does that in some draws.
    result = next(r for r in results if r.details["effect_terms"] < r.details["bias_terms"])
    assert result.borrowed <= 0.5


@pytest.mark.parametrize("policy", ["open", "strict"])
def test_messy_covariates_and_a_binary_outcome(policy):
    design = replace(DESIGNS["clinic"], binary=True, baseline=lambda x: x[:, 0] / 2 - 0.5)
    results = run(design, pair(design, "none", registry=8000), policy, f=fusion(), alone=CATE)
    error, coverage = scored(design, results)
    assert results.analyses["f"].measure == "risk-difference"
    assert error < 0.5 * scored(design, results, "alone")[0]
    assert coverage > 0.85


def test_small_trials_count_through_a_masked_sum():
    sites = pair(LINEAR, "none", trials=(90, 80, 70, 7))
    results = run(LINEAR, sites, **{name: fusion(name) for name in ["auto", *OTHERS]})
    assert not results.failed
    assert results.rounds == 2
    for name, result in results.analyses.items():
        assert (result.n, result.sites_pooled) == (3247, ["t3"])
        assert list(result.trials) == ["t0", "t1", "t2"]
        assert scored(LINEAR, results, name)[0] < (1.3 if name in POINTWISE else 0.3)


def test_a_tiny_trial_beside_a_large_one_counts_in_the_average_and_costs_no_precision():
    ratios, excesses = [], []
    for seed in range(3):  # two runs draw different noise, which moves a standard error by 6%
        sites = pair(LINEAR, "constant", seed, trials=(600, 8))
        both = run(LINEAR, sites, f=fusion("kallus"))
        one = run(LINEAR, {"t0": sites["t0"], "registry": sites["registry"]}, f=fusion("kallus"))
        assert both.analyses["f"].n == 3608
        assert any("average effect alone: t1" in each for each in both.analyses["f"].warnings)
        ratios.append(both.analyses["f"].trials_alone.se / one.analyses["f"].trials_alone.se)
        excesses.append(scored(LINEAR, both)[0] - scored(LINEAR, one)[0])
    assert np.mean(ratios) < 1.1
    assert np.mean(excesses) < 0.005  # both errors are near 0.01


def test_an_effect_of_many_standard_deviations_is_not_cut_short():
    sites = pair(LINEAR, "constant")
    plain = run(LINEAR, sites).analyses["f"].trials_alone
    raised = {name: x.assign(y=x.y + 100 * x.arm) for name, x in sites.items()}
    found = run(LINEAR, raised).analyses["f"].trials_alone
    assert found.estimate - 100 == pytest.approx(plain.estimate, abs=2 * plain.se)


def test_centres_of_six_are_as_good_as_one_trial_but_for_their_intercepts():
    sites = pair(LINEAR, "constant", trials=(360,), registry=2000)
    trial = sites.pop("t0").assign(centre=np.arange(360) // 6, arm=np.arange(360) % 2)
    x = trial.filter(like="x").to_numpy()
    noise = np.random.default_rng(1).normal(size=360)
    trial["y"] = LINEAR.baseline(x) + trial.arm * LINEAR.truth(x) + trial.centre % 5 + noise
    sites |= {f"c{centre}": rows for centre, rows in trial.groupby("centre")}
    results = run(LINEAR, sites, f=fusion("elastic"))
    alone = results.analyses["f"].trials_alone
    assert alone.estimate == pytest.approx(LINEAR.truth(x).mean(), abs=3 * alone.se)
    assert alone.se < 0.17  # one adjusted trial of 360 has 0.12, and an unadjusted one 0.2
    assert scored(LINEAR, results)[0] < 0.25


@pytest.mark.parametrize("declared", [True, False])
def test_a_change_of_allocation_is_not_taken_for_an_effect(declared):
    design, random = replace(LINEAR, width=3), np.random.default_rng(3)
    sites = pair(design, "none", trials=(900,), registry=1500)
    trial, late = sites["t0"], (sites["t0"].x2 > 0) * 1
    trial["arm"] = (random.random(900) < 0.2 + 0.6 * late) * 1
    x = trial.filter(like="x").to_numpy()
    trial["y"] = (
        design.baseline(x) + trial.arm * design.truth(x) + 3 * late + random.normal(size=900)
    )
    plan = design.plan(f=fusion("elastic"))
    if declared:
        # The period is then no covariate, so only the strata can tell of it.
        trial["period"], trial["x2"] = late, random.normal(size=900)
        plan["treatment"]["strata"] = ["period"]
    result = trialweave.run(plan, local=sites).analyses["f"]
    assert result.trials_alone.estimate == pytest.approx(design.truth(x).mean(), abs=0.25)


def test_a_stratum_with_one_arm_is_left_out_of_the_average_and_named():
    sites = pair(LINEAR, "none", trials=(500,), registry=1000)
    trial = sites["t0"].assign(period=np.arange(500) // 400)
    trial.loc[400:, ["arm", "y"]] = 1, 9.0
    plan = LINEAR.plan(f=fusion("elastic"))
    plan["treatment"]["strata"] = ["period"]
    result = trialweave.run(plan, local=sites | {"t0": trial}).analyses["f"]
    assert result.trials_alone.estimate == pytest.approx(1, abs=0.35)
    assert any("had one arm only" in each for each in result.warnings)


def test_in_a_cluster_trial_what_varies_within_clusters_keeps_its_precision():
    design, random = replace(LINEAR, width=3), np.random.default_rng(5)
    sites = pair(design, "constant", trials=(800,), registry=1000)
    trial = sites["t0"].assign(ward=np.arange(800) // 20, arm=np.arange(800) // 20 % 2)
    x, shared = trial.filter(like="x").to_numpy(), random.normal(size=40)[trial.ward]
    trial["y"] = design.baseline(x) + trial.arm * design.truth(x) + shared + random.normal(size=800)
    results = run(design, sites | {"t0": trial}, f=fusion("elastic", cluster="ward"))
    result = results.analyses["f"]
    assert result.trials_alone.se == pytest.approx(0.33, rel=0.25)  # √(4 × 1.05 ÷ 40)
    design = result.model.basis.evaluate(np.array([[0.0, 0, 0], [1, 0, 0]]))
    assert np.linalg.norm((design[1] - design[0]) @ result.model.covariance_root) < 0.17


def test_risk_differences_and_their_limits_stay_within_one():
    design = replace(LINEAR, width=3, binary=True, baseline=lambda x: x[:, 0] - 10)
    design = replace(design, effect=lambda x: 20 + 2 * x[:, 1])
    results = run(design, pair(design, "none", trials=(60,), registry=600))
    result = results.analyses["f"]
    limits = [each.upper for each in (result.estimates["overall"], result.trials_alone)]
    assert max(limits) == 1
    assert max(max(curve.upper) for curve in result.curves.values()) <= 1
    found = results.predict(design.sample(200, np.random.default_rng(1)))
    assert found[["cate", "lower", "upper"]].abs().max(axis=None) <= 1


def test_a_small_trial_can_be_left_out_instead():
    sites = pair(LINEAR, "none", trials=(200, 9), registry=500)
    result = run(LINEAR, sites, f=fusion(small_sites="leave-out")).analyses["f"]
    assert (list(result.sites_left_out), result.sites_pooled, result.n) == (["t1"], [], 700)


def test_trials_that_differ_get_their_own_effects_and_a_wider_new_setting():
    sites = pair(LINEAR, "none", trials=(300, 300, 300))
    for name, shift in (("t0", -1), ("t2", 1)):
        sites[name]["y"] += shift * sites[name].arm
    results = run(LINEAR, sites, "open")
    profiles = pd.DataFrame(0.0, range(3), [f"x{j}" for j in range(5)])
    found = results.predict(profiles.assign(site=["t0", "t2", ""]))
    assert found.cate.tolist() == pytest.approx([0, 2, 1], abs=0.3)
    assert found.se[2] > 0.7
    assert found.se[0] < found.se[2] / 3
    assert results.analyses["f"].estimates["overall"].se < 0.12


def test_profiles_need_the_moderators_alone_and_the_plans_probability_is_the_trials():
    plan = LINEAR.plan(f=fusion(moderators=["x1"]), flat=fusion(moderators=[]))
    plan["treatment"]["probability"] = 0.5
    results = trialweave.run(plan, local=pair(LINEAR, "none"))
    found = results.predict(pd.DataFrame({"x1": [-1, 1]}), "f").cate
    assert found.tolist() == pytest.approx([1.5, 0.5], abs=0.25)
    assert results.predict(pd.DataFrame({"x1": [-1, 1]}), "flat").cate.nunique() == 1


def test_a_moderator_that_is_constant_in_the_trial_keeps_its_place():
    design = replace(LINEAR, effect=lambda x: x[:, 1])
    sites = pair(design, "none", registry=1500)
    trial = sites["t0"]
    trial["y"] += trial.arm * (1.5 - trial.x1) - 0.5 * trial.x1
    trial["x1"] = 1.5
    results = run(design, sites)
    assert results.predict(trial).cate.mean() == pytest.approx(1.5, abs=0.25)
    assert results.analyses["f"].confounding.p > 0.01


def test_arms_that_do_not_overlap_lend_their_outcome_model_alone():
    sites = pair(LINEAR, "none")
    sites["registry"]["arm"] = (sites["registry"].x0 > 0).astype(int)
    results = run(LINEAR, sites, f=fusion(), kallus=fusion("kallus"))
    assert list(results.analyses["f"].candidates) == ["trials-alone"]
    assert "hardly overlap" in results.failed["kallus"].error


def test_the_default_does_not_follow_the_survey_controls(shared_data):
    plan = tomllib.loads((Path(__file__).parents[2] / "examples" / "fusion.toml").read_text())
    trial = pd.read_csv(shared_data / "nsw" / "nsw.csv")
    survey = pd.read_csv(shared_data / "nsw" / "target" / "cps.csv")
    # The second is the comparison whose difference in means is −8,498.
    for registry in (survey, pd.concat([trial[trial.treat == 1], survey])):
        results = trialweave.run(plan, local={"nsw": trial, "cps": registry})
        overall = results.analyses["earnings"].estimates["overall"]
        assert overall.estimate == pytest.approx(1794, abs=500)
        assert results.predict(trial).cate.mean() == pytest.approx(1794, abs=600)


@pytest.mark.parametrize(
    ("options", "cure"),
    [
        ({"sites": ["t0", "registry"]}, "lists the trials alone"),
        ({"observational": "regisrty"}, "regisrty"),
        ({"moderators": ["x9"]}, "not in \\[covariates\\]"),
        ({"combination": "weighted"}, "propensity-strata"),
        ({"estimator": "confounding-function", "bias_varies_with": "age"}, "no moderator"),
    ],
)
def test_bad_options_are_named(options, cure):
    with pytest.raises(InputError, match=cure):
        run(LINEAR, pair(LINEAR, "none", registry=100), f=fusion() | options)


def test_four_treated_people_at_an_observational_site_are_not_described():
    sites = pair(LINEAR, "none", registry=500)
    sites["registry"]["arm"] = (np.arange(500) < 4).astype(int)
    result = run(LINEAR, sites).analyses["f"]
    site = result.observational
    assert (site.n, site.difference, site.overlap, site.balance) == (500, None, None, {})
    assert any("almost only controls" in each for each in result.warnings)
