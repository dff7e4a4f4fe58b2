"""The traps of each file format. A site that falls into none gives the clean file's result."""

import json
import os
from datetime import date, timedelta
from functools import cache
from itertools import zip_longest
from pathlib import Path

import numpy as np
import pandas as pd
import pyreadstat
import pytest
import xlwt
from numpy.testing import assert_allclose, assert_array_equal

import trialweave
from analyses.real_trials import assert_matches
from commandline import PLAN
from commandline import trialweave as command
from simulated import COVARIATES, analyse, plan, trial
from trialweave import InputError
from trialweave.running import read_plan
from trialweave_site.cohort.dataset import Dataset
from trialweave_site.settings import Settings
from trialweave_tables import read_table

HAVEN = Path(__file__).with_name("haven")
BY_AGE = {"method": "two-stage", "moderators": ["age", "sex"]}
AS_THEY_ARE = "arm = {}\ny = {}\nage = {}\nsex = {}"


def people():
    return trial(120, 0).round(3)


@cache
def clean(policy=None):
    """Noise differs with the rows and the plan, so where those differ the policy is `open`."""
    return analyse({"a": people()}, policy=policy, **BY_AGE)


def site(folder, data, variables=AS_THEY_ARE):
    text = f'name = "a"\n[data]\n{data}\n[variables]\n{variables}'
    (folder / "site.toml").write_text(text, encoding="utf-8")
    return folder


def mapped(folder, data, variables):
    return Dataset.read(site(folder, data, variables), Settings.read(folder)).table


# CDISC ADaM


def pilot(shared_data, folder, name, keep, status="", trial="SITEID"):
    """The pilot's subjects joined to one analysis file, by default with a trial per centre."""
    subjects, values = (
        os.path.relpath(shared_data / f"formats/{each}.xpt", folder) for each in ("adsl", name)
    )
    data = f"""file = '{subjects}'
        id = "USUBJID"
        trial = "{trial}"
        join = {{ file = '{values}', keep = {{ {keep} }} }}"""
    return site(folder, data, f"TRTP = {{}}\nAGE = {{}}\nAVAL = {{}}\n{status}")


def pilot_plan(outcome, **analyses):
    arms = {"treated": ["Xanomeline High Dose", "Xanomeline Low Dose"], "control": "Placebo"}
    return {
        "treatment": {"column": "TRTP", **arms},
        "outcome": {"column": "AVAL", **outcome},
        "covariates": {"AGE": {"type": "number", "center": 75, "scale": 10}},
        "analyses": analyses,
    }


TIME_TO_EVENT = {"type": "survival", "status": "CNSR", "event": 0, "no_event": {"min": 1}}
STRATIFIED = {"method": "one-stage", "effects": "common", "centering": "none", "moderators": "AGE"}


@pytest.mark.parametrize(
    ("name", "keep", "outcome"),
    [
        ("adtte", 'PARAMCD = "TTDE"', TIME_TO_EVENT),
        ("adqscibc", 'AVISIT = "Week 24", ANL01FL = "Y", EFFFL = "Y"', {"type": "continuous"}),
    ],
)
def test_the_cdisc_pilot_matches_r_through_a_site_toml(shared_data, tmp_path, name, keep, outcome):
    reference = json.loads((shared_data / "formats/reference.json").read_text())
    expected = reference["analyses"][name]["site_stratified"]
    # HC3 is undefined for the scores, since a site has one person.
    variances = [kind for kind in ("model", "robust") if f"vcov_{kind}" in expected]
    whole = pilot_plan(outcome, **{kind: STRATIFIED | {"variance": kind} for kind in variances})
    folder = pilot(shared_data, tmp_path, name, keep, "CNSR = {}" * ("status" in outcome))
    results = trialweave.run(whole, local=folder, policy="open").to_dict()["analyses"]
    for kind, ours in results.items():
        assert ours["n"] == expected["n"]
        assert sum(each["treated"] for each in ours["trials"].values()) == expected["n_treated"]
        found = ours["estimates"] | ours["coefficients"]
        for term, key in {"W": "treatment", "W:x": "treatment:AGE", "x": "AGE"}.items():
            assert_matches(found[key], expected["coef"][term], expected[f"se_{kind}"][term])
        assert_allclose(ours["covariance"]["values"], expected[f"vcov_{kind}"], atol=1e-7)


