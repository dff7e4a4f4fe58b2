"""An arm in which people die before they can relapse is not the better for it."""

import json
import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import trialweave
from report.examples import parts_of
from trialweave.checks.results import Checks
from trialweave.report.methods import account_of
from trialweave.report.page import render
from trialweave.running import read_plan

AT_THREE = {"horizon": 3, "sites": ["a", "b", "c"]}
INCIDENCE = AT_THREE | {"measure": "cumulative-incidence-difference"}
ANALYSES = {
    "hazard": {"method": "two-stage", "sites": ["a", "b", "c"]},
    "two": {"method": "two-stage", **INCIDENCE},
    "one": {"method": "one-stage", "times": [], **INCIDENCE},
    "network": {"method": "network", **INCIDENCE},
    "subgroups": {"method": "subgroups", **INCIDENCE},
    "cate": {"method": "cate", **AT_THREE},
    "rule": {"method": "rule", **AT_THREE},
    "transport": {"method": "transport", "target": "registry", **AT_THREE},
    "fusion": {"method": "fusion", "observational": "registry", **AT_THREE},
}
VERDICT = r"did better|is the best is|favour|benefit of|^No rule was|^The rule is"


def trial(seed, rates, n=900, chances=None):
    """`rates` has each arm's hazards of the event and of the competing one."""
    random = np.random.default_rng(seed)
    arm = random.choice(len(rates), n, p=chances)
    times = random.exponential(1 / np.array([*rates.values()])[arm])
    time = times.min(axis=1).clip(max=6)
    status = np.where(time < 6, times.argmin(axis=1) + 1, 0)
    age = random.normal(60, 10, n)
    return pd.DataFrame({"arm": np.array([*rates])[arm], "t": time, "status": status, "age": age})


def plan(analyses, label="relapse", better="lower", arms=()):
    pair = {"treated": "drug", "control": "placebo"}
    treatment = {"arms": {arm: arm for arm in arms}} if arms else pair | {"labels": pair}
    outcome = {"column": "t", "type": "survival", "status": "status", "unit": "years"}
    outcome |= {"event": 1, "competing": 2, "no_event": 0, "label": label, "better": better}
    return {
        "treatment": {"column": "arm", **treatment},
        "outcome": outcome,
        "covariates": {"age": {"type": "number"}},
        "analyses": analyses,
    }


def run(drug, analyses, **outcome):
    rates = {"placebo": (0.2, 0.05), "drug": drug}
    sites = {name: trial(seed, rates) for seed, name in enumerate(["a", "b", "c", "registry"])}
    return trialweave.run(plan(analyses, **outcome), local=sites)


def told(results, name):
    return account_of(name, results).all_findings()


def dead_by(time, event, death):
    return 100 * death / (event + death) * (1 - np.exp(-time * (event + death)))


@pytest.fixture(scope="module")
def deadly():
    """The drug lowers the hazard of relapse, and multiplies that of death by seven."""
    return run((0.13, 0.35), ANALYSES)


@pytest.mark.parametrize("name", ANALYSES)
def test_the_deaths_stand_beside_the_lead_and_no_arm_is_called_better(deadly, name):
    sentences = told(deadly, name)
    figures = (
        r"More people had a competing event with drug than with placebo: (\S+)% against (\S+)%"
    )
    found = re.match(rf"{figures} (?:seen )?by (\S+) years", sentences[1])
    drug, placebo, time = map(float, found.groups())
    assert drug == pytest.approx(dead_by(time, 0.13, 0.35), abs=3)
    assert placebo == pytest.approx(dead_by(time, 0.2, 0.05), abs=3)
    assert "no arm is called better" in sentences[1]
    assert not [each for each in sentences if re.search(VERDICT, each)]
    assert sentences[1] in " ".join(deadly.summary().split())


def test_nor_does_a_figure_or_the_calculator_favour_it(deadly):
    page = render(deadly)
    assert not re.search("Favours (drug|placebo)", page)
    assert set(re.findall(r'"gain": ?(-?\d)', page)) == {"0"}
    assert told(deadly, "rule")[0].startswith("This analysis cannot say whom to give drug")
    [decided] = deadly.predict(pd.DataFrame({"age": [60]}), "rule").itertuples()
    assert (decided.treat, decided.treat_note) == (pd.NA, told(deadly, "rule")[0])


