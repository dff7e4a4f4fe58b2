"""Regressions under the release rules: the pool, and what an answer must not give away."""

import numpy as np
import pytest

import trialweave
from analyses.real_trials import assert_matches
from analyses.site_folders import site_folder
from consortium import Consortium, numbers_in
from coordinator.test_later_plans import run
from simulated import COVARIATES, analyse, plan, trial, trials
from trialweave_protocol.errors import Code
from trialweave_protocol.masks import total
from trialweave_protocol.operations.base import Share
from trialweave_protocol.operations.products import CrossProducts, Point, PooledProducts
from trialweave_protocol.operations.regress import Regress, Score

SURVIVAL = {"column": "time", "type": "survival", "status": "y", "event": 1, "no_event": 0}
ONE_STAGE = {"method": "one-stage", "effects": "common", "moderators": "age"}
SIZES = [300, 200, 150, 16, 12, 8, 3]


def with_times(sites):
    random = np.random.default_rng(5)
    return {
        name: frame.assign(time=random.exponential(np.exp(-0.4 * frame.arm)), ward=frame.index // 4)
        for name, frame in sites.items()
    }


@pytest.mark.parametrize("method", [{"method": "two-stage", "pooling": "common"}, ONE_STAGE])
@pytest.mark.parametrize(
    "options",
    [
        {"binary": False},
        {},
        {"measure": "risk-ratio"},
        {"cluster": "ward"},
        {"outcome": SURVIVAL},
        {"outcome": SURVIVAL, "horizon": 0.8},
    ],
    ids=str,
)
def test_small_sites_are_pooled_and_change_little(method, options):
    options = {"binary": True, "moderators": "age"} | options
    sites = with_times(trials(SIZES, binary=options["binary"]))
    whole = plan(binary=options.pop("binary"), only=method | options)
    results = trialweave.run(whole, local=sites)
    guarded = results.to_dict()["analyses"]["only"]
    assert (guarded["n"], guarded["sites_left_out"]) == (sum(SIZES), {})
    assert {"s04", "s05", "s06"} < set(guarded["sites_pooled"])
    assert results.rounds <= (1 if method["method"] == "two-stage" else 4)
    whole["analyses"]["only"] = options | ONE_STAGE | {"variance": "robust"}
    exact = trialweave.run(whole, local=sites, policy="open").analyses["only"].estimates
    for key in ("overall", "treatment:age"):
        assert_matches(guarded["estimates"][key], exact[key].estimate, exact[key].se, 0.3)


def test_a_linear_mixed_model_takes_one_round_with_a_pool_too():
    options = {"method": "one-stage", "moderators": "age", "intercept": "random"}
    results = trialweave.run(plan(only=options), local=trials(SIZES))
    assert (results.rounds, results.analyses["only"].n) == (1, sum(SIZES))


def test_interactions_stay_within_trials_inside_the_pool():
    sites = {f"s{a}": trial(18, a, effect=a / 5, slope=0, mean_age=a) for a in range(40, 80)}
    sites["anchor"] = trial(60, 0, effect=12, slope=0)
    result = analyse(sites, method="two-stage", moderators="age")
    assert len(result["sites_pooled"]) == len(sites)
    assert result["estimates"]["treatment:age"]["estimate"] == pytest.approx(0, abs=0.3)
    assert "counts as one trial" in result["warnings"][0]


@pytest.mark.parametrize("strict_anchor", [False, True])
def test_a_strict_small_site_needs_a_strict_anchor_and_never_voids_the_pool(
    tmp_path, strict_anchor
):
    sites = {"large": 300, "middling": 60, "small": 8, "wary": 15}
    for seed, (name, n) in enumerate(sites.items()):
        strict = name == "wary" or (name == "large" and strict_anchor)
        site_folder(tmp_path, name, trial(n, seed), "strict" if strict else "standard")
    result = analyse(tmp_path, method="two-stage")
    assert result["sites_pooled"] == (
        ["large", "small", "wary"] if strict_anchor else ["middling", "small"]
    )
    assert list(result["sites_left_out"]) == ([] if strict_anchor else ["wary"])


def test_an_analysis_of_some_sites_does_not_get_the_whole_pool():
    sites, options = trials([300, 200, 8, 6]), {"method": "two-stage"}
    chosen = {"all": list(sites), "anchor": ["s01"], "outside": ["s00"]}
    whole = plan(**{name: options | {"sites": names} for name, names in chosen.items()})
    for name, result in trialweave.run(whole, local=sites).succeeded.items():
        assert result.sites_used == chosen.pop(name)
        assert result.n <= sum(len(sites[site]) for site in result.sites_used)
    assert not chosen


def test_an_outcome_that_nobody_can_anchor_does_not_pool_the_others():
    sites = {n: f.assign(rare=(f.index < 3) * 1) for n, f in trials([200] * 4, binary=True).items()}
    rare = {"column": "rare", "type": "binary", "event": 1, "no_event": 0}
    options = {"method": "two-stage"}
    results = trialweave.run(
        plan(binary=True, main=options, rare=options | {"outcome": rare}), local=sites
    )
    assert results.analyses["main"].sites_pooled == []
    assert "commoner outcome" in results.analyses["rare"].error


def test_an_anchor_too_small_for_the_interactions_still_gives_the_overall_effect():
    result = analyse(trials([18] * 8), method="two-stage", moderators="age", adjust="sex")
    assert (result["n"], list(result["estimates"])) == (144, ["overall"])


def test_no_trial_may_take_the_pools_name():
    assert "Rename" in analyse({"(pool)": trial(50, 1)}, method="two-stage")["error"]


def test_a_cohort_that_keeps_nobody_is_named():
    result = analyse(trials([50, 50]), method="two-stage", cohort={"sex": ["male"]})
    assert "cohort filters" in result["error"]


@pytest.fixture
def approved(tmp_path):
    sites = Consortium(tmp_path, with_times(trials([300, 8], binary=True)))
    sites.approve(plan(binary=True, logistic=ONE_STAGE, cox=ONE_STAGE | {"outcome": SURVIVAL}))
    return sites


def at(*coefficients, bread=None):
    return {"moderated": Point(coefficients=coefficients, bread=bread)}


@pytest.mark.parametrize(
    ("analysis", "coefficients", "code"),
    [
        ("logistic", (0, 0, 50), Code.TOO_SMALL),
        ("cox", (0, 0, 2.9), Code.TOO_SMALL),
        ("cox", (0, 3.5, 0), Code.TOO_SMALL),
        ("logistic", (0, 0), Code.NOT_PERMITTED),
    ],
)
def test_coefficients_that_single_people_out_are_refused(approved, analysis, coefficients, code):
    request = CrossProducts(rows=approved.rows(analysis), points=at(*coefficients))
    approved.assert_refused("s00", approved.ask("s00", request), code)


def test_the_anchor_voids_a_steered_sum(approved):
    pool = approved.pool("s01", "s00")
    request = PooledProducts(rows=approved.rows("cox"), points=at(0, 0, 50), **pool)
    approved.assert_refused("s00", approved.ask("s00", request), Code.TOO_SMALL)


def test_a_trial_in_the_pool_cannot_also_answer_alone(approved):
    rows = approved.rows("logistic")
    approved.answer("s00", PooledProducts(rows=rows, **approved.pool("s01", "s00")))
    approved.assert_refused("s00", approved.ask("s00", CrossProducts(rows=rows)), Code.CONFLICT)


def test_a_bread_cannot_raise_anyones_weight_in_the_meat(approved):
    rows = approved.rows("logistic")
    meats = [
        approved.answer(
            "s00", CrossProducts(rows=rows, robust=True, points=at(0, 0, 0, bread=bread))
        )
        .models["moderated"]
        .meat
        for bread in (None, np.diag([0, 0, 0.4]))
    ]
    assert np.diag(meats[1]) == pytest.approx(np.diag(meats[0]), rel=0.1)


def test_two_close_points_do_not_give_a_third_derivative(approved):
    """Exact answers would differ by 1e-6 of the information, and show higher moments of age."""
    requests = [
        CrossProducts(rows=approved.rows("logistic"), points=at(0, 0, slope)) for slope in (0, 1e-6)
    ]
    first, second = (approved.answer("s00", each).models["moderated"].within for each in requests)
    assert 1e-4 < np.abs(np.diag(first / second) - 1).max() < 0.02


def test_a_cox_answer_depends_on_the_order_of_times_alone(tmp_path):
    frame, answers = with_times(trials([200], binary=True))["s00"], []
    for name, times in (("as given", frame.time), ("stretched", frame.time**3 + 7)):
        sites = Consortium(tmp_path / name, {"a": frame.assign(time=times)})
        sites.approve(plan(cox=ONE_STAGE | {"outcome": SURVIVAL}))
        answers.append(sites.ask("a", CrossProducts(rows=sites.rows("cox"), robust=True)).answer)
    assert answers[0] == answers[1] != ""


@pytest.mark.parametrize("method", ["two-stage", "one-stage"])
def test_a_spline_does_not_tell_the_oldest_age(tmp_path, method):
    frame, answers = trial(400, 1), []
    options = {"method": method, "moderators": "age", "splines": {"age": [50, 60, 70]}}
    for older in (0, 4):
        ages = frame.age + older * (frame.age == frame.age.max())
        sites = Consortium(tmp_path / str(older), {"a": frame.assign(age=ages)})
        sites.approve(plan(only=options))
        kind = Regress if method == "two-stage" else CrossProducts
        answers.append(sites.answer("a", kind(rows=sites.rows("only"), robust=True)))
    assert "age'" in answers[0].means
    assert np.array_equal(*(numbers_in(each.model_dump()) for each in answers))


def test_splines_with_nearby_knots_do_not_count_the_people_between_them(tmp_path):
    sites = Consortium(tmp_path, {"a": trial(400, 1)})
    options = {"method": "two-stage", "moderators": "age"}
    knots = {"one": [50, 60, 70], "other": [50 + 1e-9, 60, 70]}
    sites.approve(plan(**{name: options | {"splines": {"age": k}} for name, k in knots.items()}))
    one, other = (sites.answer("a", Regress(rows=sites.rows(name), robust=True)) for name in knots)
    assert 1e-6 < abs(one.means["age'"] - other.means["age'"]) < 0.01
    assert np.abs(one.moderated.covariance / other.moderated.covariance - 1).min() > 1e-6


def test_a_variable_with_few_values_gets_no_spline():
    sites = {
        name: frame.assign(age=frame.age.round(-1)) for name, frame in trials([400] * 2).items()
    }
    result = analyse(sites, method="two-stage", moderators="age", splines={"age": [50, 60, 70]})
    assert list(result["estimates"]) == ["overall"]


def test_a_pools_information_does_not_give_its_small_members_arms(tmp_path):
    """Exactly, it is the sum of t(n − t)/n, which two members' whole numbers would solve."""
    sites = Consortium(tmp_path, trials([40, 6]))
    sites.approve(plan(only={"method": "two-stage"}))
    request = Score(rows=sites.rows("only"), **sites.pool("s01", "s00"))
    shares: list[Share] = [sites.answer(name, request) for name in sites.sites]
    n, treated, _, _, information, *_ = total([share.masked for share in shares])
    assert (n, treated) == (46, 23)
    assert 1e-3 < abs(information - 46 / 4) < 0.3


def reference_level_with_two_men():
    frame = trial(300, 3).assign(stage=np.resize(["II", "III"], 300))
    rare = [*frame.index[frame.sex == "F"][:40], *frame.index[frame.sex == "M"][:2]]
    return frame.assign(stage=frame.stage.mask(frame.index.isin(rare), "I")), "stage[III]"


def one_treated_person_with_any_dose():
    frame = trial(300, 3)
    dosed = [*frame.index[frame.arm == 0][:30], frame.index[frame.arm == 1][0]]
    return frame.assign(stage=frame.age * frame.index.isin(dosed)), "stage"


@pytest.mark.parametrize(
    "awkward", [reference_level_with_two_men, one_treated_person_with_any_dose]
)
def test_a_term_whose_products_imply_a_small_cell_is_withheld(awkward):
    frame, term = awkward()
    levels = {"type": "category", "levels": ["I", "II", "III"]}
    covariates = COVARIATES | {"stage": {"type": "number"} if term == "stage" else levels}
    result = analyse(
        {"a": frame}, covariates=covariates, method="one-stage", adjust=["sex", "stage"]
    )
    withheld = [each for each in result["warnings"] if each.startswith("Not adjusted")]
    assert withheld == [f"Not adjusted for {term} (constant there, or withheld) at: a"]


def test_an_arm_in_which_one_outcome_is_not_zero_does_not_answer_alone():
    frame = trial(200, 1)
    spent = [*frame.index[frame.arm == 0][:20], frame.index[frame.arm == 1][0]]
    sites = {"a": frame.assign(y=frame.y * frame.index.isin(spent)), "b": trial(200, 2)}
    assert analyse(sites, method="two-stage")["sites_pooled"] == ["a", "b"]


def test_a_trial_with_two_clusters_an_arm_is_pooled():
    sites = {name: frame.assign(ward=frame.index % 20) for name, frame in trials([200] * 3).items()}
    sites["s00"]["ward"] = 2 * sites["s00"].arm + sites["s00"].index % 2
    assert "s00" in analyse(sites, method="two-stage", cluster="ward")["sites_pooled"]


@pytest.mark.parametrize("method", ["two-stage", "one-stage"])
def test_an_anchor_named_without_its_small_trials_answers_alone(method):
    sites, options = trials([300, 200, 100, 7, 8], binary=True), {"method": method}
    large = {name: sites[name] for name in ("s00", "s01", "s02")}
    whole = plan(binary=True, every=options, large=options | {"sites": list(large)})
    results = trialweave.run(whole, local=sites)
    every, named = results.analyses.values()
    assert (every.sites_pooled, named.sites_pooled) == (["s02", "s03", "s04"], [])
    assert {name: each.n for name, each in named.trials.items()} == {
        name: len(frame) for name, frame in large.items()
    }
    assert {group.trial for group in results.checks["large"].baseline} == set(large)
    # It holds k of each arm back from the pool, or the small trials would be the difference.
    assert every.trials["(pool)"].n <= 100 + 7 + 8 - 10


@pytest.mark.parametrize("method", ["two-stage", "one-stage"])
def test_a_sum_with_only_the_anchors_people_goes_by_the_anchors_name(method):
    sites, options = trials([300, 200, 100, 7, 8], binary=True), {"method": method}
    sites |= {name: sites[name].assign(age=np.nan) for name in ("s03", "s04")}
    whole = plan(binary=True, every=options, by_age=options | {"moderators": "age"})
    results = trialweave.run(whole, local=sites)
    by_age = results.analyses["by_age"]
    assert (list(by_age.trials), by_age.sites_pooled) == (["s00", "s01", "s02"], [])
    assert {group.role for group in results.checks["by_age"].baseline} == {"trial"}
    assert "s02" in by_age.effect_models.trials
    assert results.summary().count("Pooled in a masked sum") == 1


def test_a_list_of_sites_cannot_thin_a_pool_below_what_a_member_demands(tmp_path):
    for name, frame in trials([300, 100, 7, 8]).items():
        settings = site_folder(tmp_path, name, frame, "standard") / "site.toml"
        settings.write_text("smallest_pool = 3\n" * (name == "s02") + settings.read_text())
    options = {"method": "two-stage"}
    lists = {"wary": ["s00", "s01", "s02"], "willing": ["s00", "s01", "s03"]}
    whole = plan(every=options, **{name: options | {"sites": s} for name, s in lists.items()})
    every, wary, willing = trialweave.run(whole, local=tmp_path).analyses.values()
    assert (every.sites_pooled, willing.sites_pooled) == (["s01", "s02", "s03"], ["s01", "s03"])
    assert (list(wary.trials), list(wary.sites_left_out)) == (["s00", "s01"], ["s02"])


def test_an_anchor_that_held_nobody_back_before_still_answers_a_list_of_sites(tmp_path):
    sites, options = Consortium(tmp_path, trials([300, 100, 7, 8])), {"method": "two-stage"}
    run(sites, plan(every=options), tmp_path / "first")
    later = plan(every=options, large=options | {"sites": ["s00", "s01"]})
    large = run(sites, later, tmp_path / "second").analyses["large"]
    assert (list(large.trials), large.sites_pooled) == (["s00", "s01"], [])
    assert large.trials["s01"].n <= 100 - 10
