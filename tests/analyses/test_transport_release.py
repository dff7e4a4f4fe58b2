"""What transport's operations let out, asked of real gates by a coordinator that a test drives."""

import numpy as np
import pytest

from consortium import Consortium, numbers_in
from simulated import COVARIATES, plan, trial
from trialweave_protocol.errors import Code
from trialweave_protocol.features import Feature, Features
from trialweave_protocol.operations.membership import SCORE_EDGES, ScoreMembership, Tally
from trialweave_protocol.operations.summarise import Evaluate
from trialweave_protocol.operations.weigh import FitArms, Level, Weigh

SMOKER = COVARIATES | {"smoker": {"type": "category", "levels": ["no", "yes"]}}
UNSCALED = Features(centres=[0, 0, 0], scales=[1, 1, 1])
LEARNERS = ("linear", "ridge", "splines")


def with_smokers(rows, among_women=2):
    """Many of the men smoke, and only a few of the women."""
    rank = rows.groupby("sex").cumcount()
    smokes = rank < np.where(rows.sex == "M", 30, among_women)
    return rows.assign(smoker=np.where(smokes, "yes", "no"))


def approved(folder, a, b, binary=False, covariates=SMOKER, **options):
    sites = Consortium(folder, {"a": a, "b": b})
    analysis = {"method": "transport", "target": "b", **options}
    sites.approve(plan(binary=binary, covariates=covariates, moved=analysis))
    return sites, sites.rows("moved"), sites.plan.analyses["moved"].target_rows(sites.plan)


@pytest.fixture
def frames():
    return with_smokers(trial(300, 1)), with_smokers(trial(200, 2))


def test_the_super_learner_leaves_as_one_small_model(tmp_path, frames):
    rows = frames[0][:150]
    curved = rows.assign(y=rows.y + 5 * np.sin(rows.age / 4) * (1 + rows.arm))
    sites, rows, _ = approved(tmp_path, curved, frames[1])
    model = sites.answer("a", FitArms(rows=rows, folds=5, learners=LEARNERS))
    assert model.basis is not None
    effect, baseline = model.treated - model.control, model.treated + model.control
    assert np.count_nonzero(np.abs([effect, baseline]) > 1e-9) <= 150 // 10


def test_a_target_gives_no_more_than_a_feature_per_ten_people(tmp_path, frames):
    sites, _, target = approved(tmp_path, frames[0], frames[1][:70])
    listed = tuple(Feature(kind, 0, 0) for kind in ("product", "sine", "cosine") * 4)
    features = UNSCALED.model_copy(update={"listed": listed})
    answer = sites.answer("b", Evaluate(rows=target, models=(), features=features))
    assert np.count_nonzero(answer.means) <= 7
    assert answer.correlation_root.shape[1] <= 7


def test_a_target_averages_no_more_than_a_curved_model_per_twenty_people(tmp_path):
    frames = trial(300, 1, binary=True), trial(50, 2)
    sites, rows, target = approved(tmp_path, *frames, binary=True, covariates=COVARIATES)
    model = sites.ask("a", FitArms(rows=rows, folds=1))
    refused = sites.ask("b", Evaluate(rows=target, models=(model,) * 3))
    sites.assert_refused("b", refused, Code.TOO_SMALL)


def test_features_do_not_give_a_small_cell_or_one_persons_value(tmp_path, frames):
    sites, _, target = approved(tmp_path, *frames)
    listed = Feature("product", 1, 2), Feature("product", 0, 0)
    features = UNSCALED.model_copy(update={"listed": listed})
    answer = sites.answer("b", Evaluate(rows=target, models=(), features=features))
    assert answer.withheld_features == (0,)
    assert answer.means[3] == answer.deviations[3] == 0
    squares = np.square((frames[1].age - 60) / 10)
    assert 1e-6 < abs(answer.means[4] - squares.mean()) < 0.05
    # The covariance of the two indicators would be their table, with its 2 women who smoke.
    smokers, men = answer.means[2], answer.means[1]
    women_who_smoke = 200 * smokers * (1 - men) - 199 * answer.covariance[1, 2]
    assert women_who_smoke > 5


@pytest.mark.parametrize(("smokers", "hidden"), [(2, True), (9, False)])
def test_a_subgroups_means_do_not_give_a_small_cell(tmp_path, frames, smokers, hidden):
    people = with_smokers(frames[1], smokers)
    sites, _, target = approved(tmp_path, frames[0], people, subgroups="sex")
    women, men = (
        sites.answer("b", Evaluate(rows=target, models=(), within=Level("sex", level)))
        for level in (0, 1)
    )
    shown = round(women.n * women.means[2]), round(men.n * men.means[2])
    assert sum(shown) == 30 + smokers
    assert (shown[0] != smokers) == hidden
    assert women.shuffled == (("smoker",) if hidden else ())


def test_only_approved_subgroups_are_answered(tmp_path, frames):
    sites, rows, target = approved(tmp_path, *frames, subgroups="sex")
    smokers = Level("smoker", 1)
    for site, request in [
        ("a", Weigh(rows=rows, folds=1, target_means=[0, 1, 1], within=smokers)),
        ("b", Evaluate(rows=target, models=(), within=smokers)),
    ]:
        sites.assert_refused(site, sites.ask(site, request), Code.NOT_PERMITTED)


