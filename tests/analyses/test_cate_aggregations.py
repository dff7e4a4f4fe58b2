"""Every aggregation and learner, through the gate under the standard policy."""

from typing import get_args

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import minimize

import trialweave
from audit.recording import asked_again, on_other_rows, recorded_run
from enclave import enclave
from simulated import COVARIATES, analyse, plan, trial, trials
from trialweave.report.methods import account_of
from trialweave.running import read_plan
from trialweave_numerics.mixtures import least_mixture
from trialweave_protocol.errors import InputError
from trialweave_protocol.operations.learn import Learner
from trialweave_protocol.plan.cate import Aggregation

AGGREGATIONS = [name for name in get_args(Aggregation) if name != "hierarchical"]
ONE_FOR_ALL = ("complete-pooling", "minimax-regret")
AGES = pd.DataFrame({"age": [48, 60, 72], "sex": "F"})


def run(sites, names, *, binary=False, covariates=COVARIATES, policy=None, **options):
    analyses = {name: {"method": "cate", "aggregation": name, **options} for name in names}
    whole = plan(binary=binary, covariates=covariates, **analyses)
    results = trialweave.run(whole, local=sites, policy=policy)
    assert not results.failed
    return results


def unlike_trials():
    """The effect rises by 0.8 a decade everywhere, from 0 at the first trial to 3 at the last."""
    return {f"s{k}": trial(400, k, effect=k, slope=0.8) for k in range(4)}


@pytest.fixture(scope="module")
def unlike():
    return run(unlike_trials(), AGGREGATIONS)


@pytest.mark.parametrize("name", AGGREGATIONS)
def test_each_finds_the_slope_and_knows_whether_trials_differ(unlike, name):
    first, last = (unlike.predict(AGES.assign(site=s), analysis=name) for s in ("s0", "s3"))
    # A trial's own slope over 2.4 decades has a standard error of about 0.25.
    assert first.cate[2] - first.cate[0] == pytest.approx(1.92, abs=0.7)
    gap = (last.cate - first.cate).mean()
    # The gate's noise alone gives the gap a deviation of 0.2.
    assert gap == (0 if name in ONE_FOR_ALL else pytest.approx(3, abs=0.7))
    new = unlike.predict(AGES, analysis=name)
    assert new.lower[1] < 0 < 3 < new.upper[1]

    result = unlike.analyses[name]
    overall = result.estimates["overall"]
    assert overall.estimate == pytest.approx(1.5, abs=3 * overall.se)
    assert result.heterogeneity.p < 0.01
    assert next(iter(result.diagnostics.importance)) == "age"
    assert result.diagnostics.by_predicted_effect.difference.lower > 0


def test_results_survive_json_and_reach_the_report(unlike, tmp_path):
    # Figures are slow to draw, so one analysis stands for all.
    run(unlike_trials(), ["tan-tree"], learner="linear").save(tmp_path)
    page = (tmp_path / "report.html").read_text()
    assert all(each in page for each in ("Best linear projection", "Borrowing weights"))
    for name in AGGREGATIONS:
        text = " ".join(account_of(name, unlike).methods())
        departs = "Unlike" in text or "stood in for" in text
        assert departs == (name not in ("none", "stacking")), name
    assert "hierarchical learner on pooled sums" in " ".join(unlike.summary().split())
    for name, result in unlike.to_dict()["analyses"].items():
        again = type(unlike.analyses[name]).model_validate(result)
        assert again.diagnostics == unlike.analyses[name].diagnostics


def test_minimax_regret_mixes_the_two_extreme_trials(unlike):
    mixture = unlike.analyses["minimax-regret"].mixture
    assert list(mixture.values()) == pytest.approx([0.5, 0, 0, 0.5], abs=0.02)