def test_the_cdisc_pilot_runs_under_the_standard_policy(shared_data, tmp_path):
    whole = pilot_plan(TIME_TO_EVENT, one=STRATIFIED, two={"method": "two-stage"})
    files = shared_data, tmp_path, "adtte", 'PARAMCD = "TTDE"', "CNSR = {}"
    folder = pilot(*files, trial="STUDYID")
    exact = trialweave.run(whole, local=folder, policy="open").analyses
    for name, result in trialweave.run(whole, local=folder).analyses.items():
        ours, expected = result.estimates["overall"], exact[name].estimates["overall"]
        assert result.n == 254
        assert ours.estimate == pytest.approx(expected.estimate, abs=0.4 * expected.se)
    # By centre, most are too small for a row of their own, and all of them count.
    by_centre = trialweave.run(whole, local=pilot(*files)).analyses["one"]
    assert by_centre.n == 254
    assert by_centre.estimates["overall"].estimate == pytest.approx(ours.estimate, abs=ours.se)


@pytest.mark.parametrize("version", [5, 8])
def test_cnsr_zero_is_the_event_and_any_positive_value_is_censored(tmp_path, version):
    rows = pd.DataFrame(
        {"TRTP": ["Placebo", "Xanomeline Low Dose"] * 30, "AVAL": np.arange(60.0), "AGE": 70.0}
    ).assign(CNSR=[0.0, 1.0, 2.0] * 20)
    pyreadstat.write_xport(rows, tmp_path / "adtte.xpt", file_format_version=version)
    parsed = read_plan(pilot_plan(TIME_TO_EVENT, a={"method": "two-stage"}))
    read = parsed.analyses["a"].rows(parsed)
    cohort = Dataset.bare(tmp_path / "adtte.xpt", [read], None).cohort(read, "")
    assert (len(cohort), cohort.event.sum()) == (60, 20)


@pytest.mark.parametrize("name", ["site.sas7bdat", "version5.xpt", "version8.xpt", "site.dta"])
def test_zero_special_missing_values_accents_and_days_from_1960(name):
    table = read_table(HAVEN / name)
    assert_array_equal(table.numbers("x"), [0, 1.5, np.nan, np.nan])
    assert table.labels("town").tolist() == ["Zürich", "None", "F", ""]
    assert table.labels("day").tolist() == ["2024-03-01", "1959-12-31", "", "1960-01-01"]


# Stata and SPSS


def test_a_labelled_missing_code_of_stata_is_missing():
    found = read_table(HAVEN / "site.dta").classify("sex", [["female"], ["male"]], unlisted="")
    assert found.tolist() == [1, 0, -1, 1]


def test_spss_labels_stand_for_codes_and_its_own_missing_codes_are_missing(tmp_path):
    unknown = people().head(9).assign(age=99.0)
    rows = pd.concat([people(), unknown]).assign(sex=lambda rows: (rows.sex == "F") + 1)
    labels, missing = {"sex": {1: "M", 2: "F"}}, {"age": [99]}
    path = tmp_path / "a.sav"
    pyreadstat.write_sav(rows, path, variable_value_labels=labels, missing_ranges=missing)
    for key, ours in analyse({"a": path}, policy="open", missing_covariates="drop", **BY_AGE)[
        "estimates"
    ].items():
        assert_matches(
            ours, *(clean("open")["estimates"][key][part] for part in ("estimate", "se"))
        )


# REDCap


