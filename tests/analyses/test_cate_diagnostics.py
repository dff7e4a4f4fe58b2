"""Whether the effect varies, whether that can be trusted, and what asking discloses."""

import numpy as np
import pandas as pd
import pytest

import trialweave
from audit.recording import recorded_run
from simulated import COVARIATES, analyse, plan, trial, trials
from trialweave.running import read_plan
from trialweave_numerics.appraisal import LineSums, Trial, quarters, score_covariance
from trialweave_numerics.hierarchical.cross_validation import cross_validate
from trialweave_numerics.hierarchical.looks import Figures
from trialweave_numerics.hierarchical.working_model import Crowd
from trialweave_numerics.hierarchical.working_model import Trial as MadeUp
from trialweave_numerics.interactions import measured_columns, no_interaction_p
from trialweave_numerics.terms.library import BasisEvaluator
from trialweave_protocol.bases import Basis

QUICK = {"method": "cate", "aggregation": "meta-analysis"}


@pytest.fixture(scope="module")
def default():
    return trialweave.run(plan(effects={"method": "cate"}), local=trials([500] * 4, slope=0.6))


def test_the_default_describes_a_real_moderator_within_six_rounds(default):
    found = default.analyses["effects"].diagnostics
    assert default.rounds <= 6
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
    told = " ".join(default.summary().split())
    assert "The higher the age, the higher y with treatment" in told
    assert "did not shape the prediction bears this out" in told


def test_groups_recover_the_effects_of_their_quarters(default):
    found = default.analyses["effects"].diagnostics
    means = np.array([-1.271, -0.325, 0.325, 1.271])  # of a standard normal's quarters
    for group, mean in zip(found.by_predicted_effect.groups, means, strict=True):
        assert group.effect.estimate == pytest.approx(0.5 + 0.6 * mean, abs=3 * group.effect.se)
    controls = [group.control for group in found.by_baseline.groups]
    assert controls == pytest.approx(0.15 + np.hypot(0.5, 0.15) * means, abs=0.2)


def test_the_calibration_is_of_the_model_that_predicts():
    sites = trials([500] * 3, slope=0)
    for frame in sites.values():
        frame["y"] += frame.arm * 0.7 * np.sign(np.sin((frame.age - 60) * np.pi / 7))
    results = trialweave.run(plan(effects={"method": "cate"}), local=sites)
    found = results.analyses["effects"].diagnostics
    fitted = results.predict(pd.concat(sites.values())[["age", "sex"]]).cate
    lowest, *_, highest = fitted.groupby(pd.qcut(fitted.rank(method="first"), 4)).mean()
    quarters, slope = found.calibration.quarters, found.calibration.slope
    first, *_, last = quarters.groups
    assert last.predicted - first.predicted == pytest.approx(highest - lowest, rel=0.3)
    assert 0 < slope.lower < 1 < slope.upper
    # Lines and one bend cannot follow such an effect.
    assert quarters.difference.lower > found.by_predicted_effect.difference.estimate


def test_a_fit_to_noise_does_not_pass_its_cross_validation():
    random, count = np.random.default_rng(1), 200
    crowd = Crowd([MadeUp(count, BasisEvaluator(np.zeros((count, 1))), np.full(count, 0.5))], count)
    columns = random.normal(size=(count, 30))
    response = np.linalg.qr(columns - columns.mean(axis=0))[0]

    def scores():
        figures = Figures(response, random.normal(size=30))
        found = cross_validate(figures, crowd, np.ones(count), lambda f: response @ f.values)
        return found.slope / found.slope_variance**0.5, found.observed[3] / found.covariance[
            3, 3
        ] ** 0.5

    found = np.array([scores() for _ in range(100)])
    # Graded on the figures that it was fitted to, it would score about √30. The folds' draws are
    # the same in each run, which leaves a part of the variance in the mean.
    assert (np.sqrt(np.mean(found**2, axis=0)) < 1.3).all()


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


def test_under_open_the_projection_is_the_pooled_regression_within_trials():
    sites = trials([300, 200, 250], slope=0.6)
    found = analyse(sites, policy="open", **QUICK)["diagnostics"]["projection"]
    rows = pd.concat(sites, names=["trial"]).reset_index()
    lines = np.column_stack([(rows.age - 60) / 10, rows.sex == "M"])
    middle = lines[:, 0].clip(-1.28, 1.28)  # between the 10th and 90th centiles
    bends = np.abs(middle), middle * lines[:, 1]
    own = np.column_stack([np.ones(len(rows)), rows.arm, lines, *bends])
    nuisance = [own * (rows.trial == name).to_numpy()[:, None] for name in sites]
    design = np.hstack([lines * rows[["arm"]].to_numpy(), *nuisance])
    slopes, squares = np.linalg.lstsq(design, rows.y)[:2]
    errors = np.sqrt(
        np.diag(np.linalg.inv(design.T @ design)) * squares / np.subtract(*design.shape)
    )
    for term, slope, error in zip(found.values(), slopes, errors, strict=False):
        # Main effects have a light ridge and round knots, and the variance is a sandwich.
        assert term["estimate"] == pytest.approx(slope, abs=0.15 * error)
        assert term["se"] == pytest.approx(error, rel=0.15)


