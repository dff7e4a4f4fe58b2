"""The subgroup forest plot, against R's stratified fits and by its properties."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.special import chdtrc, expit, ndtr

import simulated
import subgroups as synthetic
import trialweave
from direct_sites import analysed
from trialweave.demo.stand_ins import stand_ins
from trialweave.running import read_plan
from trialweave_numerics.subgroups import interaction_statistic
from trialweave_protocol.errors import InputError
from trialweave_protocol.operations.subgroups import LevelSums

REFERENCE = json.loads(Path(__file__).with_name("subgroups_reference.json").read_text())
EVENT = {"type": "binary", "event": 1, "no_event": 0}


def category(*levels):
    return {"type": "category", "levels": list(levels)}


def assert_like_r(result, reference, tolerance):
    assert result.estimates.keys() == reference["estimates"].keys()
    for key, (value, se, n) in reference["estimates"].items():
        ours = result.estimates[key]
        assert [ours.estimate, ours.se] == pytest.approx([value, se], abs=tolerance * se), key
        assert (result.levels[key].n if key in result.levels else result.n) == n
    for name, statistic in reference["tests"].items():
        assert result.tests[name].statistic == pytest.approx(statistic, abs=10 * tolerance), name


def test_ist_equals_logistic_regressions_stratified_by_country(shared_data):
    rows = pd.concat(map(pd.read_csv, sorted((shared_data / "ist").glob("*.csv"))))
    plan = {
        "treatment": {"column": "RXASP", "treated": "Y", "control": "N"},
        "outcome": {"column": "OCCODE", **EVENT, "event": [1, 2], "no_event": [3, 4]}
        | {"missing": [0, 8, 9]},
        "covariates": {
            "SEX": category("F", "M"),
            "RATRIAL": category("N", "Y"),
            "AGE": {"type": "number"},
        },
        "analyses": {"a": {"method": "subgroups", "cuts": {"AGE": [65, 80]}}},
    }
    result = analysed(plan, dict(list(rows.groupby("COUNTRY"))), "open")["a"]
    assert_like_r(result, REFERENCE["ist"], 1e-4)
    lacking = rows.OCCODE.between(1, 4) & rows.RATRIAL.isna()
    assert result.lacking == {"RATRIAL": lacking.sum()}


def test_colon_equals_cox_and_linear_regressions_and_stays_near_them_when_blurred(shared_data):
    subgroups = {"method": "subgroups", "cuts": {"age": 60}}
    plan = {
        "treatment": {"column": "rx", "treated": "Lev+5FU", "control": "Obs", "ignore": "Lev"},
        "outcome": {"column": "death_days", **EVENT, "type": "survival", "status": "died"},
        "covariates": {
            "sex": category(0, 1),
            "differ": category(1, 2, 3),
            "age": {"type": "number"},
        },
        "analyses": {
            "colon": subgroups,
            "colon_difference": subgroups
            | {"outcome": {"column": "died", **EVENT}, "measure": "risk-difference"},
        },
    }
    site = {"colon": pd.read_csv(shared_data / "colon" / "colon.csv")}
    exact, blurred = (trialweave.run(plan, local=site, policy=p) for p in ("open", "standard"))
    assert exact.rounds <= 5
    for name, result in exact.analyses.items():
        assert_like_r(result, REFERENCE[name], 1e-4)
        noisy = blurred.analyses[name].estimates
        gaps = [(noisy[key].estimate - e.estimate) / e.se for key, e in result.estimates.items()]
        assert 0 < np.sqrt(np.mean(np.square(gaps))) < 0.4


PLAN = {
    "treatment": {"column": "w", "treated": 1, "control": 0},
    "outcome": {"column": "y", **EVENT, "label": "relapse", "better": "lower"},
    "covariates": {"sex": category("F", "M"), "age": {"type": "number"}},
    "analyses": {"a": {"method": "subgroups"}},
}


def trial(rng, n, effect, men=0.5):
    rows = pd.DataFrame({"sex": np.where(rng.random(n) < men, "M", "F"), "w": np.arange(n) % 2})
    rows["age"] = rng.normal(64, 11, n).round()
    return rows.assign(y=1 * (rng.random(n) < expit(rows.w * effect(rows))))


def run(sites, policy="standard", **options):
    plan = PLAN | {"analyses": {"a": {"method": "subgroups", **options}}}
    return trialweave.run(plan, local=sites, policy=policy)


def test_trials_that_differ_in_their_effect_and_their_mix_make_no_interaction():
    rng = np.random.default_rng(1)
    sites = {"a": trial(rng, 1500, lambda _: 1, 0.9), "b": trial(rng, 1500, lambda _: -1, 0.1)}
    result = run(sites).analyses["a"]
    men, women = result.estimates["sex[M]"], result.estimates["sex[F]"]
    assert men.lower > 0 > women.upper
    assert result.tests["sex"].p > 0.05
    assert result.cuts == {"age": (60, 70)}


def test_an_interaction_is_found_and_told_and_a_missing_moderator_costs_only_its_own_rows():
    rng = np.random.default_rng(2)
    sites = {name: trial(rng, 500, lambda rows: -1.2 * (rows.sex == "M")) for name in "ab"}
    del sites["b"]["age"]
    results = run(sites, cuts={"age": 65})
    result = results.analyses["a"]
    assert result.n == 1000
    assert result.levels["sex[F]"].n + result.levels["sex[M]"].n == pytest.approx(1000, abs=10)
    assert result.lacking == {"age": pytest.approx(500, abs=10)}
    told = " ".join(results.summary().split())
    assert "The benefit of treatment is largest where sex is M, and smallest where it is F" in told
    assert "p < 0.001). Where sex is M, people did better with treatment" in told
    assert any("subgroup" in name for name in results.figures())


def test_a_level_without_events_in_an_arm_has_no_estimate_and_spares_the_others():
    rows = trial(np.random.default_rng(3), 400, lambda _: 0, men=0.1)
    rows.loc[(rows.sex == "M") & (rows.w == 1), "y"] = 0
    result = run({"a": rows}, "open", moderators="sex").analyses["a"]
    assert set(result.estimates) == {"overall", "sex[F]"}
    assert result.levels["sex[M]"].events_treated == 0
    assert result.warnings == ["Too few people or events in an arm for an estimate at: sex[M]"]


@pytest.mark.parametrize(
    ("kind", "options", "tolerance"),
    [
        ("ordinal", {}, 1e-3),
        ("binary", {"measure": "log-risk-ratio"}, 1e-3),
        # The levels share an overdispersion, and their variances are robust.
        ("count", {}, 0.15),
        # Leaving out a cluster moves the other level's intercept too.
        ("continuous", {"cluster": "ward"}, 0.05),
    ],
)
def test_a_level_is_the_one_stage_analysis_of_its_own_people(kind, options, tolerance):
    rng = np.random.default_rng(6)
    sites = {name: synthetic.trial(rng, kind, 400) for name in "ab"}
    for rows in sites.values():
        rows["ward"] = 2 * (np.arange(400) % 15) + rows.w
        rows["y"] += np.sin(rows.ward) if "cluster" in options else 0
    men = {"method": "one-stage", "effects": "common", "cohort": {"sex": "M"}}
    analyses = {"a": {"method": "subgroups", "moderators": "sex"} | options, "men": men | options}
    outcome = {"column": "y", "type": kind, **synthetic.OUTCOMES[kind]}
    results = analysed(PLAN | {"outcome": outcome, "analyses": analyses}, sites, "open")
    ours, alone = results["a"].estimates["sex[M]"], results["men"].estimates["overall"]
    assert [ours.estimate, ours.se] == pytest.approx(
        [alone.estimate, alone.se], abs=tolerance * alone.se
    )


def test_tiny_trials_all_count():
    rng = np.random.default_rng(4)
    sites = {f"s{n}": trial(rng, 8, lambda rows: 2.0 * (rows.sex == "M")) for n in range(25)}
    result = analysed(PLAN, sites)["a"]
    assert result.small_trials == 25
    for key, truth in {"sex[M]": 2, "sex[F]": 0}.items():
        assert abs(result.estimates[key].estimate - truth) < 3 * result.estimates[key].se < 2.2
    assert any(each.endswith("Give `cuts` for: age") for each in result.warnings)


def test_a_small_count_within_a_level_is_hidden_by_all_the_figures_together(monkeypatch):
    """The best guess of 0 to 4 events, by a reader who knows every other person's outcome."""
    from trialweave.analyses import subgroups

    seen, levels_at = [], subgroups.levels_at
    monkeypatch.setattr(subgroups, "levels_at", lambda *a: seen.append(a) or levels_at(*a))
    rows = trial(np.random.default_rng(5), 400, lambda _: 0, men=0.1)
    cell = rows.index[(rows.sex == "M") & (rows.w == 1)]
    totals = []
    for events in (2, 3):
        rows.loc[cell, "y"] = 1 * (np.arange(len(cell)) < events)
        run({"a": rows}, "open", moderators="sex")
        federation = seen[-1][0]
        permit = federation.permit(subgroups.SubgroupScores)
        totals.append(federation.total(permit))
    distance = np.linalg.norm(
        (totals[1] - totals[0]) / subgroups.derive(federation, permit).parts()
    )
    assert 0.4 < 1 - 1.6 * ndtr(-distance / 2) < 0.7


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cuts": {"sex": 1}}, "'sex' is no number among the moderators"),
        ({"cuts": {"age": [70, 60]}}, "rising order"),
        ({"moderators": "agee"}, "not in .covariates."),
        ({"measure": "log-hazard-ratio"}, "measure is log-odds-ratio"),
    ],
)
def test_a_slip_in_the_plan_is_named(options, message):
    with pytest.raises(InputError, match=message):
        run({}, **options)


