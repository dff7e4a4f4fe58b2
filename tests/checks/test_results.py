"""The Python interface, and the tables behind the report."""

import json

import pandas as pd
import pytest

import trialweave
from simulated import plan, trials
from trialweave.running import read_plan, rebuild

SITES = trials([600, 500, 120, 20, 6, 7, 5])
ANALYSES = {
    "by_age": {
        "method": "two-stage",
        "moderators": ["age", "sex"],
        "prespecified": ["age"],
        "expected": {"age": "increases", "sex[M]": "none"},
    },
    "moved": {"method": "transport", "target": "s01", "nuisance": "parametric"},
}


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    return tmp_path_factory.mktemp("out")


@pytest.fixture(scope="module")
def results(out):
    return trialweave.run(plan(**ANALYSES), local=SITES, policy="standard", out=out)


def test_the_baseline_table_is_within_a_few_people_of_the_truth(results):
    table = results.baseline()
    pool = pd.concat(SITES[name] for name in results.analyses["by_age"].sites_pooled)
    assert set(table.role) == {"trial", "pool", "target"}
    for row in table.query("analysis == 'by_age' or role != 'pool'").itertuples():
        frame = pool if row.role == "pool" else SITES[row.trial]
        frame = frame if row.arm == "all" else frame[frame.arm == (row.arm == "treated")]
        values = frame[row.variable] if pd.isna(row.level) else frame[row.variable] == row.level
        slack = 12 * max(values.std(), 1) / len(frame)
        assert row.mean == pytest.approx(values.mean(), abs=slack)
        assert pd.isna(row.sd) or row.sd == pytest.approx(values.std(), abs=slack)
        assert abs(row.n - len(frame)) <= (0 if row.exact else 5)


def test_under_the_open_policy_it_is_exact():
    results = trialweave.run(plan(a=ANALYSES["by_age"]), local={"a": SITES["s02"]}, policy="open")
    ages = results.baseline().query("variable == 'age'")
    expected = SITES["s02"].groupby("arm").age.agg(["mean", "std"])
    assert ages[["mean", "sd"]].to_numpy() == pytest.approx(expected.to_numpy())


def test_everything_survives_the_file_and_the_journal(results, out):
    stored = json.loads((out / "results.json").read_text(encoding="utf-8"))
    assert stored == results.to_dict() == trialweave.Results.load(out).to_dict()
    assert rebuild(out).to_dict() == stored
    assert stored["software"]["trialweave"] == stored["version"]


def test_frames_have_their_columns_even_when_empty():
    nothing = trialweave.run(plan(a={"method": "two-stage"}), local={"a": SITES["s04"]})
    assert list(nothing.failed) == ["a"]
    for name in "estimates", "trials", "baseline", "findings", "modifiers":
        frame = getattr(nothing, name)()
        assert frame.empty
        assert "analysis" in frame


def test_modifiers_are_marked_as_the_plan_says(results):
    assert results.modifiers().to_numpy().tolist() == [
        ["by_age", "age", "age", True, "increases"],
        ["by_age", "sex", "sex[M]", False, "none"],
    ]


@pytest.mark.parametrize(
    ("options", "cure"),
    [
        ({"expected": {"agee": "increases"}}, "did you mean 'age'"),
        ({"expected": {"age": "up"}}, "increases"),
        ({"prespecified": ["weight"]}, "'weight' is no modifier"),
    ],
)
def test_mistakes_in_those_keys(options, cure):
    with pytest.raises(trialweave.InputError, match=cure):
        read_plan(plan(a=ANALYSES["by_age"] | options))


def test_a_plan_built_in_python_may_hold_numpys_values():
    levels = {"stage": {"type": "category", "levels": list(pd.Series([1, 2, 1]).unique())}}
    options = {"method": "Two_Stage", "moderators": pd.Index(["Stage"])}
    parsed = read_plan(plan(covariates=levels, a=options | {"expected": {"stage": "Increases"}}))
    assert parsed.analyses["a"].modifiers(parsed) == [("stage", "stage[2]", None, "increases")]
