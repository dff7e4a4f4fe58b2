"""Ordinal and count outcomes, against the values that whole_numbers_reference.R prints."""

import tomllib

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import trialweave
from analyses.real_trials import assert_matches, pooled_rows
from analyses.site_folders import site_folder
from direct_sites import analysed
from trialweave.demo.stand_ins import stand_ins
from trialweave.drafting import draft_plan
from trialweave.running import read_plan
from trialweave_numerics.likelihoods import Outcomes, expand, maximise
from trialweave_numerics.shifted_fits import shifted_fit
from trialweave_protocol.errors import InputError

LEVELS = {"column": "level", "type": "ordinal", "levels": [0, 1, 2, 3, 4]}
COUNTS = {"column": "events", "type": "count", "exposure": "time"}
OUTCOMES = pytest.mark.parametrize("outcome", [LEVELS, COUNTS], ids=["levels", "counts"])
TWO = {"method": "two-stage", "variance": "model"}
ONE = {"method": "one-stage", "effects": "common"}


def synthetic():
    i = np.arange(1, 601)

    def uniform(step):
        return (i * i * step % 1009 + 0.5) / 1009

    arm, trial, x, time = i % 2, i % 3, stats.norm.ppf(uniform(37)), 0.2 + uniform(91)
    linear = 0.5 * arm + 0.6 * x + 0.3 * arm * x + 0.4 * trial
    level = np.searchsorted([-1, 0.5, 1.2, 3], linear + stats.logistic.ppf(uniform(211)))
    events = stats.nbinom.ppf(uniform(211), 2, 2 / (2 + time * np.exp(linear / 2)))
    return pd.DataFrame(
        {"arm": arm, "trial": trial, "x": x, "time": time, "level": level, "events": events}
    )


ROWS = synthetic()
TRIALS = {f"t{trial}": rows for trial, rows in ROWS.groupby("trial")}


def plan(outcome, analyses, seed=1, **treatment):
    return {
        "seed": seed,
        "treatment": {"column": "arm", "treated": 1, "control": 0, **treatment},
        "outcome": outcome,
        "covariates": {"x": {"type": "number", "center": 0}},
        "analyses": analyses,
    }


def fitted(outcome, sites, options, policy="open", seed=1, **treatment):
    return analysed(plan(outcome, {"only": options}, seed, **treatment), sites, policy)["only"]


def matches(estimate, value, se):
    assert_matches(estimate.model_dump(), value, se, 1e-4)


@pytest.mark.parametrize("method", [TWO, ONE], ids=["two", "one"])
@pytest.mark.parametrize(
    ("outcome", "overall", "interaction"),
    [
        (LEVELS, (0.43024931, 0.14915145), (0.22600900, 0.14131690)),
        (COUNTS, (0.23278683, 0.09938807), (0.04899380, 0.09316039)),
    ],
    ids=["polr", "glm.nb"],
)
def test_one_trial_gives_rs_fit(method, outcome, overall, interaction):
    estimates = fitted(outcome, {"all": ROWS}, method | {"moderators": "x"}).estimates
    matches(estimates["overall"], *overall)
    matches(estimates["treatment:x"], *interaction)


def test_trials_or_strata_share_one_overdispersion_as_in_glm_nb():
    by_trial = fitted(COUNTS, TRIALS, ONE | {"adjust": "x"})
    in_strata = fitted(COUNTS, {"all": ROWS}, TWO | {"adjust": "x"}, strata="trial")
    for result in by_trial, in_strata:
        matches(result.estimates["overall"], 0.24052025, 0.09871748)


def test_the_cuts_are_logistic_regressions_or_mantel_and_haenszels():
    alone = fitted(LEVELS, {"all": ROWS}, TWO).distribution
    matches(alone.cuts["2"], 0.33456323, 0.16398345)
    shares = ROWS[ROWS.arm == 1].level.value_counts(normalize=True).sort_index()
    assert alone.treated == pytest.approx(shares.tolist())
    stratified = fitted(LEVELS, TRIALS, TWO).distribution.cuts["2"]
    assert stratified.estimate == pytest.approx(0.3365637, abs=1e-6)
    # R's variance is Robins, Breslow and Greenland's, which needs three more sums for each cut.
    assert stratified.se == pytest.approx(0.1644828, rel=0.01)


