"""Transport against base R, with the trial rows as one site and no release rules."""

import json

import pandas as pd
import pytest

import trialweave

TOLERANCE = 1e-5  # of a standard error
NUMBER = {"type": "number"}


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


CASES = {
    "ist": (stroke, "transport_to_poland"),
    "star": (classes, "transport_to_inner_city"),
}


def reference(data, study, name):
    return json.loads((data / study / "reference.json").read_text())["analyses"][name]


def transported(plan, trial, target, policy="open", **options):
    analysis = {"method": "transport", "target": "target", **options}
    results = trialweave.run(
        plan | {"analyses": {"only": analysis}},
        local={"trial": trial, "target": target},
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
    result = transported(*load(shared_data), nuisance="parametric", folds=1)
    assert_matches(result, expected, "entropy")
    # R treats the weights as fixed and makes no allowance for leverage, hence the 5%.
    assert result["estimates"]["doubly_robust"]["se"] == pytest.approx(
        expected["entropy"]["doubly_robust_se"], rel=0.05
    )
