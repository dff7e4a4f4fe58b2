"""Published results: reading them, keeping them with a run, and pooling them beside rows."""

import tomllib

import numpy as np
import pandas as pd
import pytest

import trialweave
from analyses.real_trials import assert_matches
from simulated import analyse, plan, trial, trials
from trialweave.running import read_plan, rebuild
from trialweave_protocol.plan import Plan

PLAN = """
[treatment]
column = "arm"
treated = 1
control = 0
[outcome]
column = "y"
type = "continuous"
[analyses.both]
method = "two-stage"
table = "published.csv"
"""
TABLE = "study,estimate,se\nAmes,0.2,0.1\nBaird,0.9,0.2\n"


def aggregate(table, **options):
    whole = {"analyses": {"only": {"method": "aggregate", "table": table, **options}}}
    return trialweave.run(whole).to_dict()["analyses"]["only"]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "plan.toml").write_text(PLAN)
    (tmp_path / "published.csv").write_text(TABLE)
    for name, frame in trials([100, 100]).items():
        frame.to_csv(tmp_path / f"{name}.csv", index=False)
    return tmp_path


def test_stewards_approve_the_same_contract_without_the_table(folder):
    assert read_plan(folder / "plan.toml").contract() == Plan(**tomllib.loads(PLAN)).contract()


@pytest.mark.parametrize("method", ["two-stage", "aggregate"])
def test_the_journal_keeps_the_table_and_refuses_another(folder, method):
    (folder / "plan.toml").write_text(PLAN.replace("two-stage", method))
    arguments = {"local": folder if method == "two-stage" else None, "out": folder / "out"}
    first = trialweave.run(folder / "plan.toml", **arguments)
    assert first.analyses["both"].published == ["Ames", "Baird"]
    assert "published" not in first.analyses["both"].sites_used
    assert trialweave.run(folder / "plan.toml", **arguments).to_dict() == first.to_dict()

    (folder / "published.csv").write_text(TABLE.replace("0.9", "0.8"))
    with pytest.raises(trialweave.InputError, match="another version of the published table"):
        trialweave.run(folder / "plan.toml", **arguments)
    (folder / "published.csv").unlink()
    assert rebuild(folder / "out").to_dict() == first.to_dict()
    assert trialweave.Results.load(folder / "out").to_dict() == first.to_dict()


@pytest.mark.parametrize("method", ["two-stage", "one-stage"])
def test_a_trials_published_results_stand_in_for_its_rows(method):
    sites = {f"s{k}": trial(500, k, effect=k % 3 / 3, mean_age=50 + 4 * k) for k in range(7)}
    options = {"moderators": "age", "variance": "model", "policy": "open"}
    own = analyse(sites, method="two-stage", **options)["trials"]
    table = pd.DataFrame(
        {"study": name, "term": term, "age": sites[name].age.mean(), **own[name]["estimates"][term]}
        for name in ("s5", "s6")
        for term in ("overall", "treatment:age")
    )
    options["method"] = method
    whole = analyse(sites, **options)
    others = {name: sites[name] for name in list(sites)[:5]}
    both = analyse(others, table=table, **options)
    blurred = analyse(others, table=table, **options | {"policy": "standard"})
    # One-stage differs a little, since the published trials no longer share one residual variance.
    slack = 1e-9 if method == "two-stage" else 0.1
    for key in ("overall", "treatment:age"):
        expected = whole["estimates"][key]
        assert_matches(both["estimates"][key], expected["estimate"], expected["se"], slack)
        assert_matches(blurred["estimates"][key], expected["estimate"], expected["se"], 0.3)
    if method == "one-stage":
        expected = whole["across"]["age"]["across"]
        assert_matches(both["across"]["age"]["across"], expected["estimate"], expected["se"], slack)


def test_a_trial_cannot_count_twice():
    table = pd.DataFrame({"study": ["s00"], "estimate": 1, "se": 1})
    assert "twice" in analyse(trials([50, 50]), method="one-stage", table=table)["error"]


def test_published_counts_take_the_analysiss_measure():
    counts = {"events_treated": 10, "n_treated": 100, "events_control": 20, "n_control": 100}
    table = pd.DataFrame([{"study": "Ames"} | counts])
    options = {"method": "two-stage", "measure": "risk-difference", "table": table}
    result = analyse(trials([200], binary=True), binary=True, **options)
    assert_matches(result["trials"]["Ames"]["estimates"]["overall"], -0.1, 0.05)
    assert result["n"] == 400


def test_subgroups_give_interactions_within_studies():
    """Pooling each subgroup first would find a difference, from the study with women alone."""
    table = pd.DataFrame(
        {"study": list("aabbc"), "sex": list("FMFMF"), "estimate": [1, 1, 2, 2, 9], "se": 0.5}
    )
    result = aggregate(table, columns={"subgroup": "sex"}, pooling="common")
    assert_matches(result["estimates"]["treatment:sex[M]"], 0, 0.5)
    assert_matches(result["estimates"]["overall"], 3, 0.5 / np.sqrt(5))
    assert result["tests"]["sex"]["p"] == pytest.approx(1)


