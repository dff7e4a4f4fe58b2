import pandas as pd
import pytest

import trialweave
from report.examples import meta_analysis, results_of
from trialweave.analyses.meta.result import JointTest
from trialweave.analyses.results import Estimate
from trialweave.report import formats
from trialweave.report.measures import Measure
from trialweave.report.methods import account_of


def findings(result, options=None):
    return " ".join(account_of("only", results_of(result, options=options)).findings())


def one_trial(estimate, se=0.1, options=None, **fields):
    return findings(meta_analysis({"a": (estimate, se)}, **fields), options)


@pytest.mark.parametrize(
    ("estimate", "words"),
    [(0.5, "were higher with"), (-0.5, "were lower with"), (0.19, "no clear difference")],
)
def test_a_direction_is_stated_only_when_the_interval_excludes_no_effect(estimate, words):
    assert words in one_trial(estimate)


@pytest.mark.parametrize(
    ("z", "grade"), [(1.6, "no "), (1.8, "weak "), (2.2, "some "), (2.7, ""), (-2.7, "")]
)
def test_evidence_of_variation_is_graded(z, grade):
    text = one_trial(z / 10, keys=["overall", "treatment:age"])
    assert f"There is {grade}evidence that the effect varies with age" in text


def test_interactions_are_read_in_the_plans_units_and_counted():
    text = one_trial(0.5, keys=["overall", "treatment:age", "treatment:sex[M]"])
    assert "per 10 units of age, the odds ratio is multiplied by 1.65" in text
    assert "for sex = M against F" in text
    assert "do not allow for testing 2 interactions" in text


def test_a_meta_regression_is_not_read_as_a_finding_about_people():
    keys, caution = ["overall", "treatment:year"], "may not hold for people"
    table = {"method": "aggregate", "table": "trials.csv", "moderators": "year"}
    assert caution not in one_trial(0.5, keys=keys)
    assert caution in one_trial(0.5, keys=keys, method="aggregate", options=table)
    assert caution in one_trial(0.5, keys=keys, options={"trial_moderators": {"year": {"a": 1}}})


def test_a_spline_is_judged_by_its_joint_test_and_not_term_by_term():
    keys = ["overall", "treatment:age", "treatment:age'"]
    options = {"moderators": "age", "splines": {"age": [50, 60, 70]}}
    flat, bent = (
        one_trial(0.5, keys=keys, options=options, tests={"age": JointTest.of(statistic, 2)})
        for statistic in (1, 20)
    )
    assert flat.endswith("There is no evidence that the effect varies with age.")
    assert bent.endswith(
        "evidence that the effect varies with age (joint test of 2 terms, p < 0.001)."
    )


@pytest.mark.parametrize(
    ("measure", "words"),
    [
        (
            "survival-difference",
            "at time 24 was higher with treatment: survival difference 50 percentage points",
        ),
        ("restricted-mean-difference", "the mean event-free time up to time 24 was higher"),
    ],
)
def test_survival_is_worded_with_its_horizon(measure, words):
    assert words in one_trial(0.5, measure=measure, horizon=24)


def test_disagreement_between_trials_is_mentioned_only_when_there_is_some():
    assert "trials differ" not in findings(meta_analysis())
    apart = {"a": (-1, 0.1), "b": (0, 0.1), "c": (1, 0.1)}
    assert "in a new one, the odds ratio could be" in findings(meta_analysis(apart))


@pytest.mark.parametrize(
    ("measure", "estimate", "se", "phrase"),
    [
        ("log-hazard-ratio", 0, 0.5, "1.00 (95% CI 0.38 to 2.66)"),
        ("risk-difference", -0.05, 0.01, "-5.0 percentage points (95% CI -7.0 to -3.0)"),
        ("mean-difference", 12345.6, 1000, "12,346 (95% CI 10,386 to 14,306)"),
        ("mean-difference", 2e-5, 1e-6, "0.0000200 (95% CI 0.0000180 to 0.0000220)"),
        ("mean-difference", -0.001, 1, "0.0 (95% CI -2.0 to 2.0)"),
        # To one decimal this interval would seem to reach zero.
        ("mean-difference", 1.98, 1, "1.98 (95% CI 0.02 to 3.94)"),
        ("log-odds-ratio", 0, 4, "1.00 (95% CI 0.0004 to 2540)"),
    ],
)
def test_digits_follow_precision(measure, estimate, se, phrase):
    assert Measure.named(measure).phrase(Estimate.of(estimate, se**2)) == phrase


@pytest.mark.parametrize(
    ("p", "clause"), [(0.0009, "p < 0.001"), (0.046, "p = 0.046"), (0.456, "p = 0.46")]
)
def test_p_values(p, clause):
    assert formats.p_clause(p) == clause


def published_findings(**columns):
    table = pd.DataFrame({"study": list("AABBCC"), "estimate": [0, 1, 0.1, 1.1, 0, 1], "se": 0.1})
    options = {"method": "aggregate", "table": table.assign(**columns)}
    return " ".join(account_of("a", trialweave.run({"analyses": {"a": options}})).findings())


def test_the_first_of_a_tables_outcomes_is_not_called_the_overall_one():
    text = published_findings(term=["pain", "sleep"] * 3)
    assert "For pain, there is no clear" in text
    assert "For sleep, the outcome was higher" in text
    assert "Overall" not in text


def test_a_tables_subgroup_is_a_level_and_not_a_unit():
    text = published_findings(subgroup=["F", "M"] * 3)
    assert "varies with subgroup (p" in text
    assert "for subgroup = M against the first," in text