def test_results_stored_without_the_counts_go_by_their_curves(deadly):
    earlier = json.loads(deadly.checks["two"].model_dump_json(exclude={"competing"}))
    results = replace(deadly, checks={"two": Checks.model_validate(earlier)})
    assert told(results, "two")[:2] == told(deadly, "two")[:2]


@pytest.mark.parametrize(
    ("drug", "better", "more"),
    [
        ((0.13, 0.04), "drug", None),
        ((0.1, 0.01), "drug", "placebo"),
        ((0.5, 0.2), "placebo", "drug"),
    ],
)
def test_an_arm_that_is_no_worse_in_competing_events_keeps_its_verdict(drug, better, more):
    results = run(drug, {name: ANALYSES[name] for name in ("hazard", "cate", "rule")})
    for name in results.analyses:
        text = " ".join(told(results, name))
        assert f"people did better with {better}" in text
        assert re.findall(r"competing event with (\w+) than", text) == [more] * bool(more)
        assert "cannot say" not in text


@pytest.mark.parametrize("measure", ["restricted-mean-difference", "survival-difference"])
def test_time_free_of_a_good_event_and_of_death_is_neither_good_nor_bad(measure):
    options, outcome = AT_THREE | {"measure": measure}, {"label": "discharge", "better": "higher"}
    analyses = {
        "two": {"method": "two-stage", **options},
        "network": {"method": "network", **options},
        "told": {"method": "network", "better": "lower", **options},
    }
    results = run((0.3, 0.055), analyses, **outcome)
    for name in analyses:
        lead, why, *rest = told(results, name)
        assert "free of discharge and of competing events" in lead
        assert "cumulative-incidence-difference" in why
        assert not re.search(VERDICT, " ".join([lead, *rest]))
    assert all("need not be the best." in each.caption for each in parts_of(results, "Rankings"))
    with pytest.raises(trialweave.InputError, match='use measure = "cumulative-incidence-diff'):
        read_plan(plan({"rule": {"method": "rule", **options}}, **outcome))
    assert read_plan(plan({"rule": {"method": "rule", **INCIDENCE}}, **outcome))


def test_a_network_compares_them_within_trials_and_through_shared_arms():
    """Trial b's people are frailer in both its arms, and it alone has `new`."""
    sites = {
        "a": trial(1, {"placebo": (0.2, 0.02), "old": (0.2, 0.02)}, 3000, [0.8, 0.2]),
        "b": trial(2, {"old": (0.2, 0.2), "new": (0.2, 0.2)}, 3000, [0.2, 0.8]),
        "c": trial(3, {"old": (0.2, 0.02), "deadly": (0.1, 0.3)}, 3000),
    }
    arms = ["placebo", "old", "new", "deadly"]
    results = trialweave.run(plan({"network": ANALYSES["network"]}, arms=arms), local=sites)
    text = " ".join(told(results, "network"))
    pairs = re.findall(r"competing event with (\w+) than with (\w+)", text)
    assert sorted(pairs) == [("deadly", "new"), ("deadly", "old"), ("deadly", "placebo")]
    assert not re.search(VERDICT, text)


def test_two_arms_are_compared_as_by_mantel_and_haenszel():
    rates = {"placebo": (0.2, 0.05), "drug": (0.2, 0.1)}
    sites = {"a": trial(1, rates, 400, [0.2, 0.8]), "b": trial(2, rates, 900, [0.6, 0.4])}
    analyses = {"only": {"method": "two-stage"}}
    [found] = trialweave.run(plan(analyses), local=sites, policy="open").checks["only"].competing
    arms = [(each.status == 2).groupby(each.arm) for each in sites.values()]
    gaps = [each.mean()["drug"] - each.mean()["placebo"] for each in arms]
    weights = [1 / (1 / each.size()).sum() for each in arms]
    assert found.difference.estimate == pytest.approx(np.average(gaps, weights=weights))


def test_a_drug_that_only_prevents_the_event_keeps_its_verdict():
    """Its people are longer at risk, so more of them have the competing event."""
    rates = {"placebo": (0.4, 0.08), "drug": (0.1, 0.08)}
    sites = {name: trial(seed, rates) for seed, name in enumerate("abc")}
    results = trialweave.run(plan({"hazard": ANALYSES["hazard"]}), local=sites)
    arms = results.analyses["hazard"].survival.arms
    assert arms["treated"].competing.lower[-1] > arms["control"].competing.upper[-1]
    assert "did better with drug" in " ".join(results.summary().split())
