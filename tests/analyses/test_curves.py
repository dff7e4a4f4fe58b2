"""Survival curves and hazard ratios by period. R's values come from survival_reference.R."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import trialweave
from analyses.real_trials import pooled_rows
from direct_sites import analysed
from simulated import plan
from trialweave_protocol.errors import InputError
from trialweave_protocol.public_times import round_times

R = json.loads((Path(__file__).parent / "survival_reference.json").read_text())
TIMED = {"column": "time", "type": "survival", "status": "cause", "event": 1, "no_event": 0}
COX = {"method": "one-stage", "effects": "common"}


def worked():
    i = np.arange(1, 401)
    arm = (i % 5 < 2) * 1
    time, cause = 1 + i * i * 7 % 53 // (3 - arm) + i % 4, np.array([1, 0, 1, 2, 1, 1, 0])[i % 7]
    return pd.DataFrame({"file": "a", "arm": arm, "time": time, "cause": cause})


def public(name, folder):
    d = pooled_rows(folder / name)
    arm, time, cause = {
        "colon": lambda: (
            d.rx.map({"Obs": 0, "Lev+5FU": 1}),
            d.recurrence_days,
            d.first_event.map({"none": 0, "recurrence": 1, "death": 2}),
        ),
        "actg175": lambda: (d.arms.where(d.arms < 2), d.days, d.cens),
        "colorectal": lambda: (d.TREAT, d.surv, d.SURVIND),
    }[name]()
    return pd.DataFrame({"file": d.file, "arm": arm, "time": time, "cause": cause}).dropna()


def trial(n, seed, hazards=(1, 1), treated=0.5, ends=(np.inf, np.inf)):
    random = np.random.default_rng(seed)
    arm = (np.arange(n) < treated * n) * 1
    death, last = random.exponential(1 / np.take(hazards, arm)), np.take(ends, arm)
    rows = {"arm": arm, "time": np.minimum(death, last), "cause": (death <= last) * 1}
    return pd.DataFrame(rows).assign(age=random.normal(60, 10, n))


def timed(sites, seed=1, **options):
    competing = any((rows.get("cause", pd.Series()) == 2).any() for rows in sites.values())
    outcome = TIMED | ({"competing": 2} if competing else {})
    only = {"method": "two-stage", "outcome": outcome} | options
    return plan(covariates={"age": {"type": "number"}}, only=only) | {"seed": seed}


def result(sites, policy="open", seed=1, **options):
    return analysed(timed(sites, seed, **options), sites, policy)["only"]


def assert_near(found, expected, errors, tolerance):
    assert np.all(np.abs(np.subtract(found, expected)) <= tolerance * np.array(errors))


@pytest.mark.parametrize("name", R)
def test_under_open_they_are_survfits_cmprsks_and_coxphs(name, request):
    rows = worked() if name == "worked" else public(name, request.getfixturevalue("shared_data"))
    expected, found = (
        R[name],
        result(dict(list(rows.groupby("file"))), times=R[name]["times"], **COX),
    )
    similar = 0.03 if name == "colorectal" else 1e-6  # R's is then of a slightly different mean
    for arm, ours in found.survival.arms.items():
        assert ours.at_risk == expected[arm]["at_risk"]
        for key in {"survival", "incidence", "competing"} & expected[arm].keys():
            curve, errors = getattr(ours, key), expected[arm][f"{key}_se"]
            assert_near(curve.estimate, expected[arm][key], errors, 1e-4)
            assert curve.se == pytest.approx(errors, rel=similar)
    ratios = [each.log_hazard_ratio for each in found.survival.comparisons["treated"].periods]
    assert_near([r.estimate for r in ratios], expected["periods"], expected["periods_se"], 1e-4)
    assert [r.se for r in ratios] == pytest.approx(expected["periods_se"], rel=1e-4)
    assert_near(found.estimates["overall"].estimate, *expected["overall"], 1e-4)


@pytest.mark.parametrize("method", ["two-stage", "network"])
def test_a_difference_at_a_horizon_is_the_curves_own(method):
    measure = "cumulative-incidence-difference"
    found = result({"a": worked()}, method=method, horizon=10, measure=measure, times=[5, 10, 15])
    expected = R["worked"]["treated"]["incidence"][1] - R["worked"]["control"]["incidence"][1]
    gaps = found.survival.comparisons["treated"].cumulative_incidence_difference
    assert [next(iter(found.estimates.values())).estimate, gaps[-1].estimate] == pytest.approx(
        [expected] * 2
    )
    assert "Survival curves are not given at 15: they end at the horizon" in found.warnings


def test_without_censoring_they_are_the_mean_of_the_trials_curves():
    sites = {"a": trial(200, 1, (2, 1), 0.25), "b": trial(90, 2), "c": trial(6, 3)}
    weights = [rows.arm.sum() * (1 - rows.arm.mean()) for rows in sites.values()]
    alive = [[(r.time[r.arm == 1] > t).mean() for t in (0.5, 1, 2)] for r in sites.values()]
    curve = result(sites, times=[0.5, 1, 2]).survival.arms["treated"].survival
    assert curve.estimate == pytest.approx(np.average(alive, 0, weights))


LOPSIDED = {"ill": trial(2000, 1, (2, 2), 0.8), "well": trial(2000, 2, (0.2, 0.2), 0.2)}


@pytest.mark.parametrize(
    ("sites", "strata"),
    [
        (LOPSIDED, []),
        ({"a": pd.concat(rows.assign(wave=name) for name, rows in LOPSIDED.items())}, ["wave"]),
        ({"ill": trial(2000, 1, (1, 1), ends=(0.4, 9)), "well": trial(2000, 2, (0.1, 0.1))}, []),
    ],
    ids=["allocation by trial", "allocation by stratum", "one arm ends early"],
)
def test_differences_between_trials_invent_no_effect(sites, strata):
    whole = timed(sites, times=[0.3, 1, 1.5])
    whole["treatment"]["strata"] = strata
    gaps = analysed(whole, sites)["only"].survival.comparisons["treated"].survival_difference
    assert len(gaps) == 3
    assert max(abs(each.estimate / each.se) for each in gaps) < 3


def test_a_curve_stops_where_follow_up_does():
    found = result({"a": trial(600, 1, ends=(1, 3))}, "standard", times=[0.5, 1, 2])
    assert found.survival.times == [0.5, 1]
    assert found.warnings[-1].endswith("at 2: too few people were followed so long")


def test_a_delayed_effect_fails_the_check_of_proportional_hazards():
    rows = trial(1500, 1)
    late = rows.time.mask((rows.arm == 1) & (rows.time > 0.5), 0.5 + 3 * (rows.time - 0.5))
    steady, delayed = (
        result({"a": each}, "standard", times=[0.5, 1]).survival.comparisons["treated"]
        for each in (rows, rows.assign(time=late))
    )
    assert steady.proportional_hazards.p > 0.01 > 1e6 * delayed.proportional_hazards.p
    for period, truth in zip(delayed.periods, np.log([1, 1 / 3, 1 / 3]), strict=True):
        assert period.log_hazard_ratio.lower < truth < period.log_hazard_ratio.upper


def test_under_standard_they_are_near_open_and_their_bands_allow_for_the_noise():
    sites = {f"s{i}": trial(150, i, (1, 0.7), ends=(2 + i, 2 + i)) for i in range(4)}
    exact, *blurred = (
        result(sites, policy, seed, times=[0.5, 1, 1.5]).survival.arms["control"].survival
        for seed, policy in enumerate(["open", *["standard"] * 20])
    )
    gaps = np.subtract([each.estimate for each in blurred], exact.estimate) / exact.se
    assert 0.02 < np.sqrt(np.mean(gaps**2)) < 0.2
    assert np.mean([each.se for each in blurred], 0) == pytest.approx(exact.se, rel=0.05)


def test_clusters_widen_the_bands():
    rows = trial(150, 1).rename_axis("ward").reset_index()
    alone, together = (
        result({"a": each}, times=[1], cluster="ward").survival.arms["control"].survival.se[0]
        for each in (rows, pd.concat([rows] * 3))
    )
    assert together == pytest.approx(alone)


def test_small_trials_get_fewer_times_or_none_and_never_fail():
    times = list(np.arange(1, 41) / 20)
    found = [result({"a": trial(n, 1)}, "standard", times=times) for n in (12, 60, 2000)]
    assert [len(each.survival.times) if each.survival else 0 for each in found] == [0, 3, 10]
    assert all("curves" in each.warnings[-1] for each in found)
    tiny = {f"s{i}": trial(8, i) for i in range(20)}
    assert result(tiny, "standard").warnings[-1].endswith("Give `times`")
    assert result(tiny, "standard", times=[0.5, 1]).survival.trials == 20


@pytest.mark.parametrize(
    ("end", "unit", "to_the_end", "step", "last"),
    [(1800, "days", False, 180, 1800), (60, "Months", False, 6, 60), (2.4, None, True, 0.2, 2.4)],
)
def test_default_times_are_round_in_their_unit(end, unit, to_the_end, step, last):
    times = round_times(end, 12, unit, to_the_end)
    assert times == pytest.approx(np.arange(step, last + step / 2, step))


def test_a_targets_curve_is_of_people_like_its_own():
    old, young = trial(1000, 1, (2, 1)).assign(age=1), trial(3000, 2, (0.3, 0.3)).assign(age=0)
    target = pd.DataFrame({"age": np.arange(500) % 5 > 0}) * 1
    sites = {"a": pd.concat([old, young]), "target": target}
    found = result(
        sites, "standard", method="transport", target="target", horizon=1, times=[0.5, 1]
    )
    for arm, hazard in ("control", 2), ("treated", 1):
        curve = found.survival.arms[arm].survival
        truth = np.exp(-np.outer([0.5, 1], [hazard, 0.3])) @ [0.8, 0.2]
        assert_near(curve.estimate, truth, curve.se, 3)


def test_they_cost_no_round_and_are_drawn_in_the_outcomes_unit():
    sites = {"a": worked()}
    outcome = TIMED | {"competing": 2, "unit": "weeks", "label": "relapse"}
    drawn, plain = (
        trialweave.run(timed(sites, outcome=outcome, **options), local=sites)
        for options in ({}, {"times": []})
    )
    assert (drawn.rounds, plain.analyses["only"].survival) == (plain.rounds, None)
    name = next(each for each in drawn.figures() if "incidence-of-relapse" in each)
    axes = drawn.figure(name).axes[0]
    assert axes.get_xlabel() == "Time, weeks"
    curve = drawn.analyses["only"].survival.arms["control"].incidence
    assert axes.lines[0].get_ydata() == pytest.approx([0, *np.multiply(curve.estimate, 100)])


def test_times_need_a_survival_outcome():
    with pytest.raises(InputError, match="times need an outcome"):
        trialweave.run(plan(only={"method": "two-stage", "times": 1}), local={"a": worked()})


def test_a_few_competing_events_get_as_much_noise_from_all_the_times_as_from_one():
    rows = trial(1000, 1)
    rows.loc[[0, 1, *range(900, 1000)], "cause"] = 2
    arms = result({"a": rows}, "standard", times=list(np.arange(1, 10) / 4)).survival.arms
    people = {name: np.multiply(each.competing.se, 500) for name, each in arms.items()}
    assert people["treated"].min() > 2.9
    assert people["control"][-1] < 10
