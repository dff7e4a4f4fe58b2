"""Networks of trials, against R (network_reference.R) and against what is known exactly."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import simulated
import trialweave
from direct_sites import analysed
from trialweave.analyses.network import predict
from trialweave_numerics.likelihoods import Outcomes
from trialweave_numerics.local_fits import own_effects

R = json.loads(Path(__file__).with_name("network_reference.json").read_text())
POLICIES = "open", "standard"
WALD = {"method": "network", "interval": "wald"}


def of_table(table, **options):
    plan = {"analyses": {"a": WALD | {"table": table, **options}}}
    return trialweave.run(plan).analyses["a"]


def assert_agrees(result, wanted, suffix="", scale=1):
    for arm, value in wanted["estimate"].items():
        if arm != result.reference:
            own, se = result.estimates[f"{arm} vs {result.reference}{suffix}"], wanted["se"][arm]
            assert own.estimate / scale == pytest.approx(value, abs=1e-4 * se)
            assert own.se / scale == pytest.approx(se, rel=1e-4)


def real_table(folder, name):
    table = pd.read_csv(folder / "networks" / f"{name}.csv")
    if name == "diabetes":
        return table, "plac"
    long = pd.wide_to_long(table, ["event", "n", "treat"], "study", "place").dropna().reset_index()
    return long.rename(columns={"event": "events", "treat": "arm"}), "A"


@pytest.mark.parametrize("name", ["diabetes", "smoking"])
@pytest.mark.parametrize("pooling", ["reml", "dl"])
def test_published_networks_equal_netmeta_and_metafor(shared_data, name, pooling):
    table, reference = real_table(shared_data, name)
    result, wanted = of_table(table, reference=reference, pooling=pooling), R[name][pooling]
    assert_agrees(result, wanted)
    if pooling == "reml":
        assert_agrees(result, R[name]["metafor"])
    tests = result.heterogeneity, result.within_designs
    assert [each.statistic for each in tests] == pytest.approx(wanted["q"][:2])
    assert result.inconsistency.statistic == pytest.approx(wanted["inconsistency"])
    scores = {arm: each.p_score for arm, each in result.rankings.items()}
    assert scores == pytest.approx(wanted["p_scores"], abs=1e-4)
    pairs = {(each.treated, each.control): each for each in result.comparisons.values()}
    for kind in "direct", "indirect":
        assert len(wanted[kind]) == sum(bool(getattr(each, kind)) for each in pairs.values())
        for pair, value, se in wanted[kind]:
            a, b = pair.split(":")
            own, sign = (pairs[a, b], 1) if (a, b) in pairs else (pairs[b, a], -1)
            assert sign * getattr(own, kind).estimate == pytest.approx(value, abs=1e-4 * se)
            assert getattr(own, kind).se == pytest.approx(se, rel=1e-4)


def named(column, *codes):
    return {"column": column, "arms": {str(code): code for code in codes}}


@pytest.mark.parametrize(
    ("name", "treatment", "time", "status", "adjust"),
    [
        ("colon", named("rx", "Obs", "Lev", "Lev+5FU"), "death_days", "died", []),
        ("actg175", named("arms", 0, 1, 2, 3), "days", "cens", ["age"]),
    ],
)
def test_one_trial_of_several_arms_is_its_cox_model(
    shared_data, name, treatment, time, status, adjust
):
    plan = {
        "treatment": treatment,
        "outcome": {
            "column": time,
            "type": "survival",
            "status": status,
            "event": 1,
            "no_event": 0,
        },
        "covariates": {"age": {"type": "number"}},
        "analyses": {"a": {"method": "network", "adjust": adjust, "missing_covariates": "drop"}},
    }
    assert_agrees(
        trialweave.run(plan, local=shared_data / name, policy="open").analyses["a"], R[name]
    )


def test_psoriasis_from_sites_and_published_trials(shared_data):
    folder, options = shared_data / "psoriasis", WALD | {"variance": "model"}
    columns = {"study": "studyc", "arm": "trtc", "events": "pasi75_r", "n": "pasi75_n"}
    table = {"table": folder / "published" / "arms.csv", "columns": columns}
    plan = {
        "treatment": named("trtc", "PBO", "ETN", "IXE_Q2W", "IXE_Q4W", "UST"),
        "outcome": {"column": "pasi75", "type": "binary", "event": 1, "no_event": 0},
        "covariates": {"weight": {"type": "number", "scale": 10}},
        "analyses": {"all": options | table, "weight": options | {"moderators": "weight"}},
    }
    results = trialweave.run(plan, local=folder, policy="open").analyses
    assert_agrees(results["all"], R["psoriasis"])
    assert_agrees(results["weight"], R["psoriasis_by_weight"], ":weight", 10)


ARMS = pd.DataFrame(
    [
        *[(1, "A", 5.0, 2.0, 40), (1, "B", 6.1, 2.2, 42), (1, "C", 7.0, 1.9, 38)],
        *[(2, "B", 5.5, 2.0, 60), (2, "C", 7.9, 2.5, 60)],
        *[(3, "A", 4.0, 1.5, 30), (3, "C", 4.9, 1.7, 35)],
    ],
    columns=["study", "arm", "mean", "sd", "n"],
)
PAIRS = ARMS.merge(ARMS, on="study", suffixes=("_treated", "_control"))
PAIRS = PAIRS[PAIRS.arm_treated > PAIRS.arm_control]
PAIRS = PAIRS.rename(columns={"arm_treated": "treated", "arm_control": "control"})
EFFECTS = PAIRS[["study", "treated", "control"]].assign(
    estimate=PAIRS.mean_treated - PAIRS.mean_control,
    se=np.sqrt(PAIRS.sd_treated**2 / PAIRS.n_treated + PAIRS.sd_control**2 / PAIRS.n_control),
)
SHARED = (EFFECTS.study != 1) | (EFFECTS.control == "A")


@pytest.mark.parametrize(
    "table",
    [
        ARMS[::-1].assign(arm=lambda d: d.arm.where(d.study != 2, d.arm.str.lower())[::-1])[::-1],
        PAIRS[SHARED],
        EFFECTS,
        EFFECTS[SHARED].assign(se_control=(PAIRS.sd_control / PAIRS.n_control**0.5)[SHARED]),
    ],
)
def test_every_layout_of_a_table_gives_one_answer(table):
    wanted, result = of_table(ARMS), of_table(table)
    assert result.tau2 == pytest.approx(wanted.tau2)
    assert wanted.tau2 > 0
    for key, each in wanted.estimates.items():
        assert dict(result.estimates[key])["estimate"] == pytest.approx(each.estimate)
        assert result.estimates[key].se == pytest.approx(each.se)


@pytest.mark.parametrize("measure", ["mean-difference", "standardised-mean-difference"])
def test_a_network_of_two_arms_is_the_plain_meta_analysis(measure):
    table = PAIRS.assign(study=list("abcde"), treated="T", control="C", control_group=list("abcde"))
    plan = {m: {"method": m, "table": table, "measure": measure} for m in ("network", "aggregate")}
    network, plain = (
        next(iter(each.estimates.values()))
        for each in trialweave.run({"analyses": plan}).analyses.values()
    )
    assert (network.lower, network.upper) == pytest.approx((plain.lower, plain.upper))


@pytest.mark.parametrize(
    ("table", "words"),
    [
        (EFFECTS[SHARED], "share people"),
        (EFFECTS.assign(se=[0.1, 0.1, 0.5, 1, 1]), "cannot come from one trial"),
        (EFFECTS.assign(estimate=[1, 2, -1, 1, 1]), "do not add up"),
        (pd.concat([ARMS, ARMS[:1]]), "listed twice"),
        (ARMS.drop(columns="sd"), "a row per arm"),
    ],
)
def test_a_faulty_table_is_refused_with_its_cure(table, words):
    with pytest.raises(trialweave.InputError, match=words):
        of_table(table)


def test_a_network_in_two_pieces_is_refused_with_the_pieces_named():
    apart = ARMS.assign(arm=list("ABCBCXY"))
    assert "2 pieces that no trial links: A, B, C; X, Y" in of_table(apart).error


def test_inconsistency_allows_for_heterogeneity_being_estimated():
    table = pd.concat([ARMS, ARMS.assign(study=ARMS.study + 3, mean=ARMS["mean"] * 1.5)])
    plain, allowing = (of_table(table, interval=each).inconsistency for each in ("wald", "hksj"))
    assert (allowing.df, allowing.denominator_df) == (2, 4)
    assert allowing.p == pytest.approx((1 + plain.statistic / 4) ** -2)


def test_ranks_follow_the_better_end_and_their_chances_add_up():
    result = of_table(ARMS, better="lower", pooling="common")
    assert list(result.rankings) == ["A", "B", "C"]
    chances = np.array([each.chances for each in result.rankings.values()])
    assert [*chances.sum(axis=0), *chances.sum(axis=1)] == pytest.approx([1] * 6)
    assert chances @ [1, 0.5, 0] == pytest.approx(
        [each.p_score for each in result.rankings.values()], abs=0.01
    )


def site(n, seed, arms, binary=False):
    """Arm a adds a/2, and a/5 more for each decade of age."""
    random, frame = np.random.default_rng(seed), simulated.trial(n, seed, effect=0, slope=0)
    arm = np.resize(arms, n)
    y = frame.y + arm * (0.5 + 0.02 * (frame.age - 60))
    return frame.assign(arm=arm, y=(y + random.logistic(size=n) > 1) * 1 if binary else y)


def run(sites, policy=None, binary=False, **options):
    plan = simulated.plan(binary=binary, a={"method": "network", **options})
    treatment = {"column": "arm", "arms": {"none": 0, "low": 1, "high": 2, "untried": 3}}
    return trialweave.run(plan | {"treatment": treatment}, local=sites, policy=policy)


def test_predictions_from_one_trial_are_its_regressions_and_survive_saving(tmp_path):
    frame = site(300, 0, [0, 1, 2])
    results = run({"s": frame}, "open", moderators="age", variance="model")
    (tmp_path / "results.json").write_text(json.dumps(results.to_dict()))
    predicted = trialweave.Results.load(tmp_path).predict(pd.DataFrame({"age": [40, 75]}))
    assert list(predicted.comparison) == ["low vs none", "high vs none"] * 2
    design = np.hstack([np.eye(3)[frame.arm], np.eye(3)[frame.arm] * frame[["age"]].to_numpy()])
    fit, squares = np.linalg.lstsq(design, frame.y)[:2]
    steps = np.array(
        [np.kron([1, age], np.eye(3)[a] - [1, 0, 0]) for age in (40, 75) for a in (1, 2)]
    )
    covariance = np.linalg.inv(design.T @ design) * squares / 294
    assert list(predicted.cate) == pytest.approx(steps @ fit)
    assert list(predicted.se) == pytest.approx(np.diag(steps @ covariance @ steps.T) ** 0.5)


@pytest.mark.parametrize("binary", [False, True])
def test_trials_that_lack_arms_or_are_tiny_all_count_in_one_round(binary):
    designs = [
        (240, [0, 1, 2]),
        (200, [0, 1]),
        (160, [1, 2]),
        (9, [0, 1, 2]),
        (8, [0, 2]),
        (30, [1]),
    ]
    sites = {f"s{i}": site(n, i, arms, binary) for i, (n, arms) in enumerate(designs)}
    exact, blurred = (run(sites, policy, binary, pooling="common") for policy in ("open", None))
    result = blurred.analyses["a"]
    assert (result.n, result.small_trials, list(result.sites_left_out)) == (617, 2, ["s5"])
    assert list(result.trials) == ["s0", "s1", "s2"]
    assert any("untried" in warning for warning in result.warnings)
    assert blurred.rounds == 1
    for key, wanted in exact.analyses["a"].estimates.items():
        assert abs(result.estimates[key].estimate - wanted.estimate) < 0.6 * wanted.se
    if binary:
        assert "League table" in blurred._html()


def test_nothing_leaves_of_an_arm_that_is_too_small():
    frame = site(200, 0, [0, 1])
    frame.loc[:2, ["arm", "y"]] = 2, 1000.0
    results = run({"s": frame}, adjust="age")
    result = results.analyses["a"]
    assert (list(result.estimates), result.n) == (["low vs none"], 197)
    assert any("high has too few people" in warning for warning in result.warnings)
    assert {*results.baseline().arm} == {"none", "low"}


def test_an_arm_with_no_events_is_corrected_as_in_a_table():
    frame = site(150, 0, [0, 1, 2], binary=True)
    frame.loc[frame.arm == 0, "y"] = 0
    table = frame.groupby("arm").y.agg(events="sum", n="size").reset_index().assign(study="s")
    own, wanted = run({"s": frame}, "open", True).analyses["a"], of_table(table)
    assert [each.estimate for each in own.estimates.values()] == pytest.approx(
        [each.estimate for each in wanted.estimates.values()], abs=1e-5
    )


def directly(sites, policy="standard", binary=False, seed=1, **options):
    plan = simulated.plan(binary=binary, a={"method": "network", **options})
    treatment = {"column": "arm", "arms": {"none": 0, "low": 1, "high": 2}}
    return analysed(plan | {"treatment": treatment, "seed": seed}, sites, policy)["a"]


def test_trials_with_no_room_for_interactions_of_their_own_still_give_theirs():
    sites = {f"s{i}": site(48, i, [0, 1, 2]) for i in range(12)}
    exact, blurred = (directly(sites, each, moderators=["age", "sex"]) for each in POLICIES)
    assert list(blurred.estimates) == list(exact.estimates)
    for key, wanted in exact.estimates.items():
        assert abs(blurred.estimates[key].estimate - wanted.estimate) < 0.6 * wanted.se
        assert blurred.estimates[key].se == pytest.approx(wanted.se, rel=0.2)
    profiles = np.array([[45.0, 0], [75, 1]])
    own, wanted = (
        predict(r.by_comparison()["high vs none"], profiles, None) for r in (blurred, exact)
    )
    assert (np.abs(own[0] - wanted[0]) < 0.6 * wanted[1] ** 0.5).all()


def test_interactions_on_psoriasis_are_near_the_exact_ones(shared_data):
    """Their rows alone were 0.8 of a standard error off, since few on placebo respond."""
    sites = {path.stem: pd.read_csv(path) for path in (shared_data / "psoriasis").glob("*.csv")}
    plan = {
        "treatment": named("trtc", "PBO", "ETN", "IXE_Q2W", "IXE_Q4W", "UST"),
        "outcome": {"column": "pasi75", "type": "binary", "event": 1, "no_event": 0},
        "covariates": {"weight": {"type": "number"}},
        "analyses": {"a": {"method": "network", "moderators": "weight"}},
    }
    key = "ETN vs PBO:weight"
    wanted = analysed(plan, sites, "open")["a"].estimates[key]
    own = [analysed(plan | {"seed": s}, sites)["a"].estimates[key].estimate for s in range(4)]
    assert np.sqrt(np.mean(np.square(np.subtract(own, wanted.estimate)))) < 0.3 * wanted.se


@pytest.mark.parametrize("binary", [False, True])
def test_a_network_of_tiny_centres_is_their_stratified_model(binary):
    sites = {f"s{i}": site(9 + i % 6, i, [0, 1, 2], binary) for i in range(40)}
    rows = pd.concat(sites, names=["centre"]).reset_index()
    design = np.eye(3)[rows.arm][:, 1:]
    centre = pd.factorize(rows.centre)[0]
    family, y = "logistic" if binary else "linear", rows.y.to_numpy(float)
    outcomes = Outcomes(family, y, y > 0, stratum=centre, conditional=True)
    values, covariance = own_effects(design, outcomes, robust=False, penalised=False)
    result = directly(sites, binary=binary)
    assert (result.n, result.small_trials, result.sites_left_out) == (len(rows), 40, {})
    for own, value, se in zip(
        result.estimates.values(), values, np.diag(covariance) ** 0.5, strict=True
    ):
        assert abs(own.estimate - value) < 0.5 * se
        assert own.se == pytest.approx(se, rel=0.1)


def test_a_lone_trials_interactions_with_a_skewed_number_are_near_the_exact_ones():
    """In its row, the noise of a slope grows with the farthest people."""
    rows = site(450, 0, [0, 1, 2])
    sites = {"only": rows.assign(age=np.exp(rows.age / 20))}
    wanted = directly(sites, "open", moderators="age").estimates["high vs none:age"]
    own = [
        directly(sites, seed=s, moderators="age").estimates["high vs none:age"] for s in range(60)
    ]
    assert (
        np.sqrt(np.mean([(each.estimate - wanted.estimate) ** 2 for each in own]))
        < 0.25 * wanted.se
    )


def test_an_interactions_interval_allows_for_the_noise_on_someone_far_out():
    rows = site(150, 0, [0, 1, 2])
    sites = {"only": rows.assign(age=rows.age.mask(rows.index == 2, 220))}

    def slope(policy, seed):
        found = directly(sites, policy, seed=seed, moderators="age", variance="model")
        return found.estimates["high vs none:age"]

    wanted, found = slope("open", 0), [slope("standard", seed) for seed in range(30)]
    gaps = np.mean([(each.estimate - wanted.estimate) ** 2 for each in found])
    assert gaps > 0.1 * wanted.se**2
    assert np.mean([each.se**2 for each in found]) - wanted.se**2 > 0.6 * gaps


def test_few_events_in_an_arm_do_not_make_an_interaction_look_certain():
    """The sandwich of two events of like age is next to nothing. The model's variance is 1/2."""
    random, arm = np.random.default_rng(0), np.repeat([0, 1], 300)
    age = random.normal(60, 10, 600)
    age[:2] = 70, 70.5
    events = np.where(arm, random.random(600) < 0.5, np.arange(600) < 2)
    sites = {"only": pd.DataFrame({"arm": arm, "y": 1 * events, "age": age, "sex": "F"})}
    found, model = (
        directly(sites, "open", True, moderators="age", **options).estimates["low vs none:age"]
        for options in ({}, {"variance": "model"})
    )
    assert found.se == pytest.approx(model.se)
    assert found.p > 0.05


