"""What people type into the calculator, and into profiles for `predict`."""

import io

import pandas as pd
import pytest
from typer.testing import CliRunner

import simulated
import trialweave
from report.examples import without_figures
from trialweave.commands import app

AGE = {"type": "number", "center": 60, "range": [16, 110], "missing": [999]}
LOCALES = pytest.mark.parametrize("locale", ["en-GB", "de-DE"])


def run_with(age, **analysis):
    covariates = {"age": age, "sex": {"type": "category", "levels": ["F", "M"]}}
    analysis = analysis or {"method": "two-stage", "moderators": ["age", "sex"]}
    plan = simulated.plan(covariates=covariates, only=analysis)
    return trialweave.run(plan, local=simulated.trials([300] * 3, slope=1.2))


@pytest.fixture(scope="module")
def results():
    return run_with(AGE)


@pytest.fixture(scope="module")
def report(results):
    return without_figures(results)


def effect(results, age, sex="F", site=None):
    return results.predict(pd.DataFrame({"age": [age], "sex": sex, "site": site})).cate[0]


def age_field(page):
    return page.get_by_role("textbox", name="age")


def answer(page, typed=None):
    if typed is not None:
        age_field(page).clear()
        age_field(page).press_sequentially(typed)
    output = page.locator("output")
    shown = output.locator("strong").inner_text()
    return None if shown == "–" else float(output.get_attribute("data-cate")), output.inner_text()


@LOCALES
def test_either_decimal_mark_gives_the_same_effect(show, results, report):
    page = show(report)
    for typed, age in [
        ("45.5", 45.5),
        ("45,5", 45.5),
        (" 45,1250 ", 45.125),
        ("16", 16),
        ("110", 110),
    ]:
        assert answer(page, typed)[0] == pytest.approx(effect(results, age))
        assert age_field(page).get_attribute("aria-invalid") == "false"


@LOCALES
def test_a_value_that_cannot_be_used_gives_a_message_and_no_number(show, report, locale):
    page = show(report)
    assert "16 to 110" in page.locator("label", has=age_field(page)).inner_text()
    messages = {
        **dict.fromkeys(["500", "-40", "−40", "110,01"], "outside the plan's range (16 to 110)"),
        **dict.fromkeys(["abc", "45 years", "4,5,5", "0x20", "1e999", "-"], "must be a number"),
        "45,125": "Type 45125, or 45,1250",
    }
    for typed, message in messages.items():
        number, words = answer(page, typed)
        assert number is None
        assert message in words
        assert age_field(page).get_attribute("aria-invalid") == "true"
    assert (answer(page, "45.125")[0] is None) == (locale == "de-DE")


def test_a_learner_takes_only_a_blank_or_the_plans_code_as_missing(show):
    results = run_with(AGE, method="cate", diagnostics=False)
    page, missing = show(without_figures(results)), pytest.approx(effect(results, None), abs=1e-5)
    assert answer(page, "")[0] == missing
    number, words = answer(page, "999")
    assert number == missing
    assert "code for a missing age" in words
    assert answer(page, "abc")[0] is None


def test_without_a_range_a_value_far_from_the_trials_draws_a_caution(show):
    page = show(without_figures(run_with({"type": "number"})))
    assert "Mean 60, SD 10" in page.locator("label", has=age_field(page)).inner_text()
    cautioned = ["do not rely" in answer(page, typed)[1] for typed in ("500", "-40", "80")]
    assert cautioned == [True, True, False]


def test_the_first_profile_is_within_the_range(show):
    page = show(without_figures(run_with(AGE | {"center": 0})))
    assert age_field(page).input_value() == "60"
    assert answer(page)[0] is not None


@pytest.mark.parametrize("refilled", [False, True])
def test_after_back_the_effect_is_that_of_the_fields(show, results, report, refilled):
    """`refilled` stands for a browser that restores fields whatever the page asks."""
    page = show(report.replace(' autocomplete="off"', "") if refilled else report)
    site, sex = page.locator(".site"), page.get_by_role("combobox", name="sex")
    site.select_option("s01")
    sex.select_option("M")
    answer(page, "25")
    page.goto("about:blank")
    page.go_back()
    profile = float(age_field(page).input_value()), "FM"[int(sex.input_value())], site.input_value()
    assert profile == ((25, "M", "s01") if refilled else (60, "F", "A new setting"))
    expected = effect(results, *profile[:2], "s01" if refilled else None)
    assert answer(page)[0] == pytest.approx(expected)


def test_predict_gives_a_message_in_place_of_an_implausible_profiles_effect(results):
    profiles = pd.DataFrame({"age": [500, 16, -40, 110, 999], "sex": "F"}, index=list("abcde"))
    found = results.predict(profiles)
    numbers = found[["cate", "se", "lower", "upper"]]
    assert numbers.loc[["a", "c"]].isna().all(axis=None)
    assert numbers.loc[["b", "d"]].notna().all(axis=None)
    assert found.cate_note.dropna().to_dict() == {
        "a": "No estimate. age is 500, outside the plan's range (16 to 110).",
        "c": "No estimate. age is -40, outside the plan's range (16 to 110).",
    }
    assert results.predict(found.assign(age=50)).cate_note.isna().all()
    assert "cate_note" not in results.predict(profiles.assign(age=50))


@pytest.mark.parametrize(
    ("limits", "words", "refused"),
    [({"min": 0}, "(0 or more)", [True, False]), ({"max": 0}, "(0 or less)", [False, True])],
)
def test_a_range_may_have_one_end(limits, words, refused):
    results = run_with(AGE | {"range": limits}, method="cate", diagnostics=False)
    found = results.predict(pd.DataFrame({"age": [-1, 500], "sex": "F"}))
    assert found.cate.isna().tolist() == refused
    assert words in found.cate_note.dropna().iloc[0]


@pytest.mark.usefixtures("no_report")
def test_the_command_reads_decimal_commas_and_says_what_it_left_blank(results, tmp_path):
    results.save(tmp_path)
    path = tmp_path / "people.csv"
    path.write_text("age;sex\n45,5;F\n500;F\n")
    done = CliRunner().invoke(app, ["predict", str(tmp_path), str(path)])
    found = pd.read_csv(io.StringIO(done.stdout))
    assert found.cate[0] == pytest.approx(effect(results, 45.5))
    assert found.cate.isna().tolist() == [False, True]
    assert "out of range in 1 of 2 profiles" in done.stderr
    assert "limits are blank" not in done.stderr


@pytest.mark.parametrize("row", ["F,abc", "F,45,5", 'F,"45 years"'])
def test_predict_refuses_what_is_not_one_number(results, tmp_path, row):
    (path := tmp_path / "people.csv").write_text(f"sex,age\nM,50\n{row}\n")
    with pytest.raises(trialweave.InputError, match=r"people\.csv.*(line|row) 3"):
        results.predict(path)
