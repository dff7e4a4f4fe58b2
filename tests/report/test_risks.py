"""Each arm's risk beside the effect, in `predict` and in the calculator."""

import re

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import simulated
import trialweave
from report.examples import without_figures
from trialweave.analyses.risks import Prognosis
from trialweave_protocol.bases import Combination

PEOPLE = pd.DataFrame({"age": [45, 60, 75], "sex": ["F", "M", "F"]})
TIMES = {"column": "time", "type": "survival", "status": "died", "event": 1, "no_event": 0}
ANALYSES = {
    "learner": {"method": "cate", "diagnostics": False},
    "plain": {"method": "two-stage"},
    "by_age": {"method": "two-stage", "moderators": "age"},
    "network": {"method": "network", "moderators": "age"},
    "linear": {"method": "cate", "aggregation": "meta-analysis", "diagnostics": False},
    "curve": {"method": "two-stage", "outcome": TIMES, "horizon": 1}
    | {"measure": "survival-difference"},
    "alive": {"method": "cate", "diagnostics": False, "outcome": TIMES, "horizon": 1}
    | {"measure": "survival-difference"},
}
BASELINES = {"s00": -1.0, "s01": 0.0, "s02": 0.5}


def hazard(people, arm):
    return 0.6 * np.exp(0.04 * (people.age - 60) - 0.5 * arm)


@pytest.fixture(scope="module")
def sites():
    sites = {
        name: simulated.trial(2000, seed, binary=True, baseline=baseline)
        for seed, (name, baseline) in enumerate(BASELINES.items())
    }
    random = np.random.default_rng(0)
    sites["tiny"] = simulated.trial(8, 9, binary=True)
    for frame in sites.values():
        death, lost = (
            random.exponential(1 / hazard(frame, frame.arm)),
            random.uniform(0, 5, len(frame)),
        )
        frame["time"], frame["died"] = np.minimum(death, lost), (death < lost).astype(int)
    return sites


@pytest.fixture(scope="module")
def results(sites):
    plan = simulated.plan(binary=True, **ANALYSES)
    plan["treatment"]["labels"] = {"treated": "aspirin", "control": "placebo"}
    plan["outcome"] |= {"label": "bleeding", "better": "lower"}
    return trialweave.run(plan, local=sites)


@pytest.fixture(scope="module")
def report(results):
    return without_figures(results)


@pytest.mark.parametrize("site", BASELINES)
def test_a_learner_gives_each_arms_true_risk_at_each_site(results, site):
    found = results.predict(PEOPLE.assign(site=site), "learner")
    decades = (PEOPLE.age - 60) / 10
    odds = BASELINES[site] + 0.5 * decades + 0.3 * (PEOPLE.sex == "M")
    # A profile's risk has a standard error of about 0.025 here, and these rows put one 0.07 off.
    np.testing.assert_allclose(found.risk_control, expit(odds), atol=0.1)
    np.testing.assert_allclose(found.risk_treated, expit(odds + 0.5 + 0.3 * decades), atol=0.08)
    np.testing.assert_allclose(found.risk_treated - found.risk_control, found.cate, atol=1e-12)


def test_survival_at_a_horizon_is_given_for_each_arm(results):
    found = results.predict(PEOPLE, "alive")
    for arm, column in enumerate(["survival_control", "survival_treated"]):
        np.testing.assert_allclose(found[column], np.exp(-hazard(PEOPLE, arm)), atol=0.07)
    np.testing.assert_allclose(found.survival_treated - found.survival_control, found.cate)


@pytest.mark.parametrize("chance", [-0.2, 0, 0.02, 0.5, 0.99, 1.3])
def test_risks_stay_from_0_to_1_whatever_the_effect(chance):
    effects = np.linspace(-1, 1, 21)
    mean = Combination(terms=((),), coefficients=(chance,))
    control = Prognosis(mean=mean, treated_share=0.5).control(np.zeros((21, 0)), effects)
    both = np.array([control, control + effects])
    assert both.min() >= 0
    assert both.max() <= 1


