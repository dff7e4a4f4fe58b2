"""The mixed model for repeated measures, against nlme and rbmi, and through the gate."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import trialweave
from analyses.real_trials import assert_matches
from direct_sites import analysed
from repeated_measures import JUMP, TWO_STAGE, plan, trial
from trialweave.running import read_plan
from trialweave_numerics.repeated_measures import RepeatedMeasures
from trialweave_protocol.errors import InputError

NLME = json.loads(Path(__file__).with_name("repeated_reference.json").read_text())
ROWS, VISITS = trial(150, 0), ["y1", "y2", "y3", "y4"]
ONE_STAGE = {"method": "one-stage", "effects": "common"}


def estimates(sites, options, policy="open", seed=1, **sections):
    whole = plan(seed, only=options)
    whole |= {name: whole[name] | keys for name, keys in sections.items()}
    sites = {"a": sites} if isinstance(sites, pd.DataFrame) else sites
    return analysed(whole, sites, policy)["only"].estimates


def assert_equals_nlme(estimate, model, term):
    # nlme's optimiser stops about this far from the maximum.
    assert_matches(dict(estimate), *NLME[model][term], tolerance=2e-4)


@pytest.mark.parametrize("method", [{"method": "two-stage"}, ONE_STAGE])
@pytest.mark.parametrize("model", ["plain", "adjusted", "stratified"])
def test_every_visit_equals_nlme(method, model):
    options = method | {"adjust": ["base", "sex"] * (model == "adjusted")}
    found = estimates(ROWS, options, treatment={"strata": ["stratum"] * (model == "stratified")})
    for visit in range(1, 5):
        assert_equals_nlme(found[f"visit[week{visit}]"], model, f"visit{visit}:arm")
    assert_equals_nlme(found["overall"], model, "visit4:arm")


@pytest.mark.parametrize("method", [{"method": "two-stage"}, ONE_STAGE])
def test_an_interaction_at_an_earlier_visit_equals_nlme(method):
    found = estimates(ROWS, method | {"moderators": "base"}, outcome={"at": "week3"})
    assert_equals_nlme(found["treatment"], "moderated", "visit3:arm")
    assert_equals_nlme(found["treatment:base"], "moderated", "visit3:arm:base")


def test_a_network_equals_nlme():
    whole = plan(only={"method": "network", "adjust": "base"})
    whole["treatment"] = {"column": "arm", "arms": {"a": 0, "b": 1, "c": 2}}
    found = analysed(whole, {"a": trial(150, 0, arms=3)}, "open")["only"].estimates
    for arm, key in enumerate(["b vs a", "c vs a"], 1):
        assert_equals_nlme(found[key], "three arms", f"visit4:factor(arm){arm}")


def test_each_subgroup_has_the_mixed_models_effect():
    found = estimates(ROWS, {"method": "subgroups", "moderators": "sex"})
    whole = estimates(ROWS, {"method": "two-stage", "moderators": "sex"})
    assert found["sex[F]"].estimate == pytest.approx(whole["treatment"].estimate, abs=1e-5)


def test_the_antidepressant_trial_gives_the_published_effects(shared_data, tmp_path):
    file = json.dumps(str(shared_data / "antidepressant" / "visits.csv"))
    (tmp_path / "site.toml").write_text(
        f'name = "a"\ndata = {{ file = {file}, id = "PATIENT", visit = "VISIT" }}\n'
        "variables = { THERAPY = {}, BASVAL = {}, CHANGE = {} }\n"
    )
    options = {"method": "two-stage", "adjust": "BASVAL"}
    whole = {
        "treatment": {"column": "THERAPY", "treated": "DRUG", "control": "PLACEBO"},
        "outcome": {"type": "repeated", "columns": dict.fromkeys("4567", "CHANGE")},
        "covariates": {"BASVAL": {"type": "number"}},
        "analyses": {"mixed": options, "jump": options | JUMP},
    }
    found = trialweave.run(whole, local=tmp_path, policy="open").to_dict()["analyses"]
    # From nlme::gls, and as rbmi publishes it for conditional means.
    assert_matches(found["mixed"]["estimates"]["overall"], -2.8018, 1.1140, 1e-4)
    assert_matches(found["jump"]["estimates"]["overall"], -2.126, 0.858, 6e-4)


def test_ignoring_dropouts_is_the_analysis_of_that_visit_alone():
    found = estimates(ROWS, TWO_STAGE | {"missing_outcomes": "ignore"})
    alone = estimates(ROWS, TWO_STAGE | {"outcome": {"type": "continuous", "column": "y4"}})
    assert found == alone


def by_conditional_means(rows):
    """Jump to reference as it is defined, one person at a time."""
    x, y = np.column_stack([np.ones(len(rows)), rows.arm, rows.base]), rows[VISITS].to_numpy()
    fit = RepeatedMeasures(x, y)
    units = fit._alone[1]
    covariance, means = fit._best.covariance * np.outer(units, units), x @ fit.coefficients.T
    last = y[:, 3].copy()
    for i in np.flatnonzero(np.isnan(last)):
        seen = ~np.isnan(y[i])
        slopes = np.linalg.solve(covariance[np.ix_(seen, seen)], covariance[seen, 3])
        last[i] = (x[i] * [1, 0, 1]) @ fit.coefficients[3] + slopes @ (y[i] - means[i])[seen]
    return np.linalg.lstsq(x, last)[0][1]


def test_jump_to_reference_is_the_jackknife_of_conditional_means():
    rows = ROWS[:60].copy()
    rows.loc[[1, 2], VISITS] = np.nan
    left_out = [by_conditional_means(rows.drop(person)) for person in rows.index]
    expected = by_conditional_means(rows), np.sqrt((len(rows) - 1) * np.var(left_out))
    for method in TWO_STAGE, ONE_STAGE | {"adjust": "base"}:
        assert_matches(dict(estimates(rows, method | JUMP)["overall"]), *expected, tolerance=1e-4)


def test_one_step_is_near_the_jackknife():
    """The gap is of order 1/n, and one step is only taken past 300 people."""
    fit = RepeatedMeasures(np.column_stack([np.ones(150), ROWS.arm]), ROWS[VISITS].to_numpy())
    assert fit.without_each(3).std(axis=0) == pytest.approx(
        fit.without_each(3, True).std(axis=0), rel=0.04
    )


def test_copies_of_a_person_in_one_cluster_add_nothing():
    rows = trial(240, 1).assign(family=range(240))
    once = estimates(rows, TWO_STAGE | {"variance": "robust"})["overall"]
    twice = estimates(pd.concat([rows] * 2), TWO_STAGE | {"cluster": "family"})["overall"]
    assert_matches(dict(twice), once.estimate, once.se, tolerance=0.02)


def test_a_visit_that_is_empty_or_constant_changes_nothing():
    three = {"columns": {"a": "y1", "b": "y3", "c": "y4"}}
    expected = estimates(ROWS, TWO_STAGE, outcome=three)["overall"]
    for value in np.nan, 0.0:
        found = estimates(ROWS.assign(y2=value), TWO_STAGE)
        assert_matches(dict(found["overall"]), expected.estimate, expected.se)
        assert "visit[week2]" not in found


@pytest.mark.parametrize(
    "change",
    [
        {"y2": ROWS.y1},
        {"y2": ROWS.y2.where(ROWS.arm == 0)},
        {"y2": ROWS.y2.where(ROWS.index == 0)},
        {"y1": ROWS.y1.where(ROWS.y4.isna())},
        {"y1": ROWS.base + ROWS.arm},
        {"sex": np.where(ROWS.y4.isna(), "M", "F")},
        {"y3": ROWS.y3 * 1e9, "base": ROWS.base.where(ROWS.index % 3 > 0)},
    ],
)
def test_there_is_an_answer_whatever_the_visits(change):
    sites = {"a": ROWS.assign(**change)[:30], "b": trial(3, 1), "c": trial(7, 2)}
    for options, policy in (
        (TWO_STAGE, "standard"),
        (ONE_STAGE | JUMP | {"moderators": "sex"}, "open"),
    ):
        found = estimates(sites, options, policy)["overall"]
        assert abs(found.estimate) < 2
        assert 0.1 < found.se < 1.5


@pytest.mark.parametrize("sizes", [[80, 120, 160], [10] * 30])
def test_noise_leaves_every_visit_near_the_exact_effect(sizes):
    sites = {f"s{place:02}": trial(n, [3, place]) for place, n in enumerate(sizes)}
    exact, gaps = estimates(sites, TWO_STAGE), []
    for seed in range(3):
        found = estimates(sites, TWO_STAGE, "standard", seed)
        gaps += [[(found[key].estimate - each.estimate) / each.se for key, each in exact.items()]]
        assert found["overall"].se == pytest.approx(exact["overall"].se, rel=0.15)
    assert np.sqrt(np.mean(np.square(gaps))) < 0.25  # of 0.2, with three draws' own error


def test_a_tiny_trial_that_extrapolates_does_not_sway_a_jump():
    wild = pd.DataFrame({"arm": [0, 1, 1, 0, 1], "base": [0, 1, 1.001, 2, -2], "sex": "F"})
    wild[VISITS] = np.array([[0, 1, 3, np.nan, np.nan]] * 4).T + np.eye(5, 4)
    sites = {f"s{place}": trial(8, place) for place in range(8)}
    alone, found = (estimates(s, TWO_STAGE | JUMP)["overall"] for s in (sites, sites | {"w": wild}))
    assert abs(found.estimate - alone.estimate) < alone.se


def test_the_gap_between_two_visits_has_noise_too():
    """With shared draws, two visits with the same values would give nearly the same figure."""
    rows, gaps = ROWS.dropna().assign(y3=lambda d: d.y4 + 1), []
    for seed in range(16):
        whole = plan(seed, only={"method": "two-stage"})
        own = analysed(whole, {"a": rows})["only"].trials["a"].estimates
        gaps.append(own["overall"].estimate - own["visit[week3]"].estimate)
    one_part = 2 * rows.y4.std() * np.sqrt((1 / rows.groupby("arm").size() ** 2).sum())
    assert np.std(gaps) > one_part


def test_published_totals_do_not_replace_the_mixed_model(tmp_path):
    ROWS.to_csv(tmp_path / "rows.csv", index=False)
    settings = 'name = "a"\npublished = "y4"\ndata = { file = "rows.csv" }\n[variables]\n'
    (tmp_path / "site.toml").write_text(settings + "".join(f"{c} = {{}}\n" for c in ROWS))
    results = trialweave.run(plan(only={"method": "two-stage"}), local=tmp_path)
    row = results.to_dict()["analyses"]["only"]["trials"]["a"]
    assert row["blurred_effect"]
    found, totals = row["estimates"]["overall"]["estimate"], ROWS.groupby("arm").y4.mean().diff()[1]
    assert abs(found - NLME["plain"]["visit4:arm"][0]) < abs(found - totals)
    assert any("over-time" in name for name in results.figures())


def test_a_trial_with_fewer_visits_takes_part_and_is_named():
    sites = {"a": ROWS, "b": trial(100, 1).drop(columns="y2")}
    found = trialweave.run(plan(only=TWO_STAGE), local=sites, policy="open").to_dict()
    assert "y2 was not collected (if it was, check its column's name) at: b" in str(found["checks"])
    pooled = found["analyses"]["only"]["estimates"]
    assert [*pooled["overall"]["weights"]] == ["a", "b"]
    assert [*pooled["visit[week2]"]["weights"]] == ["a"]


def test_everyone_with_a_visit_is_counted_as_analysed(tmp_path):
    rows = ROWS.copy()
    rows.loc[:19, VISITS] = np.nan
    options = {
        "two": TWO_STAGE,
        "network": {"method": "network"},
        "levels": {"method": "subgroups", "moderators": "sex"},
        "jump": ONE_STAGE | JUMP,
        "complete": TWO_STAGE | {"missing_outcomes": "ignore"},
    }
    found = trialweave.run(plan(**options), local={"a": rows}, policy="open").to_dict()
    expected = dict(zip(options, [130, 130, 130, 150, rows.y4.count()], strict=True))
    for name, result in found["analyses"].items():
        flow = found["checks"][name]["flow"]
        assert result["n"] == result["trials"]["a"]["n"] == sum(flow["analysed"]) == expected[name]
        assert flow["randomised"] == [75, 75]
    assert sum(each["n"] for each in found["analyses"]["levels"]["levels"].values()) == 130
    assert found["analyses"]["two"]["trials"]["a"]["lost_treated"] == [10, 10]
    assert analysed(plan(only=TWO_STAGE), {"a": rows})["only"].n == pytest.approx(130, abs=6)


def test_a_code_at_an_earlier_visit_is_noticed():
    rows = ROWS.assign(y2=ROWS.y2.fillna(999))
    found = trialweave.run(plan(only={"method": "two-stage"}), local={"a": rows}).to_dict()
    assert "y4, at this or another visit, has the value 999" in json.dumps(found["checks"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (TWO_STAGE | JUMP | {"variance": "model"}, "needs the jackknife"),
        (TWO_STAGE | {"missing_outcomes": "impute"}, "with repeated outcomes; use auto or jump"),
        ({"method": "network"} | JUMP, "not for network"),
    ],
)
def test_options_that_do_not_suit_it_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        read_plan(plan(only=options))


def test_transport_weights_the_people_who_have_the_chosen_visit():
    options = {"method": "transport", "missing_outcomes": "weight", "nuisance": "parametric"}
    whole = plan(
        1, only=options | {"target": {"means": {"base": ROWS.base.mean() + 0.2}, "n": 500}}
    )
    single = whole | {"outcome": {"column": VISITS[-1], "type": "continuous"}}
    found, expected = (
        analysed(each, {"a": ROWS}, "open")["only"].estimates["weighting"]
        for each in (whole, single)
    )
    assert (found.estimate, found.se) == pytest.approx((expected.estimate, expected.se))
