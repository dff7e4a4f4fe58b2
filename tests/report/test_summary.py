import math

import pytest

import simulated
import trialweave
from report.examples import meta_analysis, parts_of, results_of, rows_of
from trialweave.analyses.results import Failed


def test_ratios_stand_beside_their_logarithms_in_aligned_columns(run):
    lines = run.summary().splitlines()
    start = next(index for index, line in enumerate(lines) if "Log odds ratio" in line)
    table = lines[start : start + 7]
    assert len({line.index(" to ") for line in table[1:]}) == 1
    key, _, ratio, _, _, _, logarithm, *_ = table[1].split()
    estimate = run.analyses["by_age"].estimates["overall"].estimate
    assert (key, ratio, logarithm) == ("Overall", f"{math.exp(estimate):.2f}", f"{estimate:.2f}")
    assert table[2].split()[:2] == ["common", "effect"]


def test_it_says_who_was_pooled_or_left_out(run):
    text = run.summary()
    assert "Left out (the site has one arm only): one_arm." in text
    assert "s04" in next(line for line in text.splitlines() if "too small to be shown" in line)


def test_long_text_keeps_within_100_columns_and_long_lists_are_cut():
    sites = [f"site_{index}" for index in range(79)]
    key = f"treatment:{'x' * 70}"
    result = meta_analysis(
        keys=["overall", key],
        sites_left_out=dict.fromkeys(sites, "too small"),
        warnings=[f"Odd at: {', '.join(sites)}"] * 5,
    )
    text = results_of(result, title="T" * 300).summary()
    assert max(map(len, text.splitlines())) <= 100
    assert "x" * 70 in text
    assert "site_4 and 74 more" in text
    assert "site_78" not in text
    assert "More warnings are in the report (2)" in text


def test_a_long_warning_is_given_whole():
    warning = "The trials differ in one way: first, second, third, 4, 5, 6, 7, and so on. " * 6
    text = results_of(meta_analysis(warnings=[warning + "Do this."])).summary()
    assert f"Warning: {warning}Do this." in " ".join(text.split())


@pytest.mark.parametrize("method", ["two-stage", "one-stage"])
@pytest.mark.parametrize("options", [{}, {"adjust": ["age"]}])
def test_with_no_moderator_the_effect_is_shown_once(method, options):
    plan = simulated.plan(only={"method": method, **options})
    results = trialweave.run(plan, local=simulated.trials([200] * 3))
    overall, treatment = map(results.analyses["only"].estimates.get, ["overall", "treatment"])
    assert (treatment.estimate, treatment.se) == pytest.approx((overall.estimate, overall.se))
    assert results.summary().count("Overall effect") == 1
    assert "Effect of treatment" not in results.summary()
    assert len(parts_of(results, "forest plot")) == 1
    assert not [row for row in rows_of(results, "Estimates") if "treatment" in row]


def test_no_key_of_the_results_is_shown_where_the_plan_has_words():
    plan = simulated.plan(only={"method": "subgroups", "moderators": "sex"})
    sex = plan["covariates"]["sex"] | {"label": "gender", "labels": {"F": "women", "M": "men"}}
    plan["covariates"] = {"sex": sex}
    rows = simulated.trial(300, 0)
    rows.loc[rows.arm == 1, "sex"] = "F"
    text = trialweave.run(plan, local={"a": rows}, policy="open").summary()
    assert "Gender: women" in text
    assert "for an estimate at: gender = men" in text
    assert "sex[" not in text


def test_a_failure_gives_its_reason_and_who_was_left_out():
    failed = Failed(method="transport", error="Too little overlap.", sites_left_out={"a": "why"})
    assert results_of(failed).summary().splitlines()[2:] == [
        "only: transport, failed",
        "  Too little overlap.",
        "  Left out (why): a.",
    ]


def test_labels_cannot_move_the_cursor():
    label = "a\x1b[2Jb"
    result = meta_analysis(keys=[label], sites_pooled=[label], warnings=[label])
    text = results_of(result, name=label, title=label).summary()
    assert "\x1b" not in text
    assert text.lower().count(r"a\x1b[2jb") == 5
