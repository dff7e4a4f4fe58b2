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


_DRAWING = pytest.MonkeyPatch()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """Outside tests of the report, each figure is drawn once, as SVG. That spares minutes."""
    _DRAWING.undo()
    if "report" not in item.nodeid and item.path.name != "test_docs.py":
        _DRAWING.setattr("trialweave.report.plates.FigurePlate.pdf", lambda _: b"")
        _DRAWING.setattr("trialweave.report.plates.FigurePlate.inline", lambda _: "")
