"""cate, transport and fusion where outcomes are missing or censored, through the gate."""

import numpy as np
import pandas as pd
import pytest

import trialweave
from direct_sites import analysed
from lost_outcomes import DESIGNS, HORIZON, TARGET_SHIFT, TIME, people
from trialweave.running import read_plan

METHODS = {
    "cate": {"method": "cate", "diagnostics": False},
    "transport": {"method": "transport", "target": "other"},
    "fusion": {"method": "fusion", "observational": "other"},
}


def plan_of(outcome, analyses, **options):
    return {
        "treatment": {"column": "arm", "treated": 1, "control": 0},
        "outcome": outcome,
        "covariates": {name: {"type": "number"} for name in ("x0", "x1")},
        "analyses": {name: each | options for name, each in analyses.items()},
    }


def sites_of(name, n):
    random, design = np.random.default_rng(1), DESIGNS[name][0]
    trials = {site: people(random, design, n) for site in "ab"}
    return trials | {"other": people(random, design, n, TARGET_SHIFT)}


def effect(result):
    return result.estimates.get("overall") or result.estimates["doubly_robust"]


def test_the_effect_is_that_of_everyone_randomised_and_not_of_those_who_stayed():
    """The effect is 1 + 1.5 x0, and people with a high x0 leave."""
    ignoring = METHODS["cate"] | {"aggregation": "meta-analysis", "missing_outcomes": "ignore"}
    sites = sites_of("modifier", 1000)
    plan = plan_of(DESIGNS["modifier"][1], METHODS | {"ignoring": ignoring})
    results = trialweave.run(plan, local=sites)
    trials = pd.concat([sites["a"], sites["b"]])
    for name in METHODS:
        found, among = results.analyses[name], sites["other"] if name == "transport" else trials
        assert effect(found).estimate == pytest.approx(1 + 1.5 * among.x0.mean(), abs=0.15)
        assert found.n_without_outcome == pytest.approx(trials.y.isna().sum(), abs=8)
    assert effect(results.analyses["ignoring"]).upper < 0.8
    assert results.analyses["ignoring"].n_without_outcome == 0
    profiles = pd.DataFrame({"x0": [-1, 0, 1.5], "x1": 0, "site": "a"})
    predicted = results.predict(profiles, analysis="cate").cate
    np.testing.assert_allclose(predicted, 1 + 1.5 * profiles.x0, atol=0.35)
    assert results.rounds <= 6


def test_a_restricted_mean_allows_for_censoring_by_prognosis():
    """The frail among the treated are censored, which flatters the treatment."""
    sites, random = sites_of("censored", 2000), np.random.default_rng(0)
    sites["short"] = sites["a"][:300].assign(died=0, y=random.uniform(0, 0.9 * HORIZON, 300))
    x = np.tile(pd.concat([sites["a"], sites["b"]])[["x0", "x1"]].to_numpy().T, 50)
    control, treated = (
        DESIGNS["censored"][0](np.random.default_rng(0), x, np.full(x.shape[1], arm))[1].mean()
        for arm in (0, 1)
    )
    meta = {"method": "two-stage", "pooling": "common", "times": []}
    analyses = {"plain": meta, "told": meta | {"auxiliary": "x0"}}
    analyses |= {name: METHODS[name] for name in ("cate", "fusion")}
    results = trialweave.run(plan_of(TIME, analyses, horizon=HORIZON), local=sites)
    for name in ("told", "cate", "fusion"):
        found = results.analyses[name]
        assert (found.measure, found.horizon) == ("restricted-mean-difference", HORIZON)
        assert effect(found).estimate == pytest.approx(treated - control, abs=0.02)
        assert list(found.sites_left_out) == ["short"]
    assert effect(results.analyses["plain"]).estimate > effect(found).estimate + 0.01
    far = results.predict(pd.DataFrame({"x0": [-50, 50], "x1": 0, "site": "a"}), analysis="cate")
    assert far[["cate", "lower", "upper"]].abs().max(axis=None) <= HORIZON


def test_complete_outcomes_are_left_as_they_are():
    sites = {name: rows.dropna() for name, rows in sites_of("prognosis", 150).items()}
    analyses = {each: METHODS["cate"] | {"missing_outcomes": each} for each in ("auto", "ignore")}
    results = trialweave.run(plan_of(DESIGNS["prognosis"][1], analyses), local=sites, policy="open")
    found = results.to_dict()["analyses"]
    assert found["auto"]["models"] == found["ignore"]["models"]


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("outcome", "options", "complaint"),
    [
        (TIME, {}, "needs `horizon`"),
        (TIME, {"horizon": 1, "measure": "hazard-ratio"}, "this outcome's measure is"),
        (DESIGNS["events"][1], {"horizon": 1}, "horizon needs an outcome of"),
    ],
)
def test_a_scale_that_the_outcome_lacks_is_refused(method, outcome, options, complaint):
    with pytest.raises(trialweave.InputError, match=complaint):
        read_plan(plan_of(outcome, {"only": METHODS[method]}, **options))


def test_dropout_in_small_centres_adds_little_noise_to_the_overall_effect():
    random, n = np.random.default_rng(0), 240
    rows = pd.DataFrame(random.normal(size=(n, 2)), columns=["x0", "x1"]).eval("arm = index % 2")
    visits = random.normal(size=n) + 0.6 * random.normal(size=(3, n))
    visits[1:][np.cumsum(random.random((2, n)) < 0.13, axis=0) > 0] = np.nan
    rows[["a", "b", "c"]] = visits.T
    sites = {f"c{start}": rows[start:][:12] for start in range(0, n, 12)}
    cate = METHODS["cate"] | {"aggregation": "none", "learner": "linear"}
    plan = plan_of({"type": "repeated", "columns": {each: each for each in "abc"}}, {"only": cate})
    exact, *blurred = (
        effect(analysed(plan | {"seed": seed}, sites, policy)["only"])
        for seed, policy in enumerate(["open", *["standard"] * 4])
    )
    assert (
        np.sqrt(np.mean([(each.estimate - exact.estimate) ** 2 for each in blurred]))
        < 0.3 * exact.se
    )
