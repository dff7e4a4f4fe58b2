"""The default CATE analysis, through the gate, under the standard policy."""

import numpy as np
import pandas as pd
import pytest

import trialweave
from simulated import plan, trial, trials
from trialweave.running import rebuild
from trialweave_numerics.average_effect import average_effect

NUMBERS = {name: {"type": "number"} for name in "abc"}


def people(n, rng):
    return pd.DataFrame(rng.normal(size=(n, 3)), columns=list("abc"))


def federation(sizes, effect, seed):
    rng, sites = np.random.default_rng(seed), {}
    for site, n in enumerate(sizes):
        x = people(n, rng).assign(arm=rng.permutation(n) % 2)
        sites[f"s{site}"] = x.assign(y=x.c + x.arm * effect(x, site) + rng.normal(size=n))
    return sites


def fit(sites, covariates=NUMBERS, binary=False, out=None, strata=None, **options):
    options = {"method": "cate", "diagnostics": False, **options}
    whole = plan(binary=binary, covariates=covariates, only=options)
    whole["treatment"] |= {"strata": strata} if strata else {}
    return trialweave.run(whole, local=sites, out=out)


def errors(results, effect, site):
    """The mean squared error and the coverage on fresh people."""
    found = results.predict(
        people(500, np.random.default_rng(0)).assign(site=f"s{site}"), analysis="only"
    )
    truth = effect(found, site)
    return np.mean((found.cate - truth) ** 2), truth.between(found.lower, found.upper).mean()


def box(x, site):
    return 1.5 * (x.a > 0.3) * (x.b < 0.5) + 0.4 * site


@pytest.fixture(scope="module")
def boxed():
    return fit(federation([400] * 5, box, 1))


def test_a_shared_box_and_each_sites_level_are_recovered_in_six_rounds(boxed):
    # Now and then the noise moves an edge of the box, so one data set would be a lottery.
    runs = [boxed, *(fit(federation([400] * 5, box, seed)) for seed in (22, 23))]
    found = [np.mean([errors(run, box, site) for site in range(5)], axis=0) for run in runs]
    error, coverage = np.median(found, axis=0)
    result = boxed.analyses["only"]
    assert (boxed.rounds, result.aggregation, result.n) == (6, "hierarchical", 2000)
    assert error < 0.1  # the box alone has variance 0.44
    assert coverage > 0.9
    assert max(result.heterogeneity.p, result.heterogeneity.between_trials_p) < 0.01


def test_a_new_settings_interval_spans_the_differences_among_sites(boxed):
    profiles = people(200, np.random.default_rng(2))
    new, own = (boxed.predict(x, analysis="only") for x in (profiles, profiles.assign(site="s2")))
    assert np.mean([box(new, site).between(new.lower, new.upper) for site in range(5)]) > 0.95
    assert new.se.mean() > 2 * own.se.mean()


def test_a_constant_effect_is_fitted_as_nearly_constant():
    def constant(x, site):
        return 0.5 + 0 * x.a

    results = fit(federation([400] * 4, constant, 3))
    own = [each.estimates["overall"].estimate for each in results.analyses["only"].trials.values()]
    # Despite searching for moderators, it beats the sites' own averages, which assume none.
    error = np.mean([errors(results, constant, site)[0] for site in range(4)])
    assert error < 0.8 * np.mean(np.square(np.subtract(own, 0.5)))
    assert results.analyses["only"].heterogeneity.p > 0.05


def test_an_odd_site_stands_apart_and_does_not_stop_the_others():
    def effect(x, site):
        return x.a + x.b.abs() if site else -x.c

    found = []
    for seed in (4, 5, 6):
        whole = fit(federation([400] * 5, effect, seed))
        unusual = [trial.unusual for trial in whole.analyses["only"].trials.values()]
        assert unusual[0] > 0.9 > 0.3 > max(unusual[1:])
        found.append([errors(whole, effect, site)[0] for site in (0, 1)])
    odd, usual = np.mean(found, axis=0)
    # At one site each coefficient costs 0.01, so an intercept and all three lines would cost 0.04.
    assert odd < 0.05
    assert usual < 0.03