@pytest.mark.parametrize(
    ("sizes", "binary"), [([300], False), ([200, 150], True), ([60] * 12 + [8], True)]
)
def test_any_number_of_awkward_trials(sizes, binary):
    sites, random = trials(sizes, seed=1, binary=binary), np.random.default_rng(0)
    for frame in sites.values():
        frame["stage"] = random.choice(["I", "II", "III", None], len(frame), p=[0.5, 0.3, 0.1, 0.1])
        frame["age"] = frame.age.mask(random.random(len(frame)) < 0.1)
    covariates = COVARIATES | {"stage": {"type": "category", "levels": ["I", "II", "III", "IV"]}}
    results = run(sites, AGGREGATIONS, binary=binary, covariates=covariates)
    profiles = pd.DataFrame({"age": [50, None], "sex": "M", "stage": [None, "IV"], "site": "s00"})
    for name, result in results.analyses.items():
        own = results.predict(profiles, analysis=name)
        assert ((own.lower < own.cate) & (own.cate < own.upper)).all(), name
        assert (own.cate.abs() < (1 if binary else 2)).all(), name
        new = results.predict(profiles.drop(columns="site"), analysis=name)
        assert new.upper.notna().all() == (len(sizes) > 2), name
        assert result.n == sum(sizes)
        assert not binary or own[["lower", "upper"]].abs().max(axis=None) <= 1, name
        assert "stage[IV]" not in result.diagnostics.projection


@pytest.mark.parametrize("binary", [False, True])
def test_pooling_at_one_site_runs_the_learner_on_its_rows(tmp_path, binary):
    frames = {f"s{k}": trial(500, k, effect=3 * k - 1.5, binary=binary) for k in range(2)}
    folder = enclave(tmp_path, frames | {"tiny": trial(8, 9, binary=binary)})
    names = ["trial-indicator", "complete-pooling"]
    results = run(folder, names, binary=binary, learner="causal-forest")
    for name in names:
        result = results.analyses[name]
        assert (result.pooled, result.learner) == ("rows", "causal-forest")
        assert "tiny" not in result.models
    first, second = (
        {name: results.predict(AGES.assign(site=site), analysis=name).cate for name in names}
        for site in frames
    )
    assert first["trial-indicator"][1] < 0 < second["trial-indicator"][1]
    assert first["complete-pooling"].equals(second["complete-pooling"])


def test_complete_pooling_at_one_site_is_the_pooled_regression(tmp_path):
    frames = trials([300, 200, 250])
    results = run(enclave(tmp_path, frames), ["complete-pooling"], learner="linear", policy="open")
    rows = pd.concat(frames.values())
    main = np.column_stack([np.ones(len(rows)), rows.age, rows.sex == "M"])
    design = np.hstack([main, main * rows[["arm"]].to_numpy()])
    level, slope, _ = np.linalg.lstsq(design, rows.y)[0][3:]
    predicted = results.predict(AGES.assign(site="s00"))
    # Distillation may add 3% to the model's squared error; the standard error is about 0.1.
    assert predicted.cate.tolist() == pytest.approx((level + slope * AGES.age).tolist(), abs=0.06)


def test_pooling_across_sites_says_that_the_learner_did_not_run():
    result = analyse(trials([200] * 2), method="cate", aggregation="complete-pooling", learner="x")
    assert (result["pooled"], result["learner"]) == ("sums", "basis")
    assert 'learner = "x" needs all the trials at one site' in result["warnings"][0]


@pytest.mark.parametrize("learner", get_args(Learner))
def test_every_learner_passes_the_gate(learner):
    if learner.startswith("bart"):
        pytest.importorskip("stochtree")
    sites = trials([200, 200], seed=2, effect=1, slope=1.5)
    name = "none" if learner.startswith("bart") else "stacking"
    results = run(sites, [name], learner=learner, diagnostics=False)
    assert results.rounds == results.plan.analyses[name].most_rounds
    assert not results.analyses[name].warnings
    assert {each.learner for each in results.analyses[name].trials.values()} == {learner}
    young, middle, old = results.predict(AGES.assign(site="s00")).cate
    assert old - young > 1
    assert middle == pytest.approx(1, abs=0.7)


