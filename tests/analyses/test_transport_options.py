"""Transport's targets, outcomes and weights, each against a truth that is known by design.

In `trial`, the effect is 0.5 + 0.3 per decade of age beyond 60, whatever the sex.
"""

import numpy as np
import pandas as pd
import pytest

import trialweave
from analyses.transport_helpers import assert_near, effect, moved
from direct_sites import analysed
from simulated import COVARIATES, analyse, plan, trial, trials
from transport_coverage import DESIGNS
from trialweave.analyses.steps import Failure
from trialweave.running import read_plan
from trialweave_protocol.errors import InputError
from trialweave_site.cohort.dataset import Dataset
from trialweave_site.release.draws import secret_draws
from trialweave_site.release.lots import row_hashes

TRUTH = 0.65
SURVIVAL = {"column": "time", "type": "survival", "status": "died", "event": 1, "no_event": 0}


def people(n=2000, seed=99, mean_age=65):
    return trial(n, seed, mean_age=mean_age)[["age", "sex"]]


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
        {"weights": "learned"},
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


def test_the_default_takes_six_rounds_at_most():
    whole = plan(binary=True, only={"method": "transport", "target": "clinic"})
    sites = trials([300, 200, 6], binary=True) | {"clinic": people(400, mean_age=69)}
    results = trialweave.run(whole, local=sites)
    assert results.analyses["only"].sites_pooled == ["s02"]
    assert results.rounds <= results.plan.analyses["only"].most_rounds == 6


@pytest.mark.parametrize("weights", ["entropy", "logistic"])
def test_nothing_depends_on_where_the_outcomes_zero_lies(sites, weights):
    shifted = sites | {"a": sites["a"].assign(y=sites["a"].y + 1e8)}
    before, after = (
        moved(each, weights=weights, policy="open", folds=1, nuisance="parametric")["estimates"]
        for each in (sites, shifted)
    )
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
    clinic, exact = sites["clinic"][:150], {"nuisance": "parametric", "folds": 1, "policy": "open"}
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
    assert [each["n_target"] for each in groups.values()] == pytest.approx([900, 600], abs=4)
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
    assert result["n_without_outcome"] == pytest.approx(lost.sum(), abs=5)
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
    with pytest.raises(Failure, match="one cluster"):
        moved(sites | {"a": sites["a"].assign(ward=rows.ward * arm)}, cluster="ward")


def test_diagnostics(sites):
    result = moved(sites)
    age, overlap, sensitivity = result["baseline"]["age"], result["overlap"], result["sensitivity"]
    assert age["trials"] == pytest.approx(sites["a"].age.mean(), abs=0.05)
    assert age["target_sd"] == pytest.approx(sites["clinic"].age.std(), abs=0.05)
    assert age["standardised_difference"] == pytest.approx(0.5, abs=0.1)
    assert age["weighted"] == pytest.approx(sites["clinic"].age.mean(), abs=0.15)
    assert abs(age["weighted_difference"]) < 0.015
    # For normal populations half a standard deviation apart.
    assert result["effective_size"] == pytest.approx(1500 * np.exp(-0.25), rel=0.1)
    assert overlap["tipton"] == pytest.approx(np.exp(-0.25 / 8), abs=0.015)
    assert sensitivity["benchmarks"]["age"] == pytest.approx(-0.15, abs=0.08)
    assert sensitivity["bias_to_interval"] == pytest.approx(effect(result)["lower"])
    assert result["warnings"] == []


def test_a_trial_that_is_too_narrow_fails_although_the_means_match():
    rows = trial(6000, 11)
    with pytest.raises(Failure, match=r"age \(SD"):
        moved({"a": rows[rows.age.between(57, 63)], "clinic": people(mean_age=60)})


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
        ({"target": {"means": {"age": 65}, "n": 50}, "weights": "learned"}, "target's rows"),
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