@pytest.mark.parametrize("sizes", [[1200], [800, 400]])
def test_one_or_two_sites_still_find_the_box(sizes):
    assert errors(fit(federation(sizes, box, 5)), box, 0)[0] < 0.12


def test_sites_too_small_to_answer_alone_count_through_the_masked_sums():
    sites = federation([60, 60, *[8] * 12], lambda x, site: 6.0 * (site > 1), 6)
    result = fit(sites).analyses["only"]
    assert (len(result.sites_pooled), result.sites_left_out) == (12, {})
    assert result.estimates["overall"].estimate > 2


def test_trials_with_one_or_two_people_in_an_arm_count_too():
    sites = federation([60, 60, *[3] * 20], lambda x, site: 6.0 * (site > 1), 6)
    result = fit(sites).analyses["only"]
    assert result.n == 180
    assert result.estimates["overall"].estimate == pytest.approx(6 * 60 / result.n, abs=0.7)


def test_trials_of_two_disturb_neither_test():
    result = fit(federation([200, 200, 200, 2, 2, 3], lambda x, site: x.a, 17)).analyses["only"]
    assert result.heterogeneity.p < 0.001 < result.heterogeneity.between_trials_p


def test_small_trials_can_be_left_out_of_every_sum():
    sites = federation([60, 60, 60, *[8] * 6], lambda x, site: 6.0 * (site > 2), 6)
    result = fit(sites, small_sites="leave-out", diagnostics=True).analyses["only"]
    assert (result.n, result.sites_pooled, len(result.sites_left_out)) == (180, [], 6)
    assert abs(result.estimates["overall"].estimate) < 0.5


def test_long_tails_in_the_outcome_and_covariates_make_no_site_wild():
    rng, sites = np.random.default_rng(15), {}
    for site in range(4):
        x = np.exp(1.3 * people(300, rng)).assign(arm=np.arange(300) % 2)
        effect = 0.5 * np.log(x.b)
        sites[f"s{site}"] = x.assign(y=0.3 * x.a + x.arm * effect + rng.standard_t(2.5, 300))
    profiles = np.exp(1.3 * people(2000, rng)).assign(site=list(sites) * 500)
    found = fit(sites).predict(profiles, analysis="only")
    # The effect has a variance of 0.42.
    assert np.square(found.cate - 0.5 * np.log(found.b)).groupby(found.site).mean().max() < 0.15


def test_many_sites_of_forty_give_finite_and_useful_models():
    def effect(x, site):
        return 1 + x.a

    results = fit(federation([40] * 12, effect, 7))
    assert max(errors(results, effect, site)[0] for site in range(12)) < 0.5


def test_a_constant_odds_ratio_gives_risk_differences_that_follow_the_baseline_risk():
    def risk(x, arm):
        return 1 / (1 + np.exp(2 - 1.2 * x.a + arm))

    def effect(x, site):
        return risk(x, 1) - risk(x, 0)

    rng, sites = np.random.default_rng(8), federation([1000] * 3, effect, 8)
    sites = {name: x.assign(y=1 * (rng.random(1000) < risk(x, x.arm))) for name, x in sites.items()}
    # The true risk difference has a variance of 0.004.
    assert errors(fit(sites, binary=True), effect, 0)[0] < 0.0012


def test_noise_that_grows_with_a_covariate_does_not_pass_for_an_effect():
    def line(x, site):
        return 0.3 + 0.4 * x.a

    found = []
    for seed in range(3):
        rng, sites = np.random.default_rng(seed), federation([600] * 4, line, seed)
        for x in sites.values():
            x["y"] = x.c + x.arm * line(x, 0) + rng.normal(size=len(x)) * np.exp(0.7 * x.b)
        results = fit(sites)
        found.append(np.mean([errors(results, line, site) for site in range(4)], axis=0))
    error, coverage = np.median(found, axis=0)
    assert error < 0.025  # the line has variance 0.16
    assert coverage > 0.9