def redcap(labelled):
    """Two events and a repeating form. Twelve people never came back."""
    rows = pd.concat([people(), people().head(12).assign(arm=1, y=np.nan)], ignore_index=True)
    rows = rows.rename_axis("record_id").reset_index()
    first = rows.assign(event="baseline_arm_1", y=0.0, sex=np.where(rows.sex == "F", 1, 2))
    last = rows.dropna()[["record_id", "y"]].assign(event="month_6_arm_1")
    repeats = rows[["record_id"]].assign(event="baseline_arm_1", form="medication")
    export = pd.concat([first, repeats, repeats, last]).sort_values("record_id", kind="stable")
    export = export.rename(
        columns={"event": "redcap_event_name", "form": "redcap_repeat_instrument"}
    )
    if labelled:
        export["sex"] = export.sex.map({1: "Female", 2: "Male"})
        export = export.rename(columns={"y": "Score (0 = none, 9 = worst)"})
    return export


@pytest.mark.parametrize(
    ("labelled", "score", "recode"),
    [
        (False, "y", '1 = "F", 2 = "M"'),
        (True, "Score (0 = none, 9 = worst)", 'Female = "F", Male = "M"'),
    ],
)
def test_redcap_events_and_repeating_forms_as_codes_or_labels(tmp_path, labelled, score, recode):
    redcap(labelled).to_csv(tmp_path / "export.csv", index=False, encoding="utf-8-sig")
    variables = f"""arm = {{}}
        age = {{}}
        sex = {{ recode = {{ {recode} }} }}
        y = {{ column = "{score}", joined = true }}"""
    data = 'file = "export.csv"\nid = "record_id"\n'
    events = """keep = { redcap_event_name = "baseline_arm_1", redcap_repeat_instrument = "" }
        join = { file = "export.csv", keep = { redcap_event_name = "month_6_arm_1" } }"""
    folder = site(tmp_path, data + events, variables)
    assert analyse(folder, policy="open", **BY_AGE)["estimates"] == clean("open")["estimates"]
    low, high = analyse(folder, **BY_AGE)["trials"]["a"]["lost_treated"]
    assert 0 < low <= 12 <= high
    one_file = pd.concat([people(), people().head(12).assign(arm=1, y=np.nan)], ignore_index=True)
    joined, plain = (
        analyse(each, policy="open", **BY_AGE, missing_outcomes="weight")["estimates"]["overall"]
        for each in (folder, {"a": one_file})
    )
    assert joined["estimate"] == pytest.approx(plain["estimate"], abs=1e-6)
    assert joined["estimate"] != pytest.approx(clean("open")["estimates"]["overall"]["estimate"])
    with pytest.raises(InputError, match="the joined rows have it too, with other values"):
        analyse(site(tmp_path, data + events, variables.replace(", joined = true", "")), **BY_AGE)
    with pytest.raises(InputError, match=r"is a duplicate.*`keep`"):
        analyse(site(tmp_path, data), **BY_AGE)


@pytest.mark.parametrize(("no", "yes"), [("0", "1"), ("Unchecked", "Checked")])
def test_a_checkbox_that_was_never_shown_is_missing(tmp_path, no, yes):
    (tmp_path / "a.csv").write_text(f"smoker,kind___1\n1,{yes}\n1,{no}\n0,{no}\n,{no}\n")
    variables = (
        'pipe = { column = "kind___1", asked = { smoker = 1 }, '
        "recode = { Checked = 1, Unchecked = 0 } }"
    )
    table = mapped(tmp_path, 'file = "a.csv"', variables)
    assert_array_equal(table.numbers("pipe"), [1, 0, np.nan, np.nan])
    assert table.classify("pipe", [[0], [1]]).tolist() == [1, 0, -1, -1]


# Workbooks and plain text