def test_a_trial_with_no_treated_events_keeps_its_model_and_a_tiny_one_counts_overall():
    sites = trials([200, 200, 8], binary=True, effect=1.2, slope=0)
    sites["s01"]["y"] *= 1 - sites["s01"].arm
    rows = pd.concat(sites.values())
    truth = rows.y[rows.arm == 1].mean() - rows.y[rows.arm == 0].mean()
    results = run(sites, ["none", "meta-analysis"], binary=True)
    for result in results.analyses.values():
        # The first trial alone gives about +0.25. Adjustment and noise each move it by about 0.01.
        assert result.estimates["overall"].estimate == pytest.approx(truth, abs=0.04)
        assert (result.n, result.sites_pooled, result.sites_left_out) == (408, ["s02"], {})
        assert result.models.keys() == result.trials.keys() == {"s00", "s01"}
        assert any(
            each.startswith("Counted in the overall effect only") for each in result.warnings
        )
    apart = run(sites, ["none"], binary=True, small_sites="leave-out").analyses["none"]
    assert (apart.n, apart.sites_pooled, list(apart.sites_left_out)) == (400, [], ["s02"])


def test_those_who_never_smoked_keep_an_effect_of_their_own():
    sites = trials([500] * 3, effect=0, slope=0)
    for seed, frame in enumerate(sites.values()):
        random = np.random.default_rng(seed)
        frame["pack"] = np.ceil(random.exponential(7, 500)) * (random.random(500) > 0.35)
        frame.loc[:3, "pack"] = 0.5
        frame["y"] += 2 * frame.arm * (frame.pack > 0)
    results = run(
        sites, AGGREGATIONS, covariates=COVARIATES | {"pack": {"type": "number"}}, diagnostics=False
    )
    profiles = pd.DataFrame({"age": 60, "sex": "F", "pack": [0, 5], "site": "s00"})
    for name in AGGREGATIONS:
        # A line alone gives 1.0 and 1.3. One trial's standard error is about 0.17.
        assert results.predict(profiles, analysis=name).cate.tolist() == pytest.approx(
            [0, 2], abs=0.5
        ), name


@pytest.mark.parametrize("declared", [False, True])
def test_a_change_in_the_allocation_ratio_is_not_taken_for_an_effect(declared):
    sites, late = trials([600] * 3, effect=0, slope=0), np.arange(600) >= 300
    for seed, frame in enumerate(sites.values()):
        frame["period"] = np.where(late, "late", "early")
        frame["arm"] = 1 * (np.random.default_rng(seed).random(600) < np.where(late, 0.8, 0.5))
        frame["y"] += 3 * late + frame.arm
    period = {} if declared else {"period": {"type": "category", "levels": ["early", "late"]}}
    analyses = {
        learner: {"method": "cate", "aggregation": "stacking", "learner": learner}
        for learner in ("dr", "linear")
    } | {"lines": {"method": "cate", "aggregation": "meta-analysis"}}
    whole = plan(covariates=COVARIATES | period, **analyses)
    whole["treatment"]["strata"] = ["period"] * declared
    results = trialweave.run(whole, local=sites)
    for name, result in results.analyses.items():
        # Ignoring the period gives 2.
        effects = results.predict(sites["s00"].assign(site="s00"), analysis=name).cate
        assert effects.mean() == pytest.approx(1, abs=0.4), name
        assert result.estimates["overall"].estimate == pytest.approx(1, abs=0.25)
        for group in result.diagnostics.by_baseline.groups:
            assert group.effect.estimate == pytest.approx(1, abs=3.5 * group.effect.se)


def test_limits_of_a_risk_difference_stay_within_one():
    sites = {name: f.assign(y=f.arm) for name, f in trials([30, 140, 200], binary=True).items()}
    result = run(sites, ["ensemble-tree"], binary=True).analyses["ensemble-tree"]
    found = result.diagnostics
    limits = [trial.estimates["overall"].upper for trial in result.trials.values()]
    limits += [group.effect.upper for group in found.by_baseline.groups]
    limits += [
        result.estimates["overall"].upper,
        found.new_setting.upper,
        *found.curves["age"].upper,
    ]
    assert max(limits) == 1


