"""A file with a row per visit gives the cohort that a column per visit would."""

import tomllib

import numpy as np
import pandas as pd
import pytest

from trialweave.demo.stand_ins import stand_ins
from trialweave.drafting import draft_plan
from trialweave_protocol.cohorts import CohortDefinition
from trialweave_protocol.errors import InputError
from trialweave_protocol.plan import Plan
from trialweave_protocol.sections import parse
from trialweave_protocol.variables import Outcome
from trialweave_site.cohort.dataset import Dataset
from trialweave_site.settings import Settings

WIDE = pd.DataFrame(
    {
        "id": range(1, 41),
        "arm": ["drug", "placebo"] * 20,
        "age": np.arange(40) + 30.5,
        **{f"score_{week}": np.arange(40.0) * week % 17 for week in (1, 4, 8)},
    }
)
WIDE.loc[:9, "score_8"] = WIDE.loc[:3, "score_4"] = WIDE.loc[20, "score_4"] = np.nan
LONG = pd.wide_to_long(WIDE, "score", "id", "week", sep="_").dropna().reset_index()
PLAIN = {"1": "score_1", "4": "score_4", "8": "score_8"}


def definition(columns=PLAIN, covariate="age"):
    return CohortDefinition(
        treatment={"column": "arm", "treated": "drug", "control": "placebo"},
        outcome={"type": "repeated", "columns": columns},
        covariates={covariate: {"type": "number"}},
    )


def dataset(folder, long=LONG, variables=None, **data):
    long.to_csv(folder / "visits.csv", index=False)
    given = {
        "name": "a",
        "data": {"file": "visits.csv", "id": "id", "visit": "week", **data},
        "variables": {"arm": {}, "age": {}, **(variables or {"score": {}})},
    }
    return Dataset.read(folder, parse(Settings, given, "site.toml"))


def people(data, rows=None):
    everyone = data.cohort(rows or definition(), "").randomised()
    table = np.column_stack([everyone.covariates, everyone.arm, everyone.outcome, everyone.visits])
    return table[np.argsort(table[:, 0])]


def expected(wide=WIDE):
    return people(Dataset.bare(wide, [definition()], "wide"))


@pytest.mark.parametrize(
    "columns",
    [
        PLAIN,
        {1: "score", 4: "score", 8: "score"},
        {"week1": "score", "week4": "score", "week8": "score"},
        {"a": "SCORE.1", "b": "score4", "c": "score_visit8"},
        {"a": "week1", "b": "week 4", "c": "8"},
    ],
)
def test_every_spelling_is_the_same_people_under_the_same_name(tmp_path, columns):
    data, rows = dataset(tmp_path, LONG.sample(frac=1, random_state=1)), definition(columns)
    np.testing.assert_array_equal(people(data, rows), expected())
    assert list(data.cohort(rows, "").names.values()) == list(PLAIN.values())


def test_dropouts_keep_their_earlier_visits():
    cohort = Dataset.bare(WIDE, [definition()], "wide").cohort(definition(), "")
    assert (len(cohort), cohort.lost) == (30, (5, 5))
    assert np.isfinite(cohort.unobserved.earlier).sum(axis=0).tolist() == [10, 6]


def test_site_toml_can_name_each_visit_and_convert_it(tmp_path):
    long = LONG.assign(score=LONG.score * 2)
    each = {f"W{w}": {"column": "score", "visit": w, "multiply": 0.5} for w in (1, 4, 8)}
    rows = definition({"a": "W1", "b": "W4", "c": "W8"})
    np.testing.assert_array_equal(people(dataset(tmp_path, long, each), rows), expected())
    halved = dataset(tmp_path, long, {"score": {"multiply": 0.5}})
    np.testing.assert_array_equal(people(halved), expected())


def test_a_baseline_may_be_on_one_row_only(tmp_path):
    long = LONG.assign(**{c: LONG[c].where(LONG.week == 1) for c in ("arm", "age")})
    np.testing.assert_array_equal(people(dataset(tmp_path, long)), expected())