@pytest.mark.parametrize("kind", ["count", "continuous"])
def test_a_constant_ratio_of_counts_or_costs_gives_the_largest_effects_to_those_who_have_most(kind):
    def mean(x, arm):
        return np.exp(0.6 * x.a + 0.3 * x.b - 0.6 * arm)

    rng, sites = np.random.default_rng(4), federation([700] * 5, box, 4)
    for x in sites.values():
        x["y"] = mean(x, x.arm) * rng.lognormal(-0.32, 0.8, len(x))
        x["y"] = rng.poisson(x.y) if kind == "count" else x.y
    whole = plan(covariates=NUMBERS, only={"method": "cate", "diagnostics": False})
    results = trialweave.run(whole | {"outcome": {"column": "y", "type": kind}}, local=sites)
    found = results.predict(people(1000, rng).assign(site=[*sites] * 200), analysis="only")
    truth, most = mean(found, 1) - mean(found, 0), mean(found, 0) > 2
    assert np.polyfit(truth, found.cate, 1)[0] == pytest.approx(1, abs=0.25)
    assert found.cate.mean() == pytest.approx(truth.mean(), rel=0.2)
    assert truth.between(found.lower, found.upper)[most].mean() > 0.85


def test_a_cost_that_most_people_do_not_have_keeps_its_effects():
    rng, sites = np.random.default_rng(5), federation([1500] * 4, box, 5)
    for x in sites.values():
        sizes = rng.gamma(2, 0.5, len(x)) * (1 + x.arm * np.where(x.a > 0, 1, -0.5))
        x["a"], x["y"] = np.sign(x.a), sizes * (rng.random(len(x)) < 0.15)
    profiles = pd.DataFrame({"a": [-1, 1] * 4, "b": 0, "c": 0, "site": np.repeat([*sites], 2)})
    found = fit(sites).predict(profiles, analysis="only")
    assert found.groupby("a").cate.mean().tolist() == pytest.approx([-0.075, 0.15], abs=0.04)


@pytest.mark.parametrize("covariates", [{}, {"g": {"type": "category", "levels": [0, 1]}}])
def test_with_few_kinds_of_people_no_term_is_taken_to_be_missed(covariates):
    sites = federation([500] * 3, lambda x, site: 0.5, 6)
    results = fit({name: x.assign(g=1 * (x.a > 0)) for name, x in sites.items()}, covariates)
    found = results.predict(pd.DataFrame({"g": [0, 1], "site": "s0"}), analysis="only")
    assert found.se.max() < 2 * results.analyses["only"].estimates["overall"].se


def test_beside_one_large_trial_tiny_ones_get_an_interval_on_the_outcomes_scale():
    results = fit(federation([500, 8, 8], lambda x, site: 0.5, 7))
    found = results.predict(pd.DataFrame({"a": [0], "b": 0, "c": 0, "site": "s1"}), analysis="only")
    assert 0.1 < found.se.item() < 0.6


def in_clusters(rng, clusters, size):
    """The effect is 0.3, and `a` and `b` are of whole clusters."""
    cluster = np.repeat(np.arange(clusters), size)
    a, b, own = rng.normal(size=(3, clusters))[:, cluster]
    x = people(len(cluster), rng).assign(a=a, b=b, ward=cluster, arm=cluster % 2)
    return x.assign(y=0.3 * x.arm + own / 3 + rng.normal(size=len(x)))


def test_trials_of_a_few_clusters_are_not_said_to_differ_or_fitted_apart():
    rng, found = np.random.default_rng(8), []
    for _ in range(4):
        results = fit({f"s{k}": in_clusters(rng, 4, 40) for k in range(8)}, cluster="ward")
        error = np.mean([errors(results, lambda x, _: 0.3 + 0 * x.a, k)[0] for k in range(8)])
        found.append((error, results.analyses["only"].heterogeneity.between_trials_p))
    error, p = np.median(found, axis=0)
    assert error < 0.06  # a trial's own average has a variance of 0.14
    assert p > 0.1