def test_ratios_with_limits_go_to_the_log_scale():
    table = pd.DataFrame({"ratio": [2.0], "lower": 1.0, "upper": 4.0})
    result = aggregate(table, measure="hazard-ratio")
    assert result["measure"] == "log-hazard-ratio"
    assert_matches(result["estimates"]["overall"], np.log(2), np.log(2) / 1.959964)


def test_empty_cells_are_corrected_and_studies_with_no_events_are_named():
    events = {"events_treated": [0, 0, None], "events_control": [4, 0, 3]}
    table = pd.DataFrame({"study": list("abc"), "n_treated": 10, "n_control": 10, **events})
    result = aggregate(table)
    variance = 1 / 0.5 + 1 / 10.5 + 1 / 4.5 + 1 / 6.5
    assert_matches(result["estimates"]["overall"], np.log(0.5 / 10.5 * 6.5 / 4.5), variance**0.5)
    assert result["warnings"][0].endswith("left out: b, c")


def test_a_moderator_of_words_is_a_category_and_a_number_is_centred():
    table = pd.DataFrame({"estimate": [0, 0, 3, 3, 3], "se": 1, "blind": ["no"] * 2 + ["yes"] * 3})
    result = aggregate(table.assign(year=[1, 2, 1, 2, 4]), moderators=["blind", "year"])
    assert result["estimates"]["treatment:blind[yes]"]["estimate"] == pytest.approx(3)
    assert result["estimates"]["treatment"]["at"] == {"blind": "no", "year": 2}
    assert "too few" in aggregate(table[1:3], moderators="blind")["error"]


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("study,estimate,se\na,1,0", {}, "column 'se', study 'a': it must be above 0"),
        ("study,estimate,se\na,big,1", {}, "column 'estimate', line 2: 'big'"),
        ("study,estimate,se\na,1,1\na,2,1", {}, "study 'a': it is listed twice"),
        ("study,yi,vi\na,1,1", {}, "Under `columns`, give estimate with se"),
        ("study,yi,vi\na,1,1", {"columns": {"estimate": "yi", "se": "sei"}}, "no column 'sei'"),
        ("study,estimate,se\na,1,1", {"moderators": "year"}, "no column 'year'"),
        ("estimate,se,kind\n1,1,open\n1,1,open.", {"moderators": "kind"}, "like one level"),
        ("study,estimate,se\na,,1", {}, "no study has a usable effect"),
        ("study,ratio,lower,upper\na,3,1,2", {}, "column 'lower', study 'a'"),
        ("events_treated,n_treated,events_control,n_control\n5,4,1,4", {}, "more events than"),
        ("events_treated,n_treated,events_control,n_control\n.5,4,1,4", {}, "whole number"),
    ],
)
def test_a_bad_table_gets_one_message_with_its_file(tmp_path, text, options, message):
    (tmp_path / "studies.csv").write_text(text)
    with pytest.raises(trialweave.InputError, match=message) as error:
        aggregate(tmp_path / "studies.csv", **options)
    assert "studies.csv" in str(error.value)


def test_a_plan_that_reads_rows_still_needs_sites():
    with pytest.raises(trialweave.InputError, match="--local"):
        trialweave.run(plan(only={"method": "one-stage"}))


RATIOS = pd.DataFrame(
    {"estimate": [0.8, 0.7, 0.9], "lower": [0.64, 0.49, 0.6], "upper": [1, 1, 1.35]}
)


@pytest.mark.parametrize("options", [{}, {"measure": "odds-ratio"}])
def test_ratios_are_not_taken_for_their_logarithms(options):
    with pytest.raises(trialweave.InputError, match="name this column as `ratio`"):
        aggregate(RATIOS, **options)
    named = aggregate(RATIOS, columns={"ratio": "estimate"}, **options)
    # Logarithms that are all positive, and rounded as a paper prints them, are not suspected.
    logs = aggregate((np.log(RATIOS) + 1).round(2), **options)
    assert logs["estimates"]["overall"]["estimate"] - 1 == pytest.approx(
        named["estimates"]["overall"]["estimate"], abs=0.01
    )


@pytest.mark.parametrize("name", ["Subtotal (95% CI)", "Random effects model", "Overall"])
def test_a_forest_plots_diamond_is_not_a_study(name):
    table = pd.DataFrame({"study": ["Ames", name, "TOTAL 2015"], "estimate": 0.2, "se": 0.1})
    with pytest.raises(trialweave.InputError, match="sum up other studies"):
        aggregate(table)
    assert len(aggregate(table.drop(1))["trials"]) == 2


def test_counts_may_have_thousands_separators(tmp_path):
    header = "study,events_treated,n_treated,events_control,n_control\n"
    (tmp_path / "t.csv").write_text(header + 'A,12,"1,234",20,"1,198"\nB,5,123,9,139\n')
    assert aggregate(tmp_path / "t.csv")["n"] == 1234 + 1198 + 123 + 139
