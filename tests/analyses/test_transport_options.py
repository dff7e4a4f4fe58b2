"""Transport's targets, outcomes and weights, each against a truth that is known by design.

In `trial`, the effect is 0.5 + 0.3 per decade of age beyond 60, whatever the sex.
"""

import numpy as np
import pandas as pd
import pytest

import trialweave
from simulated import COVARIATES, analyse, plan, trial
from trialweave_protocol.errors import InputError

TRUTH = 0.65
SURVIVAL = {"column": "time", "type": "survival", "status": "died", "event": 1, "no_event": 0}


def people(n=2000, seed=99, mean_age=65):
    return trial(n, seed, mean_age=mean_age)[["age", "sex"]]


def moved(sites, **options):
    return analyse(sites, **{"method": "transport", "target": "clinic", **options})


def effect(result, key="doubly_robust"):
    assert result["status"] == "ok", result["error"]
    return result["estimates"][key]


def assert_near(estimate, truth, largest_se):
    assert estimate["se"] < largest_se
    assert abs(estimate["estimate"] - truth) < 3 * estimate["se"]


@pytest.fixture(scope="module")
def sites():
    return {"a": trial(1500, 1, slope=0.3), "clinic": people()}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"folds": 1},
        {"nuisance": "parametric"},
        {"weights": "flexible"},
        {"weights": "logistic"},
        {"learners": ["linear", "forest", "boosting", "lasso", "neighbours"], "folds": 2},
    ],
    ids=str,
)
def test_every_estimator_finds_the_effect_and_both_means(sites, options):
    result = moved(sites, **options)
    for key in ("imputation", "weighting", "doubly_robust"):
        estimate = effect(result, key)
        assert_near(estimate, TRUTH, 0.08)
        assert estimate["treated"] - estimate["control"] == pytest.approx(estimate["estimate"])
        assert abs(estimate["control"] - 0.4) < 3 * estimate["control_se"] < 0.2
    assert_near(effect(result, "unadjusted"), 0.5, 0.08)


@pytest.mark.parametrize(("nuisance", "rounds"), [("super-learner", 3), ("parametric", 2)])
def test_rounds(sites, nuisance, rounds):
    analysis = {"method": "transport", "target": "clinic", "nuisance": nuisance}
    results = trialweave.run(plan(only=analysis), local=sites)
    assert results.rounds == results.plan.analyses["only"].most_rounds == rounds


@pytest.mark.parametrize("weights", ["entropy", "logistic"])
def test_nothing_depends_on_where_the_outcomes_zero_lies(sites, weights):
    shifted = sites | {"a": sites["a"].assign(y=sites["a"].y + 1e8)}
    before, after = (moved(each, weights=weights)["estimates"] for each in (sites, shifted))
    for key, estimate in before.items():
        assert after[key]["estimate"] == pytest.approx(estimate["estimate"], abs=1e-4)
        assert after[key]["se"] == pytest.approx(estimate["se"], rel=1e-3)


def test_a_binary_outcome_gets_a_ratio(sites):
    result = moved(sites | {"a": trial(1500, 2, binary=True)}, binary=True)
    estimate, ratio = effect(result), effect(result)["ratio"]
    assert result["measure"] == "risk-difference"
    assert ratio["estimate"] == pytest.approx(estimate["treated"] / estimate["control"])
    large = trial(400_000, 3, binary=True, mean_age=65).groupby("arm").y.mean()
    assert 1 < ratio["lower"] < large[1] / large[0] < ratio["upper"] < 1.4
    assert "ratio" not in effect(moved(sites))


def test_a_target_at_several_sites_is_their_filtered_people(sites):
    clinic, exact = sites["clinic"], {"nuisance": "parametric", "folds": 1, "policy": "open"}
    parts = {"a": sites["a"], "b": clinic[:700], "c": clinic[700:], "d": clinic[clinic.age < 50]}
    target = {"sites": ["b", "c", "d"], "cohort": {"age": {"min": 55}}}
    spread = moved(parts, target=target, **exact)
    whole = moved(sites | {"clinic": clinic[clinic.age >= 55]}, **exact)
    assert spread["n_target"] == whole["n_target"]
    assert spread["target"] == "b, c, d with age from 55"
    assert effect(spread)["estimate"] == pytest.approx(effect(whole)["estimate"], abs=1e-9)
    assert effect(spread)["se"] == pytest.approx(effect(whole)["se"], rel=1e-3)


