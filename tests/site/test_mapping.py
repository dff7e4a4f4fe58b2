"""A site's own names, codes and units give the same results as a clean file."""

import numpy as np
import pandas as pd
import pytest

from simulated import analyse, trials
from trialweave import InputError, run
from trialweave_site.cohort.dataset import Dataset
from trialweave_site.settings import Settings

BY_AGE = {"method": "two-stage", "moderators": ["age", "sex"]}
MAPPED = """
name = "s00"
[data]
file = "people.csv"
id = "ID"
join = { file = "outcomes.csv", keep = { VISIT = ["last"] } }
[variables]
arm = { column = "GROUP", recode = { active = 1, placebo = 0 } }
y = { column = "SCORE", missing = [-99] }
age = { column = "MONTHS", multiply = 0.125 }
sex = { column = "GENDER", recode = { Female = "F", Male = "M" } }
"""


def test_renames_recodes_units_missing_codes_and_a_join(tmp_path):
    sites = trials([120, 150])
    frame = sites["s00"]
    frame.loc[:19, "y"] = None
    pd.DataFrame(
        {
            "ID": frame.index,
            "GROUP": frame.arm.map({1: "active", 0: "placebo"}),
            "MONTHS": frame.age * 8,
            "GENDER": frame.sex.map({"F": "Female", "M": "Male"}),
        }
    ).to_csv(tmp_path / "people.csv", index=False)
    last = pd.DataFrame({"ID": frame.index, "VISIT": "last", "SCORE": frame.y.fillna(-99)})
    visits = pd.concat([last.assign(VISIT="first", SCORE=0), last.iloc[::-1]])
    visits.to_csv(tmp_path / "outcomes.csv", index=False)
    (tmp_path / "site.toml").write_text(MAPPED)
    assert analyse(sites | {"s00": tmp_path}, **BY_AGE) == analyse(sites, **BY_AGE)


def test_a_file_that_holds_several_trials(tmp_path):
    sites = trials([120, 150, 90, 4])
    pd.concat(sites, names=["STUDY"]).reset_index("STUDY").to_csv(tmp_path / "all.csv", index=False)
    variables = "\n".join(f"{name} = {{}}" for name in sites["s00"])
    settings = (
        f'name = "enclave"\n[data]\nfile = "all.csv"\ntrial = "STUDY"\n[variables]\n{variables}'
    )
    (tmp_path / "site.toml").write_text(settings)
    # Sites of other names draw other noise.
    together, apart = (analyse(each, policy="open", **BY_AGE) for each in (tmp_path, sites))
    assert together["sites_used"] == ["enclave"]
    assert together["trials"].keys() == apart["trials"].keys()
    for key, estimate in apart["estimates"].items():
        assert together["estimates"][key]["estimate"] == pytest.approx(estimate["estimate"])


def test_a_cohort_filter_is_in_the_plans_unit(tmp_path):
    sites = trials([200])
    sites["s00"].assign(age=sites["s00"].age * 8).to_csv(tmp_path / "a.csv")
    variables = "arm = {}\ny = {}\nsex = {}\nage = { multiply = 0.125 }"
    (tmp_path / "site.toml").write_text(
        f'name="s00"\n[data]\nfile="a.csv"\n[variables]\n{variables}'
    )
    older = BY_AGE | {"cohort": {"age": {"min": 60}}}
    assert analyse(tmp_path, **older) == analyse(sites, **older)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ('trial = "study"', "'LEEDS' and 'Leeds' look like one trial"),
        ('keep = { study = "York" }', "no row passes `keep`"),
    ],
)
def test_slips_in_trials_and_filters_are_named(tmp_path, data, message):
    (tmp_path / "a.csv").write_text("study,y\nLeeds,1\nLEEDS,2\n")
    (tmp_path / "site.toml").write_text(f'name = "a"\n[data]\nfile = "a.csv"\n{data}')
    with pytest.raises(InputError, match=message):
        analyse(tmp_path, **BY_AGE)


