"""The page in headless Chromium."""

from itertools import product
from typing import get_args

import numpy as np
import pandas as pd
import pypdfium2
import pytest

import simulated
import trialweave
from report.examples import LABELS, meta_analysis, parts_of, results_of, without_figures
from trialweave.report.page import render
from trialweave_protocol.plan.cate import Aggregation
from trialweave_protocol.plan.fusion import Estimator

A4_TEXT_WIDTH = 672  # pixels, within margins of 16 mm
_OPEN_ALL = "document.querySelectorAll('details').forEach((each) => (each.open = true))"
_CALCULATE = """(form, profiles) => profiles.map((profile) => {
  for (const label of form.querySelectorAll("label:not(.baseline)")) {
    const field = label.lastElementChild, value = profile[label.firstChild.data.trim()];
    if (field.options) field.selectedIndex = [...field.options].findIndex((o) => o.text === value);
    else field.value = value;
  }
  form.dispatchEvent(new Event("input"));
  const { cate, se, lower, upper } = form.querySelector("output").dataset;
  return [cate, se, lower, upper].map(Number);
})"""
# Pairs of texts that overlap, and texts that leave their drawing, as the browser lays them out.
# Lengths are in points.
_ILLEGIBLE = """() => [...document.querySelectorAll("svg")].flatMap((svg) => {
  if (!svg.checkVisibility()) return [];
  const { width, height } = svg.viewBox.baseVal;
  const frame = svg.getBoundingClientRect(), scale = width / frame.width;
  const texts = [...svg.querySelectorAll("text")].map((text) => {
    const box = text.getBoundingClientRect();
    const sides = [box.x - frame.x, box.y - frame.y, box.width, box.height];
    return [text.textContent, new DOMRect(...sides.map((side) => side * scale))];
  });
  const shared = (a, b, start, size) =>
    Math.min(a[start] + a[size], b[start] + b[size]) - Math.max(a[start], b[start]);
  return texts.flatMap(([text, a], index) => [
    ...(a.x < -1.5 || a.x + a.width > width + 1.5 || a.y + a.height > height + 1.5 ? [text] : []),
    ...texts.slice(0, index)
      .filter(([, b]) => shared(a, b, "x", "width") > 0.75 && shared(a, b, "y", "height") > 2.25)
      .map(([other]) => [text, other]),
  ]);
})"""


def varied_sites(binary, count=4):
    """A three-level category, one level that nobody has, gaps, and a site that is tiny."""
    sites = simulated.trials([260] * count + [14], binary=binary, slope=1.2)
    random = np.random.default_rng(1)
    for shift, frame in enumerate(sites.values()):
        frame["stage"] = random.choice(["I", "II", "III"], len(frame))
        if not binary:
            frame["y"] += frame.arm * (0.4 * shift + 1.5 * (frame.age > 65) + (frame.stage == "II"))
        frame["age"] = frame.age.mask(random.random(len(frame)) < 0.12)
    return sites


def assert_calculators_agree(show, results, sites):
    random = np.random.default_rng(2)
    settings = [None, *sorted(sites)] * 8
    profiles = pd.DataFrame(
        {
            "site": settings,
            "age": random.choice(
                [np.nan, 999, 5, 50, 60, 65, 130, *random.normal(60, 10, 8)], len(settings)
            ),
            "sex": random.choice(["F", "M", "M", None], len(settings)),
            "stage": random.choice(["I", "II", "III", "I", "II", "IV", None], len(settings)),
        }
    )
    page = show(without_figures(results))
    assert not results.failed
    for place, name in enumerate(results.analyses, 1):
        form = page.locator(f"#calculator-{place}")
        assert form.count(), f"{name} has no calculator"
        offered = form.locator(".site option").all_inner_texts()
        typed = profiles.assign(
            Setting=profiles.site.where(profiles.site.isin(offered), offered[0])
        )
        typed = typed.astype(object).fillna({"age": ""}).fillna("(missing)")
        shown = np.array(form.evaluate(_CALCULATE, typed.to_dict("records")), dtype=float)
        expected = results.predict(profiles, name)[["cate", "se", "lower", "upper"]].to_numpy()
        assert np.isfinite(expected[:, 0]).sum() > 5
        # The page holds the roots of covariances to seven digits.
        np.testing.assert_allclose(shown, expected, rtol=1e-5, atol=1e-5, err_msg=name)


COVARIATES = {
    "age": {"type": "number", "center": 60, "scale": 10, "missing": [999]},
    "sex": {"type": "category", "levels": ["F", "M"]},
    "stage": {"type": "category", "levels": ["I", "II", "III", "IV"]},
}


def run_of(sites, binary=False, **analyses):
    plan = simulated.plan(binary=binary, covariates=COVARIATES, **analyses)
    return trialweave.run(plan, local=sites)


@pytest.mark.parametrize("binary", [False, True])
def test_the_calculator_agrees_with_predict(show, binary):
    sites, spline = varied_sites(binary), {"splines": {"age": [48, 57, 63, 72]}}
    results = run_of(
        sites,
        binary,
        two={"method": "two-stage", "moderators": ["age", "stage"]},
        plain={"method": "two-stage", "pooling": "common"},
        one={"method": "one-stage", "moderators": ["age", "sex"], **spline},
        cate={"method": "cate", "diagnostics": False},
    )
    assert_calculators_agree(show, results, sites)