def write_workbook(path, **sheets):
    if path.suffix != ".xls":
        # Given a Path, pandas writes .xlsx whatever the suffix.
        with pd.ExcelWriter(str(path)) as book:
            for name, rows in sheets.items():
                pd.DataFrame(zip_longest(*rows)).T.to_excel(
                    book, sheet_name=name, header=False, index=False
                )
        return path
    book = xlwt.Workbook()
    for name, rows in sheets.items():
        sheet = book.add_sheet(name)
        for number, row in enumerate(rows):
            for place, cell in enumerate(row):
                style = "YYYY-MM-DD" if isinstance(cell, date) else "General"
                sheet.write(number, place, cell, xlwt.easyxf(num_format_str=style))
    book.save(path)
    return path


def grid(frame):
    return [list(frame.columns), *frame.astype(object).to_numpy().tolist()]


@pytest.mark.parametrize("suffix", [".xlsx", ".xls", ".ods"])
def test_several_sheets_titles_and_notes(tmp_path, suffix):
    rows = grid(people().rename(columns=str.upper))
    rows[5][2] = str(rows[5][2]).replace(".", ",")
    laid_out = [["Étude A"], [], *rows[:50], [], *rows[50:], [], ["Source: made up"]]
    path = write_workbook(tmp_path / f"a{suffix}", about=[["age", "in years"]], rows=laid_out)
    assert analyse({"a": path}, **BY_AGE) == clean()


def test_a_sheet_can_be_named_for_a_site_a_published_table_and_profiles(tmp_path):
    studies = [["study", "estimate", "se"], ["A", 1, 0.5], ["B", 3, 0.5]]
    book = write_workbook(
        tmp_path / "all.xlsx",
        old=grid(people().assign(y=0)),
        rows=grid(people()),
        draft=studies[:2],
        studies=studies,
        profiles=[["age", "sex"], [61, "F"]],
    )
    site(tmp_path, 'file = "all.xlsx"\nsheet = "Rows"')
    papers = '[analyses.papers]\nmethod = "aggregate"\ntable = "all.xlsx"\nsheet = "studies"'
    (tmp_path / "plan.toml").write_text(PLAN + papers)
    results = trialweave.run(tmp_path / "plan.toml", local=tmp_path, out=tmp_path / "out")
    assert results.to_dict()["analyses"]["by_age"] == clean()
    assert results.analyses["papers"].estimates["overall"].estimate == pytest.approx(2)
    predict = "predict", tmp_path / "out", book, "--analysis", "by_age"
    assert "several sheets" in command(*predict).err
    assert command(*predict, "--sheet", "profiles").out.splitlines()[1].startswith("61,F,")


def test_a_limit_of_detection_is_refused_until_the_site_says_what_it_means(tmp_path):
    write_workbook(tmp_path / "a.xlsx", rows=[["crp"], [12.5], ["<5"]])
    with pytest.raises(InputError, match="column 'crp', row 3: '<5' is not a finite number"):
        mapped(tmp_path, 'file = "a.xlsx"', "crp = {}").numbers("crp")
    table = mapped(tmp_path, 'file = "a.xlsx"', 'crp = { recode = { "<5" = 2.5 } }')
    assert table.numbers("crp").tolist() == [12.5, 2.5]


def test_decimal_commas_with_semicolons_in_a_windows_file(tmp_path):
    path = tmp_path / "a.csv"
    rows = people().assign(Straße="Müllerweg")
    rows.to_csv(path, sep=";", decimal=",", encoding="cp1252", lineterminator="\r\n")
    assert analyse({"a": path}, **BY_AGE) == clean()


def test_a_site_names_its_code_page(tmp_path):
    (tmp_path / "a.csv").write_text("town,n\nŁódź,1\n", encoding="cp1250")
    table = mapped(tmp_path, 'file = "a.csv"\nencoding = "windows-1250"', "town = {}")
    assert table.labels("town").tolist() == ["Łódź"]
    for encoding, message in ("polish", "is no known encoding"), ("utf-8", "is not readable text"):
        with pytest.raises(InputError, match=message):
            mapped(tmp_path, f'file = "a.csv"\nencoding = "{encoding}"', "town = {}")


