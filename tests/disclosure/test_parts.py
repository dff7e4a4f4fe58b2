"""A fixed sum keeps about one person's part of noise where its scales are at their worst."""

from dataclasses import replace

import numpy as np
import pytest

from audit.decoding import exact_sum, with_outcome_changed
from audit.recording import asked_again, on_other_rows, recorded_run
from audit.sites import EVERY_ANALYSIS, plan, sites
from consortium import Consortium
from trialweave_numerics.derivations import derive
from trialweave_protocol.envelopes import read
from trialweave_protocol.operations.products import RegressionScores
from trialweave_protocol.operations.regress import Regressions
from trialweave_protocol.record import Record
from trialweave_site.release.admission import Admitted
from trialweave_site.release.answers import part_of_sum


def first(asked, operation):
    return next(e for e in asked if (e.site, e.request.operation) == ("s0", operation))


@pytest.mark.parametrize(
    ("outcome", "options", "operation"),
    [
        ("binary", {"method": "two-stage"}, "regression-scores"),
        ("binary", {"method": "one-stage"}, "regression-scores"),
        ("survival", {"method": "two-stage", "horizon": 300}, "regression-scores"),
        ("binary", {"method": "cate"}, "sum-moderation"),
    ],
)
def test_the_first_event_of_all_moves_no_figure_by_many_parts(outcome, options, operation):
    frames = {name: rows.assign(y=0, days=365) for name, rows in sites([100] * 3).items()}
    asked = first(recorded_run(plan(outcome, {"only": options}), frames)[1], operation)
    cohort = asked.cohort
    event = np.arange(len(cohort)) == 0
    values = np.where(event, 1 if outcome == "binary" else 100, cohort.outcome)
    moved = exact_sum(asked, replace(cohort, event=event, outcome=values, memory={}))
    assert np.max(np.abs(moved - exact_sum(asked, cohort)) / asked.request.parts()) < 2.5


@pytest.mark.parametrize("events", [1, 10])
def test_a_rare_count_moves_no_total_of_the_residuals_sizes_by_many_parts(events):
    frames = sites([400] * 2)
    frames["s0"]["score"] = 1.0 * (np.arange(400) < events)
    frames["s1"]["score"] = np.random.default_rng(0).poisson(0.03, 400) * 1.0
    asked = recorded_run(plan("continuous", {"only": {"method": "cate"}}), frames)[1]
    asked = first(asked, "sum-moderation")
    cohort, request = asked.cohort, asked.request
    sized = slice(request.about_outcome() - request.sized, request.about_outcome())
    assert request.sized > 2
    for person in np.flatnonzero(cohort.outcome == 0)[:5]:
        changed = cohort.with_outcomes(outcome=cohort.outcome + (np.arange(400) == person))
        assert np.abs(exact_sum(asked, changed) - exact_sum(asked, cohort))[sized].max() < 2.5


def test_a_trial_in_far_larger_units_than_the_request_supposes_still_sends_noise():
    frames = sites([8, 60])
    _, asked = recorded_run(plan("continuous", {"only": {"method": "cate"}}), frames)
    asked, rows = first(asked, "sum-average"), frames["s0"].eval("score = score * 1e4")
    shares = [asked_again(asked, on_other_rows(asked.study, rows, secret)) for secret in range(12)]
    _, effect, variance = np.std(shares, axis=0) / np.abs(np.mean(shares, axis=0))
    assert min(effect, variance) > 0.05  # one of the 8 people has 0.12


def test_a_member_that_lies_about_a_spread_gets_no_exact_scores(tmp_path):
    """Beside one tiny trial, its word is all there is. Many made-up trials would do as well."""
    made = sites([100, 8])
    frames = {"liar": made["s0"], "honest": made["s1"]}
    members = Consortium(tmp_path, frames)
    options = {"method": "one-stage", "moderators": "age"}
    study = members.approve(plan("binary", {"only": options}))["honest"]
    roster = members.enrol("only").roster
    opening = members.post("liar", members.envelope("liar")).statements
    told = next(each for each in opening if each.operation == "regress")
    answer = read(Regressions, told.answer)
    numbers = answer.numbers.model_copy(update={"sds": (1e-6,)})
    lie = answer.model_copy(update={"numbers": numbers}).to_bytes().decode()
    record = Record(roster, "only", [told.model_copy(update={"answer": lie})])
    permit = record.permit(RegressionScores)
    admitted = Admitted(derive(record, permit), permit, roster)
    shares = [part_of_sum(admitted, on_other_rows(study, frames["honest"], s)) for s in range(12)]
    sizes = np.abs(np.mean(shares, axis=0))
    blown_up = sizes > 1000
    assert blown_up.any()
    assert (np.std(shares, axis=0) / sizes)[blown_up].min() > 0.05