@pytest.mark.parametrize("options", [{}, {"weights": "logistic"}, {"weights": "learned"}], ids=str)
def test_sampling_weights_say_whom_the_target_stands_for(sites, options):
    sample = people(1500, mean_age=60).assign(w=lambda d: np.where(d.age > 60, 4000, 1000))
    mean_age = np.average(sample.age, weights=sample.w)
    sites, target = {"a": trial(1500, 1, slope=1), "clinic": sample}, {"sites": "clinic"}
    result = moved(sites, target=target | {"weights": "w"}, **options)
    assert_near(effect(result), 0.5 + (mean_age - 60) / 10, 0.08)
    assert result["baseline"]["age"]["target"] == pytest.approx(mean_age, abs=0.1)
    assert (result["target"], result["n_target"]) == ("clinic, weighted by w", 1500)


def test_whole_weights_give_the_estimate_of_repeated_rows_but_not_their_precision():
    sample = people(120).assign(w=lambda d: 1 + 5 * (d.age > 70))
    exact = {"nuisance": "parametric", "folds": 1, "policy": "open"}
    rows, target = trial(3000, 1, slope=2), {"sites": ["b", "c"], "weights": "w"}
    weighted = effect(
        moved({"a": rows, "b": sample[:40], "c": sample[40:]}, target=target, **exact)
    )
    repeated = effect(
        moved({"a": rows, "clinic": sample.loc[sample.index.repeat(sample.w)]}, **exact)
    )
    assert weighted["estimate"] == pytest.approx(repeated["estimate"], abs=1e-8)
    spread = sample.w * (sample.age - np.average(sample.age, weights=sample.w)) / sample.w.sum()
    assert weighted["se"] == pytest.approx(np.hypot(0.2 * np.linalg.norm(spread), 0.06), rel=0.1)
    assert weighted["se"] > 1.4 * repeated["se"]


def test_a_sampling_weight_must_be_there_and_is_part_of_the_row(sites):
    target, sample = {"sites": "clinic", "weights": "w"}, people(50).assign(w=2.0)
    with pytest.raises(InputError, match="'w': a sampling weight is blank or negative"):
        analyse(sites | {"clinic": sample.assign(w=-1)}, method="transport", target=target)
    parsed = read_plan(plan(only={"method": "transport", "target": target}))
    rows = parsed.analyses["only"].target_rows(parsed)
    hashes = [
        row_hashes(Dataset.bare(frame, [rows], "clinic").cohort(rows, ""), secret_draws(b""))
        for frame in (sample, sample.assign(w=sample.w.mask(sample.index == 3, 2.5)))
    ]
    assert np.flatnonzero(hashes[0] != hashes[1]).tolist() == [3]


def test_people_who_lack_a_covariate_are_kept():
    """The effect rests on a score that goes with age, and the old lack it."""
    random, covariates = np.random.default_rng(0), COVARIATES | {"score": {"type": "number"}}
    rows, clinic = (
        each.assign(score=(each.age - 60) / 10 + random.normal(size=len(each)))
        for each in (trial(3000, 1, slope=0), people(3000))
    )
    truth, rows["y"] = 0.5 + clinic.score.mean(), rows.y + rows.arm * rows.score
    sites = {
        "a": rows.assign(score=rows.score.mask(random.random(3000) < 0.3)),
        "clinic": clinic.assign(
            score=clinic.score.mask((clinic.age > 65) & (clinic.index % 5 > 0))
        ),
    }
    kept = moved(sites, covariates=covariates)
    assert (kept["n"], kept["n_target"]) == (3000, 3000)
    assert_near(effect(kept), truth, 0.07)
    without = moved(sites, covariates=covariates, missing_covariates="exclude")
    assert truth - effect(without)["estimate"] > 0.3
    assert any("changes the target" in line for line in without["warnings"])


def test_a_hundred_rare_levels_are_no_failure_of_overlap():
    levels, random = [f"L{level}" for level in range(100)], np.random.default_rng(0)
    sites = trials([500] * 3) | {"clinic": people(500)}
    sites = {name: d.assign(ward=random.choice(levels, len(d))) for name, d in sites.items()}
    result = moved(sites, covariates=COVARIATES | {"ward": {"type": "category", "levels": levels}})
    assert_near(effect(result), TRUTH, 0.075)
    assert result["warnings"] == []


