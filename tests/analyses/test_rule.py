"""Treatment rules: the tree, its honest gains, and what the people held out are kept from."""

import numpy as np
import pandas as pd
import pytest

import trialweave
from direct_sites import analysed, federation_of
from trialweave.analyses.cate.ranges import within_range
from trialweave.analyses.results import Estimate
from trialweave.analyses.rule import verdict
from trialweave.analyses.rule.result import Group
from trialweave.running import read_plan
from trialweave_numerics.gains import Cells
from trialweave_numerics.trees.policy import best_rule
from trialweave_protocol.axes import Axis
from trialweave_protocol.bases import Basis
from trialweave_protocol.errors import InputError
from trialweave_site.release.study import Study

ALL, NONE = "gain_over_treating_all", "gain_over_treating_none"


def plan(outcome=None, **options):
    return {
        "treatment": {"column": "w", "treated": 1, "control": 0},
        "outcome": {"column": "y", "type": "continuous", "better": "lower"} | (outcome or {}),
        "covariates": {
            "age": {"type": "number", "unit": "years", "range": [0, 120]},
            "sex": {"type": "category", "levels": ["F", "M"]},
        },
        "analyses": {"a": {"method": "rule", **options}},
    }


def trial(seed, n, benefit):
    rng = np.random.default_rng(seed)
    rows = pd.DataFrame({"age": rng.integers(40, 81, n), "sex": rng.choice(["F", "M"], n)})
    rows["w"] = np.arange(n) % 2
    return rows.assign(y=rows.age / 20 - rows.w * benefit(rows) + rng.standard_normal(n))


def older(rows):
    return np.where(rows.age > 60, 1.0, -0.6)


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    sites = {name: trial(seed, 900, older) for seed, name in enumerate("ab")}
    folder = tmp_path_factory.mktemp("rule")
    trialweave.run(plan(threshold=0.2), local=sites).save(folder)
    return trialweave.Results.load(folder)


def test_a_subgroup_is_found_and_its_gains_are_net_of_the_threshold(found):
    result = found.analyses["a"]
    assert [(leaf.conditions, leaf.treat) for leaf in result.leaves] == [
        (["age > 60"], True),
        (["(age ≤ 60 or missing)"], False),
    ]
    for key, truth in {NONE: 0.8 * 20 / 41, ALL: 0.8 * 21 / 41}.items():
        assert abs(result.estimates[key].estimate - truth) < 3 * result.estimates[key].se < 0.35
    assert result.verdict == "rule"
    assert result.share_treated == pytest.approx(20 / 41, abs=0.04)
    assert found.rounds <= 6
    assert abs(result.calibration_slope.estimate - 1) < 3 * result.calibration_slope.se < 0.9
    assert result.qini_area.lower > 0
    assert result.qini[-1].share == pytest.approx(1)
    assert max(each.gain.estimate for each in result.qini) > result.qini[-1].gain.upper


def test_the_rule_is_told_in_words_drawn_and_applied(found):
    assert "give treatment where age is over 60 years" in " ".join(found.summary().split())
    texts = [each.get_text() for each in found.figure("figure-01-a-whom-to-treat").texts]
    assert {"Is age over 60 years?", "Give treatment", "Do not give treatment"} <= set(texts)
    given = found.predict(pd.DataFrame({"age": [45, 75, None], "sex": "F"}))
    assert given.treat.tolist() == [False, True, False]
    assert given.cate[0] > 0 > given.cate[1]
    assert found.predict(pd.DataFrame({"age": [500], "sex": "F"})).treat.isna().all()


def test_the_people_held_out_change_nothing_but_the_judgement(monkeypatch):
    """Their outcomes are turned round behind the gate, where their lots are known."""
    sites, read = {"a": trial(1, 900, older)}, Study._read

    def reversed_(study, label):
        read(study, label)
        for each in study.trials[label].values():
            each.cohort.outcome[each.cohort.lot >= 2 / 3] *= -1

    before = analysed(plan(), sites)["a"]
    monkeypatch.setattr(Study, "_read", reversed_)
    after = analysed(plan(), sites)["a"]
    assert after.model.to_bytes() == before.model.to_bytes()
    assert [each.box for each in after.leaves] == [each.box for each in before.leaves]
    assert after.estimates[NONE].estimate < 0 < before.estimates[NONE].lower


