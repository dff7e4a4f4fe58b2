"""Measures at a horizon, with and without competing events."""

import numpy as np
import pandas as pd
import pytest

from direct_sites import analysed
from simulated import analyse, plan
from trialweave.analyses.steps import Failure
from trialweave_protocol.cohorts import CohortDefinition
from trialweave_protocol.outcomes.curves import snapped
from trialweave_protocol.variables import Outcome

TIMED = {"column": "time", "type": "survival", "status": "cause", "event": 1, "no_event": 0}
COMPETING = TIMED | {"competing": 2}
X = {"x": {"type": "number"}}
METHODS = {
    "two-stage": {"method": "two-stage"},
    "one-stage": {"method": "one-stage", "effects": "common"},
    "network": {"method": "network"},
    "transport": {"method": "transport", "target": "target", "nuisance": "parametric"},
}


def visits(n=240, censored=False):
    """Times are whole weeks, so many events fall on the horizon."""
    random = np.random.default_rng(n)
    arm = np.arange(n) % 2
    time = np.ceil(random.exponential(8 + 5 * arm)).clip(max=20)
    cause = random.choice([0, 1, 2], n, p=[0.2, 0.5, 0.3] if censored else [0, 0.6, 0.4])
    columns = {"arm": arm, "time": time, "cause": cause * (time < 20), "x": random.normal(size=n)}
    return pd.DataFrame(columns)


def effect(rows, method="two-stage", outcome=COMPETING, **options):
    sites = {"a": rows} | ({"target": rows[["x"]]} if method == "transport" else {})
    result = analyse(
        sites, covariates=X, policy="open", outcome=outcome, **METHODS[method], **options
    )
    return next(iter(result["estimates"].values()))["estimate"]


@pytest.mark.parametrize("method", METHODS)
def test_without_censoring_each_measure_is_a_difference_of_means(method):
    rows = visits()
    for measure, values in {
        "survival-difference": rows.time > 6,
        "cumulative-incidence-difference": (rows.time <= 6) & (rows.cause == 1),
        "restricted-mean-difference": rows.time.clip(upper=6),
    }.items():
        expected = values.groupby(rows.arm).mean().diff()[1]
        assert effect(rows, method, horizon=6, measure=measure) == pytest.approx(expected)


def test_a_competing_event_censors_a_hazard_ratio():
    rows = visits(censored=True)
    assert effect(rows) == pytest.approx(effect(rows, outcome=TIMED | {"no_event": [0, 2]}))


def test_rounding_error_does_not_move_an_event_past_the_horizon():
    rows, options = visits(censored=True), {"measure": "cumulative-incidence-difference"}
    assert 3 * 0.1 > 0.3
    tenths = effect(rows.assign(time=rows.time * 0.1), horizon=0.3, **options)
    assert tenths == pytest.approx(effect(rows, horizon=3, **options))


@pytest.mark.parametrize("factor", [0.142857, 0.1428572])
def test_nor_does_a_sites_conversion_of_days_to_weeks(factor):
    rows, weeks = CohortDefinition(outcome=TIMED), factor * np.array([83, 84, 85])
    assert np.sign(snapped(weeks, [12], rows, {"time": factor}) - 12).tolist() == [-1, 0, 1]


def test_a_composite_ends_at_a_competing_event_unless_a_part_happens_then():
    rows = visits(censored=True)
    also = (rows.cause == 2) & (rows.x > 0)
    parts = [
        {"column": "time", "status": "cause", "event": 1, "no_event": 0, "competing": 2},
        {"column": "later", "status": "other", "event": 1, "no_event": 0},
    ]
    composite = {"column": "first", "type": "survival", "any_of": parts}
    options = {"horizon": 9, "measure": "cumulative-incidence-difference"}
    found = effect(rows.assign(later=rows.time + ~also, other=1), outcome=composite, **options)
    assert found == pytest.approx(effect(rows.assign(cause=rows.cause.mask(also, 1)), **options))
    whole = Outcome.model_validate(composite)
    assert Outcome.model_validate_json(whole.model_dump_json()) == whole


@pytest.mark.parametrize(
    ("outcome", "message"),
    [
        (COMPETING | {"competing": 1}, "listed twice"),
        (COMPETING | {"type": "binary", "status": None}, "competing needs"),
    ],
)
def test_competing_codes_are_checked(outcome, message):
    with pytest.raises(ValueError, match=message):
        Outcome.model_validate(outcome)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("people", [8, 30])
def test_a_small_trial_that_ends_a_week_early_is_named_and_fails_no_other(method, people):
    early = visits(people).assign(time=11, cause=0)
    sites = {"a": visits(), "b": visits(200), "early": early}
    sites |= {"target": visits()[["x"]]} if method == "transport" else {}
    result = analyse(sites, covariates=X, outcome=COMPETING, horizon=12, **METHODS[method])
    assert (result["n"], list(result["sites_left_out"])) == (440, ["early"])
    assert "Left out, as an arm's follow-up ends before the horizon: early" in result["warnings"]


@pytest.mark.parametrize("policy", ["open", "standard"])
def test_a_low_curve_is_not_carried_on_to_the_horizon_either(policy):
    rows = visits(1000)
    cut = (rows.arm == 0) & (rows.time == 20)
    assert 10 < cut.sum() < 50
    rows = rows.assign(time=rows.time.mask(rows.time == 20, np.where(cut, 20, 60)))
    result = analyse({"a": rows}, method="two-stage", policy=policy, outcome=COMPETING, horizon=50)
    assert "earlier `horizon`" in result["error"]


@pytest.mark.parametrize("method", ["cate", "fusion", "transport"])
def test_tiny_trials_that_end_early_are_noticed_together(method):
    sites = {f"t{n}": visits(40 + n)[:2].assign(time=11, cause=0) for n in range(30)}
    sites |= {"a": visits(), "other": visits(300)}
    own = {"fusion": {"observational": "other"}, "transport": {"target": "other"}}.get(method, {})
    analysis = plan(covariates=X, only={"method": method, "horizon": 12, **own})
    with pytest.raises(Failure, match=r"In the small trials.*earlier `horizon`"):
        analysed(analysis | {"outcome": COMPETING}, sites)
