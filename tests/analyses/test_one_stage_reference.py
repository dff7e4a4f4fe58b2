"""Under the open policy, one-stage results are those of R's lm, glm, coxph and lmer on all rows."""

import math
from pathlib import Path

import pytest

import trialweave
from analyses.real_trials import (
    OUTCOMES,
    VARIABLES,
    Case,
    assert_matches,
    flag,
    key_of,
    pooled_rows,
    references,
)
from trialweave_tables import read_toml

STRATIFIED = {"method": "one-stage", "effects": "common", "centering": "none"}
MIXED = {"method": "one-stage", "intercept": "random", "centering": "none"}


def robust_se(fit):
    return fit.get("se_hc3") or fit["se_robust"]


@pytest.fixture(scope="module", params=VARIABLES)
def compared(request, shared_data):
    case = Case.read(shared_data, request.param)
    forms = {"treatment_only": {}}
    if moderated := case.models.get("interaction"):
        forms |= {
            "interaction": moderated,
            "interaction_breslow": moderated | {"ties": "breslow"},
        }
    forms = {
        name: form for name, form in forms.items() if name in case.reference["site_stratified"]
    }
    analyses = {
        f"{name} {variance}": STRATIFIED | form | {"variance": variance}
        for name, form in forms.items()
        for variance in ("model", "robust")
    }
    for name in case.reference.get("one_stage", ()):
        analyses[f"{name} mixed"] = MIXED | forms[name]
    return case, forms, case.run(analyses)


def test_stratified_models_match_with_both_variances(compared):
    case, forms, results = compared
    assert results["rounds"] <= (2 if case.reference["family"] == "gaussian" else 5)
    for name in forms:
        expected = case.reference["site_stratified"][name]
        for variance, errors in (("model", expected["se_model"]), ("robust", robust_se(expected))):
            ours = results["analyses"][f"{name} {variance}"]
            # R's count leaves out the trials with no events, which add nothing to the fit.
            assert expected["n"] <= ours["n"] == len(case.rows)
            found = ours["estimates"] | ours["coefficients"]
            for term in expected["coef"].keys() - {"(Intercept)"}:
                # R gives no HC3 where one person has leverage 1.
                if errors[term] is not None:
                    assert_matches(found[key_of(term)], expected["coef"][term], errors[term])


def test_mixed_models_match_lmer(compared):
    case, _, results = compared
    names = {"(Intercept)": "(intercept)", "Wx": "treatment:x", "residual": "residual"}
    for name, expected in case.reference.get("one_stage", {}).items():
        ours = results["analyses"][f"{name} mixed"]
        found = ours["estimates"] | ours["coefficients"]
        for term, value in expected["coef"].items():
            assert_matches(found[names.get(term, key_of(term))], value, expected["se"][term], 1e-5)
        scale = math.sqrt(expected["variances"]["residual"])
        for term, variance in expected["variances"].items():
            deviation = math.sqrt(ours["variances"][names.get(term, key_of(term))])
            assert deviation == pytest.approx(math.sqrt(variance), abs=1e-5 * scale)
        for site, deviations in expected["site_blups"].items():
            for term, value in deviations.items():
                own = ours["deviations"][site][names.get(term, key_of(term))]
                assert own == pytest.approx(value, abs=1e-5 * scale)
            effect = ours["trials"][site]["estimates"]["treatment"]["estimate"]
            assert effect == pytest.approx(
                expected["coef"]["W"] + deviations["W"], abs=1e-5 * scale
            )


def test_complete_pooling_is_one_trial(compared):
    case = compared[0]
    analyses = {
        f"{name} {variance}": {"method": "two-stage", "variance": variance} | options
        for name, options in case.models.items()
        for variance in ("model", "robust")
    }
    results = case.run(analyses, together=True)["analyses"]
    for name in case.models:
        expected = case.reference["complete_pooling"][name]
        for variance, errors in (("model", expected["se_model"]), ("robust", robust_se(expected))):
            for term in expected.get("terms", ["W"]):
                estimate = results[f"{name} {variance}"]["estimates"][key_of(term)]
                assert_matches(estimate, expected["coef"][term], errors[term])


def ist_plan(**analyses):
    plan = read_toml(Path(__file__).parents[2] / "examples" / "ist.toml")
    plan["covariates"]["RCONSC"] = {"type": "category", "levels": ["F", "D", "U"]}
    return plan | {"analyses": analyses}


