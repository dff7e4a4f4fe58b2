"""The analyst's command, as a user meets it."""

import io
import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

from commandline import PLAN, trialweave
from simulated import trials

RUN = "run", "plan.toml", "--local", "my sites", "--out", "out"
EFFECTS = '[analyses.effects]\nmethod = "cate"\naggregation = "tan-forest"\nlearner = "linear"\n'


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("my sites").mkdir()
    for name, frame in trials([200, 150, 180]).items():
        frame.to_csv(f"my sites/{name}.csv", index=False)
    for name in ("README.md", "notes.json", "~$s00.xlsx", ".s00.csv"):
        Path("my sites", name).write_text("not data")
    Path("plan.toml").write_text(PLAN)


def edit(path, old, new):
    text = Path(path).read_text()
    assert old in text
    Path(path).write_text(text.replace(old, new, 1))


def results():
    return json.loads(Path("out/results.json").read_text())


def test_a_run_writes_results_and_a_report_in_one_round():
    ran = trialweave(*RUN)
    assert ran.status == 0
    assert "of age" in ran.out
    assert "Round 1: 3 of 3 sites" in ran.err
    assert (results()["format"], results()["rounds"]) == (2, 1)
    assert results()["analyses"]["by_age"]["sites_used"] == ["s00", "s01", "s02"]
    assert "<svg" in Path("out/report.html").read_text()


@pytest.mark.parametrize(
    ("path", "old", "new", "phrases"),
    [
        ("plan.toml", "moderators", "moderaters", ["plan.toml", "by_age", "mean 'moderators'"]),
        ("plan.toml", "[treatment]", "[treatmnet]", ["mean 'treatment'"]),
        ("plan.toml", "center", "centre", ["covariates.age", "mean 'center'"]),
        ("plan.toml", "two-stage", "two-stag", ["mean 'two-stage'"]),
        ("plan.toml", '["age", "sex"]', '["agee"]', ["[covariates]", "mean 'age'"]),
        ("plan.toml", "control = 0", "control = 1", ["listed twice"]),
        ("plan.toml", "control = 0", "", ["'control' is required"]),
        ("plan.toml", '"continuous"', '"binary"', ["event and no_event"]),
        ("plan.toml", '"Synthetic"', "Synthetic", ["plan.toml", "line 1"]),
        ("plan.toml", "moderators", 'sites = ["s0"]\nmoderators', ["no site 's0'"]),
        ("my sites/s01.csv", "age", "years", ["s01.csv", "'age'", "not collected"]),
        ("my sites/s01.csv", "\n1,", "\n2,", ["s01.csv", "'arm'", "'2'", "`ignore`"]),
        ("my sites/s02.csv", "\n0,", "\n0,high", ["s02.csv", "'y'", "line", "`missing`"]),
        ("my sites/s02.csv", ",F", ",X", ["s02.csv", "'sex'", "`levels`"]),
    ],
)
@pytest.mark.usefixtures("no_report")
def test_bad_input_gets_one_clear_message_and_spoils_nothing(path, old, new, phrases):
    original = Path(path).read_text()
    edit(path, old, new)
    ran = trialweave(*RUN)
    assert (ran.status, ran.out, ran.err.count("\n")) == (2, "", 1)
    for phrase in phrases:
        assert phrase in ran.err
    Path(path).write_text(original)
    assert trialweave(*RUN).status == 0


@pytest.mark.parametrize(
    "arguments",
    [
        ("run", "gone.toml", "--local", "my sites", "--out", "out"),
        ("run", "plan.toml", "--local", "gone", "--out", "out"),
        ("run", "plan.toml", "--local", "my sites", "--out", "plan.toml"),
        ("run", "plan.toml", "--out", "out"),
        ("report", "my sites"),
        ("predict", "my sites", "plan.toml"),
    ],
)
def test_wrong_paths(arguments):
    ran = trialweave(*arguments)
    assert ran.status == 2
    assert ran.err.startswith("Error: ")


def test_a_failed_analysis_leaves_the_others_reported():
    nobody = '[analyses.nobody]\nmethod = "two-stage"\ncohort = { age = { min = 200 } }\n'
    Path("plan.toml").write_text(PLAN + nobody)
    assert trialweave(*RUN).status == 1
    assert [each["status"] for each in results()["analyses"].values()] == ["ok", "failed"]


@pytest.mark.parametrize("change", ["plan", "data", "sites", "policy"])
@pytest.mark.usefixtures("no_report")
def test_a_folder_is_not_reused_for_something_else(change):
    trialweave(*RUN)
    before = results()
    if change == "plan":
        edit("plan.toml", "center = 60", "center = 50")
    elif change == "data":
        edit("my sites/s00.csv", ",F", ",M")
    elif change == "sites":
        Path("my sites/s02.csv").unlink()
    ran = trialweave(*RUN, *["--policy", "strict"] * (change == "policy"))
    assert ran.status == 2
    assert "new output folder" in ran.err
    assert results() == before


