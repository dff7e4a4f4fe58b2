"""Everything in examples/ that needs no outside data runs, and finds what the demo put there."""

import math
from pathlib import Path

import nbformat
import pytest

import trialweave
from trialweave.demo import write_demo

EXAMPLES = Path(__file__).parents[2] / "examples"
# By plan: an analysis, an estimate, and its true value in the synthetic trials.
TRUTHS = {
    "two-stage": ("by_age", "treatment:age", -1.7),
    "one-stage": ("one_model", "treatment:madrs", -1.0),
    "survival": ("hazard", "overall", -0.35),
    "cate": ("who_benefits", "overall", 0.6),
    "rule": ("by_group", "overall", 0.6),
    "transport": ("in_the_clinic", "doubly_robust", -0.6),
}


@pytest.fixture(scope="module")
def sites(tmp_path_factory):
    return write_demo(tmp_path_factory.mktemp("demo"))[1]


@pytest.mark.parametrize("name", TRUTHS)
def test_each_plan_covers_the_truth(sites, name):
    results = trialweave.run(EXAMPLES / f"{name}.toml", local=sites)
    assert not results.failed
    analysis, term, truth = TRUTHS[name]
    estimate = results.analyses[analysis].estimates[term]
    assert estimate.lower < truth < estimate.upper


def test_the_published_table_needs_no_site():
    result = trialweave.run(EXAMPLES / "published.toml").analyses["by_year"]
    assert len(result.trials) == 6
    assert 0.6 < math.exp(result.estimates["overall"].estimate) < 1


def test_the_readme_names_every_example():
    readme = (EXAMPLES / "README.md").read_text(encoding="utf-8")
    assert {path.name for path in EXAMPLES.iterdir() if f"({path.name})" not in readme} == {
        "README.md"
    }


def test_the_notebook_runs_and_is_stored_without_outputs(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    notebook = nbformat.read(EXAMPLES / "notebook.ipynb", as_version=4)
    nbformat.validate(notebook)
    names = {}
    for cell in notebook.cells:
        if cell.cell_type == "code":
            assert not cell.outputs
            exec(cell.source, names)
    assert not names["results"].failed
    assert names["effects"]["cate"].is_monotonic_decreasing
    assert (names["folder"] / "report.html").stat().st_size > 10_000