def test_an_interaction_that_noise_hides_in_the_total_comes_from_the_rows():
    rows = site(150, 0, [0, 1, 2])
    sites = {"only": rows.assign(age=rows.age.mask(rows.index == 2, 120))}
    wanted = directly(sites, "open", moderators="age").estimates["high vs none:age"]
    for seed in range(20):
        found = directly(sites, seed=seed, moderators="age").estimates["high vs none:age"]
        assert found.lower < wanted.estimate < found.upper


@pytest.mark.parametrize(("policy", "most"), [("open", 0.1), ("standard", 0.4)])
def test_rare_events_give_the_stratified_ratios(policy, most):
    """The trials' own log odds ratios would pool to a ratio much nearer to 1."""
    events = [(3, 0), (2, 1), (4, 1), (2, 0), (3, 1), (1, 0), (4, 2), (3, 0)]
    sites = {
        f"s{later}{i}": pd.DataFrame(
            {"arm": np.repeat([0, later], 100), "y": 1 * (np.arange(100) < np.c_[[*own]]).ravel()}
        ).assign(age=60, sex="F")
        for later in (1, 2)
        for i, own in enumerate(events)
    }
    ratio, se = np.log((5 / 795) / (22 / 778)), np.sqrt(1 / 5 + 1 / 22)
    results = [directly(sites, policy, True, seed) for seed in range(1 + 5 * (policy != "open"))]
    gaps = [each.estimate - ratio for result in results for each in result.estimates.values()]
    assert abs(np.mean(gaps)) < most * se
    assert [each.trials for each in results[0].comparisons.values()] == [8, 8, 0]
    assert len(results[0].trials) == 16