def test_they_are_masked_and_cost_no_privacy_budget():
    def permits(**options):
        return read_plan(plan(only=QUICK | options)).contract().permits_in("only")

    added = [p for p in permits() if p.key not in {each.key for each in permits(diagnostics=False)}]
    assert [(each.masked, each.steered) for each in added] == [(True, False)] * 2


def test_with_borrowers_no_other_site_sees_the_local_models():
    whole = plan(only={"method": "cate", "aggregation": "tan-tree", "borrowers": "s00"})
    permits = read_plan(whole).contract().permits_in("only")
    assert next(each for each in permits if each.operation == "fit-effect").recipients.only == (
        "s00",
    )


def test_a_modifier_that_is_a_bend_is_found():
    sites = trials([400] * 3, slope=0)
    for frame in sites.values():
        frame["y"] += frame.arm * np.abs(frame.age - 60) / 10
    result = analyse(sites, **QUICK)
    assert result["heterogeneity"]["p"] < 0.01
    assert result["diagnostics"]["by_predicted_effect"]["difference"]["lower"] > 0


def test_terms_for_which_there_is_no_room_are_named():
    sites = trials([40, 40])
    extra = {f"x{k}": {"type": "number"} for k in range(4)}
    for seed, frame in enumerate(sites.values()):
        frame[list(extra)] = np.random.default_rng(seed).normal(size=(40, 4))
    result = analyse(sites, covariates=COVARIATES | extra, **QUICK)
    assert result["warnings"][-1].endswith("to include: x1, x2, x3")
    assert "by_baseline" not in result["diagnostics"]


def test_a_trials_people_are_ranked_without_its_own_outcomes():
    def predictions(sites):
        asked = recorded_run(plan(only=QUICK), sites, "open")[1]
        groups = next(each.request for each in asked if each.request.operation == "sum-groups")
        own = LineSums.of(as_trial(groups, sites["s00"]))
        return LineSums.unpack(groups.lines - own.pack(), len(groups.terms)).scores * groups.part

    def as_trial(request, frame):
        covariates = np.column_stack([frame.age, frame.sex == "M"])
        columns = Basis(terms=request.terms).evaluate(covariates) / request.sizes
        chance, people = np.full(len(frame), 0.5), np.arange(len(frame))
        return Trial(
            frame.y.to_numpy() / request.part,
            frame.arm.to_numpy(),
            chance,
            people,
            chance[:, None],
            columns,
        )

    sites = trials([200, 200])
    turned = sites | {"s00": sites["s00"].assign(y=sites["s00"].y.to_numpy()[::-1])}
    np.testing.assert_allclose(predictions(turned), predictions(sites), atol=1e-4)


@pytest.mark.parametrize("design", ["rare events", "tiny trials", "clusters"])
def test_the_test_keeps_its_size(design):
    random, ps = np.random.default_rng(0), []
    count, n = {"rare events": (3, 300), "tiny trials": (12, 10), "clusters": (3, 200)}[design]
    cluster = np.arange(n) // (10 if design == "clusters" else 1)
    for _ in range(150):
        total = 0
        for level in random.normal(size=count):
            x = random.lognormal(size=(n, 3))
            x[:, 0] = x[cluster, 0]
            arm, chance = 1.0 * (random.permutation(cluster[-1] + 1) % 2)[cluster], np.full(n, 0.5)
            y = x[:, 0] + level * arm + random.normal(size=n)[cluster] + random.normal(size=n)
            y = 1.0 * (random.random(n) < 0.02 * x[:, 0]) if design == "rare events" else y
            total += LineSums.of(Trial(y, arm, chance, cluster, chance[:, None], x)).pack()
        sums = LineSums.unpack(total, 3)
        dispersion = sums.residual_squares / sums.freedom
        covariance = score_covariance(sums.information, sums.variances, dispersion, np.zeros(3))
        ps.append(no_interaction_p(sums.scores, covariance, np.ones(3, dtype=bool)))
    # At the nominal level, 15 or more alarms in 150 have a chance of 0.8%.
    assert np.sum(np.array(ps) < 0.05) < 15
    assert 0.4 < np.mean(ps) < 0.62


def test_a_term_is_not_measured_where_noise_could_account_for_it():
    information = np.array([[100, 99.9, 0], [99.9, 100, 0], [0, 0, 0.4]])
    assert measured_columns(information, 0.25).tolist() == [True, False, False]
    assert measured_columns(information, 0).all()


def test_ties_still_give_equal_quarters():
    assert quarters(np.zeros(120), 0.9).sum(axis=0).tolist() == [30] * 4


@pytest.mark.parametrize(("sizes", "grouped"), [([400, 100], False), ([160, 160], True)])
def test_groups_need_enough_people_beside_the_largest_site(sizes, grouped):
    assert ("by_baseline" in analyse(trials(sizes), **QUICK)["diagnostics"]) == grouped