def test_a_lone_death_near_the_horizon_does_not_shrink_the_noise_that_hides_its_day():
    frames = sites([60, 60], target=100)
    alone = np.arange(60) == frames["s0"].arm.idxmax()
    frames["s0"] = rows = frames["s0"].assign(y=alone * 1, days=np.where(alone, 199, 365))
    options = {"method": "transport", "target": "target", "horizon": 200}
    options |= {"measure": "restricted-mean-difference"}
    asked = first(recorded_run(plan("survival", {"only": options}), frames)[1], "weigh-alone")
    answers = [asked_again(asked, on_other_rows(asked.study, rows, s)) for s in range(12)]
    days_lost = [30 * (200 - each.means.values[1]) for each in answers]
    assert np.std(days_lost) > 50


@pytest.mark.parametrize(
    ("options", "operation"),
    [
        ({"method": "one-stage", "missing_outcomes": "weight"}, "regression-scores"),
        ({"method": "cate", "diagnostics": False}, "sum-moderation"),
    ],
)
def test_an_arm_that_lost_most_outcomes_does_not_weigh_the_rest_far_above_the_noise(
    options, operation
):
    frames = sites([120, 120])
    own = frames["s0"]
    frames["s0"] = own.assign(y=own.y.mask((own.arm == 0) & (own.groupby("arm").cumcount() > 9)))
    asked = first(recorded_run(plan("binary", {"only": options}), frames)[1], operation)
    everyone, whole = asked.cohort.randomised(), exact_sum(asked, asked.cohort)
    moves = []
    for person in np.flatnonzero(everyone.observed & ~everyone.treated):
        changed = with_outcome_changed(everyone, person)
        moved = exact_sum(asked, changed if asked.request.of_everyone else changed.split()) - whole
        moves.append(np.max(np.abs(moved) / asked.request.parts()))
    assert np.median(moves) < 1.5


def few_of_the_old_stay(rows):
    return rows.assign(y=rows.y.mask((rows.age > 64) & (rows.index % 8 > 0)))


def few_are_followed_long(rows):
    leaves = rows.groupby("arm").cumcount() > 9
    days = np.where(leaves, 20 + rows.index, np.where(rows.y & (rows.age > 66), 280, 365))
    return rows.assign(days=days, y=1 * (days == 280))


@pytest.mark.parametrize(
    ("lose", "options", "operation"),
    [
        (few_of_the_old_stay, {"method": "cate", "diagnostics": False}, "sum-moderation"),
        (few_of_the_old_stay, {"method": "transport", "target": "target"}, "weigh"),
        (
            few_are_followed_long,
            {"method": "one-stage", "horizon": 300, "measure": "survival-difference"},
            "regression-scores",
        ),
    ],
)
def test_a_person_who_stands_for_many_draws_noise_to_match(lose, options, operation):
    frames, timed = sites([120, 120]), "horizon" in options
    frames["s0"] = rows = lose(frames["s0"])
    _, asked = recorded_run(plan("survival" if timed else "binary", {"only": options}), frames)
    asked = first(asked, operation)
    noise = np.std([asked_again(asked, on_other_rows(asked.study, rows, s)) for s in range(16)], 0)
    people = asked.study.trials[""][asked.request.rows.digest()].cohort.randomised()
    heavy = people.outcome > 200 if timed else rows.age.to_numpy()[people.people] > 64
    now, moves = exact_sum(asked, people.split()), []
    for person in np.flatnonzero(heavy & people.observed)[:7]:
        values, event = people.outcome.copy(), people.event.copy()
        event[person] ^= True
        values[person] = 300 - 20 * event[person] if timed else event[person]
        changed = replace(people, outcome=values, event=event, memory={})
        moves.append(np.abs(exact_sum(asked, changed.split()) - now))
    assert np.max(moves / asked.request.parts()) > 6
    assert np.max(moves / noise) < 3