def test_synthetic_sites_have_people_in_every_band():
    plan = read_plan(PLAN | {"analyses": {"a": {"method": "subgroups", "cuts": {"age": [65, 80]}}}})
    ages = pd.concat(stand_ins(plan).values()).age
    assert np.bincount(np.searchsorted([65, 80], ages, "right"), minlength=3).min() > 100


def test_a_restricted_mean_is_right_in_a_level_that_is_censored_more():
    random, rows = np.random.default_rng(0), simulated.trial(6000, 0)
    men = (rows.sex == "M").to_numpy()
    hazard = np.where(men, np.where(rows.arm, 0.5, 1.5), 0.1)
    death, loss = random.exponential(1 / hazard), random.exponential(np.where(men, 1.0, 50))
    rows = rows.assign(time=np.minimum(death, loss), died=(death <= loss) * 1)
    outcome = {"column": "time", "type": "survival", "status": "died", "event": 1, "no_event": 0}
    options = {"method": "subgroups", "moderators": "sex", "outcome": outcome, "horizon": 2}
    found = analysed(simulated.plan(only=options), {"a": rows})["only"].estimates
    truth = {"sex[F]": 0, "sex[M]": (1 - np.exp(-1)) / 0.5 - (1 - np.exp(-3)) / 1.5}
    for key, value in truth.items():
        assert abs(found[key].estimate - value) < 2.5 * found[key].se < 0.1


