import os
import shutil

import pytest

import simulated
import trialweave
from report.examples import LABELS

_QUIET = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
_OFFLINE = ["--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="package")
def sites():
    """With a binary outcome. One site is too small to stand alone, and one has one arm."""
    trials = simulated.trials([700, 600, 500, 400, 14], binary=True, slope=0.9)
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
        long: {"type": "category", "levels": [formula, script]},
    }
    analyses = {
        script: {"method": "two-stage", "moderators": [markup, long]},
        "../" + foreign: {"method": "cate"},
        formula: {"method": "transport", "target": foreign},
    }
    plan = simulated.plan(covariates=covariates, title=script + long, **analyses)
    return trialweave.run(plan, local=sites)


@pytest.fixture(scope="module")
def browser():
    if not (path := shutil.which("chromium")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("chromium is not on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=path, args=_QUIET + _OFFLINE, chromium_sandbox=not _is_root()
        )


def _is_root():
    return hasattr(os, "geteuid") and os.geteuid() == 0
