"""A target or an observational site may hold other people, but not another unit, or copies."""

import numpy as np
import pandas as pd
import pytest

import outside_sites
from integrity_checks import findings
from outside_sites import NUMBERS, OUTSIDE, duplicate_alarms, scale_alarms, survey
from simulated import plan, trials

ROLES = pytest.mark.parametrize("method", ["transport", "fusion"])


def found(sites, method, numbers):
    every = findings(outside_sites.plan(method, numbers), sites)
    return [(each.check, each.variable, each.trials) for each in every]


def test_other_people_seldom_pass_for_another_unit_and_another_unit_seldom_for_them():
    random = np.random.default_rng(41)
    assert scale_alarms(random, 12, mixed_up=False).total() <= 2
    caught = scale_alarms(random, 12, mixed_up=True)
    assert (caught["age"], caught["weight"]) == (12, 12)
    assert caught.total() >= 0.85 * 12 * len(NUMBERS)


@ROLES
def test_a_trial_of_the_poor_beside_a_survey_of_everyone(method):
    random, sites = np.random.default_rng(3), trials([400, 2000])
    poor = random.exponential(2500, 400) * (random.random(400) < 0.4)
    sites = {
        "s00": sites["s00"].assign(income=poor.round()),
        OUTSIDE: sites["s01"].assign(income=random.uniform(0, 25000, 2000).round()),
    }
    assert not found(sites, method, ["income"])
    sites[OUTSIDE]["income"] *= 100
    assert found(sites, method, ["income"]) == [("scale", "income", ["s00", OUTSIDE])]


@ROLES
def test_pounds_in_a_population_that_is_also_lighter_and_more_varied(method):
    random, sites = np.random.default_rng(4), trials([300] * 3)
    sites = {name: d.assign(weight=random.normal(92, 11, 300)) for name, d in sites.items()}
    sites[OUTSIDE] = sites.pop("s02").assign(weight=random.normal(73, 14, 300))
    assert not found(sites, method, ["weight"])
    sites[OUTSIDE]["weight"] *= 2.2
    assert found(sites, method, ["weight"]) == [("scale", "weight", [OUTSIDE])]


def test_earnings_five_times_as_varied_in_a_survey_are_no_other_unit():
    random, sites = np.random.default_rng(6), trials([400, 2000])
    poor = random.exponential(2100, 400) * (random.random(400) < 0.35)
    sites = {
        "s00": sites["s00"].assign(income=poor.round()),
        OUTSIDE: sites["s01"].assign(income=random.normal(9000, 8000, 2000).clip(0).round()),
    }
    assert 4 < sites[OUTSIDE].income.std() / poor.std() < 6
    assert not found(sites, "fusion", ["income"])


def test_a_target_is_no_yardstick_for_two_trials_that_disagree():
    sites = trials([300] * 3)
    sites["s00"]["age"] /= 12
    [finding] = findings(plan(only={"method": "transport", "target": "s02"}), sites)
    assert {"s00", "s01"} <= set(finding.trials)


def test_an_observational_outcome_in_another_unit_still_fails_the_analysis():
    sites = trials([300] * 2)
    sites["s01"]["y"] *= 12
    [finding] = findings(plan(only={"method": "fusion", "observational": "s01"}), sites)
    assert (finding.variable, finding.fatal) == ("y", True)


def test_people_at_a_floor_or_a_ceiling_are_no_copies_and_do_not_hide_any():
    random = np.random.default_rng(42)
    assert duplicate_alarms(random, 8, copied=0) == 0
    assert duplicate_alarms(random, 8, copied=0.1) == 8


def test_nor_are_they_copies_in_a_trial_whose_outcome_lasts():
    frame = survey(np.random.default_rng(5), 3000, 0, binary=False)
    frame["arm"] = 1 * (frame.index % 10 == 0)
    whole = outside_sites.plan("fusion", ["age", "school", "income"])
    whole["analyses"] = {"only": {"method": "cate"}}
    assert not findings(whole, {"a": frame})
    [finding] = findings(whole, {"a": pd.concat([frame, frame[:300]]).sort_values("age")})
    assert "If they are copies" in finding.message


@ROLES
def test_the_training_trial_and_its_survey_raise_no_alarm(shared_data, method):
    files = {"nsw": "nsw.csv", OUTSIDE: "target/cps.csv"}
    sites = {
        name: pd.read_csv(shared_data / "nsw" / file).rename(columns={"treat": "arm", "re78": "y"})
        for name, file in files.items()
    }
    numbers = ["age", "educ", "re74", "re75"]
    assert not found(sites, method, numbers)
    sites[OUTSIDE]["age"] *= 12
    assert [variable for _, variable, _ in found(sites, method, numbers)] == ["age"]