def test_a_trial_as_the_target_lends_its_outcomes_only_if_asked():
    sites = {"a": trial(600, 1), "b": trial(600, 2, mean_age=65)}
    without = moved(sites, target="b")
    including = moved(sites, target={"sites": "b", "outcomes": True})
    assert (without["sites_used"], including["sites_used"]) == (["a"], ["a", "b"])
    assert_near(effect(including), TRUTH, 0.8 * effect(without)["se"])


@pytest.mark.parametrize("sex", ["number", "levels", "term"])
def test_a_table_of_means_stands_in_for_the_rows(sites, sex):
    clinic, exact = sites["clinic"][:150], {"nuisance": "parametric", "folds": 1}
    male = float((clinic.sex == "M").mean())
    shares = {"number": {"sex": male}, "levels": {"sex": {"F": 1 - male}}, "term": {"sex[M]": male}}
    table = {"means": {"age": clinic.age.mean(), **shares[sex]}, "n": len(clinic)}
    rows = effect(moved(sites | {"clinic": clinic}, **exact))
    published = effect(moved({"a": sites["a"]}, target=table, **exact))
    assert published["estimate"] == pytest.approx(rows["estimate"], abs=rows["se"] / 50)
    assert published["se"] == pytest.approx(rows["se"], rel=0.03)


def test_a_tables_standard_deviation_corrects_a_curved_effect():
    rows = trial(3000, 4, slope=0)
    rows["y"] += rows.arm * np.square((rows.age - 60) / 10)
    table = {"means": {"age": 60}, "sds": {"age": 6}, "n": 5000}
    assert_near(effect(moved({"a": rows}, target=table)), 0.5 + 0.36, 0.05)


def test_subgroups_of_the_target(sites):
    rows = sites["a"].assign(y=lambda rows: rows.y + rows.arm * (rows.sex == "M"))
    # The target's women are older than its men, which only the subgroups' own weights can tell.
    women, men = people(900, 5, 68).assign(sex="F"), people(600, 6, 55).assign(sex="M")
    result = moved({"a": rows, "clinic": pd.concat([women, men])}, subgroups="sex")
    groups = result["subgroups"]
    assert [each["n_target"] for each in groups.values()] == [900, 600]
    assert_near(groups["sex[F]"]["estimates"]["doubly_robust"], 0.74, 0.15)
    assert_near(groups["sex[M]"]["estimates"]["doubly_robust"], 1.35, 0.15)
    assert result["subgroup_agreement"]["sex"]["p"] < 0.01


def test_weighting_makes_up_for_outcomes_missing_in_one_arm(sites):
    rows = trial(4000, 7)
    lost = (rows.arm == 1) & (np.random.default_rng(0).random(4000) < 0.6 * (rows.age > 60))
    sites = sites | {"a": rows.assign(y=rows.y.mask(lost))}
    result = moved(sites)
    assert_near(effect(result, "weighting"), TRUTH, 0.06)
    assert_near(effect(result), TRUTH, 0.06)
    assert any("make up for missing values" in line for line in result["warnings"])
    ignoring = effect(moved(sites, missing_outcomes="ignore"), "weighting")
    assert TRUTH - ignoring["estimate"] > 3 * ignoring["se"]


def hazard(age, arm):
    return 0.2 * np.exp(0.6 * (age - 60) / 10 - arm * (0.5 + 0.3 * (age - 60) / 10))


def followed(n, seed, last=9.0):
    """The old are lost to follow-up sooner."""
    rows, random = trial(n, seed), np.random.default_rng(seed)
    death = random.exponential(1 / hazard(rows.age, rows.arm))
    loss = np.minimum(random.exponential(8 * np.exp(-(rows.age - 60) / 15)), last)
    return rows.assign(time=np.minimum(death, loss), died=(death <= loss) * 1)


@pytest.mark.parametrize("measure", ["survival-difference", "restricted-mean"])
def test_survival_to_a_horizon(sites, measure):
    result = moved(sites | {"a": followed(6000, 8)}, outcome=SURVIVAL, horizon=4, measure=measure)
    rates = np.array([hazard(sites["clinic"].age, arm) for arm in (1, 0)])
    alive = np.exp(-4 * rates)
    truths = (alive if measure == "survival-difference" else (1 - alive) / rates).mean(axis=1)
    estimate = effect(result)
    assert_near(estimate, truths[0] - truths[1], truths[0] / 30)
    assert abs(estimate["control"] - truths[1]) < 3 * estimate["control_se"]