def one_far_out(rows):
    return rows.assign(bmi=rows.bmi.mask(rows.index == 0, 270))


def seven_controls(rows):
    return rows.assign(arm=1 * (rows.index % 18 > 0))


def four_left_in_a_stratum(rows):
    return rows.assign(y=rows.y.mask(rows.early_half & (rows.index > 3)))


def one_brief_time_at_risk(rows):
    return rows.assign(days=rows.days.mask(rows.index == 0, 90))


_AVERAGE = {"method": "cate", "aggregation": "meta-analysis", "diagnostics": False}
_MODERATED = {"method": "one-stage", "moderators": "bmi"}


@pytest.mark.parametrize(
    ("alter", "outcome", "options", "operation"),
    [
        (one_far_out, "binary", _MODERATED, "regression-scores"),
        (seven_controls, "binary", _AVERAGE, "sum-average"),
        (one_brief_time_at_risk, "count", _AVERAGE, "sum-average"),
        (
            four_left_in_a_stratum,
            "binary",
            {"method": "one-stage", "missing_outcomes": "weight"},
            "regression-scores",
        ),
    ],
)
def test_whoever_moves_a_sum_far_draws_noise_to_match(alter, outcome, options, operation):
    frames = {
        name: rows.assign(early_half=rows.index < 60, days=365, episodes=rows.y * (rows.age > 66))
        for name, rows in sites([120, 120] + [30] * (alter is seven_controls)).items()
    }
    frames["s0"] = rows = alter(frames["s0"])
    whole = plan(outcome, {"only": options})
    whole["treatment"]["strata"] = "early_half"
    asked = first(recorded_run(whole, frames)[1], operation)
    noise = np.std([asked_again(asked, on_other_rows(asked.study, rows, s)) for s in range(24)], 0)
    people = asked.study.trials[""][asked.request.rows.digest()].cohort.randomised()
    changed = with_outcome_changed(people, np.argmax(people.people == 0))
    moves = np.abs(exact_sum(asked, changed.split()) - exact_sum(asked, people.split()))
    assert np.max(moves / asked.request.parts()) > 5
    assert np.max(moves / noise) < 3


def test_a_heavy_persons_shift_is_shared_by_analyses_that_read_other_covariates():
    """Or their mean would have little of it."""
    frames = sites([200, 20])
    rows = frames["s0"]
    place = rows[rows.age > 64].groupby("arm").cumcount().reindex(rows.index)
    rows = rows.assign(y=rows.y.mask(place > 4 * rows.arm))
    weighted = {"method": "one-stage", "missing_outcomes": "weight"}
    analyses = {"a": weighted | {"adjust": "age"}, "b": weighted | {"adjust": ["age", "sex"]}}
    _, asked = recorded_run(plan("binary", analyses), frames | {"s0": rows})
    asked = [each for each in asked if (each.site, each.request.operation) == ("s0", "regress")]
    totals = []
    for secret in range(10):
        study = on_other_rows(asked[0].study, rows, secret)
        cohorts = [replace(each, study=study).cohort for each in asked]
        totals.append([each.shift[each.arm == 0].sum() for each in cohorts])
    assert np.corrcoef(np.transpose(totals))[0, 1] > 0.6


def test_a_weighted_count_has_the_noise_of_a_heavy_respondent():
    frames = sites([60, 60], target=100)
    target = frames["target"]
    frames["target"] = rows = target.assign(w=target.w.mask(target.index == 0, 25))
    options = {"method": "transport", "target": {"sites": "target", "weights": "w"}}
    _, asked = recorded_run(plan("binary", {"only": options}), frames)
    asked = next(e for e in asked if (e.site, e.request.operation) == ("target", "summarise"))
    counts = [asked_again(asked, on_other_rows(asked.study, rows, s)).levels for s in range(16)]
    assert 25 / rows.w.mean() / np.std(counts, axis=0).min() < 4


def test_a_trial_stays_in_a_total_whatever_a_few_peoples_outcomes():
    """Three men are separated if none has the event."""
    frames = sites([120] * 4)
    rows = frames["s0"].assign(sex=np.where(frames["s0"].index < 3, "M", "F"))
    frames["s0"] = rows.assign(y=rows.y * (rows.index > 2))
    options = {"method": "two-stage", "adjust": "sex"}
    asked = first(recorded_run(plan("binary", {"only": options}), frames)[1], "regression-scores")
    cohort = asked.cohort
    changed = with_outcome_changed(cohort, np.argmax(cohort.people == 0))
    moves = np.abs(exact_sum(asked, changed) - exact_sum(asked, cohort))
    assert not asked.request.points[0].form.few
    assert np.max(moves / asked.request.parts()) < 5


