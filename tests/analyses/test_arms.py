"""Several arms in a plan, and published rows that share a control group."""

import numpy as np
import pandas as pd
import pytest

import simulated
import trialweave
from trialweave.running import read_plan

ARMS = {"column": "arm", "arms": {"placebo": 0, "low": 1, "high": 2}}
SITE = simulated.trial(240, 0).assign(arm=np.arange(240) % 3)


def plan(treatment, **analyses):
    return simulated.plan(**analyses) | {"treatment": treatment}


def test_a_comparison_is_the_two_arm_plan_and_the_report_names_its_arms():
    pair = {"column": "arm", "treated": 2, "control": 1, "ignore": 0}
    doses = {"method": "two-stage", "compare": ["High", "low"]}
    both = plan(ARMS, doses=doses, first={"method": "two-stage", "compare": ["low", "placebo"]})
    results = trialweave.run(both, local={"a": SITE}, policy="open")
    alone = trialweave.run(plan(pair, d={"method": "two-stage"}), local={"a": SITE}, policy="open")
    assert results.analyses["doses"].estimates == alone.analyses["d"].estimates
    means = SITE.groupby("arm").y.mean()
    first = results.analyses["first"].estimates["overall"]
    assert first.estimate == pytest.approx(means[1] - means[0])
    assert "high against low" in results.summary()


def test_fusion_compares_the_same_two_arms_at_the_observational_site():
    pair = {"column": "arm", "treated": 2, "control": 1, "ignore": 0}
    sites = {"a": SITE, "registry": simulated.trial(600, 1).assign(arm=np.arange(600) % 3)}
    fusion = {"method": "fusion", "observational": "registry", "estimator": "kallus"}
    named, alone = (
        trialweave.run(each, local=sites, policy="open").analyses["f"]
        for each in (plan(ARMS, f=fusion | {"compare": ["high", "low"]}), plan(pair, f=fusion))
    )
    assert named.observational.n == 400
    assert named.estimates["overall"].estimate == pytest.approx(alone.estimates["overall"].estimate)


def test_a_trial_that_lacks_one_of_the_compared_arms_is_left_out_and_named():
    whole = plan(ARMS, a={"method": "cate", "compare": ["high", "low"], "diagnostics": False})
    result = trialweave.run(whole, local={"all": SITE, "other": SITE[SITE.arm < 2]}).analyses["a"]
    assert (result.n, result.sites_used, list(result.sites_left_out)) == (160, ["all"], ["other"])


def test_the_chance_of_treatment_turns_round_with_the_arms():
    two = {"column": "arm", "arms": {"a": 0, "b": 1}, "probability": 0.75}
    parsed = read_plan(plan(two, x={"method": "cate"}, y={"method": "cate", "compare": ["a", "b"]}))
    chances = [each.rows(parsed).treatment.probability for each in parsed.analyses.values()]
    assert chances == [0.75, 0.25]


@pytest.mark.parametrize(
    ("treatment", "compare", "words"),
    [
        (ARMS, None, "add compare"),
        (ARMS, ["hihg", "low"], "did you mean 'high'"),
        (ARMS, ["low", "low"], "two different arms"),
        (ARMS | {"treated": 1}, None, "not both"),
        (ARMS | {"probability": 0.3}, ["low", "placebo"], "probability is for two arms"),
        ({"column": "arm", "arms": {"a": 0, "b": 0}}, None, "listed twice"),
    ],
)
def test_a_mistake_in_the_arms_is_named(treatment, compare, words):
    with pytest.raises(trialweave.InputError, match=words):
        read_plan(plan(treatment, a={"method": "two-stage", "compare": compare}))


COUNTS = {
    "events_treated": [20, 22, 15, 18],
    "n_treated": [100] * 4,
    "events_control": [40, 40, 29, 32],
    "n_control": [103, 103, 101, 102],
}


def pooled(**columns):
    only = {"method": "aggregate", "table": pd.DataFrame(columns)}
    return trialweave.run({"analyses": {"a": only}}).analyses["a"]


@pytest.mark.parametrize(
    "names",
    [
        {"study": list("AABC")},
        {"study": ["A 2019 low dose", "A 2019 high dose", "B", "C"]},
        {"study": list("WXYZ"), "control_group": list("aabc")},
    ],
)
def test_shared_controls_count_once(names):
    merged = {key: values[1:] for key, values in COUNTS.items()}
    merged |= {"events_treated": [42, 15, 18], "n_treated": [200, 100, 100]}
    result, right = pooled(**names, **COUNTS), pooled(**merged).estimates["overall"]
    assert result.n == 706
    assert result.estimates["overall"].se == pytest.approx(right.se)
    assert "share a control group" in result.warnings[0]


@pytest.mark.parametrize("study", [list("WXYZ"), ["Ames 2001", "Ames 2004", "B", "C"]])
def test_equal_controls_of_separate_trials_are_pointed_out_and_kept(study):
    result = pooled(study=study, **COUNTS)
    assert result.n == 809
    assert "equal control figures" in result.warnings[0]
    assert not pooled(study=study, control_group=list("abcd"), **COUNTS).warnings


def test_combined_means_are_those_of_the_people_together():
    low, high = np.random.default_rng(0).normal([[0], [2]], 1, (2, 30))
    control = {"mean_control": 0.0, "sd_control": 1.0, "n_control": 25}
    sds, both = [low.std(ddof=1), high.std(ddof=1)], np.r_[low, high]
    treated = {"mean_treated": [low.mean(), high.mean()], "sd_treated": sds, "n_treated": 30}
    overall = pooled(study=["A", "A"], **treated, **control).estimates["overall"]
    assert overall.estimate == pytest.approx(both.mean())
    assert overall.se**2 == pytest.approx(both.var(ddof=1) / 60 + 1 / 25)