def test_a_subgroups_few_events_do_not_follow_from_the_other_subgroup(tmp_path, frames):
    rows = trial(400, 3, binary=True)
    treated_women = (rows.sex == "F") & (rows.arm == 1)
    rows.loc[treated_women, "y"] = (np.arange(treated_women.sum()) < 2) * 1
    options = {"binary": True, "covariates": COVARIATES, "subgroups": "sex"}
    sites, rows, _ = approved(tmp_path, rows, frames[1], **options)
    for level in (0, 1):
        request = Weigh(rows=rows, folds=1, target_means=[0, level], within=Level("sex", level))
        sites.assert_refused("a", sites.ask("a", request), Code.TOO_SMALL)


def test_plain_and_weighted_risks_do_not_give_a_groups_few_events(tmp_path, frames):
    people = trial(400, 3, binary=True)
    groups = [(people.sex == sex) & (people.arm == 1) for sex in "FM"]
    people.loc[groups[0], "y"] = (np.arange(groups[0].sum()) < 2) * 1
    options = {"binary": True, "covariates": {"sex": COVARIATES["sex"]}}
    sites, rows, _ = approved(tmp_path, people, frames[1], **options)
    assert sites.answer("a", FitArms(rows=rows, folds=1)).withheld == ("sex[M]",)
    answer = sites.answer("a", Weigh(rows=rows, folds=1, target_means=[0.3]))
    # With one category the weights are known, which leaves two equations in two counts.
    weights = np.array([0.7, 0.3]) / people.sex.value_counts()[["F", "M"]].to_numpy()
    sizes = np.array([group.sum() for group in groups])
    totals = [answer.unadjusted.treated * sizes.sum(), answer.weighted.treated * (weights @ sizes)]
    events = np.linalg.solve([[1, 1], weights], totals)
    assert abs(events[0] - 2) > 0.1


def test_the_histogram_of_scores_shows_no_small_count_or_extreme(tmp_path, frames):
    sites, _, target = approved(tmp_path, *frames)
    # The last edge falls between the two oldest people.
    between = (np.sort(frames[1].age)[-2:].mean() - 60) / 10
    request = Tally(
        rows=target, constant=SCORE_EDGES[-1] - between, slopes=[1, 0, 0], bends=[0] * 3
    )
    counts = np.array(sites.answer("b", request).counts)
    assert counts.sum() == 200
    assert counts[-1] == 0
    assert not (counts % 5).any()


def test_newton_rounds_do_not_give_a_small_cell(tmp_path, frames):
    """The score's slope in one coefficient is an exact cross-product, unless it is blurred."""
    sites, _, target = approved(tmp_path, *frames, weights="logistic")
    level, nudged = (
        sites.answer("b", ScoreMembership(rows=target, scaling=UNSCALED, coefficients=(0, 0, b, 0)))
        for b in (0, 1e-6)
    )
    men_who_smoke = 4 * (level.score[3] - nudged.score[3]) / 1e-6
    assert men_who_smoke == pytest.approx(30, abs=6)
    assert abs(men_who_smoke - 30) > 0.02
    assert abs(2 * level.score[3] - men_who_smoke - 2) > 0.02


def test_logistic_coefficients_cannot_aim_at_one_person(tmp_path, frames):
    sites, rows, target = approved(tmp_path, *frames, weights="logistic")
    steep = (-150.0, 40.0, 0.0, 0.0)
    for site, request in [
        ("a", ScoreMembership(rows=rows, scaling=UNSCALED, coefficients=steep)),
        ("a", Weigh(rows=rows, folds=1, target_means=[0] * 3, features=UNSCALED, membership=steep)),
        ("b", Evaluate(rows=target, models=(), features=UNSCALED, membership=(150, 40, 0, 0))),
    ]:
        sites.assert_refused(site, sites.ask(site, request), Code.TOO_SMALL)


def test_a_trial_that_stops_short_keeps_its_weights_spread(tmp_path, frames):
    sites, rows, _ = approved(tmp_path, *frames)
    oldest = (frames[0].age.max() - 60) / 10
    request = Weigh(rows=rows, folds=1, target_means=[oldest - 0.01, 0.5, 0.1], partial=True)
    answer = sites.answer("a", request)
    assert not answer.reaches
    assert answer.effective_size >= 150
    assert np.abs(numbers_in(answer.model_dump(mode="json")) - oldest).min() > 1e-3


def test_an_arms_mean_and_variance_do_not_give_a_rare_outcomes_count(tmp_path, frames):
    people = frames[0].assign(y=(frames[0].y > 0) * 1.0)
    people.loc[people.index[people.arm == 1][0], "y"] = 2
    sites, rows, _ = approved(tmp_path, people, frames[1], covariates=COVARIATES)
    plain = sites.answer("a", Weigh(rows=rows, folds=1, target_means=[0, 0.5])).unadjusted
    squares = 150 * (149 * plain.arm_variances[0] + plain.treated**2)
    twos = (squares - 150 * plain.treated) / 2
    assert 0.05 < abs(twos - 1) < 8
