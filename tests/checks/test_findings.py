"""Mistakes of harmonisation are found and named, and clean data raises no alarm."""

import numpy as np
import pandas as pd
import pytest

import trialweave
from analyses.real_trials import DOLLARS
from commandline import PLAN, trialweave_site
from commandline import trialweave as command
from integrity_checks import federation, findings, real_plans, synthetic_plan
from reversed_arms import Effects
from simulated import COVARIATES, analyse, plan, trials

ADJUSTED = {"method": "two-stage", "adjust": ["age", "sex"]}
CLEAN = trials([400] * 4)


def spoilt(spoil, sites=CLEAN, name="s01"):
    return sites | {name: spoil(sites[name])}


def found(sites, policy="standard", **variables):
    every = findings(plan(only=ADJUSTED, **variables), sites, policy)
    return [(each.check, each.variable, each.trials) for each in every]


def site_folder(folder, frame, variables=""):
    folder.mkdir(exist_ok=True)
    frame.to_csv(folder / "rows.csv", index=False)
    listed = "".join(f"{name} = {{}}\n" for name in frame if f"{name} " not in variables)
    settings = f'name = "{folder.name}"\n[data]\nfile = "rows.csv"\n[variables]\n'
    (folder / "site.toml").write_text(f"{settings}{listed}{variables}")
    return folder


@pytest.mark.parametrize("policy", ["standard", "strict", "open"])
@pytest.mark.parametrize(
    ("spoil", "check", "variable"),
    [
        (lambda d: d.assign(y=10 * d.y), "scale", "y"),
        (lambda d: d.assign(age=12 * d.age), "scale", "age"),
        (lambda d: d.assign(age=2.2 * d.age), "scale", "age"),
        (lambda d: d.assign(age=d.age - 60), "scale", "age"),
        (lambda d: d.assign(arm=1 - d.arm), "codes", "arm"),
        (lambda d: d.assign(y=-d.y), "codes", "y"),
        (lambda d: pd.concat([d, d[:20]]), "duplicates", None),
        (lambda d: d.assign(id=d.index % 380), "duplicates", None),
        (lambda d: d.assign(age=d.age.mask(d.index < 12, -9)), "range", "age"),
        (lambda d: d.assign(age=d.age + 7 * d.arm), "balance", "age"),
    ],
)
def test_a_mistake_is_found_at_its_site_alone(spoil, check, variable, policy):
    assert found(spoilt(spoil), policy) == [(check, variable, ["s01"])]


def test_reversed_events_and_levels():
    sites = trials([500] * 4, binary=True, baseline=-1.8)
    assert found(spoilt(lambda d: d.assign(y=1 - d.y), sites), binary=True) == [
        ("codes", "y", ["s01"])
    ]
    sites = {name: d.assign(sex=d.sex.mask(d.index % 2 == 0, "M")) for name, d in CLEAN.items()}
    turned = spoilt(lambda d: d.assign(sex=d.sex.map({"M": "F", "F": "M"})), sites)
    assert found(turned) == [("codes", "sex", ["s01"])]


def test_two_reversed_sites_do_not_hide_each_other_and_of_two_sites_both_are_named():
    sites = trials([500] * 7)
    for name in "s01", "s04":
        sites[name]["arm"] = 1 - sites[name].arm
    assert found(sites) == [("codes", "arm", ["s01", "s04"])]
    assert found({name: sites[name] for name in ("s00", "s01")}) == [
        ("codes", "arm", ["s00", "s01"])
    ]


@pytest.mark.parametrize("binary", [False, True])
def test_one_file_given_as_two_sites(binary):
    sites = trials([200] * 3, binary=binary)
    assert found(sites | {"twin": sites["s00"][::-1]}, binary=binary) == [
        ("duplicates", None, ["s00", "twin"])
    ]


def test_trials_of_one_size_from_one_population_are_no_twins():
    for binary in False, True:
        assert not found(trials([200] * 15, binary=binary), binary=binary)


