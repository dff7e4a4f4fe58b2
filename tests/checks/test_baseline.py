"""The baseline table and the flow have everyone who was analysed, or say who is not there."""

import numpy as np
import pandas as pd
import pytest

import trialweave
from simulated import COVARIATES, plan, trials
from trialweave.checking import examine_locally
from trialweave.checks.results import SMALL_TRIALS
from trialweave.report.baseline import randomised
from trialweave.report.contents import Contents

ADJUSTED = {"method": "two-stage", "adjust": ["age", "sex"]}


def checks(sites, options=ADJUSTED, **variables):
    return examine_locally(plan(a=options, **variables), sites, "standard")["a"]


def part(results, title):
    return next(each.part for each in Contents(results).exhibits if each.part.title == title)


def test_a_level_that_few_have_in_each_trial_has_its_share_of_them_all():
    for share in 0, 0.19:
        sites = trials([22] * 12)
        for frame in sites.values():
            frame["sex"] = np.where(frame.index < round(22 * share), "M", "F")
        truth = (pd.concat(sites).sex == "M").mean()
        # The noise on 24 counts, over 264 people, is 1.9 points.
        assert randomised(checks(sites)).summary("sex", "M").mean == pytest.approx(truth, abs=0.045)


@pytest.mark.parametrize("blanks", [0, 40])
def test_noise_invents_no_missing_values(blanks):
    sites = {n: d.assign(age=d.age.mask(d.index < blanks)) for n, d in trials([200] * 8).items()}
    everyone = randomised(checks(sites, {"method": "cate"}))
    assert everyone.summary("age", None).missing == pytest.approx(blanks / 200, rel=0.05)
    assert everyone.summary("sex", "M").missing == 0


def test_small_trials_are_described_together():
    small = trials([4, 6, 5, 3] * 4, seed=1, mean_age=68)
    own = checks(small | {"large": trials([300])["s00"]})
    together, people = randomised(own, trial=SMALL_TRIALS), pd.concat(small)
    assert not own.unchecked
    assert together.summary("age", None).mean == pytest.approx(people.age.mean(), abs=1.5)
    assert together.summary("age", None).sd == pytest.approx(people.age.std(), abs=2)
    assert together.summary("sex", "M").mean == pytest.approx((people.sex == "M").mean(), abs=0.08)


def test_with_no_larger_trial_the_plans_range_gives_a_number_its_scale():
    sites = trials([4] * 20)
    ranged = COVARIATES | {"age": COVARIATES["age"] | {"range": [18, 100]}}
    summary = randomised(checks(sites, covariates=ranged)).summary("age", None)
    assert summary.mean == pytest.approx(pd.concat(sites).age.mean(), abs=2)


def test_a_wide_range_does_not_make_small_trials_seem_to_be_in_another_unit():
    ranged = COVARIATES | {"age": COVARIATES["age"] | {"range": [0, 1e6]}}
    assert not checks(trials([8] * 6), covariates=ranged).findings


def test_the_table_names_a_number_that_it_lacks():
    results = trialweave.run(plan(binary=True, a=ADJUSTED), local=trials([8] * 12, binary=True))
    assert "It lacks age." in part(results, "Baseline characteristics").caption


def test_the_table_names_a_small_trial_that_it_lacks():
    results = trialweave.run(plan(a=ADJUSTED), local=trials([200, 150, 5]))
    assert set(results.baseline().trial) == {"s00", "s01"}
    assert (
        "It leaves out s02, with about 5 people"
        in part(results, "Baseline characteristics").caption
    )


@pytest.mark.parametrize("policy", ["open", "standard"])
@pytest.mark.parametrize("cohort", [{}, {"age": {"min": 55}}])
def test_the_flow_adds_up_and_marks_what_is_blurred(policy, cohort):
    sites = trials([300, 200, 7, 6])
    for frame in sites.values():
        frame["y"] = frame.y.mask(frame.index % 10 == 3)
        frame["sex"] = frame.sex.mask((frame.index % 7 == 2) & (frame.arm == 1))
    options = ADJUSTED | {"cohort": cohort, "missing_covariates": "drop"}
    results = trialweave.run(plan(a=options), local=sites, policy=policy)
    flow, left_out = results.checks["a"].flow, results.analyses["a"].sites_left_out
    people = pd.concat(frame for name, frame in sites.items() if name not in left_out)
    people = people[people.age >= 55] if cohort else people
    slack = 4 * flow.noise * 2**0.5
    assert sum(flow.analysed) == results.analyses["a"].n
    assert flow.randomised == pytest.approx(np.bincount(people.arm), abs=slack)
    assert flow.analysed == pytest.approx(np.bincount(people.dropna().arm), abs=slack)
    if not cohort:
        assert list(flow.with_outcome) == list(np.bincount(people.arm[people.y.notna()]))
    chart = part(results, "Participant flow").content
    assert all(("≈" in box.details[0]) == (policy != "open") for box in chart.arms)
    *rows, total = part(results, "Participants by trial and arm").content.rows
    assert sum(row[1].numbers[""] for row in rows) == total[1].numbers[""] == sum(flow.analysed)


def test_a_steward_can_look_up_what_left_their_site():
    results = trialweave.run(plan(a=ADJUSTED), local=trials([200, 150, 5]))
    table = part(results, "Released by each site").content
    rows = {row[0]: dict(zip(table.headings, row, strict=True)) for row in table.rows}
    assert "characterise (" in rows["s00"]["Sent in the clear"]
    assert "characterise" not in rows["s02"]["Sent in the clear"]
    assert "characterise-small (" in rows["s02"]["Sent masked"]
