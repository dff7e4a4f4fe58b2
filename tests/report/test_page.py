import numpy as np
import pandas as pd
import pytest

from report.examples import AGREEING, meta_analysis, page_of, parsed, parts_of, results_of, rows_of
from trialweave.analyses.cate import result as cate
from trialweave.analyses.results import (
    AnalysisResult,
    Estimate,
    Failed,
    TrialResult,
)
from trialweave.checks.results import Checks, Figure, Finding, Group
from trialweave.report.contents import Contents
from trialweave.report.page import render
from trialweave.results import Results
from trialweave.rounds.releases import Release
from trialweave_protocol.bases import Basis
from trialweave_protocol.harmonisation import Harmonisation
from trialweave_protocol.models import PortableModel


def cate_result(trials, **fields):
    general = meta_analysis(method="cate", measure="mean-difference").model_dump(
        include=set(AnalysisResult.model_fields)
    )
    general["estimates"] = {"overall": Estimate.of(1, 1)}
    del general["trials"]
    flat = PortableModel(basis=Basis(terms=[()]), coefficients=[1.0], covariance_root=[[1.0]])
    return cate.Result(
        **general, aggregation="tan-tree", trials=trials, models={}, new_setting=[flat], **fields
    )


def test_findings_come_first_and_every_shared_estimate_has_a_forest(run_page):
    page = parsed(run_page)
    findings, analyses = page.all("section")[0], page.all(".analysis")
    assert "The higher the age, the higher the odds of the event with treatment" in findings.text
    assert "Carried over to s01" in findings.text
    titles = [[each.text for each in section.all("summary")] for section in analyses]
    assert [sum("forest plot" in title for title in own) for own in titles] == [3, 4]
    assert "Left out (the site has one arm only): one_arm" in analyses[0].text


def test_the_baseline_table_is_close_to_the_rows(run, sites):
    everyone = pd.concat(sites[name] for name in run.analyses["by_age"].sites_used)
    treated = everyone[everyone.arm == 1]
    rows = {row[0]: row[1] for row in parts_of(run, "Baseline characteristics")[0].content.rows}
    # Sites round their figures and add noise of a few people.
    expected = {"": treated.age.mean(), "sd": treated.age.std()}
    assert rows["age, mean (SD)"].numbers == pytest.approx(expected, abs=0.3)
    assert rows["sex: M"].numbers[""] == pytest.approx((treated.sex == "M").mean(), abs=0.02)


def test_baseline_totals_weigh_the_people_who_have_the_variable():
    def group(trial, n, mean, missing):
        figure = Figure(variable="age", mean=mean, sd=3, missing=missing)
        return Group(trial=trial, role="trial", arm="treated", n=n, exact=True, figures=[figure])

    checks = Checks(baseline=[group("a", 100, 50, 0), group("b", 200, 58, 0.5)])
    rows = rows_of(results_of(meta_analysis(), checks={"only": checks}), "Baseline")
    assert rows[1:] == ["age, mean (SD) 54.0 (5.0) – 54.0 (5.0)", "age missing 33% – 33%"]


def test_a_share_of_many_people_does_not_read_as_none():
    figures = [Figure(variable="sex", level="M", mean=0.004, missing=0.003)]
    group = Group(trial="a", role="trial", arm="treated", n=20_000, exact=True, figures=figures)
    results = results_of(meta_analysis(), checks={"only": Checks(baseline=[group])})
    assert rows_of(results, "Baseline")[1:] == ["sex: M 0.40% – 0.40%", "sex missing 0.30% – 0.30%"]


def test_results_are_saved_in_a_new_folder(tmp_path):
    results_of(meta_analysis()).save(tmp_path / "new" / "folder")
    assert (tmp_path / "new/folder/report.html").exists()