def test_a_meta_analysis_gives_the_controls_average_risk_and_says_so(results, sites):
    [(_, found)] = results.predict(PEOPLE[:1].assign(site="s00"), "plain").iterrows()
    observed = sites["s00"].groupby("arm").y.mean()
    assert found.risk_control == pytest.approx(observed[0], abs=0.004)
    assert found.risk_treated == pytest.approx(observed[0] + found.cate, abs=0.004)
    alive = np.exp(-hazard(pd.concat(sites.values()), 0)).mean()
    assert results.predict(PEOPLE, "curve").survival_control[0] == pytest.approx(alive, abs=0.025)
    controls = pd.concat(sites.values()).query("arm == 0").y.mean()
    for name in "by_age", "network", "linear":
        found = results.predict(PEOPLE, name)
        assert set(found.risk_basis) == {"average"}
        assert found.risk_control.tolist() == pytest.approx([controls] * 3, abs=0.003)
        assert found.risk_treated.is_monotonic_increasing


def test_a_profile_may_bring_its_own_baseline_risk(results):
    people = PEOPLE.assign(baseline_risk=[0.2, np.nan, 0.99])
    added = results.predict(people, "by_age")
    assert added.risk_treated[0] == pytest.approx(0.2 + added.cate[0])
    assert added.risk_basis.tolist() == ["baseline_risk", "average", "baseline_risk"]
    assert np.isnan(added.risk_treated[2])
    odds = results.predict(people, "network")
    treated = odds.risk_treated.iloc[0]
    assert treated / (1 - treated) == pytest.approx(0.25 * np.exp(odds.cate.iloc[0]))
    with pytest.raises(trialweave.InputError, match=r"baseline_risk is 25 in profile 1.*0\.25"):
        results.predict(PEOPLE.assign(baseline_risk=25), "by_age")


def calculator(page, name):
    return page.locator(f"#calculator-{list(ANALYSES).index(name) + 1}")


@pytest.mark.parametrize("locale", ["en-GB", "de-DE"])
def test_the_calculator_shows_the_same_risks(show, results, report):
    page = show(report)
    for name in ANALYSES:
        form, profile = calculator(page, name), pd.DataFrame({"age": [71.5], "sex": "F"})
        if name not in ("plain", "curve"):
            form.get_by_role("textbox", name="age", exact=False).first.fill("71,5")
        if name in ("by_age", "network"):
            assert "assumes the average risk with placebo" in form.locator(".risks").inner_text()
            form.locator(".baseline input").fill("12,5")
            profile["baseline_risk"] = 0.125
        expected = results.predict(profile, name).iloc[0, -2:].tolist()
        shown = [
            float(form.locator("output").get_attribute(f"data-{k}")) for k in ("control", "treated")
        ]
        assert shown == pytest.approx(expected, abs=1e-6)
    words = calculator(page, "learner").locator("output").inner_text()
    assert "Favours placebo." in words
    risks = re.search(r"Risk of bleeding: (\S+)% with aspirin, and (\S+)% with placebo", words)
    difference = float(calculator(page, "learner").locator("strong").inner_text())
    assert float(risks[1]) - float(risks[2]) == pytest.approx(difference)
    form = calculator(page, "by_age")
    form.locator(".baseline input").fill("120")
    assert "outside the range (0 to 100)" in form.locator("output").inner_text()


@pytest.mark.parametrize("name", ["learner", "by_age"])
def test_a_site_with_no_model_is_told_that_it_has_a_new_settings(show, results, report, name):
    form = calculator(show(report), name)
    new = form.locator(".limits").inner_text()
    assert new.startswith("95% prediction interval")
    form.locator(".site").select_option("tiny")
    assert form.locator(".limits").inner_text() == new
    assert "tiny has no estimate of its own" in form.locator(".caution").inner_text()
    form.locator(".site").select_option("s01")
    assert form.locator(".limits").inner_text().startswith("95% interval")
    assert form.locator(".caution").inner_text() == ""
    found = results.predict(pd.DataFrame({"age": 60, "sex": "F", "site": ["tiny", None]}), name)
    assert found.lower[0] == found.lower[1]
