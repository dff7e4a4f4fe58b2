"""Who gains, in the trial's own words, and only as far as the evidence goes."""

import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import simulated
import trialweave
from report.examples import LABELS, meta_analysis, page_of, parts_of, results_of
from trialweave.analyses.results import Estimate
from trialweave.report.contents import Contents
from trialweave.report.figures.curves import Curve
from trialweave.report.methods import account_of
from trialweave.report.trends import Trend
from trialweave.report.words import Words
from trialweave_protocol.plan import Plan

ANALYSES = {
    "regression": {"method": "two-stage", "moderators": ["age", "sex"]},
    "learner": {"method": "cate"},
    "carried": {"method": "transport", "target": "old"},
    "fused": {"method": "fusion", "observational": "old"},
    "network": {"method": "network", "moderators": "age"},
}
MACHINERY = (
    r"\b(mask\w*|steer\w*|gate|standing|surface|made-up|permit\w*|(?<!standard )deviations?)\b"
)


def worded(
    results, better="lower", outcome="pain", arms=("aspirin", "placebo"), age="age at entry"
):
    plan = simulated.plan(**{name: ANALYSES[name] for name in results.analyses})
    plan["treatment"]["labels"] = dict(zip(["treated", "control"], arms, strict=True))
    plan["outcome"] |= {"label": outcome, "better": better}
    plan["covariates"] = plan["covariates"] | {"age": plan["covariates"]["age"] | {"label": age}}
    return replace(results, plan=Plan(**plan))


@pytest.fixture(scope="module")
def crossing():
    """Treatment lowers the outcome above the age of 60, and raises it below."""
    sites = simulated.trials([500] * 4, effect=0, slope=-0.6)
    sites["old"] = simulated.trial(1500, 9, effect=0, slope=-0.6, mean_age=68)
    return trialweave.run(simulated.plan(**ANALYSES), local=sites)


def findings(results, name):
    return account_of(name, results).findings()


@pytest.mark.parametrize("name", ["regression", "learner", "fused"])
@pytest.mark.parametrize(
    ("better", "old", "young"), [("lower", "aspirin", "placebo"), ("higher", "placebo", "aspirin")]
)
def test_they_lead_with_who_gains_and_who_does_not(crossing, name, better, old, young):
    lead, ends, *_ = findings(worded(crossing, better), name)
    assert lead.startswith(f"The higher the age at entry, the more the results favour {old} (")
    told = re.findall(r"entry is (\d+), people did better with (\w+): mean difference (\S+)", ends)
    assert [arm for _, arm, _ in told] == ["aspirin", "placebo"]
    for age, arm, effect in told:
        assert arm == (old if int(age) > 60 else young)
        assert float(effect) == pytest.approx(-0.06 * (int(age) - 60), abs=0.25)


@pytest.mark.parametrize("name", ["regression", "learner", "fused"])
def test_without_better_they_give_the_direction_and_no_verdict(crossing, name):
    lead, *rest = findings(worded(crossing, None), name)
    assert "higher the age at entry, the lower pain with aspirin, relative to placebo" in lead
    assert "pain was lower with aspirin than with placebo" in rest[0]
    assert not re.search("better|favour|gain", " ".join(rest))


def test_a_target_and_a_network_are_told_in_the_same_words(crossing):
    results = worded(crossing)
    assert findings(results, "carried")[0].startswith("Carried over to old, people did better with")
    assert "pain was lower with aspirin" in findings(results, "carried")[0]
    lead, slope, *_ = findings(results, "network")
    assert lead == "No arm is clearly different from placebo in pain."
    assert re.fullmatch("Per 10 units of age at entry, .* a shift in favour of aspirin.", slope)


def test_a_constant_effect_names_nobody():
    plan = simulated.plan(**{name: ANALYSES[name] for name in ("regression", "learner")})
    results = worded(trialweave.run(plan, local=simulated.trials([300] * 3, slope=0)))
    for name in results.analyses:
        lead, *rest = findings(results, name)
        assert "people did better with placebo: pain was higher with aspirin" in lead
        assert "Where" not in " ".join(rest)
        assert "no evidence that the effect varies" in " ".join(rest)


def test_each_has_a_figure_beside_it_whose_sides_are_named(crossing):
    results = worded(crossing)
    figures = Contents(results).key_figures
    assert figures.keys() == ANALYSES.keys()
    assert figures["learner"].part.content.sides == ("Favours aspirin", "Favours placebo")
    flipped = parts_of(worded(crossing, "higher"), "Overall effect: forest")[0]
    assert flipped.content.sides == ("Favours placebo", "Favours aspirin")


def test_a_reader_meets_no_word_of_the_machinery(crossing, run):
    for results in crossing, run:
        contents = Contents(results)
        # The tables of what left the sites are for stewards, who have the manual's terms.
        parts = [each.part for each in contents.exhibits if each not in contents.released]
        texts = [f"{part.title} {part.caption} {part.caution}" for part in parts]
        texts += [results.summary(), *(w for r in results.analyses.values() for w in r.warnings)]
        for account in contents.accounts.values():
            texts += account.methods() + account.assumptions()
        assert re.findall(MACHINERY, " ".join(texts)) == []


