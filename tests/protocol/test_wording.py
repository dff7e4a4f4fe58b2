"""Labels and `better` are for readers. Nothing that a site sees or draws depends on them."""

import pytest

import simulated
import trialweave
from audit_plans import ANALYSES
from trialweave.report.words import Words
from trialweave_protocol.cohorts import CohortDefinition
from trialweave_protocol.errors import InputError
from trialweave_protocol.plan import Plan
from trialweave_protocol.sections import parse
from trialweave_protocol.variables import Outcome

EVENTS = {"column": "y", "event": 1, "no_event": 0}
SURVIVAL = EVENTS | {"type": "survival", "status": "died"}


def worded(plan):
    def outcome(section):
        return section | {"label": "a stroke", "better": "lower"}

    covariates = {name: each | {"label": name.upper()} for name, each in plan["covariates"].items()}
    covariates["sex"] |= {"labels": {"F": "women"}}
    return plan | {
        "treatment": plan["treatment"] | {"labels": {"treated": "aspirin", "0": "placebo"}},
        "outcome": outcome(plan["outcome"]),
        "covariates": covariates,
        "analyses": {
            name: each | ({"outcome": outcome(each["outcome"])} if "outcome" in each else {})
            for name, each in plan["analyses"].items()
        },
    }


@pytest.mark.parametrize("name", ["two-stage", "network", "cate-events", "transport", "fusion"])
def test_they_are_no_part_of_what_sites_are_asked(name):
    options = ANALYSES[name][1]
    own = options | {"outcome": EVENTS | {"type": "binary", "column": "z"}}
    plan = simulated.plan(binary=True, shared=options, own=own)
    plain, labelled = Plan(**plan).contract(), Plan(**worded(plan)).contract()
    assert labelled.terms == plain.terms
    assert (labelled.permits, labelled.checks) == (plain.permits, plain.checks)


def test_a_request_that_carries_them_is_the_same_request():
    plan = simulated.plan(binary=True)
    keys = "treatment", "outcome", "covariates"
    plain, labelled = (CohortDefinition(**{k: p[k] for k in keys}) for p in (plan, worded(plan)))
    assert (labelled.digest(), labelled.definition) == (plain.digest(), plain.definition)


def test_they_change_no_digit():
    sites = simulated.trials([150] * 3, binary=True)
    plan = simulated.plan(binary=True, only={"method": "two-stage", "moderators": ["sex"]})
    plain, labelled = (trialweave.run(each, local=sites).to_dict() for each in (plan, worded(plan)))
    assert set(plain["policies"].values()) == {"standard"}
    assert (labelled["analyses"], labelled["checks"]) == (plain["analyses"], plain["checks"])


def test_the_report_gets_them():
    plan = Plan(**worded(simulated.plan(binary=True, only={"method": "two-stage"})))
    words = Words.of(plan, "only", "log-odds-ratio")
    assert (words.outcome, words.treated, words.control) == ("a stroke", "aspirin", "placebo")
    assert (words.group("sex", "F"), words.group("sex", "M")) == ("SEX: women", "SEX: M")
    assert (words.better_arm(-0.2), words.better_arm(0.2)) == ("aspirin", "placebo")


@pytest.mark.parametrize(
    ("measure", "gain"),
    [("log-hazard-ratio", -1), ("restricted-mean-difference", 1), ("survival-difference", 1)],
)
def test_fewer_deaths_is_more_time_alive(measure, gain):
    assert Outcome(**SURVIVAL, better="lower").gain(measure) == gain
    assert Outcome(**SURVIVAL, better="higher").gain(measure) == -gain
    assert Outcome(**SURVIVAL).gain(measure) == 0


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ({"treatd": "aspirin"}, "no arm 'treatd'; did you mean 'treated'"),
        ({"treated": "aspirin", "1": "heparin"}, "has two"),
        ({"treated": "aspirin", "control": "aspirin"}, "read the same"),
        ({"treated": " "}, "blank"),
    ],
)
def test_a_slip_in_labels_is_named(labels, message):
    plan = simulated.plan(only={"method": "two-stage"})
    plan["treatment"]["labels"] = labels
    with pytest.raises(InputError, match=message):
        parse(Plan, plan, "plan.toml")