def test_transport_shows_its_diagnostics(run):
    result = run.analyses["there"]
    age, sex = result.baseline.values()
    _, first, second = rows_of(run, "the target at baseline")
    assert first.startswith(f"age {age.trials:.1f} ({age.trials_sd:.1f}) {age.weighted:.1f} ")
    assert second == f"sex: M {sex.trials:.1%} {sex.weighted:.1%} {sex.target:.1%}"
    gaps = f"{age.standardised_difference:z.2f} {age.weighted_difference:z.2f}"
    assert rows_of(run, "love plot")[0] == f"age {gaps}"
    assert abs(age.weighted_difference) < 0.05
    assert f"{result.overlap.tipton:.2f}" in parts_of(run, "Overlap")[0].content.note
    ratio = float(rows_of(run, "by arm")[-1].split()[4])
    assert ratio == pytest.approx(result.estimates["doubly_robust"].ratio.estimate, abs=0.005)
    assert [row.split()[1] for row in rows_of(run, "subgroups")] == ["F", "M"]
    assert len(rows_of(run, "unmeasured modifier")) == len(result.sensitivity.imbalances)


def test_a_regressions_curve_is_its_effect_at_the_centre_plus_its_slope(run):
    estimates = run.analyses["by_age"].estimates
    curve = parts_of(run, "along each moderator")[0].content.curves["age"]
    decades = (np.array(curve.at) - 60) / 10
    line = estimates["treatment"].estimate + estimates["treatment:age"].estimate * decades
    assert curve.effect == pytest.approx(line)
    ends = [np.interp(60, curve.at, each) for each in (curve.lower, curve.upper)]
    centre = estimates["treatment"]
    assert ends == pytest.approx([centre.lower, centre.upper], abs=0.005)


@pytest.mark.parametrize(
    ("stated", "facts"),
    [
        ({}, "age [Authors: pre-specified?] not stated"),
        ({"prespecified": False}, "age exploratory not stated"),
        ({"prespecified": "age", "expected": {"age": "decreases"}}, "age pre-specified decreases"),
    ],
)
def test_a_modifiers_facts_are_filled_in_and_its_rating_left_blank(stated, facts):
    result = meta_analysis(AGREEING | {"e": (-0.01, 0.4)}, keys=["overall", "treatment:age"])
    [row] = rows_of(results_of(result, options={"moderators": "age", **stated}), "ICEMAN")
    assert row == f"{facts} increases 0.002 4 of 5 0% [Authors: rate]"


def test_prisma_items_point_to_what_is_there_and_mark_the_rest(run, run_page):
    [part] = parts_of(run, "PRISMA")
    cited = {row[0]: row[2] for row in part.content.rows}
    titles = {each.label: each.part.title for each in Contents(run).exhibits}
    assert titles[cited["A1, A3"]] == "Integrity checks"
    assert {items for items, where in cited.items() if not where} == {
        "1–5",
        "7–10",
        "12, 15, 19, 22",
        "24–27",
    }
    assert "[Authors: assess it]" in [each.text for each in parsed(run_page).all("mark")]


def test_a_concern_about_the_data_stands_with_the_findings():
    finding = Finding(check="balance", trials=["a"], message="The arms differ at a.")
    checks = {"only": Checks(findings=[finding], checked=["a"], unchecked={"b": "it is small"})}
    results = results_of(meta_analysis(), checks=checks)
    assert finding.message in page_of(results).all(".finding")[0].text
    *others, balance = rows_of(results, "Integrity")
    assert balance.endswith(f"Concern {finding.message}")
    assert all(row.endswith("Nothing found") for row in others)
    assert "Not checked, since it is small: b" in parts_of(results, "Integrity")[0].caption


def test_releases_are_counted_by_site_and_suppressions_listed():
    def release(trial, masked, **fields):
        common = {"site": "a", "operation": "regress", "analyses": [], "answers": 1, "values": 7}
        return Release(trial=trial, masked=masked, **common, **fields)

    released = [release("x", False, withheld=["sex[M]"]), release("y", True, refusals=["too few"])]
    results = results_of(meta_analysis(), released=released)
    assert rows_of(results, "Released by") == [
        "a standard 2 regress (7) regress (7) regress (too few)"
    ]
    assert rows_of(results, "Withheld") == ["sex[M] was left out of an answer to regress x"]


def test_sites_with_the_same_mapping_share_a_row():
    pounds = {"weight": Harmonisation(multiply=0.45359237, unit="kg")}
    results = results_of(meta_analysis(), harmonised={"a": pounds, "b": pounds})
    assert rows_of(results, "recodes") == [
        "weight multiplied by 0.45359237; unit confirmed as kg a, b"
    ]


def test_a_saved_run_gives_the_same_page(run, tmp_path):
    run.save(tmp_path)
    assert render(Results.load(tmp_path)) == (tmp_path / "report.html").read_text(encoding="utf-8")


