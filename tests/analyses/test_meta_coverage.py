"""Coverage and the cost of noise, in brief. benchmarks/meta_coverage.py is the long simulation."""

from unittest.mock import patch

import numpy as np
import pytest
from scipy.stats import chi2, norm, t

from meta_coverage import DESIGNS, Design, Shortcut, analyse, errors, plan_for, simulate
from trialweave_numerics.meta.freedom import satterthwaite
from trialweave_site.release import answers

ONE_STAGE_COMMON = {"method": "one-stage", "effects": "common"}


@pytest.mark.parametrize("method", ["two-stage", "one-stage"])
def test_default_intervals_cover_with_three_differing_trials_where_walds_do_not(method):
    design = Design("continuous", ((3, 100, 400),), 0.3, 0.4)
    error, se, covers = errors(design, 100, method=method)["overall"]
    # With 100 runs the standard error is two points.
    assert covers.mean() > 0.9 > np.mean(np.abs(error) < 1.96 * se)


@pytest.mark.parametrize("name", ["rare", "fives-events"])
def test_scores_leave_no_gross_bias_where_trials_own_estimates_would(name):
    """Thirty runs show a bias of half a standard error."""
    error, se, covers = errors(DESIGNS[name], 30, method="two-stage")["overall"]
    assert abs(error.mean()) < 0.5 * se.mean()
    assert covers.sum() >= 26


@pytest.mark.parametrize("trials", [2, 3, 5, 7, 10, 20])
def test_the_degrees_of_freedom_cover_however_much_equal_trials_differ(trials):
    """By quadrature over the law of the trials' spread, with each one's own variance 1."""
    spreads = chi2.ppf((np.arange(200) + 0.5) / 200, trials - 1) / (trials - 1)
    for tau2 in 0, 0.5, 1, 2, 5, 30:
        found = np.maximum(spreads * (1 + tau2), 1)
        df = [satterthwaite(np.full(trials, 1 / each), each - 1, 1) for each in found]
        coverage = np.mean(2 * norm.cdf(t.ppf(0.975, df) * np.sqrt(found / (1 + tau2))) - 1)
        assert 0.935 < coverage <= (0.97 if trials >= 10 else 1)


@pytest.mark.parametrize(("spread", "least", "most"), [(0, 20, 84), (2, 11, 13)])
def test_trials_that_are_alike_leave_more_degrees_of_freedom(spread, least, most):
    design = Design("continuous", ((12, 60, 0),), 0.3, spread)
    assert least <= blurred_and_exact(design, 0, method="one-stage")[1]["overall"].df <= most


def blurred_and_exact(design, runs, **options):
    plan, random = plan_for(design, **options), np.random.default_rng(0)
    rows = plan.analyses["only"].rows(plan)
    sizes = [n for count, n, _ in design.sizes for _ in range(count)]
    cohorts = {f"t{i}": simulate(design, rows, random, n) for i, n in enumerate(sizes)}
    results = [analyse(plan, cohorts, random, each) for each in ["open", *["standard"] * runs]]
    return [each.estimates for each in results[1:]], results[0].estimates


def gap(blurred, exact, key="overall"):
    """The root mean square, in standard errors."""
    gaps = [each[key].estimate - exact[key].estimate for each in blurred]
    return np.sqrt(np.mean(np.square(gaps))) / exact[key].se