def test_none_and_na_can_be_real_categories(tmp_path):
    people().replace({"F": "None", "M": "NA"}).to_csv(tmp_path / "a.csv")
    covariates = COVARIATES | {"sex": {"type": "category", "levels": ["None", "NA"]}}
    ours = analyse(tmp_path, covariates=covariates, policy="open", **BY_AGE)["estimates"]
    assert (
        ours["treatment:sex[NA]"]["estimate"]
        == clean("open")["estimates"]["treatment:sex[M]"]["estimate"]
    )


def test_a_plan_as_a_word_processor_and_a_hurried_typist_leave_it(tmp_path):
    text = PLAN.replace("two-stage", "Two_Stage").replace('["age", "sex"]', "[“AGE”, “ Sex”]")
    text = text.replace("[outcome]", "[Outcome]").replace('type = "con', 'Type\u00a0= "CON')
    (tmp_path / "plan.toml").write_text(text, encoding="utf-8-sig", newline="\r\n")
    results = trialweave.run(tmp_path / "plan.toml", local={"a": people()})
    assert results.to_dict()["analyses"]["by_age"] == clean()
    assert results.plan_hash == trialweave.run(plan(by_age=BY_AGE), local={"a": people()}).plan_hash


# Dates

DAYS = 'days = { column = "end", since = "start" }'
START = date(2024, 2, 1)


@pytest.mark.parametrize(
    "spelling",
    [
        "%Y-%m-%d",
        "%Y-%m-%d 09:30",
        "%Y/%m/%d",
        "%Y%m%d",
        "%d%b%Y",
        "%d %B %Y",
        "%b %d, %Y",
        "%d-%b-%Y",
    ],
)
def test_days_between_dates_in_any_spelling_that_has_one_reading(tmp_path, spelling):
    days = [START, START + timedelta(31)]
    start, end = (day.strftime(spelling) for day in days)
    (tmp_path / "a.csv").write_text(f"start;end\n{start};{end}\n{start};\n")
    assert_array_equal(mapped(tmp_path, 'file = "a.csv"', DAYS).numbers("days"), [31, np.nan])


@pytest.mark.parametrize(("pattern", "days"), [("%d/%m/%Y", 29), ("%m/%d/%Y", 1)])
def test_day_and_month_in_digits_need_their_order(tmp_path, pattern, days):
    (tmp_path / "a.csv").write_text("start,end\n01/02/2024,01/03/2024\n")
    with pytest.raises(InputError, match=r"line 2: '01/03/2024' is not a date .* date_format"):
        mapped(tmp_path, 'file = "a.csv"', DAYS)
    table = mapped(tmp_path, f'file = "a.csv"\ndate_format = "{pattern}"', DAYS)
    assert table.numbers("days").tolist() == [days]


@pytest.mark.parametrize("suffix", [".xlsx", ".xls", ".ods"])
def test_serial_numbers_and_dates_are_never_taken_for_each_other(tmp_path, suffix):
    rows = [["start", "end"], [START, date(2024, 3, 3)], [45323, 45354]]
    path, data = write_workbook(tmp_path / f"a{suffix}", rows=rows), f'file = "a{suffix}"'
    assert mapped(tmp_path, data, DAYS).numbers("days").tolist() == [31, 31]
    with pytest.raises(InputError, match="row 2: '2024-02-01' is a date, not a number"):
        read_table(path).numbers("start")
    with pytest.raises(InputError, match="row 3: '45323' is not written as the listed dates are"):
        read_table(path).classify("start", [["2024-02-01"]])
    write_workbook(path, rows=[*rows, [START, 45354]])
    with pytest.raises(InputError, match=r"row 4: .* a date and a bare count of days"):
        mapped(tmp_path, data, DAYS)