def test_ids_and_visits_may_be_spelt_in_two_ways(tmp_path):
    late = LONG.week == 8
    long = LONG.assign(id=LONG.id.astype(str).mask(late, LONG.id.map("{:03}".format)))
    long["week"] = np.where(LONG.id % 2, "Week ", "WEEK ") + LONG.week.astype(str)
    rows = definition({f"week{week}": "score" for week in PLAIN})
    np.testing.assert_array_equal(people(dataset(tmp_path, long), rows), expected())


def test_either_joined_file_may_have_the_visits(tmp_path):
    WIDE[["id", "arm", "age"]].to_csv(tmp_path / "people.csv", index=False)
    long = LONG[["id", "week", "score"]]
    joined = dataset(tmp_path, long, join={"file": "people.csv"})
    np.testing.assert_array_equal(people(joined), expected())
    # Person 15 came to no visit, and 99 is in no arm.
    long = long.assign(id=long.id.replace(15, 99))
    joined = dataset(tmp_path, long, file="people.csv", join={"file": "visits.csv"})
    wide = WIDE.assign(**{c: WIDE[c].where(WIDE.id != 15) for c in PLAIN.values()})
    np.testing.assert_array_equal(people(joined), expected(wide))


@pytest.mark.parametrize(
    ("long", "rows", "message"),
    [
        (
            pd.concat([LONG, LONG[5:6]]),
            None,
            r"column 'week', line 107: '\d' is there twice for id",
        ),
        (LONG.assign(age=LONG.age + (LONG.index == 80)), None, "'age', line .* no baseline"),
        (LONG.assign(week=LONG.week.where(LONG.index != 3)), None, "line 5: .* names no visit"),
        (
            LONG,
            definition({1: "score", 9: "score"}),
            "no visit '9' in 'week'. It has '1', '4', '8'",
        ),
        (LONG, definition(covariate="score"), "as in score_1 in the plan"),
    ],
)
def test_faults_in_a_long_file_are_named(tmp_path, long, rows, message):
    with pytest.raises(InputError, match=message):
        people(dataset(tmp_path, long), rows)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"column": "y"}, "two or more visits"),
        ({"columns": PLAIN, "at": 5}, "no visit '5'"),
        ({"columns": PLAIN, "column": "y"}, "in place of `column`"),
        ({"columns": PLAIN | {"9": "score_8"}}, "at two visits"),
        ({"columns": PLAIN, "type": "continuous"}, 'need type = "repeated"'),
    ],
)
def test_faults_in_the_plan_are_named(keys, message):
    with pytest.raises(InputError, match=message):
        parse(Outcome, {"type": "repeated"} | keys, "plan.toml")


def test_the_outcome_survives_the_wire():
    outcome = Outcome(type="repeated", columns={1: "y", 2: "y", 3: "y"}, at=2)
    assert (outcome.column, outcome.at) == ("y_2", "2")
    assert Outcome.model_validate_json(outcome.to_bytes()).digest() == outcome.digest()


def test_a_draft_from_a_long_site_has_every_visit_and_stand_ins_fit_it(tmp_path):
    dataset(tmp_path)
    settings = 'name = "a"\ndata = { file = "visits.csv", id = "id", visit = "week" }\n'
    (tmp_path / "site.toml").write_text(settings + "[variables]\narm = {}\nage = {}\nscore = {}\n")
    plan = parse(Plan, tomllib.loads(draft_plan([tmp_path], "arm", "score_4")), "draft")
    assert (plan.outcome.visits, plan.outcome.at) == (PLAIN, "4")
    missed = pd.concat(stand_ins(plan).values())[list(PLAIN.values())].isna().mean()
    assert 0 == missed.iloc[0] < missed.iloc[1] < missed.iloc[2] < 0.3
