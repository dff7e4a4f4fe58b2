"""`trialweave init` drafts a plan that runs, and says where it guessed."""

import tomllib

import numpy as np
import pandas as pd
import pytest

import trialweave as package
from commandline import trialweave
from simulated import trial, trials
from trialweave.demo import write_demo
from trialweave.running import read_plan
from trialweave_tables.drafts import assignment, comment


def save(folder, sites):
    for name, frame in sites.items():
        frame.to_csv(folder / f"{name}.csv", index=False)
    return folder


def draft(*arguments):
    """The plan, and its comments as one line."""
    ran = trialweave("init", *arguments)
    assert ran.status == 0, ran.err
    plan = tomllib.loads(ran.out)
    read_plan(plan)
    return plan, ran.out.replace("\n# ", " ")


def first_analysis(plan, local):
    pooled = {"analyses": {"pooled": plan["analyses"]["pooled"]}}
    return package.run(plan | pooled, local=local).to_dict()["analyses"]["pooled"]


def test_the_demo_gets_its_three_analyses_and_no_later_variable(tmp_path):
    plan, text = draft(write_demo(tmp_path)[1])
    assert plan["treatment"] == {"column": "drug", "treated": ["new"], "control": ["standard"]}
    assert plan["outcome"] == {"column": "madrs_change", "type": "continuous"}
    assert list(plan["covariates"]) == ["age", "sex", "smoker", "weight", "madrs"]
    assert [each["method"] for each in plan["analyses"].values()] == [
        "two-stage",
        "cate",
        "transport",
    ]
    assert 'weeks = { type = "number" }  # GUESS: may not be baseline' in text


@pytest.mark.parametrize(
    ("study", "treatment", "outcome", "later"),
    [
        ("ist", "RXASP", "DIED", ["TD", "OCCODE", "FDEAD", "HOSPNUM"]),
        ("star", "stark", "readk", ["mathk", "schoolidk"]),
        ("indo_rct", "rx", "outcome", ["id", "site", "bleed"]),
        ("nsw", "treat", "re78", ["data_id"]),
        ("microcredit", "treatment", "revenues", ["profit", "group"]),
        ("formats/adtte.xpt", "TRTP", "AVAL", ["USUBJID", "TRTDUR", "TRTA", "RACEN"]),
    ],
)
def test_real_trials(shared_data, study, treatment, outcome, later):
    plan, text = draft(shared_data / study)
    assert (plan["treatment"]["column"], plan["outcome"]["column"]) == (treatment, outcome)
    assert not plan["covariates"].keys() & set(later)
    assert ("CHECK: revenues is 42 times as spread" in text) == (study == "microcredit")
    if study in ("indo_rct", "nsw", "formats/adtte.xpt"):
        assert first_analysis(plan, shared_data / study)["status"] == "ok"


def test_missing_codes_ids_dates_and_other_spellings(tmp_path):
    sites = trials([200, 200], binary=True)
    for frame in sites.values():
        frame.insert(0, "PatientNo", range(200))
        frame.insert(1, "initials", [f"Q{row}Z" for row in range(200)])
        frame.insert(2, "seen", pd.date_range("2020-01-01", periods=200).strftime("%d/%m/%Y"))
        frame.loc[:9, "age"], frame.loc[10:19, "y"], frame.loc[20:29, "sex"] = 999, 9, "Unknown"
    sites["s01"] = sites["s01"].replace({"F": "female", "M": "male", 999: "not done"})
    sites["s01"]["arm"] = sites["s01"].arm.map({0: "Placebo", 1: "Active"})
    plan, text = draft(save(tmp_path, sites))
    assert plan["treatment"] == {
        "column": "arm",
        "treated": [1, "Active"],
        "control": [0, "Placebo"],
    }
    assert plan["outcome"] == {
        "column": "y",
        "type": "binary",
        "event": [1],
        "no_event": [0],
        "missing": [9],
    }
    assert plan["covariates"] == {
        "age": {"type": "number", "missing": [999, "not done"]},
        "sex": {
            "type": "category",
            "levels": [["F", "female"], ["M", "male"]],
            "missing": ["Unknown"],
        },
    }
    assert "CHECK: The codes of arm differ: 0, 1 in s00; Active, Placebo in s01" in text
    assert "looks like an id: PatientNo, initials" in text
    assert "holds dates: seen" in text
    assert "Q1Z" not in text
    assert first_analysis(plan, tmp_path)["n"] == 380  # all who have the outcome


def test_differences_between_files_are_noted_and_the_draft_still_runs(tmp_path):
    sites = {name: frame.assign(bmi=frame.age / 2) for name, frame in trials([100] * 4).items()}
    sites["s01"] = sites["s01"].drop(columns="bmi").replace({"F": 1, "M": 2})
    sites["s02"] = sites["s02"].rename(columns={"y": "score", "age": " AGE"})
    sites["s03"]["id"] = np.arange(100) // 2
    plan, text = draft(save(tmp_path, sites))
    assert list(plan["covariates"]) == ["age"]
    for note in ["not in s01", "codes of sex differ", "leaves out s02", "id repeats in s03"]:
        assert note in text
    assert first_analysis(plan, tmp_path)["sites_used"] == ["s00", "s01", "s03"]


def test_a_site_folder_offers_only_its_mapped_variables(tmp_path):
    frame = trial(60, 0).rename(columns={"arm": "G"}).assign(secret=np.arange(60) % 2)
    (save(tmp_path, {"rows": frame}) / "site.toml").write_text(
        'name = "a"\n[data]\nfile = "rows.csv"\n[variables]\narm = { column = "G" }\ny = {}'
    )
    plan, text = draft(tmp_path)
    assert plan["treatment"]["column"] == "arm"
    assert "secret" not in text


