"""Bands and composite events in a plan give what the same columns made in pandas give."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import trialweave
from simulated import plan, trial, trials
from trialweave import InputError
from trialweave.running import read_plan
from trialweave_site.cohort.dataset import Dataset
from trialweave_site.settings import Settings

NAMES = ["<55", "55 to <65.5", ">=65.5"]
BANDS = {"type": "category", "cuts": [55, 65.5]}
CODED = {"event": 1, "no_event": 0}
FIRST_EVENT = {
    "column": "mace",
    "type": "survival",
    "any_of": [{"column": f"{n}_days", "status": n, **CODED} for n in ("death", "mi")],
}


def cohort(source, outcome=None, **options):
    whole = plan(
        a={"method": "two-stage", "adjust": list(options.get("covariates", []))}, **options
    )
    parsed = read_plan(whole | ({"outcome": outcome} if outcome else {}))
    rows = parsed.analyses["a"].rows(parsed)
    assert type(rows).model_validate_json(rows.to_bytes()) == rows
    if isinstance(source, pd.DataFrame):
        return Dataset.bare(source, [rows], None).cohort(rows, "")
    return Dataset.read(source, Settings.read(source)).cohort(rows, "")


@pytest.mark.parametrize(("name", "source"), [("age", {}), ("band", {"column": "age"})])
def test_bands_match_pandas_cut_in_results_and_predictions(tmp_path, name, source):
    sites, options = trials([400] * 2), {"method": "two-stage", "moderators": name}
    edges = [0, 55, 65.5, 200]
    cut = {
        site: rows.assign(**{name: pd.cut(rows.age, edges, right=False, labels=NAMES)})
        for site, rows in sites.items()
    }
    listed = plan(covariates={name: {"type": "category", "levels": NAMES}}, a=options)
    expected = trialweave.run(listed, local=cut, policy="open")
    banded = plan(covariates={name: BANDS | source}, a=options)
    results = trialweave.run(banded, local=sites, policy="open", out=tmp_path / "out")
    assert results.analyses["a"].estimates == expected.analyses["a"].estimates
    effects = expected.predict(pd.DataFrame({name: NAMES})).cate
    for profiles in {"age": [54.9, 55, 65.5]}, {name: NAMES}:
        assert_array_equal(results.predict(pd.DataFrame(profiles)).cate, effects)


def test_bands_see_the_sites_unit_and_the_missing_codes(tmp_path):
    (tmp_path / "a.csv").write_text("arm,y,age\n0,1,549\n1,2,550\n0,3,655\n1,4,-9\n")
    (tmp_path / "site.toml").write_text(
        'name = "a"\n[data]\nfile = "a.csv"\n[variables]\narm = {}\ny = {}\n'
        'age = { multiply = 0.1, unit = "years" }'
    )
    band = BANDS | {"column": "age", "missing": -9, "unit": "years"}
    bands = cohort(tmp_path, covariates={"band": band}).covariates.ravel()
    np.testing.assert_array_equal(bands, [0, 1, 2, np.nan])


def test_any_event_counts_and_none_needs_every_component():
    pairs = [(1, 0), (0, 1), (0, 0), (1, 9), (0, 9), (None, None)]
    frame = pd.DataFrame(pairs, columns=["death", "mi"]).assign(arm=1)
    parts = [{"column": name, "missing": 9, **CODED} for name in ("death", "mi")]
    found = cohort(frame, {"column": "mace", "type": "binary", "any_of": parts})
    assert (found.people.tolist(), found.outcome.tolist()) == ([0, 1, 2, 3], [1, 1, 0, 1])


def test_the_first_event_counts_until_any_follow_up_ends():
    columns = ["death_days", "death", "mi_days", "mi"]
    cases = {
        (200, 1, 50, 1): (50, True),
        (200, 1, 200, 0): (200, True),
        (300, 0, 300, 0): (300, False),
        (200, 1, 100, 0): (100, False),
        (300, 0, None, 0): (300, False),
        (200, 1, None, 0): (200, True),
        (300, 0, None, 1): None,
        (300, 0, 100, None): None,
    }
    found = cohort(pd.DataFrame(list(cases), columns=columns).assign(arm=1), FIRST_EVENT)
    assert list(zip(found.outcome, found.event, strict=True)) == list(filter(None, cases.values()))


def test_a_composite_runs_under_the_standard_policy(tmp_path):
    frame, random = trial(600, 0), np.random.default_rng(0)
    for name in "death", "mi":
        days = random.exponential(900 * (1 + frame.arm)).round()
        frame[f"{name}_days"], frame[name] = days.clip(0, 365), 1 * (days < 365)
    made = frame.assign(t=frame[["death_days", "mi_days"]].min(axis=1), s=frame.death | frame.mi)
    simple = {"column": "t", "type": "survival", "status": "s", **CODED}
    whole = plan(a={"method": "two-stage"})
    ours = trialweave.run(
        whole | {"outcome": FIRST_EVENT}, local={"a": frame}, out=tmp_path / "out"
    )
    exact = trialweave.run(whole | {"outcome": simple}, local={"a": made}, policy="open")
    found, expected = (each.analyses["a"].estimates["overall"] for each in (ours, exact))
    assert found.estimate == pytest.approx(expected.estimate, abs=0.3 * expected.se)


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ({"covariates": {"age": BANDS | {"cuts": [65, 55]}}}, "rising order"),
        ({"covariates": {"age": BANDS | {"type": "number"}}}, "cuts need type"),
        ({"covariates": {"band": {"type": "number", "column": "age"}}}, "column goes with cuts"),
        ({"covariates": {"age": BANDS | {"column": "y"}}}, "is the treatment or outcome"),
        ({"outcome": FIRST_EVENT | {"type": "binary"}}, "any_of needs type"),
        ({"outcome": FIRST_EVENT | {"event": 2}}, "belong inside any_of"),
    ],
)
def test_mistakes_are_named(section, message):
    with pytest.raises(InputError, match=message):
        read_plan(plan(a={"method": "two-stage", "adjust": "age"}) | section)