def test_nothing_is_counted_of_the_people_who_are_learnt_from():
    parsed = read_plan(plan({"type": "binary", "event": 1, "no_event": 0}))
    rows = trial(2, 90, older)
    federation = federation_of(parsed, {"a": rows.assign(y=1 * (rows.y > 3))}, "standard", "a")
    whole, part = federation.roster.standings["a"].cohorts.values()
    assert (whole.people, part.people) == ((45, 45), (30, 30))
    assert part.events == tuple(round(count * 2 / 3) for count in whole.events)


def test_with_a_constant_benefit_in_tiny_trials_everyone_is_treated():
    sites = {f"s{n}": trial(n, 12, lambda _: 1.0) for n in range(40)}
    result = analysed(plan(), sites)["a"]
    assert (result.verdict, result.share_treated) == ("all", 1)
    assert (result.estimates[ALL].estimate, result.estimates[ALL].se) == (0, 0)
    assert abs(result.estimates[NONE].estimate - 1) < 3 * result.estimates[NONE].se


def test_where_no_rule_is_found_that_is_all_that_is_claimed_and_a_figure_shows_it():
    results = trialweave.run(plan(), local={"a": trial(0, 300, lambda _: 1.0)})
    assert "No rule was found that does better than treating everyone" in results.summary()
    assert "gain_over" not in results.summary()
    assert results.figures()[0] == "figure-01-a-the-effect-in-different-people"


def test_a_censored_time_is_learnt_from_and_a_bad_event_turns_the_sign():
    rows, rng = trial(3, 1500, older), np.random.default_rng(3)
    time, ends = rng.exponential(np.exp(1.3 * rows.w * older(rows))), rng.uniform(0.5, 3, 1500)
    rows = rows.assign(y=np.minimum(time, ends), died=1 * (time < ends))
    outcome = {"type": "survival", "status": "died", "event": 1, "no_event": 0}
    result = analysed(plan(outcome, horizon=1, measure="survival-difference"), {"a": rows})["a"]
    assert trialweave.analyses.rule.treats(result, np.array([[75.0, 0], [45.0, 0]])).tolist() == [
        1,
        0,
    ]
    truth = (np.exp(-np.exp(-1.3)) - np.exp(-1)) * 20 / 41
    assert abs(result.estimates[NONE].estimate - truth) < 3 * result.estimates[NONE].se


AXIS = Axis(quantiles=tuple(np.linspace(0, 100, 51).tolist()))
PEOPLE = np.random.default_rng(0).uniform(0, 100, (2000, 3))


def treated_by(benefit, share=1.0):
    rule = best_rule(dict.fromkeys(range(3), AXIS), PEOPLE, np.ones(2000), benefit, share, 1e-4)
    inside = Basis(terms=tuple(box for box, _ in rule)).evaluate(PEOPLE)
    assert (inside.sum(axis=1) == 1).all()
    assert max(len(box) for box, _ in rule) <= 3
    return inside @ [treat for _, treat in rule] > 0


@pytest.mark.parametrize(
    "gains",
    [
        lambda a, b, c: (a > 50) ^ (b > 40),  # which no greedy tree would find
        lambda a, b, c: (a > 20) & (b <= 70) & (c > 34),
        lambda a, b, c: (a > 30) & (a <= 60),
        lambda a, b, c: a > -1,
    ],
)
def test_any_tree_of_three_levels_is_recovered(gains):
    wanted = gains(*PEOPLE.T)
    assert (treated_by(np.where(wanted, 1.0, -1.0)) == wanted).all()


@pytest.mark.parametrize("share", [0.1, 0.3, 0.8])
def test_no_more_than_the_share_is_treated_and_it_goes_to_those_who_gain_most(share):
    benefit = np.where(PEOPLE[:, 0] > 50, 1.0, 0.2) + PEOPLE[:, 1] / 1000
    treated = treated_by(benefit, share)
    assert treated.mean() <= share
    assert benefit[treated].sum() > 0.85 * np.sort(benefit)[-round(2000 * share) :].sum()