def test_unequal_allocation_does_not_confound_the_bars():
    def trial(treated, controls, level):
        arm = np.repeat([1, 0], [treated, controls])
        return pd.DataFrame({"arm": arm, "level": level + np.arange(len(arm)) % 2})

    shown = fitted(LEVELS, {"mild": trial(80, 20, 0), "severe": trial(20, 80, 3)}, TWO).distribution
    assert shown.treated == pytest.approx(shown.control)
    assert shown.treated[2] == 0


def test_the_test_of_proportional_odds_sees_a_treatment_that_spreads_people_out():
    spread = ROWS.assign(level=ROWS.level.where(ROWS.arm == 0, ROWS.level.replace({1: 0, 3: 4})))
    p = [fitted(LEVELS, {"a": rows}, TWO).distribution.proportional_p for rows in (ROWS, spread)]
    assert p[1] < 1e-6 < 0.05 < p[0]


def test_empty_levels_and_the_unit_of_time_change_nothing():
    wider = LEVELS | {"levels": [-1, 0, 1, 1.5, 2, 3, 4, 5]}
    for outcome, other in (LEVELS, wider), (COUNTS, COUNTS | {"per": 365.25}):
        first, second = (fitted(o, TRIALS, TWO).estimates["overall"] for o in (outcome, other))
        matches(second, first.estimate, first.se)


def test_two_levels_are_logistic_and_no_overdispersion_is_poisson():
    design, above = ROWS[["arm", "x"]].to_numpy(float), (ROWS.level > 1).to_numpy()
    for family, plain in ("proportional-odds", "logistic"), ("negative-binomial", "poisson"):
        ours, theirs = (maximise(design, Outcomes(f, 1.0 * above, above)) for f in (family, plain))
        np.testing.assert_allclose(ours.coefficients, theirs.coefficients, atol=1e-8)
        np.testing.assert_allclose(ours.meat(None), theirs.meat(None), rtol=1e-6)
        np.testing.assert_allclose(ours.information, theirs.information, rtol=1e-6)


@pytest.mark.parametrize(
    ("family", "column"), [("proportional-odds", "level"), ("negative-binomial", "events")]
)
def test_the_fit_that_takes_noise_is_the_likelihoods_without_it(family, column):
    design, values = ROWS[["arm", "x"]].to_numpy(float), ROWS[column].to_numpy(float)
    outcomes = Outcomes(family, values, values > 0, exposure=ROWS.time.to_numpy())
    exact, arm = maximise(design, outcomes), ROWS.arm.to_numpy()
    errors = np.sqrt(np.diag(np.linalg.inv(exact.information)))
    found, covariance, influence = shifted_fit(design, outcomes, arm, np.zeros(600), False)
    assert abs(found[0] - exact.coefficients[0]) < 0.02 * errors[0]
    assert np.sqrt(covariance[0, 0]) == pytest.approx(errors[0], rel=0.02)
    shift = arm / 300
    moved = shifted_fit(design, outcomes, arm, shift, False)[0] - found
    assert moved[0] == pytest.approx(shift @ influence[:, 0], rel=0.05)


def test_trials_of_three_leave_no_bias_in_an_odds_ratio():
    """Over every outcome that three people can have, the score at the truth averages to 0."""
    arm, effect = np.array([0.0, 1.0, 1.0]), 0.8
    chances = np.diff(stats.logistic.cdf([-np.inf, -1, 0, 1.2, np.inf] - effect * arm[:, None]))
    sums = np.zeros((2, 2))
    for levels in np.ndindex(4, 4, 4):
        values = np.array(levels, dtype=float)
        for conditional in 0, 1:
            outcomes = Outcomes("proportional-odds", values, values > 0, conditional=conditional)
            at = expand(arm[:, None], outcomes, np.array([effect]))
            sums[conditional] += chances[range(3), levels].prod() * np.r_[at.score, *at.information]
    plain, corrected = sums[:, 0] / sums[:, 1]
    assert abs(corrected) < 0.05 < 0.25 < plain