def test_people_who_are_alike_by_chance_are_no_duplicates():
    sites = trials([600] * 2, binary=True)
    sites = {name: d.assign(age=d.age // 10, label=d.arm + 1) for name, d in sites.items()}
    assert not found(sites, binary=True)
    for spoil in lambda d: pd.concat([d, d]).sort_values("y"), lambda d: pd.concat([d, d[:100]]):
        assert found(spoilt(spoil, sites), binary=True) == [("duplicates", None, ["s01"])]


def test_a_range_a_missing_code_and_the_planned_allocation():
    ranged = COVARIATES | {"age": COVARIATES["age"] | {"range": [18, 110]}}
    coded = spoilt(lambda d: d.assign(age=d.age.mask(d.index < 8, 999)))
    warnings = analyse(coded, covariates=ranged, **ADJUSTED)["warnings"]
    assert "age has the value 999, which looks like an undeclared missing code" in warnings[0]
    assert "age has values outside the plan's range, at s01" in warnings[1]
    ranged["age"]["missing"] = 999
    assert not found(coded, covariates=ranged)

    whole = plan(only=ADJUSTED)
    whole["treatment"]["probability"] = 2 / 3
    assert [each.check for each in findings(whole, CLEAN)] == ["balance"]


@pytest.mark.parametrize("factor", [1000, 1 / 1000])
def test_a_small_site_in_another_unit(factor):
    sites = spoilt(lambda d: d[:8].assign(y=factor * d.y[:8]))
    error = analyse(sites, method="two-stage")["error"]
    assert "y is on another scale at some of the small trials" in error
    assert "s01" in error


def test_a_gross_scale_fails_before_any_round_and_each_cure_works(tmp_path):
    sites = spoilt(lambda d: d.assign(y=100 * d.y))
    whole = plan(a={"method": "two-stage"}, b={"method": "cate"})
    results = trialweave.run(whole, local=sites)
    assert (results.rounds, list(results.failed)) == (0, ["a", "b"])
    assert all(word in results.failed["b"].error for word in ("y is", "s01", "multiply"))
    assert list(results.findings().fatal) == [True, True]

    converted = site_folder(tmp_path / "s01", sites["s01"], "y = { multiply = 0.01 }")
    assert not analyse(sites | {"s01": converted}, method="two-stage")["warnings"]
    outcome = whole["outcome"]
    assert not analyse(sites, method="two-stage", outcome=outcome | {"scales_differ": True})[
        "warnings"
    ]

    in_unit = {"method": "two-stage", "outcome": outcome | {"unit": "mg"}}
    assert analyse(sites, **in_unit)["status"] == "failed"  # a bare file confirms nothing
    confirming = {n: site_folder(tmp_path / n, d, 'y = { unit = "mg" }') for n, d in sites.items()}
    assert "y is on another scale" in analyse(confirming, **in_unit)["warnings"][0]


def test_a_target_in_another_unit_is_found_but_it_may_differ_otherwise():
    whole = plan(only={"method": "transport", "target": "s01"})
    older = spoilt(lambda d: d.assign(age=d.age + 15, sex="F")[["age", "sex"]])
    assert not findings(whole, older)
    [finding] = findings(whole, spoilt(lambda d: d.assign(age=12 * d.age), older))
    assert (finding.variable, finding.trials, finding.fatal) == ("age", ["s01"], False)


def test_findings_reach_the_summary_and_both_check_commands(tmp_path):
    (tmp_path / "plan.toml").write_text(PLAN)
    sites = spoilt(lambda d: d.assign(age=d.age.mask(d.index < 2, 999)))
    sites["s02"] = sites["s02"].assign(arm=1 - sites["s02"].arm)
    sites["s03"] = sites["s03"][:12].assign(y=1000 * sites["s03"].y[:12])
    (tmp_path / "sites").mkdir()
    for name, frame in sites.items():
        site_folder(tmp_path / "sites" / name, frame)
    out = command("check", tmp_path / "plan.toml", "--local", tmp_path / "sites").out
    assert "by_age would fail: y is on another scale" in out
    assert ") at s03" in out
    assert "999" in out
    own = trialweave_site("check", tmp_path / "plan.toml", "--site", tmp_path / "sites/s01").out
    assert "age has the value 999" in own
    assert "A baseline table by arm" in own
    del sites["s03"]
    summary = trialweave.run(tmp_path / "plan.toml", local=sites).summary()
    assert "The codes of arm may be reversed at s02" in summary


@pytest.mark.parametrize("kind", ["normal", "binary", "skewed", "zeros"])
def test_clean_trials_seldom_raise_an_alarm_and_never_fail(kind):
    random = np.random.default_rng(77)
    every = [findings(synthetic_plan(kind), federation(random, kind, 8)) for _ in range(5)]
    assert sum(map(bool, every)) <= 1
    assert not any(each.fatal for own in every for each in own)


def test_real_trials_raise_no_alarm_but_for_microcredits_currencies(shared_data):
    plans = {name: (whole, shared_data / folder) for name, folder, whole in real_plans()}
    for name in "IST, poor outcome", "STAR, reading", "Indomethacin":
        # One of STAR's schools really did lose a third of its pupils' scores.
        assert not [each for each in findings(*plans[name]) if each.trials != ["school_42"]]
    whole, folder = plans["Microcredit, raw consumption"]
    assert "attanasio" in trialweave.run(whole, local=folder).failed["only"].error
    sites = {name: pd.read_csv(folder / f"{name}.csv") for name in DOLLARS}
    for name, frame in sites.items():
        frame["consumption"] *= DOLLARS[name]
    assert not findings(whole, sites)


def test_a_range_of_spreads_with_no_break_in_it_fails_nothing():
    def status(*factors):
        sites = {
            name: d.assign(y=f * d.y) for (name, d), f in zip(CLEAN.items(), factors, strict=True)
        }
        return analyse(sites, method="two-stage")["status"]

    assert status(1, 2.5, 5, 12) == "ok"
    assert status(1, 1, 12, 12) == "failed"


@pytest.mark.parametrize("amount", ["profit", "revenues"])
def test_microcredit_runs_once_every_site_converts(shared_data, tmp_path, amount):
    whole, folder = next((p, f) for name, f, p in real_plans() if name.endswith(amount))
    assert trialweave.run(whole, local=shared_data / folder).failed
    for name, rate in DOLLARS.items():
        frame = pd.read_csv(shared_data / folder / f"{name}.csv", usecols=["treatment", amount])
        site_folder(tmp_path / name, frame, f"{amount} = {{ multiply = {rate} }}")
    assert not trialweave.run(whole, local=tmp_path).failed


def test_reversed_arms_are_found_as_often_as_the_effect_is_clear_and_steady():
    random = np.random.default_rng(8)

    def federations(*design):
        return [Effects.drawn(random, *design) for _ in range(200)]

    assert sum(bool(each.named()) for each in federations(0.5, 0.15)) <= 1
    assert sum(bool(each.named()) for each in federations(0.3, 0.2)) <= 6
    assert sum("0" in each.reversed().named() for each in federations(0.5, 0.15)) >= 120
    assert sum("0" in each.reversed().named() for each in federations(1, 0.15)) >= 190


def test_two_of_three_arms_swapped_are_found():
    def three_arms(frame, arms=(0, 1, 2)):
        arm = np.arange(len(frame)) % 3
        return frame.assign(arm=np.take(arms, arm), y=frame.y + arm)

    treatment = {"column": "arm", "arms": {"none": 0, "low": 1, "high": 2}}
    network = plan(only={"method": "network"}) | {"treatment": treatment}
    sites = {name: three_arms(frame) for name, frame in CLEAN.items()}
    assert not findings(network, sites, "standard")
    [finding] = findings(network, sites | {"s01": three_arms(CLEAN["s01"], (0, 2, 1))}, "standard")
    assert (finding.variable, finding.trials) == ("arm", ["s01"])