def test_the_calculator_agrees_under_every_aggregation(show):
    sites = varied_sites(binary=False, count=3)
    analyses = {
        name: {"method": "cate", "aggregation": name, "learner": "linear", "diagnostics": False}
        for name in get_args(Aggregation)[1:]
    }
    assert_calculators_agree(show, run_of(sites, **analyses), sites)


def test_the_calculator_agrees_under_every_fusion_estimator(show):
    trial, *others = varied_sites(binary=False, count=5).values()
    sites = {"s00": trial, "registry": pd.concat(others)}
    analyses = {
        name: {"method": "fusion", "observational": "registry", "estimator": name}
        for name in get_args(Estimator)
    }
    assert_calculators_agree(show, run_of(sites, **analyses), sites)


def test_two_trials_give_no_prediction_interval(show):
    sites = simulated.trials([200, 200])
    plan = simulated.plan(only={"method": "two-stage", "moderators": ["age"]})
    results = trialweave.run(plan, local=sites)
    page = show(without_figures(results))
    output = page.locator("output")
    assert "too few for an interval" in output.inner_text()
    page.locator(".site").select_option("s01")
    page.locator(".calculator").get_by_label("age").fill("72.5")
    [(_, expected)] = results.predict(pd.DataFrame({"age": [72.5], "site": "s01"})).iterrows()
    words = " ".join(output.locator("strong, .limits").all_inner_texts()).split()
    numbers = [float(words[place]) for place in (0, -3, -1)]
    assert numbers == pytest.approx([expected.cate, expected.lower, expected.upper], abs=0.006)
    page.locator(".calculator").get_by_label("age").fill("")
    assert "Fill in every value" in output.inner_text()


def test_nothing_overflows_or_overlaps(show, run_page, hostile_page):
    many = meta_analysis({f"school_{i}": (0.1 * (i % 9), 0.1 + i / 50) for i in range(79)})
    for report, width in product([run_page, hostile_page, render(results_of(many))], [320, 700]):
        page = show(report, width)
        page.evaluate(_OPEN_ALL)
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert page.evaluate(_ILLEGIBLE) == []


def test_every_figure_has_a_name_and_its_numbers_for_a_screen_reader(show, run, run_page):
    page = show(run_page)
    page.evaluate(_OPEN_ALL)
    for width in 1200, 320:
        page.set_viewport_size({"width": width, "height": 800})
        assert page.get_by_role("img").count() == len(run.figures())
        for number in range(1, len(run.figures()) + 1):
            assert page.get_by_role("img", name=f"Figure {number}. ").count() == 1
    numbers = page.get_by_role("table", name="Figure 5. Overall effect: forest plot: its numbers")
    assert numbers.get_by_role("rowheader", name="Pooled").count() == 1


@pytest.mark.parametrize("size", [1, 1e6])
def test_long_names_and_large_numbers_print_within_the_page(show, size):
    names = [f"systolic_blood_pressure_at_randomisation_{index}" for index in range(8)]
    random = np.random.default_rng(3)
    sites = {
        f"university_hospital_of_somewhere_{name}": frame.assign(
            **{each: random.normal(140, 20, len(frame)) * size for each in names}
        )
        for name, frame in simulated.trials([400] * 2).items()
    }
    covariates = {name: {"type": "number"} for name in names}
    analysis = {"method": "two-stage", "moderators": names[:1], "adjust": names[1:]}
    results = trialweave.run(simulated.plan(covariates=covariates, only=analysis), local=sites)
    assert len(parts_of(results, "characteristics by trial")[0].content.headings) > 6
    page = show(results, A4_TEXT_WIDTH)
    page.emulate_media(media="print")
    widths = page.locator("table").evaluate_all("(all) => all.map((each) => each.offsetWidth)")
    assert max(widths) == A4_TEXT_WIDTH


def test_labels_stay_text(show, hostile_page):
    page = show(hostile_page)
    assert page.locator("b, i, [onclick]").count() == 0
    assert page.locator("h1").inner_text().startswith(LABELS[0])
    assert LABELS[0] in page.locator("option").all_text_contents()
    assert float(page.locator("output strong").last.inner_text())


def test_the_policy_stops_any_other_script(browser, run_page, tmp_path):
    (path := tmp_path / "report.html").write_text(run_page, encoding="utf-8")
    page = browser.new_page()
    page.goto(path.as_uri())
    added = """() => {
      const script = document.createElement("script");
      script.textContent = "window.ran = true";
      document.body.append(script);
      return window.ran;
    }"""
    assert page.evaluate(added) is None


def test_closed_parts_print_open(show, run_page):
    pages = pypdfium2.PdfDocument(show(run_page).pdf(format="A4"))
    text = " ".join(page.get_textpage().get_text_range() for page in pages)
    assert "Without s00" in text
    assert "Calculator" not in text