def test_a_moderator_with_three_levels_has_rs_joint_test(shared_data):
    plan = ist_plan(only=STRATIFIED | {"moderators": "RCONSC"})
    ours = trialweave.run(plan, local=shared_data / "ist", policy="open").to_dict()["analyses"][
        "only"
    ]
    expected = references(shared_data / "ist")["dead_or_dependent_by_consciousness"]
    fit = expected["site_stratified"]
    for level in "DU":
        term = f"W:conscious{level}"
        estimate = ours["estimates"][f"treatment:RCONSC[{level}]"]
        assert_matches(estimate, fit["coef"][term], fit["se_model"][term])
    test = ours["tests"]["RCONSC"]
    assert [test["statistic"], test["df"], test["p"]] == pytest.approx(
        list(expected["interaction_wald"].values()), rel=1e-5
    )


def test_the_standard_policy_costs_the_stroke_trial_almost_nothing(shared_data):
    plan = ist_plan(only=STRATIFIED | {"moderators": "AGE", "adjust": "SEX"})
    results = trialweave.run(plan, local=shared_data / "ist").to_dict()
    ours = results["analyses"]["only"]
    case = references(shared_data / "ist")["dead_or_dependent_by_age"]
    expected = case["site_stratified"]["interaction"]
    assert ours["n"] >= 19_200
    assert results["rounds"] <= 5
    for term in ("W", "W:x"):
        estimate = ours["estimates"][key_of(term).replace(":x", ":AGE")]
        assert_matches(estimate, expected["coef"][term], expected["se_model"][term], 0.05)


def test_a_third_arm_can_be_adjusted_for(shared_data):
    raw = pooled_rows(shared_data / "star")
    rows = raw.assign(y=raw.readk + raw.mathk, W=flag(raw.stark, "small"))
    rows = rows.assign(aide=flag(raw.stark, "regular+aide"))[["y", "W", "aide", "file"]].dropna()
    expected = references(shared_data / "star")["total_score_three_arms"]
    case = Case(rows, {"family": "gaussian"})
    for name, together in (("site_stratified", False), ("complete_pooling", True)):
        results = case.run({"only": STRATIFIED | {"adjust": "aide"}}, together=together)
        ours, fit = results["analyses"]["only"], expected[name]
        assert results["rounds"] <= 1
        assert_matches(ours["estimates"]["overall"], fit["coef"]["small"], fit["se_model"]["small"])
        assert_matches(ours["coefficients"]["aide"], fit["coef"]["aide"], fit["se_model"]["aide"])


def test_the_job_training_regressions_match(shared_data):
    trial = pooled_rows(shared_data / "nsw")
    expected = references(shared_data / "nsw")
    columns = {"y": trial.re78, "W": trial.treat, "x": (trial.age - 25) / 10}
    rows = trial.assign(**columns)[[*columns, "educ", "re75", "file"]]
    case = Case(rows, expected["earnings_by_age"])
    test_complete_pooling_is_one_trial([case])


@pytest.mark.parametrize(
    ("name", "keep", "outcome"),
    [
        ("adtte", "", OUTCOMES["cox"] | {"status": "CNSR", "event": 0, "no_event": 1}),
        ("adqscibc", 'AVISIT = ["Week 24"], ANL01FL = ["Y"], EFFFL = ["Y"]', OUTCOMES["gaussian"]),
    ],
)
def test_one_sas_file_can_hold_all_the_trials(shared_data, tmp_path, name, keep, outcome):
    file = (shared_data / "formats" / f"{name}.xpt").as_posix()
    variables = "".join(
        f"{each} = {{}}\n" for each in ["TRTP", "AVAL", "AGE", "CNSR"][: 3 + (not keep)]
    )
    (tmp_path / "site.toml").write_text(
        f'name = "enclave"\n[data]\nfile = "{file}"\ntrial = "SITEID"\nkeep = {{ {keep} }}\n'
        f"[variables]\n{variables}"
    )
    doses = ["Xanomeline Low Dose", "Xanomeline High Dose"]
    plan = {
        "treatment": {"column": "TRTP", "treated": doses, "control": "Placebo"},
        "outcome": {"column": "AVAL", **outcome},
        "covariates": {"AGE": {"type": "number", "center": 75, "scale": 10}},
        "analyses": {"only": STRATIFIED | {"moderators": "AGE"}},
    }
    ours = trialweave.run(plan, local=tmp_path, policy="open").to_dict()["analyses"]["only"]
    fit = references(shared_data / "formats")[name]["site_stratified"]
    assert ours["sites_used"] == ["enclave"]
    assert len(ours["trials"]) > 10
    for term in fit["terms"]:
        estimate = ours["estimates"][key_of(term).replace(":x", ":AGE")]
        assert_matches(estimate, fit["coef"][term], fit["se_model"][term])
