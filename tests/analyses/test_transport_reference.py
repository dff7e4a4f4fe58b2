"""Transport against base R, with the trial rows as one site and no release rules."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import trialweave
from analyses.transport_helpers import moved
from direct_sites import analysed
from simulated import trial

TOLERANCE = 1e-5  # of a standard error
NUMBER = {"type": "number"}
# R's values are of complete cases.
TEXTBOOK = {
    "nuisance": "parametric",
    "folds": 1,
    "missing_outcomes": "ignore",
    "missing_covariates": "drop",
}


def category(*levels):
    return {"type": "category", "levels": list(levels)}


def read(folder):
    files = sorted(folder.glob("*.csv"))
    return pd.concat(pd.read_csv(file, dtype=str) for file in files).reset_index(drop=True)


def stroke(data):
    rows = read(data / "ist")
    plan = {
        "treatment": {"column": "RXASP", "treated": "Y", "control": "N"},
        "outcome": {
            "column": "OCCODE",
            "type": "binary",
            "event": [1, 2],
            "no_event": [3, 4],
            "missing": [0, 9],
        },
        "covariates": {
            "AGE": NUMBER,
            "SEX": category("F", "M"),
            "RSBP": NUMBER,
            "RDELAY": NUMBER,
            "RCONSC": category("F", ["D", "U"]),
            "STYPE": category(["PACS", "LACS", "POCS", "OTH"], "TACS"),
        },
    }
    polish = rows.COUNTRY == "POLA"
    return plan, rows[~polish], rows[polish]


def classes(data):
    rows = read(data / "star")
    others = sorted(set(rows.ethnicity.dropna()) - {"afam"})
    plan = {
        "treatment": {
            "column": "stark",
            "treated": "small",
            "control": "regular",
            "ignore": "regular+aide",
        },
        "outcome": {"column": "mathk", "type": "continuous"},
        "covariates": {
            "lunchk": category("non-free", "free"),
            "gender": category("male", "female"),
            "ethnicity": category(others, "afam"),
        },
    }
    inner = rows.schoolk == "inner-city"
    return plan, rows[~inner], rows[inner]


def training(data):
    names = ["age", "educ", "black", "hisp", "marr", "nodegree", "re74", "re75"]
    plan = {
        "treatment": {"column": "treat", "treated": 1, "control": 0},
        "outcome": {"column": "re78", "type": "continuous"},
        "covariates": dict.fromkeys(names, NUMBER),
    }
    return plan, data / "nsw" / "nsw.csv", data / "nsw" / "target" / "cps.csv"


LOW_EARNERS = {"sites": "target", "cohort": {"re74": {"max": 4999.999}, "re75": {"max": 4999.999}}}
DEMOGRAPHICS = ["age", "educ", "black", "hisp", "marr", "nodegree"]
CASES = {
    "ist": (stroke, "transport_to_poland"),
    "star": (classes, "transport_to_inner_city"),
}


def reference(data, study, name):
    return json.loads((data / study / "reference.json").read_text())["analyses"][name]


def transported(plan, trial, people, policy="open", **options):
    analysis = {"method": "transport", "target": "target", **options}
    results = trialweave.run(
        plan | {"analyses": {"only": analysis}},
        local={"trial": trial, "target": people},
        policy=policy,
    )
    return results.to_dict()["analyses"]["only"]


def assert_matches(result, expected, weights):
    estimates, weighted = result["estimates"], expected[weights]
    tolerance = TOLERANCE * weighted["doubly_robust_se"]
    assert (result["n"], result["n_target"]) == (expected["n_trial"], expected["n_target"])
    assert result["effective_size"] == round(weighted["ess"])
    for found, wanted in [
        (estimates["unadjusted"]["estimate"], expected["trial_effect"]),
        (estimates["imputation"]["estimate"], expected["imputation"]["estimate"]),
        (estimates["imputation"]["treated"], expected["imputation"]["mean_treated"]),
        (estimates["imputation"]["control"], expected["imputation"]["mean_control"]),
        (estimates["weighting"]["estimate"], weighted["weighting_hajek"]),
        (estimates["doubly_robust"]["estimate"], weighted["doubly_robust"]),
    ]:
        assert found == pytest.approx(wanted, abs=tolerance, rel=0)


@pytest.mark.parametrize("study", CASES)
def test_entropy_estimates_match_r(shared_data, study):
    load, name = CASES[study]
    expected = reference(shared_data, study, name)
    result = transported(*load(shared_data), **TEXTBOOK)
    assert_matches(result, expected, "entropy")
    # R treats the weights as fixed and makes no allowance for leverage, hence the 5%.
    assert result["estimates"]["doubly_robust"]["se"] == pytest.approx(
        expected["entropy"]["doubly_robust_se"], rel=0.05
    )


def assert_same_membership(result, expected):
    found, wanted = (list(each.values()) for each in (result["membership"], expected))
    np.testing.assert_allclose(found, wanted, rtol=1e-8, atol=1e-12)


@pytest.mark.parametrize("study", CASES)
def test_logistic_estimates_match_r(shared_data, study):
    load, name = CASES[study]
    expected = reference(shared_data, study, name)
    result = transported(*load(shared_data), **TEXTBOOK, weights="logistic")
    assert_same_membership(result, expected["membership_coef"])
    assert_matches(result, expected, "logistic_odds")


@pytest.mark.parametrize("study", CASES)
def test_weighting_each_arm_by_itself_matches_r(shared_data, study):
    load, name = CASES[study]
    expected = reference(shared_data, study, name)["entropy_by_arm"]
    result = transported(*load(shared_data), **TEXTBOOK | {"missing_outcomes": "weight"})
    weighting = result["estimates"]["weighting"]
    assert abs(weighting["estimate"] - expected["estimate"]) < TOLERANCE * weighting["se"]


@pytest.mark.parametrize("policy", ["open", "standard"])
def test_logistic_weights_over_many_sites_equal_the_pooled_fit(shared_data, policy):
    plan, rows, poland = stroke(shared_data)
    parts = {f"part{part}": rows[part::4] for part in range(4)}
    analysis = {"method": "transport", "target": "poland", **TEXTBOOK}
    results = trialweave.run(
        plan | {"analyses": {"only": analysis | {"weights": "logistic"}}},
        local=parts | {"poland": poland},
        policy=policy,
    )
    result = results.to_dict()["analyses"]["only"]
    expected = reference(shared_data, "ist", "transport_to_poland")
    if policy == "open":
        assert_same_membership(result, expected["membership_coef"])
    assert results.rounds <= 12
    # The trials' own baselines and arm sizes keep the estimate from being the very same.
    effect = result["estimates"]["doubly_robust"]
    gap = abs(effect["estimate"] - expected["logistic_odds"]["doubly_robust"])
    assert gap < effect["se"] * (0.1 if policy == "open" else 0.3)


def test_the_default_over_countries_is_as_precise_as_r_on_pooled_rows(shared_data):
    plan, rows, poland = stroke(shared_data)
    plan["analyses"] = {"only": {"method": "transport", "target": "poland"}}
    effect = analysed(plan, dict(list(rows.groupby("COUNTRY"))) | {"poland": poland})["only"]
    effect = effect.estimates["doubly_robust"]
    expected = reference(shared_data, "ist", "transport_to_poland")["entropy"]
    assert effect.se == pytest.approx(expected["doubly_robust_se"], rel=0.05)
    assert abs(effect.estimate - expected["doubly_robust"]) < effect.se


STORED = json.loads(Path(__file__).with_name("transport_0.1.0.json").read_text())


@pytest.mark.parametrize("name", STORED)
def test_exact_estimates_are_those_of_the_first_release(name):
    """On synthetic rows. Standard errors differ a little in how they allow for leverage."""
    binary, weights = name.startswith("binary"), name.split()[1]
    options = {"missing_outcomes": "weight"} if weights == "by-arm" else {"weights": weights}
    sites = {
        "a": trial(500, 1, binary=binary),
        "clinic": trial(300, 2, mean_age=65)[["age", "sex"]],
    }
    result = moved(sites, binary=binary, policy="open", **TEXTBOOK | options)
    for key, (estimate, se) in STORED[name].items():
        assert result["estimates"][key]["estimate"] == pytest.approx(estimate, abs=TOLERANCE * se)
        assert result["estimates"][key]["se"] == pytest.approx(se, rel=0.03)


@pytest.mark.parametrize(
    ("name", "weights", "options"),
    [
        ("low_earners", "entropy", {"target": LOW_EARNERS}),
        ("low_earners", "logistic", {"target": LOW_EARNERS}),
        ("demographics", "logistic", {"covariates": DEMOGRAPHICS}),
    ],
)
def test_nsw_matches_r_with_a_warning_where_overlap_allows(shared_data, name, weights, options):
    expected = reference(shared_data, "nsw", f"transport_cps_{name}")
    result = transported(*training(shared_data), **TEXTBOOK, weights=weights, **options)
    assert_matches(result, expected, {"entropy": "entropy", "logistic": "logistic_odds"}[weights])
    assert any("Overlap is poor" in line for line in result["warnings"])


@pytest.mark.parametrize("policy", ["open", "standard"])
@pytest.mark.parametrize("weights", ["entropy", "logistic", "flexible"])
def test_nsw_to_cps_fails_and_names_the_covariates(shared_data, policy, weights):
    result = transported(*training(shared_data), policy=policy, weights=weights)
    assert result["status"] == "failed"
    assert "estimates" not in result
    assert all(name in result["error"] for name in ("black", "re74", "re75", "Restrict"))
    assert "hisp" not in result["error"]