def test_censoring_may_depend_on_a_covariate_that_makes_no_subgroups():
    random, rows = np.random.default_rng(1), simulated.trial(6000, 0)
    old = (rows.age > 60).to_numpy()
    death = random.exponential(np.where(old, 0.7, 10))
    loss = random.exponential(np.where(old & (rows.arm == 1), 1.0, 50))
    rows = rows.assign(time=np.minimum(death, loss), died=(death <= loss) * 1, age=50 + 20 * old)
    outcome = {"column": "time", "type": "survival", "status": "died", "event": 1, "no_event": 0}
    options = {"method": "subgroups", "moderators": "sex", "outcome": outcome, "horizon": 2}
    found = analysed(simulated.plan(only=options), {"a": rows})["only"].estimates
    assert list(found) == ["overall", "sex[F]", "sex[M]"]
    # Losing the frail from one arm would make treatment seem to add 0.15.
    assert all(abs(each.estimate) < 2.5 * each.se < 0.09 for each in found.values())


@pytest.mark.parametrize("cohort", [{}, {"age": {"min": 20}}])
def test_the_people_of_a_trial_with_one_arm_are_at_no_level(cohort):
    rng = np.random.default_rng(7)
    sites = {"a": trial(rng, 400, lambda _: 0), "b": trial(rng, 200, lambda _: 0).assign(w=1)}
    analyses = {"a": {"method": "subgroups", "moderators": "sex", "cohort": cohort}}
    result = analysed(PLAN | {"analyses": analyses}, sites)["a"]
    assert sum(each.treated for each in result.levels.values()) == pytest.approx(200, abs=8)
    assert result.n - result.one_armed == pytest.approx(400, abs=5)
    assert not result.lacking


