"""Whether the effect varies, whether that can be trusted, and what asking discloses."""

import numpy as np
import pandas as pd
import pytest

import trialweave
from consortium import Consortium
from simulated import analyse, plan, trial, trials
from trialweave_protocol.bases import Combination, Ramp
from trialweave_protocol.errors import Code
from trialweave_protocol.operations.appraise import Scores, Stratify
from trialweave_site.release.policy import tightest
from trialweave_site.release.strata import perturbed, ranked_groups

QUICK = {"method": "cate", "aggregation": "meta-analysis"}


@pytest.fixture(scope="module")
def default():
    return trialweave.run(plan(effects={"method": "cate"}), local=trials([500] * 4, slope=0.6))


def test_the_default_describes_a_real_moderator_in_five_rounds(default):
    found = default.analyses["effects"].diagnostics
    assert default.rounds == 5
    slope = found.projection["age"]
    assert slope.estimate == pytest.approx(0.6, abs=3 * slope.se)
    assert slope.se == pytest.approx(2 / np.sqrt(2000), rel=0.15)
    assert found.importance["age"] > 0.9
    curve = found.curves["age"]
    truth = 0.5 + 0.06 * (np.array(curve.at) - 60)
    assert ((curve.lower < truth) & (truth < curve.upper)).all()
    assert found.curves["sex"].at == ["F", "M"]
    assert all(text.startswith("age") for leaf in found.tree.leaves for text in leaf.conditions)
    assert found.tree.explained > 0.75
    assert found.calibration.slope.lower < 1 < found.calibration.slope.upper
    assert found.new_setting.lower < 0.5 < found.new_setting.upper
    assert "mostly with age. Held-out people bear this out" in " ".join(default.summary().split())


def test_groups_recover_the_effects_of_their_quarters(default):
    found = default.analyses["effects"].diagnostics
    means = np.array([-1.271, -0.325, 0.325, 1.271])  # of a standard normal's quarters
    for group, mean in zip(found.by_predicted_effect.groups, means, strict=True):
        assert group.effect.estimate == pytest.approx(0.5 + 0.6 * mean, abs=3 * group.effect.se)
    controls = [group.control for group in found.by_baseline.groups]
    assert controls == pytest.approx(0.15 + np.hypot(0.5, 0.15) * means, abs=0.2)


def test_differences_between_trials_are_not_taken_for_moderation():
    sites = {f"s{k}": trial(400, k, effect=k, slope=0, mean_age=45 + 10 * k) for k in range(4)}
    result = analyse(sites, **QUICK)
    slope = result["diagnostics"]["projection"]["age"]
    assert slope["lower"] < 0 < slope["upper"] < 0.2
    assert result["heterogeneity"]["between_trials_p"] < 1e-6 < 0.01 < result["heterogeneity"]["p"]


@pytest.mark.parametrize("sizes", [[400], [200] * 3])
def test_a_constant_effect_raises_few_false_alarms(sizes):
    results = [analyse(trials(sizes, seed, slope=0), **QUICK) for seed in range(16)]
    found = [result["diagnostics"] for result in results]
    # Four or more alarms in 16 have a chance of 0.7% at the nominal level.
    assert sum(result["heterogeneity"]["p"] < 0.05 for result in results) < 4
    assert 0.3 < np.mean([result["heterogeneity"]["p"] for result in results]) < 0.7
    for estimates in (
        [each["by_predicted_effect"]["difference"] for each in found],
        [each["by_baseline"]["difference"] for each in found],
        [each["projection"]["age"] for each in found],
    ):
        scores = np.array([each["estimate"] / each["se"] for each in estimates])
        # People grouped by their own outcomes would put the mean near 1.5.
        assert abs(scores.mean()) < 3 / np.sqrt(16)
        assert 0.5 < scores.std() < 1.4


def test_clusters_widen_every_interval():
    sites = trials([400] * 3)
    for seed, frame in enumerate(sites.values()):
        frame["ward"] = 10 * frame.arm + np.arange(len(frame)) % 10
        frame["y"] += np.random.default_rng(seed).normal(size=20)[frame.ward]

    def errors(**options):
        result = analyse(sites, **QUICK, **options)
        group = result["diagnostics"]["by_baseline"]["groups"][0]["effect"]
        return np.array([result["estimates"]["overall"]["se"], group["se"]])

    assert (errors(cluster="ward") > 1.4 * errors()).all()


@pytest.mark.parametrize("aggregation", ["hierarchical", "ensemble-forest"])
def test_with_no_covariates_there_is_nothing_to_describe(aggregation):
    whole = plan(effects={"method": "cate", "aggregation": aggregation, "covariates": []})
    results = trialweave.run(whole, local=trials([100] * 3))
    found = results.analyses["effects"].diagnostics
    assert (found.projection, found.curves, found.tree) == ({}, {}, None)
    assert found.calibration.slope is None
    assert "does not test" in results._repr_html_()


def by_age(rows, low=0, high=200):
    score = Combination(terms=((Ramp(covariate=0, low=low, high=high),),), coefficients=(1,))
    return Stratify(rows=rows, scores=Scores(effect=score, baseline=score))


def approved(folder, frame):
    consortium = Consortium(folder, {"a": frame})
    consortium.approve(plan(binary=frame.y.nunique() == 2, one=QUICK, two=QUICK))
    return consortium, consortium.rows("one")


def test_two_rankings_of_the_same_people_cannot_be_subtracted(tmp_path):
    consortium, rows = approved(tmp_path, trial(400, 0, binary=True))
    first, second = (consortium.answer("a", by_age(rows, high=h)).by_effect for h in (200, 201))
    # The groups are the same, so all that differs is noise, here counted in events.
    events = 50 * np.append(first.controls - second.controls, first.effects - second.effects)
    assert np.sqrt(np.mean(events**2)) > 0.7
    consortium.assert_refused("a", consortium.ask("a", by_age(rows, high=202)), Code.NOT_PERMITTED)


def test_a_score_aimed_at_the_oldest_person_learns_nothing_of_them(tmp_path):
    frame = trial(400, 0)
    second_oldest = frame.age.nlargest(2).iloc[1]
    consortium, rows = approved(tmp_path, frame)
    answer = consortium.answer("a", by_age(rows, second_oldest, second_oldest))
    assert not answer.by_effect.predicted.any()


def test_a_ranking_that_leaves_an_arm_short_is_withheld(tmp_path):
    frame = trial(400, 0).sort_values("age")
    frame.iloc[:110, frame.columns.get_loc("arm")] = [1] * 3 + [0] * 107
    consortium, rows = approved(tmp_path, frame)
    assert consortium.answer("a", by_age(rows)).by_effect is None


def test_ties_still_give_equal_groups_in_each_part():
    part = np.repeat([1, 3], [40, 80])
    groups = ranked_groups(np.zeros(120), part, np.random.default_rng(0))
    assert pd.crosstab(part, groups).to_numpy().tolist() == [[10] * 4, [20] * 4]


def test_a_sketch_blurs_a_small_cell_by_a_whole_event():
    cell, events = np.arange(500) < 10, np.arange(500) % 5 == 0
    design, policy = np.column_stack([cell, ~cell]) * 1.0, tightest("standard")
    draws = [
        perturbed(events * 1.0, design, 1, policy, np.random.default_rng(s)) for s in range(200)
    ]
    assert np.std([draw[cell].sum() for draw in draws]) == pytest.approx(1, abs=0.2)