def test_every_link_stays_on_the_page(run_page):
    page = parsed(run_page)
    assert not {"link", "img", "iframe"} & {element.tag for element in page.all()}
    anchors = [f"#{each.attributes['id']}" for each in page.all() if "id" in each.attributes]
    assert len(anchors) == len(set(anchors))
    assert {link.attributes["href"] for link in page.all("a")} < set(anchors)


def test_labels_stay_text():
    label = '</title><b x="{{ 7 * 7 }}">&amp;\u202e'
    meta = meta_analysis(
        {label: (0.5, 0.1)},
        keys=["overall", f"treatment:{label}"],
        measure=label,
        sites_pooled=[label],
        sites_left_out={label: label},
        warnings=[label],
    )
    regions = [cate.Region(people=label, weights={label: 1})] * 2
    borrowing = cate_result({"a": cate.CateTrial(n=9, borrowed={label: 1}, regions=regions)})
    for result in meta, borrowing, Failed(method=label, error=label):
        page = page_of(results_of(result, name=label, title=label))
        assert not page.all("b")
        assert "\u202e" not in page.text
        assert page.all("h1")[0].text == label.replace("\u202e", r"\u202e")


def test_losses_are_bands_and_have_no_total_when_one_is_unknown():
    trials = {
        "a": TrialResult(n=100, treated=60, lost_treated=(0, 9), lost_control=(10, 19)),
        "b": TrialResult(n=50, treated=20, lost_treated=(20, 39)),
    }
    results = results_of(meta_analysis(trials=trials, n=150))
    assert rows_of(results, "flow")[-2:] == [
        "Treated 80 analysed; 20 to 48 lost",
        "Control 70 analysed; 10 to 19 lost in the 1 trial that gave losses",
    ]
    assert rows_of(results, "by trial and arm") == [
        "a 100 60 40 0 to 9 10 to 19",
        "b 50 20 30 20 to 39",
        "Total 150 80 70 20 to 48",
    ]


def test_borrowing_names_the_largest_lenders():
    shares = {"a": 0.4, "b": 0.05, "c": 0.25, "d": 0.15, "e": 0.11, "f": 0.04}
    regions = [cate.Region(people="everyone", weights=shares)] * 2
    results = results_of(cate_result({"a": cate.CateTrial(n=9, borrowed=shares, regions=regions)}))
    [bar] = parts_of(results, "Borrowing weights")[0].content.rows
    assert [mark.label for mark in bar.marks[1:-1]] == list("cdebf")
    assert [mark.ends[1] for mark in bar.marks[:3]] == pytest.approx([0.4, 0.65, 0.8])
    assert rows_of(results, "kind of patient")[0].endswith(
        "40% c (25%), d (15%), e (11%), others (9%)"
    )


@pytest.mark.parametrize(
    ("p", "words"), [(0.4, "no evidence that the effect varies"), (None, "does not test whether")]
)
def test_an_untested_effect_is_not_called_constant(p, words):
    result = cate_result({}, heterogeneity=cate.Heterogeneity(p=p, between_trials_p=None))
    assert words in page_of(results_of(result)).text


@pytest.mark.parametrize("estimates", [{}, {"some_term": Estimate.of(3, 1)}])
def test_an_unknown_method_with_no_sites_or_trials_is_reported(estimates):
    result = AnalysisResult(
        method="novel",
        measure="days-gained",
        n=0,
        sites_used=[],
        sites_left_out={},
        warnings=[],
        estimates=estimates,
        trials={},
    )
    results = results_of(result)
    for text in page_of(results).text, results.summary():
        assert "novel" in text
        assert ("days gained 3.0 (95% CI 1.0 to 5.0)" in text) == bool(estimates)


@pytest.mark.parametrize("policy", ["open", "strict"])
def test_the_open_policy_is_flagged_even_at_one_site(policy):
    results = results_of(meta_analysis(), policies={"a": "standard", "b": policy})
    page = page_of(results)
    [header], [footer] = page.all("header"), page.all("footer")
    for text in header.text, footer.text, " ".join(results.summary().split()):
        assert ("public data only" in text) == (policy == "open")
    assert f"{policy} at 1 site" in footer.text
    assert results.plan_hash in footer.text