def test_report_rebuilds_from_the_journal_alone():
    Path("plan.toml").write_text(PLAN + EFFECTS)
    trialweave(*RUN)
    before = results()
    shutil.rmtree("my sites")
    shutil.rmtree("out/journal/simulation")
    for name in ("plan.toml", "out/results.json", "out/report.html"):
        Path(name).unlink()
    assert trialweave("report", "out").status == 0
    assert results() == before
    assert Path("out/report.html").exists()


@pytest.mark.usefixtures("no_report")
def test_predict_for_a_site_and_for_a_new_setting():
    Path("plan.toml").write_text(PLAN + EFFECTS)
    trialweave(*RUN)
    Path("who.csv").write_text("name,age,sex,site\n=1+1,45,F,s00\nb,75,F,s00\nc,75,F,\nd,,M,s01\n")
    ran = trialweave("predict", "out", "who.csv", "--analysis", "effects")
    table = pd.read_csv(io.StringIO(ran.out))
    assert list(table) == ["name", "age", "sex", "site", "cate", "se", "lower", "upper"]
    assert not table.name[0].startswith("=")
    assert table.cate[1] > table.cate[0]
    assert ((table.lower < table.cate) & (table.cate < table.upper)).all()
    widths = table.upper - table.lower
    assert widths[2] > widths[1]

    edit("who.csv", "s01", "s1")
    assert "'s1'" in trialweave("predict", "out", "who.csv", "--analysis", "effects").err
    assert "mean 'effects'" in trialweave("predict", "out", "who.csv", "--analysis", "efects").err


def test_check_forecasts_and_writes_nothing():
    trials([4])["s00"].to_csv("my sites/tiny.csv", index=False)
    before = set(Path().rglob("*"))
    assert "at most 5 rounds" in trialweave("check", "plan.toml").out
    out = trialweave("check", "plan.toml", "--local", "my sites").out
    assert "tiny, in by_age, answers only inside masked sums" in out
    assert set(Path().rglob("*")) == before


def test_the_demo_finds_what_was_planted():
    assert trialweave("demo", "--out", "out").status == 0
    analyses = results()["analyses"]
    assert {each["method"] for each in analyses.values()} == {"two-stage", "cate", "transport"}
    assert analyses["by_age"]["estimates"]["treatment:age"]["estimate"] == pytest.approx(
        -1.7, abs=0.7
    )
    moved = analyses["in_the_clinic"]["estimates"]
    assert moved["doubly_robust"]["estimate"] < moved["unadjusted"]["estimate"] - 0.5
    assert (
        trialweave("predict", "out", "out/profiles.csv", "--analysis", "who_benefits").status == 0
    )


def test_the_demo_overwrites_nobodys_plan():
    assert trialweave("demo", "--out", ".").status == 2
    assert Path("plan.toml").read_text() == PLAN


AWKWARD = """
title = "Awkward"
cohort = { region = ["north", "south"], age = { min = 65 } }
treatment = { column = "rx", treated = ["A", "B"], control = "none", strata = "period" }
outcome = { column = "days", type = "survival", status = "dead", event = true, no_event = false }
[covariates]
age = { type = "number", center = 60, scale = 10, unit = "years", range = [18, 100] }
"stage, at entry" = { type = "category", levels = [1, [2, 3], 4] }
[analyses.hazard]
method = "two-stage"
sites = ["St Mary's / 2", "oslo", "york"]
moderators = ["age", "stage, at entry"]
[analyses.score]
method = "one-stage"
cluster = "ward"
outcome = { column = "score", type = "binary", event = { min = 3 }, no_event = { max = 2 } }
"""


def test_the_demo_tries_a_plan_on_sites_made_to_fit_it_again_and_again():
    Path("mine.toml").write_text(AWKWARD)
    ran = trialweave("demo", "--plan", "mine.toml", "--out", "out")
    assert ran.status == 0, ran.err
    assert results()["plan"]["title"] == "Awkward (synthetic data)"
    hazard, score = results()["analyses"].values()
    assert hazard["sites_used"] == ["St Mary's / 2", "oslo", "york"]
    assert (len(score["sites_used"]), "treatment:age" in hazard["estimates"]) == (5, True)
    assert trialweave("demo", "--plan", "plan.toml", "--out", "out").status == 0
    assert list(results()["analyses"]) == ["by_age"]


@pytest.mark.usefixtures("no_report")
def test_trying_a_plan_removes_nobodys_files():
    trialweave(*RUN)
    before = results()
    assert trialweave("demo", "--plan", "plan.toml", "--out", "out").status == 2
    assert results() == before
    trying = "demo", "--plan", "plan.toml", "--out", "tried", "--files-only"
    assert trialweave(*trying).status == 0
    shutil.copy("my sites/s00.csv", "tried/sites")
    assert (trialweave(*trying).status, Path("tried/sites/s00.csv").exists()) == (2, True)