def test_a_gains_variance_is_that_of_its_peoples_own_scores():
    rng = np.random.default_rng(0)
    cell = rng.integers(0, 3, 500)
    scores, weights = rng.normal(cell, 1 + cell), np.array([1.0, 0, -1])
    variances = np.array([scores[cell == each].var() for each in range(3)])
    cells = Cells(np.bincount(cell) * 1.0, np.bincount(cell, scores - 5), 5, variances, 0, 0)
    own = weights[cell] * (scores - 0.3)
    assert cells.mean(weights, 0.3) == pytest.approx((own.mean(), own.var() / 500))
    own = (weights[cell] - weights[cell].mean()) * (scores - scores.mean())
    assert cells.covariance(weights) == pytest.approx((own.mean(), own.var() / 500))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (plan({"better": None}), 'add better = "lower" or "higher"'),
        (plan(cluster="ward"), "cannot honour cluster"),
        (plan(share=30), "share"),
        (plan({"type": "binary", "event": 1, "no_event": 0}, threshold=2), "write 0.02 for 2"),
    ],
)
def test_a_slip_in_the_plan_is_named(given, message):
    with pytest.raises(InputError, match=message):
        read_plan(given)


def test_too_few_people_are_told_what_to_do():
    results = trialweave.run(plan(), local={"a": trial(0, 100, older)})
    assert "A rule needs 150 people" in results.analyses["a"].error


def test_a_gain_that_lies_in_rare_extremes_is_not_cut_away():
    rows = trial(4, 24_000, lambda rows: 0.05 + 20.0 * (rows.index % 200 == 1))
    gain = analysed(plan(), {"a": rows})["a"].estimates[NONE]
    # Cut at 3 to 7 standard deviations, it would be from 0.10 to 0.17.
    assert gain.lower < 0.25 < gain.upper
    assert gain.se < 0.07  # with no noise and no cut it is 0.04


def test_a_group_with_too_few_people_for_an_effect_is_kept_in_range_without_one():
    assert within_range(Group(share=0.1, predicted=0), 1, "effect").effect is None


def test_the_few_who_are_likeliest_to_be_lost_do_not_set_the_noise_for_all():
    rng, n = np.random.default_rng(0), 3000
    rows = pd.DataFrame({"age": rng.normal(60, 10, n).clip(0, 120), "sex": "F"})
    rows["w"] = 1 * (rng.random(n) < 0.75)
    rows["y"] = 1.0 * (rng.random(n) < 0.5 - 0.2 * rows.w)
    rows.loc[rng.logistic(size=n) < (rows.age - 60) / 8 - 1.8, "y"] = np.nan
    whole = plan({"type": "binary", "event": 1, "no_event": 0})
    exact, blurred = (analysed(whole, {"a": rows}, each)["a"] for each in ("open", "standard"))
    assert blurred.estimates[NONE].se < 1.5 * exact.estimates[NONE].se
    assert blurred.estimates[NONE].estimate == pytest.approx(0.2, abs=0.12)


@pytest.mark.parametrize(("helps", "wanted"), [(True, "all"), (False, "none")])
def test_where_the_rule_beats_neither_rival_the_overall_effect_decides(helps, wanted):
    gains = {ALL: Estimate.of(0.05, 0.01), NONE: Estimate.of(0.02, 0.01)}
    assert verdict(gains, helps) == wanted


def test_a_trial_of_far_larger_outcomes_keeps_its_part_in_the_gain():
    found = []
    for seed in range(3):
        sites = {f"s{k}": trial(20 * seed + k, 600, lambda rows: 2.0) for k in range(11)}
        sites["s0"]["y"] *= 12
        whole = plan({"scales_differ": True}) | {"seed": seed}
        found.append(analysed(whole, sites)["a"].estimates[NONE].estimate)
    assert np.mean(found) == pytest.approx(2 * (10 + 12) / 11, abs=0.6)