def test_an_id_that_is_read_for_checks_is_not_on_offer(tmp_path):
    trials([200])["s00"].to_csv(tmp_path / "a.csv", index_label="id")
    (tmp_path / "site.toml").write_text('name="a"\n[data]\nfile="a.csv"\n[variables]\narm={}\ny={}')
    result = analyse(
        tmp_path, covariates={"id": {"type": "number"}}, method="two-stage", adjust="id"
    )
    assert "not collected" in result["error"]


def test_a_unit_is_converted_before_any_of_the_plans_values_is_compared(tmp_path):
    frame = trials([300])["s00"]
    frame = frame.assign(dose=20 * frame.arm, tablets=1 + frame.index % 2)
    own = frame.assign(y=frame.y * 4, dose=frame.dose / 1000, tablets=frame.tablets * 7)
    own.to_csv(tmp_path / "rows.csv", index=False)
    (tmp_path / "site.toml").write_text("""name = "s00"
        [data]
        file = "rows.csv"
        [variables]
        y = { multiply = 0.25 }
        dose = { multiply = 1000 }
        tablets = { multiply = 0.14285714285714285 }
    """)
    plan = {
        "treatment": {"column": "dose", "treated": 20, "control": 0},
        "outcome": {"column": "y", "type": "binary", "event": {"min": 1}, "no_event": {"max": 1}},
        "covariates": {"tablets": {"type": "category", "levels": [1, 2]}},
        "analyses": {"only": {"method": "two-stage", "moderators": "tablets"}},
    }
    mapped, clean = (run(plan, local={"s00": each}).estimates() for each in (tmp_path, frame))
    assert len(clean)
    pd.testing.assert_frame_equal(mapped, clean)


def test_a_plans_missing_code_blanks_a_time_only_where_it_could_not_be_one():
    frame = trials([300], binary=True)["s00"]
    frame["time"] = [9999] * 6 + [-1] * 5 + ["unknown"] * 4 + [1 + row % 40 for row in range(285)]
    outcome = {"column": "time", "type": "survival", "status": "y", "event": 1, "no_event": 0}
    outcome["missing"] = [9, 9999, -1, "unknown"]
    assert analyse({"s00": frame}, method="two-stage", outcome=outcome)["n"] == 285


@pytest.mark.parametrize("codes", [[-1, -2], [-99, -98, -97]])
def test_a_run_of_missing_codes_is_named_until_the_plan_lists_it(codes):
    frame = trials([200])["s00"]
    frame.loc[:29, "age"] = np.resize(codes, 30)

    def result(data=frame, **age):
        options = {"method": "two-stage", "moderators": "age", "missing_covariates": "drop"}
        return analyse({"s00": data}, covariates={"age": {"type": "number", **age}}, **options)

    assert any("missing code" in each for each in result()["warnings"])
    listed = result(missing=codes)
    assert not any("missing code" in each for each in listed["warnings"])
    assert listed["n"] == pytest.approx(170, abs=5)


def test_codes_that_look_like_measurements_keep_their_spelling_in_a_large_file(tmp_path):
    codes = [*(f"{250 + row % 97}.2" for row in range(3000)), "250.10", "250.1", "042", "999", "NA"]
    text = "arm,dx\n" + "".join(f"{row % 2},{code}\n" for row, code in enumerate(codes))
    (tmp_path / "a.csv").write_text(text + "\nSource: made up\n")
    (tmp_path / "site.toml").write_text(
        'name="a"\n[data]\nfile="a.csv"\n[variables]\narm={}\ndx={missing=[999]}'
    )
    table = Dataset.read(tmp_path, Settings.read(tmp_path)).table
    (tmp_path / "a.csv").write_text(text.replace("042", "43"))
    np.testing.assert_array_equal(table.numbers("dx")[-5:], [250.1, 250.1, 42, np.nan, np.nan])
    assert table.labels("dx").tolist() == [*codes[:-2], "", ""]
    assert table.classify("dx", [["250.10"]])[-5:].tolist() == [0, -2, -2, -1, -1]
