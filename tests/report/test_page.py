import pytest

from report.examples import meta_analysis, page_of, results_of
from trialweave.analyses.cate import result as cate
from trialweave.analyses.results import (
    AnalysisResult,
    Estimate,
    Failed,
    TrialResult,
)
from trialweave.report.page import render
from trialweave.results import Results


def rows(table):
    return [row.text for row in table.all("tr")]


def cate_result(trials, **fields):
    general = meta_analysis(method="cate", measure="mean-difference").model_dump(
        include=set(AnalysisResult.model_fields)
    )
    general["estimates"] = {"overall": Estimate.of(1, 1)}
    del general["trials"]
    return cate.Result(
        **general, aggregation="tan-tree", trials=trials, models={}, new_setting=[], **fields
    )


def test_findings_come_first_and_every_shared_estimate_has_a_forest(run):
    findings, *analyses = page_of(run).all("section")
    assert "evidence that the effect varies with age (p" in findings.text
    assert "Carried over to s01" in findings.text
    assert [len(section.all(".forest")) for section in analyses] == [3, 4]
    assert "Left out (the site has one arm only): one_arm" in analyses[0].text


def test_the_baseline_table_gives_means_and_shares(run):
    [table] = page_of(run).all(".baseline")
    age, sex = run.analyses["there"].baseline.values()
    assert rows(table)[1].startswith(f"age {age.trials:.1f} {age.target:.1f} ")
    assert rows(table)[2].startswith(f"sex[M] {sex.trials:.1%} {sex.target:.1%} ")


def test_a_saved_run_gives_the_same_page(run, tmp_path):
    run.save(tmp_path)
    assert render(Results.load(tmp_path)) == (tmp_path / "report.html").read_text(encoding="utf-8")


def test_the_page_needs_no_other_file_and_no_script(run):
    page = page_of(run)
    assert not {"script", "link", "img", "iframe"} & {element.tag for element in page.all()}
    anchors = {f"#{section.attributes['id']}" for section in page.all("section")}
    assert {link.attributes["href"] for link in page.all("a")} < anchors
    [style] = page.all("style")
    assert "url(" not in style.text
    assert "@import" not in style.text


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
    [table] = page_of(results_of(meta_analysis(trials=trials))).all(".totalled")
    assert rows(table)[1:] == [
        "a 100 60 40 0 to 9 10 to 19",
        "b 50 20 30 20 to 39",
        "Total 150 80 70 20 to 48",
    ]


def test_borrowing_names_the_largest_lenders():
    shares = {"a": 0.4, "b": 0.05, "c": 0.25, "d": 0.15, "e": 0.11, "f": 0.04}
    result = cate_result({"a": cate.CateTrial(n=9, borrowed=shares), "b": cate.CateTrial(n=9)})
    [table] = page_of(results_of(result)).all(".borrowing")
    assert rows(table)[1:] == ["a 40% c (25%), d (15%), e (11%), others (9%)"]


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