@pytest.mark.parametrize("options", [{"pooling": "common"}, ONE_STAGE_COMMON])
@pytest.mark.parametrize("trials", [1, 2])
def test_a_hundred_people_an_arm_keep_within_a_fifth_of_an_error_but_not_exact(trials, options):
    design = Design("continuous", ((trials, 200 // trials, 0),), 0.3, 0)
    found = blurred_and_exact(design, 60, **{"method": "two-stage"} | options)
    # A person two deviations out moves the effect by 0.14 standard errors.
    assert 0.09 < gap(*found) < 0.2


def test_an_interaction_in_tiny_centres_does_not_take_on_its_slopes_noise():
    design = Design("continuous", ((20, 6, 0),), 0.3, 0, moderated=True)
    assert 0.15 < gap(*blurred_and_exact(design, 12, **ONE_STAGE_COMMON), "treatment:x") < 0.6


def test_a_huge_effect_does_not_add_to_the_noise_in_centres_of_five():
    design = Design("continuous", ((20, 5, 0),), 6, 0)
    assert gap(*blurred_and_exact(design, 20, **ONE_STAGE_COMMON)) < 0.3


@pytest.mark.parametrize(
    ("outcome", "trials", "size", "most"),
    [("continuous", 30, 5, 0.3), ("ordinal", 30, 5, 0.35), ("binary", 20, 16, 0.4)],
)
def test_a_strong_covariate_in_small_trials_bends_neither_effect_nor_error(
    outcome, trials, size, most
):
    """The limits are half as much again as the promised gaps, since the runs are few."""
    design = Design(outcome, ((trials, size, 0),), 1, 0, moderated=True, slope=1.5)
    blurred, exact = blurred_and_exact(design, 6, method="two-stage", pooling="common")
    assert gap(blurred, exact) < most
    assert np.mean([each["overall"].se for each in blurred]) == pytest.approx(
        exact["overall"].se, rel=0.1
    )


def test_pooled_scores_reach_the_stratified_fit_from_slopes_of_zero():
    """With no room for slopes of a trial's own, two stages and one have the same likelihood."""
    design = Design("binary", ((20, 16, 0),), 1, 0, moderated=True, slope=1.5)
    adjusted = {"moderators": [], "adjust": ["x"]}
    with patch("trialweave_numerics.meta.stacking.SLOPE_SPREAD", 1e-6):
        two, one = (
            blurred_and_exact(design, 0, **adjusted, **each)[1]["overall"]
            for each in ({"method": "two-stage", "pooling": "common"}, ONE_STAGE_COMMON)
        )
    assert (two.estimate, two.se) == pytest.approx((one.estimate, one.se), abs=1e-3 * one.se)


@pytest.mark.parametrize(
    ("outcome", "slope", "skew"), [("survival", 1.2, 1), ("count", 0.6, 0.8), ("continuous", 3, 0)]
)
def test_one_stage_keeps_its_result_beside_a_strong_or_skewed_adjuster(outcome, slope, skew):
    design = Design(outcome, ((8, 120, 0),), -0.5, 0, moderated=True, slope=slope, skew=skew)
    options = {"method": "one-stage", "moderators": [], "adjust": ["x"]}
    blurred, exact = blurred_and_exact(design, 4, **options)
    assert gap(blurred, exact) < 0.3
    errors = [each["overall"].se for each in blurred]
    assert errors == pytest.approx([exact["overall"].se] * 4, rel=0.15)


def test_counts_in_tiny_trials_start_near_their_rate_ratio():
    design = Design("count", ((40, 8, 0),), -1.4, 0, baseline=1)
    assert gap(*blurred_and_exact(design, 4, method="two-stage")) < 0.5


def errors_beside(blurred, exact, key):
    """The root mean square gap of the standard errors, as a share."""
    return np.sqrt(np.mean([(each[key].se / exact[key].se - 1) ** 2 for each in blurred]))


def test_counts_in_centres_of_five_keep_the_error_of_a_strong_moderators_interaction():
    design = Design("count", ((30, 5, 0),), 0.5, 0.4, moderated=True, slope=1.5)
    assert errors_beside(*blurred_and_exact(design, 4, method="two-stage"), "treatment:x") < 0.3


def test_noise_does_not_choose_the_estimator_for_counts_in_trials_of_twelve():
    design = Design("count", ((20, 12, 0),), -0.5, 0.2, baseline=1)
    plan, random = plan_for(design, method="two-stage"), np.random.default_rng(0)
    cohorts = {
        f"t{i}": simulate(design, plan.analyses["only"].rows(plan), random, 12) for i in range(20)
    }
    for policy in "open", *["standard"] * 3:
        assert analyse(plan, cohorts, random, policy).from_scores == ["overall"]


def test_a_random_interaction_in_centres_of_five_has_only_the_noise_that_it_declares():
    design = Design("continuous", ((30, 5, 0),), 0.5, 0.4, moderated=True)
    with patch.object(answers, "lacking_noise", wraps=answers.lacking_noise) as lacking:
        assert gap(*blurred_and_exact(design, 6, method="two-stage"), "treatment:x") < 0.3
    assert not any(answers.lacking_noise(*call.args).any() for call in lacking.call_args_list)


@pytest.mark.parametrize(("size", "slope"), [(100, 1), (400, 2)])
def test_a_linear_model_with_a_strong_adjuster_takes_one_round(size, slope):
    design = Design("continuous", ((8, size, 0),), 0.5, 0.2, moderated=True, slope=slope)
    with patch.object(Shortcut, "add_up", autospec=True, side_effect=Shortcut.add_up) as totals:
        found = blurred_and_exact(design, 6, method="one-stage", moderators=[], adjust=["x"])
    assert totals.call_count == 6
    assert gap(*found) < 0.2
    assert errors_beside(*found, "overall") < 0.1
