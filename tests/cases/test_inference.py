"""Situations in which comparable tools have claimed too much."""

import numpy as np
import pytest

import trialweave
from simulated import analyse, plan, trial, trials

SURVIVAL = {"column": "time", "type": "survival", "status": "died", "event": 1, "no_event": 0}


def test_the_target_sample_has_only_100_people():
    """The effect has a standard deviation of 2 among them, which is most of the error."""
    options = {"method": "transport", "target": "clinic", "nuisance": "parametric", "folds": 1}
    found = []
    for seed in range(40):
        clinic = trial(100, [1, 1, seed], mean_age=62)[["age", "sex"]]
        result = analyse({"a": trial(3000, seed, slope=2), "clinic": clinic}, **options)
        found.append(result["estimates"]["doubly_robust"])
    assert np.mean([each["se"] for each in found]) == pytest.approx(0.2, rel=0.1)
    # At 95%, under 34 of 40 has a chance of 0.3%. Without the target's error about 12 would cover.
    assert sum(each["lower"] < 0.9 < each["upper"] for each in found) >= 34


def test_a_small_targets_error_does_not_shrink_as_trials_are_added():
    sites = trials([1000] * 6, slope=2) | {"clinic": trial(100, 99, mean_age=62)[["age", "sex"]]}
    result = analyse(sites, method="transport", target="clinic")
    se = result["estimates"]["doubly_robust"]["se"]
    assert se == pytest.approx(0.2, rel=0.2)
    assert se > 0.85 * min(t["estimates"]["doubly_robust"]["se"] for t in result["trials"].values())
    assert sum(each["weight"] for each in result["trials"].values()) == pytest.approx(1)


def test_the_true_effect_is_constant():
    whole, chances = plan(a={"method": "cate"}), []
    for seed in range(20):
        results = trialweave.run(whole, local=trials([150] * 3, seed, slope=0))
        chances.append(results.analyses["a"].heterogeneity.p)
        words = " ".join(results.summary().split())
        assert ("no evidence that the effect varies" in words) == (chances[-1] >= 0.1)
    # At 5%, five or more alarms in 20 have a chance of 0.3%.
    assert np.sum(np.array(chances) < 0.05) < 5
    assert 0.3 < np.mean(chances) < 0.7


def followed(seed, last):
    frame, random = trial(400, seed), np.random.default_rng(seed)
    death = random.exponential(6 + 2 * frame.arm)
    return frame.assign(time=np.minimum(death, last), died=1 * (death < last))


def test_the_survival_horizon_lies_beyond_one_trials_follow_up():
    sites = {"long": followed(1, 8), "brief": followed(2, 2.5)}
    options = {"method": "two-stage", "outcome": SURVIVAL}
    assert list(analyse(sites, horizon=4, **options)["sites_left_out"]) == ["brief"]
    assert not analyse(sites, horizon=2, **options)["sites_left_out"]