def lopsided(seed, interaction):
    """Ten trials of 6 controls and 54 treated."""
    rng, w = np.random.default_rng(seed), 1 * (np.arange(60) >= 6)
    sites = {f"s{n}": trial(rng, 60, lambda _: 0).assign(w=w) for n in range(10)}
    for rows in sites.values():
        rows["y"] = rng.normal(size=60) + w * (1 + interaction * (rows.sex == "M"))
    return sites


BY_SEX = PLAN | {"analyses": {"a": {"method": "subgroups", "moderators": "sex"}}}


def test_an_interaction_is_tested_though_noise_hides_its_variance():
    plan = BY_SEX | {"outcome": {"column": "y", "type": "continuous"}}
    for seed in range(6):
        assert analysed(plan | {"seed": seed}, lopsided(seed, 1.5))["a"].tests["sex"].p < 0.05


def test_few_people_at_a_level_keep_most_of_the_tests_power():
    """One trial of 20 controls and 60 treated."""
    plan = BY_SEX | {"outcome": {"column": "y", "type": "continuous"}}
    rng, w = np.random.default_rng(1), 1 * (np.arange(80) >= 20)
    rows = trial(rng, 80, lambda _: 0).assign(w=w)
    sites = {"only": rows.assign(y=rng.normal(size=80) + 1.6 * w * (rows.sex == "M"))}
    wanted = analysed(plan, sites, "open")["a"].tests["sex"].statistic
    found = [analysed(plan | {"seed": s}, sites)["a"].tests["sex"].statistic for s in range(16)]
    assert np.median(found) > 0.7 * wanted


@pytest.mark.parametrize(("across", "heterogeneity"), [(0, 0), (0, 1), (2, 5), (20, 5)])
def test_variances_that_noise_hides_raise_no_false_alarms(across, heterogeneity):
    """Three levels, whose own scores have `across` times more variance from between trials."""
    rng, none, spread = np.random.default_rng(0), [np.zeros(0)] * 3, 3 * np.eye(3) - 1
    noise = LevelSums(*none, np.ones(3), np.full(3, 2.5), none[0], np.full(3, 2.0), np.full(3, 2.5))
    for each in 0, 1, 3, 12:
        alarms, draws = 0, rng.multivariate_normal(np.zeros(3), spread, (1000, 2))
        for within, between in draws * np.sqrt([[each], [across * heterogeneity]]):
            sums = noise._replace(
                scores=rng.normal(within + between),
                information=rng.normal(3 * (each + across), 2.5, 3),
                interaction_scores=rng.normal(within, 2),
                interaction_covariances=rng.normal(-each, 2.5, 3),
            )
            statistic, df = interaction_statistic(sums, noise, 1, heterogeneity)
            alarms += bool(df) and chdtrc(df, statistic) < 0.05
        assert alarms < 70


def test_a_level_far_from_the_overall_ratio_keeps_its_estimate_and_the_test():
    rng = np.random.default_rng(8)
    sites = {f"s{n}": trial(rng, 200, lambda _: 0) for n in range(8)}
    for rows in sites.values():
        rows["y"] = 1 * (rng.random(200) < expit(-3 + 6 * rows.w * (rows.sex == "M")))
    wanted = analysed(BY_SEX, sites, "open")["a"].estimates["sex[F]"]
    results = [analysed(BY_SEX | {"seed": seed}, sites)["a"] for seed in range(5)]
    gaps = [each.estimates["sex[F]"].estimate - wanted.estimate for each in results]
    assert np.sqrt(np.mean(np.square(gaps))) < 0.4 * wanted.se
    assert all(each.tests["sex"].p < 1e-6 for each in results)