def test_covariates_of_whole_clusters_leave_an_averages_variance_honest():
    rng, found = np.random.default_rng(9), []
    for x in (in_clusters(rng, 10, 30) for _ in range(600)):
        data = x.y.to_numpy(), x.arm.to_numpy(float), np.full(300, 0.5), x.ward.to_numpy()
        lines = x[["a", "b", "c"]].to_numpy(copy=True)
        found.append(average_effect(*data, lines[:, :0], lines)[1:3])
    effects, variances = np.transpose(found)
    assert variances.mean() == pytest.approx(effects.var(), rel=0.17)


def test_a_category_and_missing_values_can_modify_the_effect():
    rng, sites = np.random.default_rng(9), {}
    for site in range(3):
        x = trial(500, [9, site], effect=0, slope=0)
        blank = rng.random(500) < 0.3
        y = x.y + x.arm * (1.0 * (x.sex == "M") - 1.5 * blank)
        sites[f"s{site}"] = x.assign(y=y, age=x.age.mask(blank))
    profiles = pd.DataFrame({"age": [60, 60, np.nan], "sex": ["F", "M", "M"], "site": "s0"})
    found = fit(sites, plan()["covariates"]).predict(profiles, analysis="only")
    assert found.cate.tolist() == pytest.approx([0, 1, -0.5], abs=0.35)


def test_the_outcomes_origin_and_unit_do_not_matter():
    sites, profiles = federation([200] * 3, box, 10), people(50, np.random.default_rng(0))
    rescaled = {name: x.assign(y=1e9 + 1e3 * x.y) for name, x in sites.items()}
    plain, other = (fit(each).predict(profiles, analysis="only") for each in (sites, rescaled))
    # Other data draw other noise, so the two fits agree only within their intervals.
    assert (other.cate / 1e3).between(plain.lower, plain.upper).mean() > 0.9


def test_randomising_clusters_widens_the_intervals():
    rng, sites = np.random.default_rng(11), {}
    for site, x in federation([400] * 3, box, 11).items():
        ward = np.arange(400) // 10
        sites[site] = x.assign(
            ward=ward, arm=ward % 2, y=rng.normal(size=40)[ward] + rng.normal(size=400)
        )
    naive, clustered = (
        fit(sites, **options).analyses["only"] for options in ({}, {"cluster": "ward"})
    )
    assert 1.8 < clustered.estimates["overall"].se / naive.estimates["overall"].se < 3


def test_a_modifier_that_varies_within_clusters_keeps_its_precision():
    rng, sites = np.random.default_rng(12), federation([500] * 3, box, 12)
    ward = np.arange(500) // 25
    for x in sites.values():
        x["ward"], x["arm"] = ward, ward % 2
        x["y"] = rng.normal(0, 0.7, 20)[ward] + x.arm * (1 + 0.4 * x.a) + rng.normal(size=500)
    results = fit(sites, cluster="ward")
    found = results.predict(pd.DataFrame({"a": [-1, 1], "b": 0, "c": 0}), analysis="only")
    assert results.analyses["only"].heterogeneity.p < 0.001
    assert found.cate.diff()[1] == pytest.approx(0.8, abs=0.25)  # its standard error is 0.1


def test_a_spike_at_zero_is_not_merged_with_the_values_above_it():
    rng, sites = np.random.default_rng(13), federation([600] * 4, box, 13)
    for x in sites.values():
        x["a"] = np.where(rng.random(600) < 0.35, 0, np.ceil(rng.exponential(7, 600)))
        x.loc[:3, "a"] = 0.5
        x["y"] = 2 * x.arm * (x.a > 0) + rng.normal(size=600)
    profiles = pd.DataFrame({"a": [0, 1, 5], "b": 0, "c": 0, "site": "s0"})
    found = fit(sites).predict(profiles, analysis="only")
    assert found.cate.tolist() == pytest.approx([0, 2, 2], abs=0.3)


def test_a_heap_at_a_value_that_is_not_round_does_not_throw_the_fit():
    """As where incomes are top-coded."""
    rng, sites = np.random.default_rng(14), federation([700] * 4, box, 14)
    for x in sites.values():
        x["a"] = rng.normal(17_000, 12_000, 700).clip(0, 25_564.67)
        x["y"] = x.a / 5000 + x.arm * x.a / 15_000 + rng.normal(size=700)
    profiles = pd.DataFrame({"a": [0, 15_000, 25_000, 25_564.67], "b": 0, "c": 0, "site": "s0"})
    found = fit(sites).predict(profiles, analysis="only")
    assert found.cate.tolist() == pytest.approx((profiles.a / 15_000).tolist(), abs=0.25)