@OUTCOMES
@pytest.mark.parametrize("policy", ["open", "standard"])
def test_awkward_trials_do_not_stop_the_others(outcome, policy):
    some = ROWS[:40]
    awkward = {
        "zeros": some.assign(level=0, events=0),
        "alike": some.assign(level=2, events=1),
        "separated": some.assign(level=4 * some.arm, events=3 * some.arm),
        "one": some[:1],
        "pair": some[:2],
    }
    analyses = {"two": {"method": "two-stage"}, "one": ONE, "network": {"method": "network"}}
    analyses["two"]["moderators"] = "x"
    for result in analysed(plan(outcome, analyses), TRIALS | awkward, policy).values():
        first = next(iter(result.estimates.values()))
        assert 0 < first.estimate < 3
        assert 0.05 < first.se < 2


@OUTCOMES
def test_no_events_at_all_are_answered_with_noise_and_explained_without(outcome):
    sites = {name: rows.assign(level=0, events=0) for name, rows in TRIALS.items()}
    assert fitted(outcome, sites, TWO, "standard").estimates["overall"].p > 0.05
    with pytest.raises(Exception, match="no finite estimate"):
        fitted(outcome, sites, TWO)


@OUTCOMES
def test_noise_moves_the_pooled_effect_by_a_fifth_of_an_error_at_most(outcome):
    options = {"method": "two-stage", "pooling": "common"}
    exact = fitted(outcome, TRIALS, options).estimates["overall"]
    noisy = [fitted(outcome, TRIALS, options, "standard", s).estimates["overall"] for s in range(8)]
    assert (
        0 < np.sqrt(np.mean([(e.estimate - exact.estimate) ** 2 for e in noisy])) < 0.2 * exact.se
    )
    assert [each.se for each in noisy] == pytest.approx([exact.se] * 8, rel=0.1)


def test_an_extreme_count_is_not_read_from_its_arms_total():
    rows = ROWS[:100].assign(events=np.where(np.arange(100) == 0, 500, ROWS.events[:100]))
    seen = [fitted(COUNTS, {"a": rows}, TWO, "standard", seed).trials["a"] for seed in range(12)]
    assert np.std([each.events_treated for each in seen]) > 150


def test_published_totals_leave_exactly_whoever_lacks_a_time(tmp_path):
    rows = ROWS.assign(time=ROWS.time.where(ROWS.index != ROWS[ROWS.arm == 1].events.idxmax()))
    folder = site_folder(tmp_path, "a", rows, "standard")
    settings = folder / "site.toml"
    settings.write_text('published = ["events"]\n' + settings.read_text())
    result = trialweave.run(plan(COUNTS, {"only": TWO}), local=tmp_path).to_dict()["analyses"][
        "only"
    ]
    assert result["trials"]["a"]["events_treated"] == ROWS[ROWS.arm == 1].events.sum()
    assert result["trials"]["a"]["blurred_effect"]


@pytest.mark.parametrize(
    ("outcome", "column", "value", "words"),
    [
        (COUNTS, "events", -1, "'events': a count is negative"),
        (COUNTS, "events", 1.5, "'events': a count is not a whole number"),
        (COUNTS, "events", 2e6, "'events': a count is over 1,000,000"),
        (COUNTS, "time", 0, "'time': a time at risk is zero or negative"),
        (LEVELS, "level", 7, "'level'.*7.*List it under `levels`"),
    ],
)
def test_a_bad_value_is_named_with_its_cure(outcome, column, value, words):
    rows = ROWS.assign(**{column: ROWS[column].where(ROWS.index != 5, value)})
    with pytest.raises(InputError, match=words):
        fitted(outcome, {"a": rows}, TWO)