def test_labels_stay_text(crossing):
    script, formula, markup, *_ = LABELS
    only = replace(crossing, analyses={"regression": crossing.analyses["regression"]})
    results = worded(only, outcome=script, arms=(formula, "a\x1b[2Jb"), age=markup)
    page = page_of(results)
    assert not page.all("b")
    assert markup in page.all(".headline")[0].text
    assert markup.capitalize() in page.all("svg")[0].text
    assert "\x1b" not in results.summary() + page.text


def test_a_curve_that_turns_is_not_said_to_rise():
    words = Words.of(Plan(**simulated.plan(only={"method": "cate"})), "only", "mean-difference")
    at = np.linspace(30, 90, 13)
    effect = np.square((at - 55) / 30)
    trend = Trend.along(words, "age", Curve(at.tolist(), effect, effect - 1, effect + 1))
    assert (trend.slope, list(trend.extremes()), trend.apart) == (0, ["80", "55"], False)


def test_a_network_of_published_trials_says_which_arms_are_better():
    means = {"placebo": 10, "good": 7, "idle": 10.1, "bad": 13}
    rows = [(s, arm, mean + s / 10, 2, 100) for s in range(4) for arm, mean in means.items()]
    table = pd.DataFrame(rows, columns=["study", "arm", "mean", "sd", "n"])
    plan = {"analyses": {"a": {"method": "network", "table": table, "better": "lower"}}}
    assert findings(trialweave.run(plan), "a")[0] == (
        "Compared with placebo, people did better with good, and worse with bad. There is no clear "
        "difference with idle."
    )


@pytest.mark.parametrize(("better", "arm"), [("lower", "control"), ("higher", "treatment")])
def test_better_is_of_the_event_and_a_good_event_is_pointed_out(better, arm):
    outcome = {"column": "t", "type": "survival", "status": "y", "event": 1, "no_event": 0}
    options = {"outcome": outcome | {"better": better}}
    told = results_of(meta_analysis(measure="log-hazard-ratio"), options=options).summary()
    assert f"people did better with {arm}" in told
    assert ("a good one" in " ".join(told.split())) == (better == "higher")


@pytest.mark.parametrize(
    ("better", "slope", "way", "arm"),
    [
        ("lower", 0.5, "smaller", "aspirin"),
        ("lower", -0.5, "larger", "aspirin"),
        ("higher", 0.5, "smaller", "placebo"),
    ],
)
def test_an_arm_that_is_better_throughout_has_a_larger_or_smaller_benefit(better, slope, way, arm):
    analyses = {name: ANALYSES[name] for name in ("regression", "learner", "network")}
    analyses["levels"] = {"method": "subgroups", "moderators": "age", "cuts": {"age": 60}}
    plan = simulated.plan(**analyses)
    plan["treatment"]["labels"] = {"treated": "aspirin", "control": "placebo"}
    plan["outcome"]["better"] = better
    results = trialweave.run(plan, local=simulated.trials([500] * 4, effect=-3, slope=slope))
    for name in "regression", "learner":
        lead = findings(results, name)[0]
        assert lead.startswith(f"The higher the age, the {way} the benefit of {arm} (")
    most, least = ("<60", "≥60")[:: 1 if way == "smaller" else -1]
    assert findings(results, "levels")[0].startswith(
        f"The benefit of {arm} is largest where age is {most}, and smallest where it is {least}"
    )
    change = "fall" if way == "smaller" else "rise"
    assert findings(results, "network")[1].endswith(f"a {change} in the benefit of {arm}.")
    assert "favour" not in results.summary()


@pytest.mark.parametrize("method", ["two-stage", "one-stage", "subgroups", "cate"])
def test_a_trial_with_one_of_the_arms_compared_is_said_once_to_have_that(method):
    sites = simulated.trials([200] * 3) | {
        "other": simulated.trial(240, 7).replace({"arm": {0: 2}})
    }
    plan = simulated.plan(only={"method": method, "compare": ["new", "placebo"]})
    plan["treatment"] = {"column": "arm", "arms": {"placebo": 0, "new": 1, "old": 2}}
    told = " ".join(trialweave.run(plan, local=sites).summary().split())
    assert len(re.findall(r"\bother\b", told)) == told.count("only one of the two arms") == 1
    assert not re.search("too small|one arm", told)


def test_a_rule_shows_only_what_is_possible():
    plan = simulated.plan(binary=True, only={"method": "rule"})
    plan["outcome"]["better"] = "higher"
    results = trialweave.run(plan, local=simulated.trials([1500] * 2, binary=True, slope=1.5))
    result = results.analyses["only"]
    vague, high = Estimate.of(1.4, 2**2), Estimate.of(0.8, 0.2**2)
    leaves = [leaf.model_copy(update={"effect": high}) for leaf in result.leaves]
    leaves[0] = leaves[0].model_copy(update={"effect": vague})
    gains = {**result.estimates, "gain_over_treating_none": Estimate.of(0.2, 0.45**2)}
    noisy = {"only": result.model_copy(update={"leaves": leaves, "estimates": gains})}
    results = replace(results, analyses=noisy)
    nodes = parts_of(results, "Whom to treat")[0].content.nodes
    first, *others = (node.detail for node in nodes if node.treat is not None)
    assert first.endswith("of people; too few for an estimate")
    assert {each.partition("; ")[2] for each in others} == {
        "risk difference 80 percentage points (95% CI 41 to 100)"
    }
    assert "(95% CI -68 to 100) over treating no one" in " ".join(findings(results, "only"))