def test_the_user_can_name_the_roles(tmp_path):
    sites = write_demo(tmp_path)[1]
    plan, _ = draft(sites, "--treatment", "SMOKER", "--outcome", "stopped")
    assert (plan["treatment"]["treated"], plan["outcome"]["event"]) == (["yes"], ["yes"])
    ran = trialweave("init", sites, "--outcome", "stoped")
    assert (ran.status, "did you mean 'stopped'" in ran.err) == (2, True)


def test_nothing_is_overwritten_and_a_useless_file_is_named(tmp_path):
    (path := save(tmp_path, trials([50])) / "plan.toml").write_text("mine")
    ran = trialweave("init", tmp_path, "--out", path)
    assert (ran.status, path.read_text()) == (2, "mine")
    (tmp_path / "one.csv").write_text("a,b\n1,x\n")
    ran = trialweave("init", tmp_path / "one.csv")
    assert (ran.status, "one.csv: no column looks like the treatment" in ran.err) == (2, True)


def test_any_text_stays_text():
    random = np.random.default_rng(0)
    signs = list("a.=#'\"\\[]{},\n\r\t\x1b\x7f\x9b\u202e\u2028“”é😀 ")
    for _ in range(200):
        key, value = ("".join(random.choice(signs, random.integers(8))) for _ in range(2))
        lines = [*comment(value), assignment(key, {key: [value, 1]})]
        assert tomllib.loads("\n".join(lines)) == {key: {key: [value, 1]}}
        assert all(map(str.isprintable, lines))


def test_a_draft_of_any_small_table_is_a_valid_plan_or_a_refusal(tmp_path):
    random = np.random.default_rng(0)
    names = ["arm", "y", "time", "status", "CNSR", "age", "sex", "id", 'a"b', "x 1", "Age", "site"]
    pools = [
        [0, 1],
        [1, 2, 9],
        ["Y", "N", "U", "y"],
        ["placebo", "usual", "1.0"],
        [None],
        range(99),
    ]
    pools += [[*range(30), "<5", 999], ["1,234", "2,345"], [True, False], ["F", "female", "M"]]
    statuses = []
    for _ in range(60):
        chosen = random.choice(names, 6, replace=False)
        for site in "ab":
            cells = (list(pools[index]) for index in random.integers(len(pools), size=6))
            rows = random.choice([2, 40])
            frame = {
                name: random.choice(np.array(own, object), rows)
                for name, own in zip(chosen, cells, strict=True)
            }
            save(tmp_path, {site: pd.DataFrame(frame)})
        ran = trialweave("init", tmp_path)
        statuses.append(ran.status)
        if ran.status == 0:
            read_plan(tomllib.loads(ran.out))
    assert set(statuses) == {0, 2}


@pytest.mark.parametrize(
    ("columns", "outcome", "covariates"),
    [
        ({"outcome": [1, 2, 3, 4, 5], "bmi": None}, ("outcome", "ordinal"), ["age", "bmi"]),
        ({"time": None, "status": [0, 1, 2]}, ("time", "survival"), ["age"]),
        (
            {"years_since_onset": None, "status": ["married", "single"], "y": None},
            ("y", "continuous"),
            ["age", "years_since_onset", "status"],
        ),
    ],
)
def test_scores_competing_events_and_doses(tmp_path, columns, outcome, covariates):
    random = np.random.default_rng(0)
    frame = trial(201, 0)[["arm", "age"]].assign(dose=lambda each: 10 * each.arm)
    for name, values in columns.items():
        frame[name] = random.choice(values, 201) if values else random.exponential(size=201)
    plan, _ = draft(save(tmp_path, {"a": frame}))
    assert (plan["outcome"]["column"], plan["outcome"]["type"]) == outcome
    assert list(plan["covariates"]) == covariates
    assert first_analysis(plan, tmp_path)["status"] == "ok"


def test_other_outcomes_are_not_offered_as_baseline(tmp_path):
    rows, random = trial(300, 0), np.random.default_rng(0)
    later = {"score90": random.integers(0, 2, 300), "itch": random.normal(rows.arm)}
    rows = rows[["arm"]].assign(
        score75=1 * (rows.y > 0), **later, score0=random.normal(size=300), age=rows.age
    )
    plan, text = draft(save(tmp_path, {"a": rows}), "--outcome", "score75")
    assert list(plan["covariates"]) == ["score0", "age"]
    assert text.count("GUESS: may not be baseline") == 2


@pytest.mark.parametrize(("time", "status"), [("surv", "SURVIND"), ("os_months", "os_stat")])
def test_a_time_and_a_status_that_are_named_as_a_pair(tmp_path, time, status):
    rows = trial(100, 0)
    rows = rows[["arm", "age"]].assign(**{status: 1 * (rows.y > 0), time: rows.y**2})
    outcome = draft(save(tmp_path, {"a": rows}))[0]["outcome"]
    assert (outcome["type"], outcome["column"], outcome["status"]) == ("survival", time, status)


def test_ids_that_differ_in_a_last_zero_and_a_run_of_missing_codes(tmp_path):
    rows = trial(100, 0).assign(id=[f"1.{number}" for number in range(1, 101)])
    rows.loc[:5, "age"] = [-1, -2, -3] * 2
    plan, text = draft(save(tmp_path, {"a": rows}))
    assert "id repeats" not in text
    assert sorted(plan["covariates"]["age"]["missing"]) == [-3, -2, -1]