def test_a_models_terms_and_coefficients_are_no_exact_function_of_the_outcomes():
    sites = trials([200, 200], slope=1)
    options = {"method": "cate", "aggregation": "none", "learner": "linear", "diagnostics": False}
    asked = recorded_run(plan(only=options), sites)[1]
    asked = next(e for e in asked if (e.site, e.request.operation) == ("s00", "fit-effect"))
    studies = [on_other_rows(asked.study, sites["s00"], secret) for secret in range(12)]
    models = [asked_again(asked, study).model for study in studies]
    assert len({model.basis for model in models}) > 1
    # A person two deviations out moves an arm's mean by 2 in 100.
    averages = [model.effect(asked.cohort.covariates).mean() for model in models]
    assert 0.015 < np.std(averages) < 0.08


def test_tans_weights_are_reported_by_region():
    sites = {f"s{k}": trial(400, k, effect=0, slope=0) for k in range(4)}
    for name in ("s1", "s2", "s3"):
        sites[name]["y"] += 4 * sites[name].arm * (sites[name].sex == "M")
    result = run(sites, ["tan-forest"], diagnostics=False).analyses["tan-forest"]
    shares = {region.people: region.weights["s0"] for region in result.trials["s0"].regions}
    assert all(share > 0.95 for people, share in shares.items() if "sex is F" not in people)
    assert sum(result.trials["s1"].borrowed.values()) == pytest.approx(1)
    assert result.trials["s1"].borrowed["s2"] + result.trials["s1"].borrowed["s3"] > 0.2


def test_stacking_borrows_from_like_trials_only():
    sites = {f"s{k}": trial(300, k, slope=1 if k < 3 else -1) for k in range(5)}
    result = analyse(sites, method="cate", aggregation="stacking", borrowers="s0")
    shares = result["trials"]["s0"]["borrowed"]
    assert shares["s1"] + shares["s2"] > 0.2 > shares["s3"] + shares["s4"]
    assert "borrowed" not in result["trials"]["s1"]
    # Only the borrower may see the local models, so they cannot rank the other trials' people.
    assert result["diagnostics"]["ranked_by"] == "sketches"


def test_meta_analysis_is_unbiased_and_covers():
    errors, covered = [], []
    for seed in range(12):
        slopes = np.random.default_rng(seed).normal(0.3, 0.2, 5)
        sites = {f"s{k}": trial(200, [seed, k], slope=slope) for k, slope in enumerate(slopes)}
        results = run(sites, ["meta-analysis"], diagnostics=False)
        own = results.predict(pd.DataFrame({"age": 75, "sex": "F", "site": list(sites)}))
        truth = 0.5 + 1.5 * slopes
        errors.append(np.mean(own.cate - truth))
        covered += list((own.lower < truth) & (truth < own.upper))
    assert abs(np.mean(errors)) < 3 * np.std(errors) / np.sqrt(12)
    assert np.mean(covered) > 0.85


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"aggregation": "tan-forest", "cluster": "ward"}, "cannot honour cluster"),
        ({"aggregation": "trial-indicator", "cluster": "ward"}, "cannot honour cluster"),
        ({"learner": "causal-forest"}, "fits its own model"),
        ({"aggregation": "meta-analysis", "learner": "x"}, "fits its own model"),
        ({"aggregation": "ensemble-forest", "borrowers": "a"}, "has no borrowers"),
    ],
)
def test_an_option_with_no_use_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        read_plan(plan(effects={"method": "cate", **options}))


@pytest.mark.parametrize("seed", range(3))
def test_the_least_mixture_matches_a_general_solver(seed):
    errors = np.random.default_rng(seed).normal(size=(9, 6)) + 0.3
    total = {"type": "eq", "fun": lambda shares: shares.sum() - 1}
    best = minimize(
        lambda shares: np.square(errors @ shares).sum(),
        np.full(6, 1 / 6),
        bounds=[(0, 1)] * 6,
        constraints=total,
        tol=1e-12,
    )
    assert least_mixture(errors.T @ errors) == pytest.approx(best.x, abs=1e-4)