def test_clusters_widen_the_interval(sites):
    rows = trial(1200, 10).assign(ward=np.arange(1200) // 30)
    arm = rows.ward % 2
    shared = np.random.default_rng(1).normal(size=40)[rows.ward]
    sites = sites | {"a": rows.assign(arm=arm, y=rows.y + shared)}
    clustered = effect(moved(sites, cluster="ward"))
    # The wards' means have variance a little over 1, and there are 20 an arm.
    assert clustered["se"] == pytest.approx(np.sqrt(2 / 20), rel=0.3)
    assert clustered["se"] > 2.5 * effect(moved(sites))["se"]
    assert clustered["df"] < 45


def test_diagnostics(sites):
    result = moved(sites)
    age, overlap, sensitivity = result["baseline"]["age"], result["overlap"], result["sensitivity"]
    assert age["trials"] == pytest.approx(sites["a"].age.mean())
    assert age["target_sd"] == pytest.approx(sites["clinic"].age.std(ddof=0))
    assert age["standardised_difference"] == pytest.approx(0.5, abs=0.1)
    assert (age["weighted"], age["weighted_difference"]) == (pytest.approx(age["target"]), 0)
    # For normal populations half a standard deviation apart.
    assert result["effective_size"] == pytest.approx(1500 * np.exp(-0.25), rel=0.1)
    assert overlap["tipton"] == pytest.approx(np.exp(-0.25 / 8), abs=0.015)
    assert sensitivity["benchmarks"]["age"] == pytest.approx(-0.15, abs=0.08)
    assert sensitivity["bias_to_interval"] == pytest.approx(effect(result)["lower"])
    assert result["warnings"] == []


def test_a_trial_that_is_too_narrow_fails_although_the_means_match():
    rows = trial(6000, 11)
    result = moved({"a": rows[rows.age.between(57, 63)], "clinic": people(mean_age=60)})
    assert "age (SD" in result["error"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "clinik"}, "did you mean 'clinic'"),
        ({"target": {"site": "clinic"}}, "did you mean 'sites'"),
        ({"target": {"means": {"age": 65}}}, "'n' is required"),
        ({"target": {"means": {"aeg": 65}, "n": 50}}, "did you mean 'age'"),
        ({"target": {"means": {"sex": 52}, "n": 50}}, "shares from 0 to 1"),
        ({"target": {"means": {"sex": {"m": 0.5}}, "n": 50}}, "did you mean 'M'"),
        ({"target": {"means": {"age": 65}, "n": 50}, "covariates": "sex"}, "lacks 'sex'"),
        ({"target": {"means": {"age": 65}, "n": 50}, "weights": "logistic"}, "target's rows"),
        ({"subgroups": "age"}, "must be categories"),
        ({"horizon": 3}, "survival"),
        ({"outcome": SURVIVAL}, "needs `horizon`"),
        ({"measure": "risk-difference"}, "'mean-difference'"),
        ({"nuisance": "parametric", "learners": "forest"}, "super-learner"),
    ],
)
def test_bad_options_get_the_cure(sites, options, message):
    analysis = {"method": "transport", "target": "clinic", **options}
    with pytest.raises(InputError, match=message):
        trialweave.run(plan(only=analysis), local=sites)


def awkward(name):
    rows, clinic, covariates = trial(600, 1), people(500), dict(COVARIATES)
    random = np.random.default_rng(0)
    if name == "a target of men":
        clinic = clinic[clinic.sex == "M"]
    elif name == "men throughout":
        rows, clinic = rows[rows.sex == "M"], clinic[clinic.sex == "M"]
    elif name == "a copied covariate":
        rows, clinic = (each.assign(months=12 * each.age) for each in (rows, clinic))
        covariates["months"] = {"type": "number"}
    elif name == "a tiny target":
        clinic = clinic[:15]
    elif name == "thirty skewed covariates":
        for column in range(30):
            rows, clinic = (
                each.assign(**{f"x{column}": random.lognormal(size=len(each))})
                for each in (rows, clinic)
            )
            covariates[f"x{column}"] = {"type": "number"}
    return {"a": rows, "clinic": clinic}, covariates


@pytest.mark.parametrize(
    "name",
    [
        "a target of men",
        "men throughout",
        "a copied covariate",
        "a tiny target",
        "thirty skewed covariates",
    ],
)
def test_awkward_covariates(name):
    sites, covariates = awkward(name)
    truth = 0.5 + 0.03 * (sites["clinic"].age.mean() - 60)
    assert_near(effect(moved(sites, covariates=covariates)), truth, 0.2)


def test_a_named_site_that_lacks_a_covariate_fails_the_target(sites):
    blank = people(100).assign(sex=np.nan)
    result = moved(sites | {"ward": blank}, target={"sites": ["clinic", "ward"]})
    assert "ward" in result["error"]
    assert "not collected" in result["error"]
