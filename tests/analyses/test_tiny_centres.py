"""Times to an event in many small centres, which all share one follow-up. Synthetic data."""

import numpy as np
import pandas as pd
import pytest

from direct_sites import analysed
from simulated import plan
from trialweave.analyses.steps import Failure
from trialweave_protocol.outcomes.curves import kaplan_meier
from trialweave_site.release.follow_up import cut_off

TIMED = {"column": "time", "type": "survival", "status": "died", "event": 1, "no_event": 0}
HAZARDS = np.array([0.3, 0.18])


def centres(count, size, seed, ends=((0, 5), (0, 5))):
    """Each arm's follow-up is uniform between its `ends`."""
    random, arm = np.random.default_rng(seed), np.arange(count * size) % 2
    death, last = random.exponential(1 / HAZARDS[arm]), random.uniform(*np.array(ends)[arm].T)
    rows = pd.DataFrame({"arm": arm, "time": np.minimum(death, last), "died": 1 * (death < last)})
    rows["x"] = random.normal(size=len(rows))
    return {f"c{n}": rows[n * size :][:size] for n in range(count)}


def result(sites, policy="standard", **options):
    whole = plan(covariates={"x": {"type": "number"}}, only={"method": "two-stage"} | options)
    return analysed(whole | {"outcome": TIMED}, sites, policy)["only"]


def test_a_hazard_ratio_does_not_start_from_the_one_centre_with_events_enough():
    """That centre's ratio is the wrong way round, and one step from it overshoots."""
    sites = {
        name: rows
        for name, rows in centres(70, 12, 1, ends=((1, 5), (1, 5))).items()
        if rows.groupby("arm").died.sum().min() < 4
    }
    sites["odd"] = centres(1, 12, 0)["c0"].eval("died = 1").eval("time = x + 4 - 1.3 * arm")
    random, common = (
        result(sites, "open", times=[], **options).estimates["overall"]
        for options in ({}, {"method": "one-stage", "effects": "common"})
    )
    assert random.estimate == pytest.approx(common.estimate, abs=common.se / 2)


def pooled(sites):
    """Each arm's Kaplan-Meier estimate at 3, from all the rows."""
    arms = (rows for _, rows in pd.concat(sites.values()).groupby("arm"))
    return [
        kaplan_meier(a.time.to_numpy(), a.eval("died & (time <= 3)").to_numpy())[1][-1]
        for a in arms
    ]


AT_THREE = {"horizon": 3, "measure": "survival-difference"}
METHODS = {
    "two-stage": {"times": []},
    "cate": {"method": "cate", "aggregation": "none", "learner": "linear", "diagnostics": False},
    "transport": {"method": "transport", "target": "other", "nuisance": "parametric", "times": []},
    "fusion": {"method": "fusion", "observational": "other"},
}


def at_three(sites, method, policy="standard"):
    other = {"other": centres(1, 400, 0)["c0"]} if method in ("transport", "fusion") else {}
    return result(sites | other, policy, **AT_THREE, **METHODS[method])


@pytest.mark.parametrize(
    ("method", "policy"), [*((each, "standard") for each in METHODS), ("two-stage", "open")]
)
def test_no_centre_is_left_out_because_few_of_its_people_lived_to_the_horizon(method, policy):
    sites = centres(16, 30, 1)
    at_risk = [(rows.time >= 3).groupby(rows.arm).sum().min() for rows in sites.values()]
    assert min(at_risk) == 0
    assert np.median(at_risk) < 4
    found = at_three(sites, method, policy)
    effect = found.estimates.get("overall") or found.estimates["doubly_robust"]
    assert not found.sites_left_out
    # The few who are left stand for many, so under `standard` they carry much noise.
    assert effect.estimate == pytest.approx(np.diff(pooled(sites))[0], abs=effect.se)


@pytest.mark.parametrize("policy", ["open", "standard"])
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(("count", "size"), [(1, 60), (12, 14)])
def test_an_arm_that_ends_early_in_every_centre_gives_no_effect(count, size, method, policy):
    with pytest.raises(Failure, match="earlier `horizon`"):
        at_three(centres(count, size, 1, ends=((0, 2.6), (5, 5))), method, policy)


def test_one_centre_in_doubt_counts_and_fails_no_other():
    """Its follow-up thins out evenly, and nobody quite reaches the horizon."""
    rows = centres(1, 60, 1)["c0"].assign(time=np.linspace(0.1, 2.99, 60))
    assert at_three(centres(1, 200, 1) | {"doubtful": rows}, "two-stage").n == 260


@pytest.mark.parametrize("seed", range(5))
def test_one_person_changes_the_count_of_those_cut_off_by_one_at_most(seed):
    random = np.random.default_rng(seed)
    time, censored = random.integers(0, 6 + seed, 30) * 1.0, random.random(30) < 0.8
    time[0], censored[0] = 10, False
    whole = cut_off(time, censored & (time < 10), 10)
    for kept in ~np.eye(30, dtype=bool):
        assert abs(cut_off(time[kept], (censored & (time < 10))[kept], 10) - whole) <= 1


@pytest.mark.parametrize("size", [2, 4])
def test_curves_from_tiny_centres_are_those_of_all_their_rows(size):
    sites = centres(400 // size, size, 1)
    arms = result(sites, "open", times=[1, 2, 3]).survival.arms.values()
    whole = result({"all": pd.concat(sites.values())}, "open", times=[1, 2, 3]).survival.arms
    for ours, expected in zip(arms, whole.values(), strict=True):
        assert ours.survival.estimate == pytest.approx(expected.survival.estimate, abs=0.012)
        assert ours.survival.se == pytest.approx(expected.survival.se, rel=0.2)


@pytest.mark.parametrize("policy", ["open", "standard"])
def test_they_stop_where_follow_up_does(policy):
    sites = centres(60, 4, 1, ends=((1.7, 1.7), (5, 5)))
    assert result(sites, policy, times=[1, 2]).survival.times == [1]
