import pytest

import simulated
import trialweave
from report.examples import LABELS
from trialweave.report.page import render


@pytest.fixture(scope="package")
def sites():
    """With a binary outcome. One site is too small to stand alone, and one has one arm."""
    trials = simulated.trials([700, 600, 500, 400, 8], binary=True, slope=0.9)
    return trials | {"one_arm": simulated.trial(100, 9, binary=True).assign(arm=1)}


@pytest.fixture(scope="package")
def run(sites):
    plan = simulated.plan(
        binary=True,
        by_age={"method": "two-stage", "moderators": ["age"], "adjust": ["sex"]},
        there={"method": "transport", "target": "s01", "subgroups": ["sex"]},
    )
    return trialweave.run(plan, local=sites)


@pytest.fixture(scope="package")
def hostile():
    """A run in which every name that a user gives is markup, a formula, long or not Latin."""
    script, formula, markup, long, foreign = LABELS
    levels = {"F": formula, "M": script}
    frames = simulated.trials([300] * 3, slope=0.8).values()
    sites = {
        name: frame.replace({"sex": levels}).rename(columns={"age": markup, "sex": long})
        for name, frame in zip([formula, foreign, "<i>x"], frames, strict=True)
    }
    covariates = {
        markup: {"type": "number", "center": 60, "unit": script},
        long: {"type": "category", "levels": [formula, script], "labels": {formula: markup}},
    }
    analyses = {
        script: {"method": "two-stage", "moderators": [markup, long]},
        "../" + foreign: {"method": "cate"},
        formula: {"method": "transport", "target": foreign},
    }
    plan = simulated.plan(covariates=covariates, title=script + long, **analyses)
    plan["treatment"]["labels"] = {"treated": formula, "control": script}
    plan["outcome"] |= {"label": markup, "better": "lower"}
    return trialweave.run(plan, local=sites)


@pytest.fixture(scope="package")
def run_page(run):
    return render(run)


@pytest.fixture(scope="package")
def hostile_page(hostile):
    return render(hostile)


@pytest.fixture
def locale():
    return "en-GB"


@pytest.fixture
def show(browser, locale, tmp_path):
    """Opens a report. No page may make a request, raise an error or open a dialog."""
    page, events, path = browser.new_page(locale=locale), [], tmp_path / "report.html"
    for event in "request", "console", "pageerror", "popup":
        page.on(event, lambda detail: events.append(detail))
    page.on("dialog", lambda dialog: (events.append(dialog), dialog.dismiss()))

    def opened(results, width=1200):
        """`results` may also be their page, already rendered."""
        path.write_text(results if isinstance(results, str) else render(results), encoding="utf-8")
        page.set_viewport_size({"width": width, "height": 800})
        page.goto(path.as_uri())
        return page

    yield opened
    page.close()
    assert [each for each in events if getattr(each, "url", None) != path.as_uri()] == []