def test_an_event_at_the_horizon_is_an_event():
    rows, random = trial(600, 1), np.random.default_rng(0)
    visit = 6 * np.ceil(random.exponential(np.where(rows.arm, 30, 12)) / 6)
    rows = rows.assign(time=np.minimum(visit, 24), died=(visit <= 24) * 1)
    result = moved({"a": rows, "clinic": people(200)}, outcome=SURVIVAL, horizon=12, policy="open")
    plain, alive = effect(result, "unadjusted"), (rows.time > 12).groupby(rows.arm).mean()
    assert [plain["control"], plain["treated"]] == pytest.approx(alive.tolist(), abs=1e-8)


def ending_early(n, seed):
    rows = followed(n, seed)
    cut = (rows.arm == 0) & (rows.time > 2)
    return rows.assign(time=rows.time.mask(cut, 2), died=rows.died.mask(cut, 0))


def test_a_trial_with_an_arm_that_ends_before_the_horizon_is_left_out():
    options, clinic = {"outcome": SURVIVAL, "horizon": 4}, {"clinic": people(300)}
    result = moved({"long": followed(600, 1), "brief": ending_early(600, 2)} | clinic, **options)
    assert (result["n"], list(result["sites_left_out"])) == (600, ["brief"])
    assert result["sites_left_out"]["brief"] == "an arm's follow-up ends before the horizon"
    brief = ending_early(600, 2).assign(age=lambda rows: rows.age + 5)
    target = {"sites": "brief", "outcomes": True}
    result = moved({"long": followed(600, 1), "brief": brief}, target=target, **options)
    assert result["baseline"]["age"]["weighted"] == pytest.approx(brief.age.mean(), abs=1)
    with pytest.raises(Failure, match="earlier `horizon`"):
        moved({"brief": ending_early(600, 2)} | clinic, **options)
    small = {f"s{seed}": ending_early(30, seed) for seed in range(10)}
    assert len(moved({"long": followed(600, 1)} | small | clinic, **options)["sites_left_out"]) > 4
    tiny = {f"s{seed}": ending_early(4, seed) for seed in range(20)}
    with pytest.raises(Failure, match="In the small trials"):
        moved({"long": followed(300, 1)} | tiny | clinic, **options)


def test_a_level_that_few_people_have_shows_in_no_words_and_no_exact_figure():
    covariates = COVARIATES | {"hiv": {"type": "category", "levels": ["no", "yes"]}}
    clinic, errors = people(200).assign(hiv="no"), []
    for count in range(5):
        rows = trial(100, count).assign(hiv=np.where(np.arange(100) < count, "yes", "no"))
        result = moved({"a": rows, "clinic": clinic}, covariates=covariates)
        assert not any("hiv" in line for line in result["warnings"])
        errors.append(abs(100 * result["baseline"]["hiv[yes]"]["trials"] - count))
    assert max(errors) > 0.5


@pytest.mark.parametrize("binary", [False, True])
def test_sparing_a_wide_designs_cross_products_changes_next_to_nothing(monkeypatch, binary):
    sites = trials([700] * 3, binary=binary, slope=0.3) | {"clinic": people(mean_age=68)}
    whole = moved(sites, binary=binary, policy="open")
    monkeypatch.setattr("trialweave_numerics.transport.setting._MANY_PAIRS", 0)
    spared = moved(sites, binary=binary)
    # Three times the gap that noise leaves with all the products.
    for key, gap in {"doubly_robust": 0.5, "weighting": 0.5, "imputation": 1}.items():
        own, wanted = effect(spared, key), effect(whole, key)
        assert own["estimate"] == pytest.approx(wanted["estimate"], abs=gap * wanted["se"])
        assert own["se"] == pytest.approx(wanted["se"], rel=0.1)


def test_learned_weights_that_miss_a_mean_are_no_failure_of_overlap():
    design = DESIGNS["1 of 600, both wrong, learned"]
    sites = design.sites(np.random.default_rng([11, 15]))
    found = analysed(design.plan(list(sites["target"]), 15), sites, "open")["only"].estimates
    assert found["doubly_robust"].estimate == pytest.approx(design.truth(), abs=0.4)
