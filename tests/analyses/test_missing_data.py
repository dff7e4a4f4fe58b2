"""Regressions on trials with gaps: who is kept, weighting, imputation and the tipping point."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, logit

import missing_data
import trialweave
from direct_sites import analysed
from simulated import COVARIATES, plan, trials
from trialweave.report.contents import Contents
from trialweave.running import read_plan
from trialweave_numerics.missing.draws import drawn_events, drawn_numbers

COMMON = {"method": "two-stage", "pooling": "common"}
METHODS = {
    "two": COMMON,
    "one": {"method": "one-stage", "effects": "common"},
    "network": {"method": "network", "pooling": "common"},
}


def directly(sites, policy="open", binary=False, **options):
    return analysed(plan(binary=binary, only=options), sites, policy)["only"]


def first(result):
    return next(iter(result.estimates.values()))


def interaction(result):
    return next(each for key, each in result.estimates.items() if key.endswith(":age"))


def blanked(sites, column, share, seed=0):
    random = np.random.default_rng(seed)
    return {
        name: frame.assign(**{column: frame[column].mask(random.random(len(frame)) < share)})
        for name, frame in sites.items()
    }


@pytest.mark.parametrize("policy", ["open", "standard"])
@pytest.mark.parametrize("method", METHODS)
def test_a_missing_adjuster_costs_no_person_and_no_trial(method, policy):
    whole, options = trials([200] * 4), METHODS[method] | {"adjust": ["age", "sex"]}
    sites = blanked(blanked(whole, "age", 0.3), "sex", 0.2, seed=1)
    sites["s01"] = sites["s01"].drop(columns="age")
    sites["s02"] = sites["s02"].assign(sex=np.nan)
    kept, full = directly(sites, policy, **options), first(directly(whole, **options))
    assert (kept.n, kept.sites_left_out) == (800, {})
    # What the adjusters explained is partly lost, and nothing else.
    assert first(kept).estimate == pytest.approx(full.estimate, abs=0.8 * full.se)
    assert first(kept).se == pytest.approx(1.05 * full.se, rel=0.08)


@pytest.mark.parametrize("method", METHODS)
def test_a_missing_moderator_costs_only_the_interactions_information(method):
    sites, options = blanked(trials([200] * 3), "age", 0.3), METHODS[method] | {"moderators": "age"}
    sites["s02"] = sites["s02"].assign(age=np.nan)
    kept, dropped = (directly(sites, **options, missing_covariates=way) for way in ("keep", "drop"))
    assert kept.n == 600
    assert dropped.n == sum(len(frame.dropna()) for frame in sites.values())
    assert first(kept).se < 0.8 * first(dropped).se
    for figure in "estimate", "se":
        expected = getattr(interaction(dropped), figure)
        assert getattr(interaction(kept), figure) == pytest.approx(expected, rel=1e-6)


def test_a_trial_without_a_moderator_does_not_move_its_mean():
    sites = trials([200] * 3, mean_age=70)
    sites["s00"] = sites["s00"].assign(age=np.nan)
    whole = plan(covariates={"age": {"type": "number"}}, only=COMMON | {"moderators": "age"})
    at = analysed(whole, sites)["only"].estimates["treatment"].at
    assert at["age"] == pytest.approx(70, abs=1.5)


@pytest.mark.parametrize(
    "design", ["ignored", "weighted", "imputed", "both", "kept", "events-imputed"]
)
def test_large_trials_show_no_bias_where_a_method_claims_none(design):
    chosen = missing_data.DESIGNS[design]
    analyses = {
        name: options | {"imputations": 5} if "impute" in options.values() else options
        for name, options in chosen.analyses.items()
    }
    found = missing_data.errors(chosen._replace(sizes=(8000, 8000), analyses=analyses), range(1))
    for (name, key), (error, se, _) in found.items():
        if "not valid" not in name:
            assert abs(error) < 3 * se, (name, key)
        elif key == "overall":
            assert abs(error) > 6 * se


def test_intervals_cover_through_the_gate():
    """So few runs show only gross faults. The benchmark measures it."""
    design = missing_data.DESIGNS["kept"]._replace(sizes=(120, 120))
    for error, se, covered in missing_data.errors(design, range(30)).values():
        assert abs(error.mean()) < 0.5 * error.std()
        assert se.mean() == pytest.approx(error.std(), rel=0.35)
        assert covered.mean() > 0.85


@pytest.mark.parametrize("binary", [False, True])
@pytest.mark.parametrize("handling", ["weight", "impute"])
@pytest.mark.parametrize("method", METHODS)
def test_with_nothing_to_predict_by_they_know_what_the_completers_do(method, handling, binary):
    """Counting the imputed as real would make the standard error 29% too small."""
    sites = blanked(trials([300] * 2, binary=binary), "y", 0.5)
    plain = first(directly(sites, "standard", binary, **METHODS[method]))
    options = METHODS[method] | {"missing_outcomes": handling, "auxiliary": []}
    found = first(directly(sites, "standard", binary, **options))
    assert found.estimate == pytest.approx(plain.estimate, abs=0.5 * plain.se)
    assert found.se == pytest.approx(plain.se, rel=0.14)


@pytest.mark.parametrize("sizes", [[3000], [12] * 60], ids=["large", "tiny"])
def test_jumping_to_reference_leaves_the_effect_in_those_who_stayed(sizes):
    sites = blanked(trials(sizes, effect=3, slope=0), "y", 0.3)
    options = METHODS["one"] | {"missing_outcomes": "jump-to-reference", "imputations": 5}
    found = first(directly(sites, "standard", **options))
    stayed = pd.concat(sites.values()).query("arm == 1").y.notna().mean()
    assert found.estimate == pytest.approx(3 * stayed, abs=2.5 * found.se)
    assert found.upper < 2.7


@pytest.mark.parametrize("policy", ["open", "standard"])
@pytest.mark.parametrize("method", ["two", "one"])
def test_imputing_a_variable_that_trials_never_measured_restores_their_odds_ratio(method, policy):
    whole = trials([4000] * 2, binary=True, effect=1, slope=0)
    for seed, frame in enumerate(whole.values()):
        noise = np.random.default_rng(seed).logistic(size=len(frame))
        frame["y"] = 1 * (frame.arm + 1.5 * (frame.age - 63) / 10 + noise > 0)
    sites = whole | {"s01": whole["s01"].assign(age=np.nan)}
    options = METHODS[method] | {"adjust": "age"}
    full, kept = (first(directly(each, policy, True, **options)) for each in (whole, sites))
    imputed = directly(sites, policy, True, **options, missing_covariates="impute")
    assert kept.estimate < full.estimate - 2 * full.se
    assert first(imputed).estimate == pytest.approx(full.estimate, abs=full.se)


@pytest.mark.parametrize("handling", ["weight", "impute"])
def test_tiny_trials_allow_for_what_foretells_the_loss(handling):
    sites = trials([12] * 30, slope=0)
    for frame in sites.values():
        lost = (frame.age - 60) * (2 * frame.arm - 1) > 5
        frame["y"] = (frame.y + (frame.age - 60) / 5).mask(lost)
    options = METHODS["one"] | {"missing_outcomes": handling, "auxiliary": "age"}
    found = first(directly(sites, "standard", **options))
    assert first(directly(sites, **METHODS["one"])).upper < 0
    assert found.estimate == pytest.approx(0.5, abs=2.5 * found.se)
    assert found.se < 0.3


def test_imputations_do_not_depend_on_the_order_of_the_file():
    sites = blanked(blanked(trials([80] * 2), "y", 0.3), "age", 0.3, seed=1)
    shuffled = {name: frame.sample(frac=1, random_state=1) for name, frame in sites.items()}
    options = COMMON | {"moderators": "age", "imputations": 5}
    options |= {"missing_outcomes": "impute", "missing_covariates": "impute"}
    found = [directly(each, "standard", **options).estimates for each in (sites, shuffled)]
    assert found[0] == found[1]


@pytest.mark.parametrize("draw", [drawn_numbers, drawn_events])
def test_draws_carry_the_uncertainty_of_their_model(draw):
    """The mean of 2,000 draws varies as the mean of the 100 known values does."""
    random, known = np.random.default_rng(0), np.arange(2100) < 100
    values = np.where(known, np.arange(2100) % 2, np.nan)
    means = draw(np.empty((2100, 0)), values, known, 400, random)[:, ~known].mean(axis=1)
    assert means.std() == pytest.approx(0.5 * np.sqrt(1 / 100 + 1 / 2000), rel=0.12)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"missing_outcomes": "impute", "cluster": "sex"}, 'use "weight"'),
        ({"missing_outcomes": "weight", "variance": "model"}, "weighting needs robust"),
        ({"auxiliary": "age"}, "use adjust"),
        ({"imputations": 50}, "imputations needs"),
        ({"missing_outcomes": "weight", "outcome": {"column": "y", "type": "count"}}, "`adjust`"),
        ({"missing_outcomes": "impute", "outcome": {"column": "y", "type": "count"}}, "`adjust`"),
    ],
)
def test_options_that_do_not_go_together_are_refused(options, words):
    with pytest.raises(trialweave.InputError, match=words):
        read_plan(plan(only=COMMON | options))


def losing(binary):
    """The first trial loses 40% of its treated, and the second 20%. A centre loses everyone."""
    sites = trials([400, 400, 14], binary=binary, effect=0.7, slope=0)
    for frame, share in zip(sites.values(), (0.4, 0.2, 1), strict=True):
        frame["y"] = frame.y.mask(
            frame.index < len(frame) * np.maximum(frame.arm * share, share // 1)
        )
    sites["s01"]["sex"] = np.nan
    return sites


@pytest.fixture(scope="module")
def results():
    whole = plan(a=COMMON, adjusted=COMMON | {"adjust": "sex"})
    return trialweave.run(whole, local=losing(binary=False), policy="open")


def test_at_the_tipping_point_the_interval_meets_no_effect(results):
    found, sites = results.analyses["a"], losing(binary=False)
    assert set(found.tipping_point.arms) == {"treated"}
    shift = found.tipping_point.arms["treated"].shift
    for frame in sites.values():
        frame["y"] = frame.y.fillna(frame.y[frame.arm == 1].mean() + shift)
    weights, effects = found.estimates["overall"].weights, {}
    for name in weights:
        effects[name] = sites[name].groupby("arm").y.mean().diff().iloc[1]
    moved = sum(weights[name] * effects[name] for name in weights)
    assert moved == pytest.approx(first(found).estimate - first(found).lower, abs=1e-6)
    assert f"{-shift:.1f} (" in " ".join(results.summary().split())
    assert "Tipping point" in [each.part.title for each in Contents(results).exhibits]


def test_an_interval_that_ends_at_no_effect_tips_on_the_slightest_change():
    sites = losing(binary=False)
    whole = plan(a=COMMON)
    lower = first(trialweave.run(whole, local=sites, policy="open").analyses["a"]).lower
    sites = {name: own.assign(y=own.y - own.arm * (lower - 1e-4)) for name, own in sites.items()}
    summary = trialweave.run(whole, local=sites, policy="open").summary()
    assert "turns on the slightest change" in " ".join(summary.split())


def test_a_binary_tipping_point_is_in_the_dropouts_odds():
    sites = {"s00": losing(binary=True)["s00"]}
    found = trialweave.run(plan(binary=True, a=COMMON), local=sites, policy="open").analyses["a"]
    arm = found.tipping_point.arms["treated"]
    control, treated = sites["s00"].groupby("arm").y.mean()
    shifted = expit(logit(treated) + np.array(arm.shifts))
    risks = (1 - arm.missing) * treated + arm.missing * shifted
    # Its risks have a half added to each cell.
    assert arm.estimates == pytest.approx(logit(risks) - logit(control), abs=0.02)
    margin = first(found).estimate - first(found).lower
    assert np.interp(arm.shift, arm.shifts, arm.estimates) == pytest.approx(margin, abs=0.005)


def test_the_flow_and_the_table_count_everyone_randomised(results):
    checks, people = results.checks["adjusted"], pd.concat(losing(binary=False).values())
    assert list(checks.flow.randomised) == np.bincount(people.arm).tolist()
    assert list(checks.flow.analysed) == np.bincount(people.arm[people.y.notna()]).tolist()
    assert sum(each.randomised for each in checks.missing) == len(people)
    assert sum(each.outcome for each in checks.missing) == people.y.isna().sum()
    assert [each.uncollected for each in checks.missing if each.trial == "s01"] == [["sex"]]


def test_gaps_are_named_for_what_they_are(results):
    result = results.analyses["adjusted"]
    assert "not collected" not in result.sites_left_out["s02"]
    said = " ".join(results.summary().split())
    assert "sex was not collected" in said
    assert "lack the outcome unequally" in said


def test_losses_that_leave_the_arms_unlike_are_not_taken_for_bad_randomisation():
    frame = trials([600])["s00"]
    frame["y"] = frame.y.mask((frame.arm == 1) & (frame.age > 60))
    results = trialweave.run(plan(a=COMMON | {"adjust": "age"}), local={"s00": frame})
    assert [each.check for each in results.checks["a"].findings] == ["missing"]


def test_trials_without_gaps_have_no_finding_table_or_tipping_point():
    results = trialweave.run(plan(a=COMMON | {"adjust": "age"}), local=trials([100] * 3))
    assert (results.checks["a"].findings, results.checks["a"].missing) == ([], [])
    assert results.analyses["a"].tipping_point is None


def test_a_moderator_that_a_trial_never_collected_gets_no_estimate_from_rounding_error():
    covariates = COVARIATES | {"dose": {"type": "number"}}
    options = {"method": "two-stage", "moderators": ["dose", "sex", "age"], "imputations": 5}
    whole = plan(binary=True, covariates=covariates, a=options | {"missing_covariates": "impute"})
    for seed in range(4):
        sites = trials([300, 300], seed, binary=True)
        sites["s00"]["dose"], sites["s01"]["dose"] = np.arange(300) % 7, np.nan
        sites["s01"].loc[:20, "age"] = np.nan
        own = analysed(whole, sites, "open")["a"].trials["s01"].estimates
        assert "treatment:dose" not in own
        assert "treatment:age" in own