PERIODS = {"c": {"type": "number"}, "period": {"type": "category", "levels": ["early", "late"]}}


def periods(sizes, late_chance, seed):
    """The outcome is 2 higher in the late period, and the effect is 1 throughout."""
    rng, sites = np.random.default_rng(seed), {}
    for site, n in enumerate(sizes):
        late = rng.random(n) < 0.4
        arm = 1 * (rng.random(n) < np.where(late, late_chance, 0.5))
        x = people(n, rng).assign(period=np.where(late, "late", "early"), arm=arm)
        x["a"] = np.where(late, 10, 0) + rng.integers(10, size=n)
        sites[f"s{site}"] = x.assign(y=2 * late + arm + rng.normal(size=n))
    return sites


@pytest.mark.parametrize(
    ("covariates", "strata"),
    [(PERIODS, None), ({"c": PERIODS["c"]}, ["period"]), (NUMBERS, None)],
    ids=["a category", "declared strata", "a number"],
)
def test_a_change_of_allocation_biases_neither_the_average_nor_the_model(covariates, strata):
    sites = periods([600] * 3, 0.8, 14)
    results = fit(sites, covariates, strata=strata)
    # The crude difference is 1.6, and the standard error 0.05.
    assert results.analyses["only"].estimates["overall"].estimate == pytest.approx(1, abs=0.15)
    found = results.predict(sites["s0"][list(covariates)].assign(site="s0"), analysis="only")
    assert np.mean((found.cate - 1) ** 2) < 0.03


def test_a_change_of_allocation_that_no_small_trial_can_see_does_not_bias_their_average():
    errors = []
    for x in periods([30] * 400, 0.1, 3).values():
        data = x.y.to_numpy(), x.arm.to_numpy(float), np.full(30, x.arm.mean()), np.arange(30)
        lines = np.column_stack([x.period == "late", x.b, x.c])
        errors.append(average_effect(*data, lines[:, :0], lines).effect - 1)
    assert abs(np.mean(errors)) < 0.07


@pytest.mark.parametrize(
    ("sizes", "covariates", "options", "words"),
    [
        ([400] * 2, PERIODS, {}, "period is late"),
        ([400] * 2, PERIODS, {"strata": ["period"]}, "period is late"),
        ([30] * 8, PERIODS, {}, "period is late"),
        ([400] * 2, NUMBERS, {}, "a > 9"),
        ([400] * 2, PERIODS, {"aggregation": "none", "learner": "linear"}, "period is late"),
    ],
)
def test_a_group_with_one_arm_is_named_and_gets_no_confident_effect(
    sizes, covariates, options, words
):
    results = fit(periods(sizes, 0, 15), covariates, **options)
    result = results.analyses["only"]
    assert any(f"was treated where {words}" in warning for warning in result.warnings)
    overall = result.estimates["overall"]
    assert overall.estimate == pytest.approx(1, abs=3 * overall.se)
    profiles = pd.DataFrame(
        {"a": [4, 14], "b": 0, "c": 0, "period": ["early", "late"], "site": "s0"}
    )
    early, late = results.predict(profiles, analysis="only").se
    assert late > max(2, 2 * early)


def test_risk_differences_and_their_limits_stay_within_one():
    sites = federation([24] * 3, box, 18)
    sites = {name: x.assign(y=x.arm * (np.arange(24) > 0)) for name, x in sites.items()}
    found = fit(sites, binary=True).predict(people(50, np.random.default_rng(0)), analysis="only")
    assert found.lower.min() >= -1
    assert found.cate.min() > 0.6
    assert found.upper.max() == 1