@pytest.mark.parametrize(
    ("outcome", "words"),
    [
        (LEVELS | {"levels": [1]}, "two or more levels"),
        (LEVELS | {"levels": [1, 2, 1]}, "listed twice"),
        (LEVELS | {"labels": {"9": "dead"}}, "no level '9'"),
        (LEVELS | {"exposure": "time"}, 'exposure needs type = "count"'),
        (COUNTS | {"levels": [0, 1]}, 'levels needs type = "ordinal"'),
        (COUNTS | {"clip": [0, 2.5]}, "whole number"),
    ],
)
def test_a_plan_with_the_wrong_keys_is_refused(outcome, words):
    with pytest.raises(InputError, match=words):
        read_plan(plan(outcome, {"only": TWO}))


def test_published_rates_by_arm_are_metafors(tmp_path):
    table = pd.DataFrame(
        {
            "study": list("aabbcc"),
            "arm": ["drug", "placebo"] * 3,
            "events": [30, 45, 0, 4, 112, 160],
            "exposure": [100, 98, 12, 11.5, 310, 300],
        }
    )
    wide = table.pivot(index="study", columns="arm")
    wide.columns = [f"{a}_{'treated' if b == 'drug' else 'control'}" for a, b in wide.columns]
    wide.to_csv(tmp_path / "wide.csv")
    table.to_csv(tmp_path / "long.csv", index=False)
    table.assign(n=100, overdispersion=0.8).to_csv(tmp_path / "wider.csv", index=False)
    network = {"method": "network", "reference": "placebo", "measure": "rate-ratio"}
    analyses = {"wide": {"method": "aggregate"}, "long": network, "wider": network}
    analyses = {
        name: options | {"table": str(tmp_path / f"{name}.csv"), "pooling": "common"}
        for name, options in analyses.items()
    }
    results = trialweave.run({"analyses": analyses}).to_dict()["analyses"]
    for name, key in ("wide", "overall"), ("long", "drug vs placebo"):
        assert results[name]["measure"] == "log-rate-ratio"
        assert_matches(results[name]["estimates"][key], -0.40706535, 0.10889373)
        assert any("taken as Poisson" in each for each in results[name]["warnings"])
    assert results["wider"]["estimates"]["drug vs placebo"]["se"] > 0.135
    assert not any("Poisson" in each for each in results["wider"]["warnings"])


def test_differences_are_in_levels_or_in_rates_however_long_each_arm_was_followed():
    random, n = np.random.default_rng(0), 1500
    arm, x = np.arange(n) % 2, random.normal(size=n)
    time = random.uniform(1, 365, n) * (1 + arm)
    rows = pd.DataFrame(
        {"arm": arm, "x": x, "time": time, "level": random.integers(4, size=n) + arm}
    )
    rows["events"] = random.poisson(time / 365 * (3 - arm))
    for outcome, measure, truth in [
        (LEVELS, "mean-level-difference", 1),
        (COUNTS | {"per": 365}, "rate-difference", -1),
    ]:
        analyses = {
            "cate": {"method": "cate", "diagnostics": False, "sites": ["a", "b"]},
            "transport": {"method": "transport", "target": {"n": 500, "means": {"x": 0.2}}},
        }
        results = trialweave.run(plan(outcome, analyses), local={"a": rows[:800], "b": rows[800:]})
        for result in results.to_dict()["analyses"].values():
            first = next(iter(result["estimates"].values()))
            assert result["measure"] == measure
            assert abs(first["estimate"] - truth) < 3 * first["se"] < 0.6


@OUTCOMES
def test_stand_ins_suit_the_plan(outcome):
    whole = plan(outcome, {"only": {"method": "two-stage", "pooling": "common"}})
    assert analysed(whole, stand_ins(read_plan(whole)))["only"].estimates["overall"].lower > 0