@pytest.mark.parametrize(("outcome", "column"), [("continuous", "sex"), ("binary", "y")])
def test_the_first_person_with_a_level_or_event_moves_the_gauge_by_one_part(outcome, column):
    """In a trial's own deviations, that person would count for all of its people."""
    none, one = ("F", "M") if column == "sex" else (0, 1)
    frames = {name: rows.assign(**{column: none}) for name, rows in sites([8] * 8).items()}
    options = {"method": "two-stage", "adjust": ["sex"]}
    options |= {"measure": "risk-difference"} if outcome == "binary" else {}
    asked = first(recorded_run(plan(outcome, {"only": options}), frames)[1], "gauge")
    assert asked.request.slopes
    changed = frames["s0"].assign(**{column: [one, *[none] * 7]})
    (other,) = on_other_rows(asked.study, changed, 0).trials[""].values()
    moved = exact_sum(asked, other.cohort) - exact_sum(asked, asked.cohort)
    regression = asked.request.parts() > 1
    assert 0 < np.max(np.abs(moved / asked.request.parts())[regression]) < 1.5


def mostly_zeros(rows, random):
    return rows.assign(score=(random.random(len(rows)) < 0.06) * random.gamma(2, 50, len(rows)))


def rare_events(rows, random):
    return rows.assign(y=1 * (random.random(len(rows)) < 0.04))


def rare_in_one_trial(rows, random):
    return rows.assign(episodes=random.poisson(0.05 if len(rows) == 150 else 1, len(rows)), days=1)


def effects_differ(rows, _):
    return rows.assign(score=rows.score + rows.arm * (len(rows) - 153) / 6)


@pytest.mark.parametrize(
    ("alter", "outcome", "pooling"),
    [
        (mostly_zeros, "continuous", "reml"),
        (rare_events, "binary", "reml"),
        (rare_in_one_trial, "count", "reml"),
        (effects_differ, "continuous", "common"),
    ],
)
def test_an_ordinary_person_moves_a_networks_total_by_a_few_parts_at_most(alter, outcome, pooling):
    random, frames = np.random.default_rng(0), sites([150, 153, 156])
    frames = {name: alter(rows.assign(arm=rows.index % 3), random) for name, rows in frames.items()}
    options = {"method": "network", "moderators": ["age", "sex"], "pooling": pooling}
    whole = plan(outcome, {"only": options})
    whole["treatment"] = {"column": "arm", "arms": {"a": 0, "b": 1, "c": 2}}
    asked = first(recorded_run(whole, frames)[1], "arm-scores")
    request, cohort, moves = asked.request, asked.cohort, []
    assert request.points
    step = 2 * request.overall.unit if outcome == "continuous" else 1
    now, age = exact_sum(asked, cohort), cohort.covariates[:, 0]
    for person in np.flatnonzero(np.abs(age - age.mean()) < 1.5 * age.std())[:40]:
        values = cohort.outcome.copy()
        values[person] += step if values[person] <= values.mean() else -step
        events = cohort.event if outcome == "continuous" else values > 0
        changed = replace(cohort, outcome=values, event=events, memory={})
        moves.append(np.abs(exact_sum(asked, changed) - now))
    assert 0.3 < np.max(moves / request.parts()) < 3


def test_a_trial_proposes_no_level_that_only_other_trials_have_enough_of():
    frames = sites([100, 100], target=150)
    frames["s0"]["sex"] = ["M"] * 2 + ["F"] * 98
    frames["s0"].loc[:1, ["arm", "y"]] = 1
    whole = plan("binary", {"only": EVERY_ANALYSIS["fusion"]})
    asked = first(recorded_run(whole, frames)[1], "propose-modifiers")
    sex = list(asked.request.rows.covariates).index("sex")
    for seed in range(6):
        proposed = asked_again(asked, on_other_rows(asked.study, frames["s0"], seed)).effect
        assert all(term[0].covariate != sex for term in proposed.basis.terms if len(term) == 1)