def test_the_summarys_interval_for_a_new_setting_is_the_calculators():
    results = fit(federation([300] * 4, lambda x, site: 0.6 * site, 19), diagnostics=True)
    summary = results.analyses["only"].diagnostics.new_setting
    found = results.predict(pd.DataFrame({"a": [0], "b": 0, "c": 0}), analysis="only")
    ends = found.lower[0], found.upper[0]
    assert ends == pytest.approx((summary.lower, summary.upper), abs=0.03 * (ends[1] - ends[0]))


@pytest.mark.parametrize(
    "change",
    [{"y": 0}, {"y": 1}, {"a": 3.5, "b": np.nan}],
    ids=["no events", "all events", "idle covariates"],
)
def test_data_with_nothing_to_learn_give_an_effect_near_zero(change):
    sites = federation([80, 60, 8], box, 20)
    sites = {name: x.assign(y=1 * (x.b > 0)).assign(**change) for name, x in sites.items()}
    profiles = pd.DataFrame({"a": [3.5], "b": 0, "c": 0, "site": "s0"})
    found = fit(sites, binary=True).predict(profiles, analysis="only")
    assert found.lower[0] < 0 < found.upper[0]


def test_without_noise_a_trial_with_no_events_is_not_taken_to_be_exact():
    sites = {name: x.assign(y=0) for name, x in federation([200] * 2, box, 20).items()}
    whole = plan(binary=True, covariates=NUMBERS, only={"method": "cate", "diagnostics": False})
    results = trialweave.run(whole, local=sites, policy="open")
    found = results.predict(sites["s0"][list("abc")].assign(site="s0"), analysis="only")
    assert found.cate.abs().max() < 0.01
    assert found.se.between(1e-4, 0.1).all()


def test_with_only_tiny_trials_events_give_an_average_and_measurements_a_reason():
    sites = federation([8] * 12, box, 21)
    assert "standard deviation" in fit(sites).analyses["only"].error
    result = fit({n: x.assign(y=x.arm) for n, x in sites.items()}, binary=True).analyses["only"]
    assert result.estimates["overall"].estimate == pytest.approx(1, abs=0.1)


def test_the_journal_alone_gives_the_same_models(tmp_path):
    results = fit(trials([150] * 3), plan()["covariates"], out=tmp_path)
    assert rebuild(tmp_path).to_dict() == results.to_dict()


def test_the_stroke_trials_small_countries_are_pooled_and_none_is_lost(shared_data):
    countries = ["FRAN", "JAPA", "SRI", "POLA", "NORW", "SWED"]
    whole = {
        "title": "Aspirin",
        "treatment": {"column": "RXASP", "treated": "Y", "control": "N"},
        "outcome": {
            "column": "FDEAD",
            "type": "binary",
            "event": "Y",
            "no_event": "N",
            "missing": ["U"],
        },
        "covariates": {"AGE": {"type": "number"}, "RSBP": {"type": "number"}},
        "analyses": {"only": {"method": "cate", "diagnostics": False}},
    }
    local = {name: shared_data / "ist" / f"{name}.csv" for name in countries}
    result = trialweave.run(whole, local=local).analyses["only"]
    rows = pd.concat(map(pd.read_csv, local.values())).query("FDEAD in ['Y', 'N']")
    risks = (rows.FDEAD == "Y").groupby(rows.RXASP).mean()
    overall = result.estimates["overall"]
    assert result.sites_pooled == ["FRAN", "JAPA"]
    assert overall.estimate == pytest.approx(risks.Y - risks.N, abs=overall.se)


@pytest.mark.parametrize("aggregation", ["hierarchical", "none"])
def test_a_category_of_many_levels_does_not_crowd_a_moderator_out_of_the_test(aggregation):
    sites, rng = federation([300] * 2, lambda x, site: 1.5 * x.b, 3), np.random.default_rng(0)
    sites = {name: x.assign(ward=rng.permutation(300) % 30) for name, x in sites.items()}
    covariates = {"ward": {"type": "category", "levels": list(range(30))}, **NUMBERS}
    options = {"aggregation": aggregation, "diagnostics": aggregation == "none"}
    result = fit(sites, covariates, **options).analyses["only"]
    assert result.heterogeneity.p < 0.01
    assert [each.split(": ")[1][:4] for each in result.warnings if "varies" in each] == ["ward"]