def test_init_finds_a_count_with_its_time_at_risk(tmp_path):
    rows = ROWS[["arm", "x", "time", "events"]].set_axis(["arm", "age", "days", "episodes"], axis=1)
    rows.to_csv(tmp_path / "a.csv", index=False)
    outcome = tomllib.loads(draft_plan([tmp_path]))["outcome"]
    assert outcome == {"column": "episodes", "type": "count", "exposure": "days"}


def test_the_report_draws_the_levels_and_notices_another_unit_of_time():
    analyses = {"shift": TWO | {"outcome": LEVELS | {"labels": {"4": "well"}}}, "rate": TWO}
    sites = TRIALS | {"t0": TRIALS["t0"].eval("time = time * 365")}
    results = trialweave.run(plan(COUNTS, analyses), local=sites)
    (bars,) = [name for name in results.figures() if "levels" in name.lower()]
    assert "well" in [each.get_text() for each in results.figure(bars).texts]
    warnings = results.to_dict()["analyses"]["rate"]["warnings"]
    assert any("time may be in another unit at t0" in each for each in warnings)


def test_real_trials_give_rs_fits(shared_data):
    rows = pooled_rows(shared_data / "rhdnase").rename(columns={"trt": "arm", "fev": "x"})
    counts = {"column": "episodes", "type": "count", "exposure": "days"}
    centres = {f"c{name}": own for name, own in rows.groupby("inst")}
    for sites, method, expected in [
        ({"all": rows}, TWO, (-0.28106834, 0.12101111)),
        (centres, ONE, (-0.25424849, 0.11246142)),
    ]:
        matches(fitted(counts, sites, method | {"adjust": "x"}).estimates["overall"], *expected)
    rows = pooled_rows(shared_data / "ist").assign(arm=lambda d: 1 * (d.RXASP == "Y"))
    rows = rows[["arm", "OCCODE", "file"]]
    levels = {"column": "OCCODE", "type": "ordinal", "levels": [1, 2, 3, 4], "missing": [0, 9]}
    for sites, expected in [
        ({"all": rows}, (0.05716896, 0.02618117)),
        (dict(list(rows.groupby("file"))), (0.06028468, 0.03574656)),
    ]:
        matches(fitted(levels, sites, TWO | {"interval": "wald"}).estimates["overall"], *expected)


def counted(*events):
    """Trials of 12 people an arm, from each one's events on control and on treatment."""
    return {
        f"t{place}": pd.DataFrame(
            {
                "arm": np.repeat([0, 1], 12),
                "y": np.r_[tuple(np.bincount(np.arange(n) % 5, minlength=12) for n in each)],
            }
        )
        for place, each in enumerate(events)
    }


def rate_ratio(sites, method, policy="standard", seed=0):
    arms = {"arms": {"c": 0, "t": 1}} if method == "network" else {"treated": 1, "control": 0}
    plan = {
        "seed": seed,
        "treatment": {"column": "arm", **arms},
        "analyses": {"a": {"method": method}},
    }
    plan["outcome"] = {"column": "y", "type": "count"}
    return next(iter(analysed(plan, sites, policy)["a"].estimates.values()))


@pytest.mark.parametrize("method", ["two-stage", "one-stage", "network"])
def test_a_busy_arms_spread_does_not_swamp_a_quiet_arms_events(method):
    random = np.random.default_rng(0)
    arm = np.arange(120) % 2
    sites = {
        "only": pd.DataFrame(
            {"arm": arm, "y": random.poisson(random.gamma(2, 0.5, 120) * 15.0**arm)}
        )
    }
    wanted = rate_ratio(sites, method, "open")
    gaps = [rate_ratio(sites, method, seed=seed).estimate - wanted.estimate for seed in range(8)]
    assert np.sqrt(np.mean(np.square(gaps))) < 0.4 * wanted.se


def test_an_arm_with_no_events_does_not_give_its_trial_the_weight_of_a_network():
    sites = counted((2, 1), (2, 1), (2, 3), (2, 2), (3, 0), (1, 2))
    assert all(abs(rate_ratio(sites, "network", seed=seed).estimate) < 1.5 for seed in range(5))
