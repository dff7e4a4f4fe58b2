import gc
import os
import shutil
from pathlib import Path

import pytest

# For commands run as other processes too.
os.environ["TRIALWEAVE_SIMULATION_KEY"] = "tests"
SHARED_DATA = Path(__file__).parents[2] / "shared" / "data"
_QUIET = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
_OFFLINE = ["--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="session")
def shared_data():
    """The real trials, which are kept outside the project."""
    if not SHARED_DATA.is_dir():
        pytest.skip(f"the real trials are not at {SHARED_DATA}")
    return SHARED_DATA


@pytest.fixture
def toys(monkeypatch):
    import toy_operations

    toy_operations.install(monkeypatch)


@pytest.fixture
def no_report(monkeypatch):
    """A run then saves only results.json. Drawing would take most of a small run's time."""
    monkeypatch.setattr("trialweave.report.exports.write_all", lambda *_: None)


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


def pytest_collection_finish():
    """What has been imported by now is never garbage, and looking through it takes a while."""
    gc.freeze()
    gc.set_threshold(50_000)


_SPARING = pytest.MonkeyPatch()
# The other folders' simulations take threads and processes, as a user's do.
_ON_ONE_CORE = {"analyses", "checks", "disclosure", "formats", "report", "site"}


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """Outside tests of the report, each figure is drawn once, as SVG. That spares minutes."""
    _SPARING.undo()
    if "report" not in item.nodeid and item.path.name != "test_docs.py":
        _SPARING.setattr("trialweave.report.plates.FigurePlate.pdf", lambda _: b"")
        _SPARING.setattr("trialweave.report.plates.FigurePlate.inline", lambda _: "")
    if item.path.parent.name in _ON_ONE_CORE:
        _SPARING.setattr("trialweave.exchange.simulation.usable_cores", lambda: 1)
