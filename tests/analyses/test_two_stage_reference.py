"""Under the open policy, two-stage results are those of R's lm, glm, coxph and metafor."""

import math
from itertools import product

import pytest

from analyses.real_trials import JOINT, VARIABLES, Case, assert_joint, assert_matches, key_of

POOLINGS = {
    "REML": {"pooling": "reml", "interval": "wald"},
    "REML_knha": {"pooling": "reml", "interval": "hksj"},
    "DL": {"pooling": "dl", "interval": "wald"},
    "FE": {"pooling": "common"},
}
MULTIVARIATE = "multivariate_model_vcov"


@pytest.fixture(scope="module", params=VARIABLES)
def outcome(request, shared_data):
    case = Case.read(shared_data, request.param)
    robust = "robust" if case.reference["family"] == "cox" else "hc3"
    variances = {"model": "model", "robust": robust}
    analyses = {
        f"{model} {variance} {pooling}": {"method": "two-stage", "variance": variance}
        | case.models[model]
        | POOLINGS[pooling]
        for model, variance, pooling in product(case.models, variances, POOLINGS)
    }
    if multivariate := case.reference["two_stage"].get("interaction", {}).get(MULTIVARIATE):
        joint = {"method": "two-stage", "variance": "model", "joint": True, "interval": "wald"}
        for name in JOINT.keys() & multivariate.keys():
            analyses[f"joint {name}"] = joint | case.models["interaction"] | JOINT[name]
    results = case.run(analyses)
    assert results["rounds"] <= 1
    return case, results["analyses"], variances


@pytest.fixture
def compared(outcome):
    """For each model and variance: R's results, the name of its variance, and ours by pooling."""
    case, results, variances = outcome
    return [
        (
            case.reference["two_stage"][model],
            variances[variance],
            {each: results[f"{model} {variance} {each}"] for each in POOLINGS},
        )
        for model, variance in product(case.models, variances)
    ]


def test_each_trial_has_the_estimates_of_its_own_regression(compared):
    for reference, variance, ours in compared:
        for site, fit in reference["per_site"].items():
            for term in reference["pooled_model_se"]:
                own = ours["FE"]["trials"].get(site, {"estimates": {}})["estimates"]
                if fit["status"] == "ok" and (se := fit[f"se_{variance}"][term]):
                    assert_matches(own[key_of(term)], fit["coef"][term], se)
                else:
                    assert key_of(term) not in own


def test_pooled_estimates_and_heterogeneity_are_metafors(compared):
    for reference, variance, ours in compared:
        for term, pooled in reference[f"pooled_{variance}_se"].items():
            for pooling, result in ours.items():
                estimate, expected = result["estimates"][key_of(term)], pooled[pooling]
                # metafor lets the Hartung-Knapp factor shrink a standard error; we do not.
                floor = pooled["REML"]["se"] if pooling == "REML_knha" else 0
                se = max(expected["se"], floor)
                assert_matches(estimate, expected["estimate"], se)
                assert len(estimate["weights"]) == pooled["k"]
                assert math.sqrt(estimate["tau2"]) == pytest.approx(
                    math.sqrt(expected["tau2"]), abs=1e-4 * se
                )
                assert 100 * estimate["i2"] == pytest.approx(expected["I2"], abs=1e-4)
                assert estimate["q"] == pytest.approx(expected["Q"], rel=1e-6)
                if limits := expected.get("tau2_ci"):
                    ours_limits = list(estimate["tau2_interval"].values())
                    assert ours_limits == pytest.approx(limits, rel=1e-6, abs=1e-9 * se**2)
                if se == expected["se"]:
                    limits = [estimate["lower"], estimate["upper"]]
                    assert limits == pytest.approx(expected["ci"], abs=1e-5 * se)
                    assert estimate["p"] == pytest.approx(expected["p"], abs=1e-6)
                    if riley := expected.get("pi_t_k_minus_2"):
                        limits = list(estimate["prediction"].values())
                        assert limits == pytest.approx(riley, abs=1e-4 * se)


def test_joint_pooling_is_metafors_multivariate_model(outcome):
    case, results, _ = outcome
    for name in JOINT:
        if ours := results.get(f"joint {name}"):
            expected = case.reference["two_stage"]["interaction"][MULTIVARIATE][name]
            assert_joint(ours, expected, {term: key_of(term) for term in expected["coef"]})
