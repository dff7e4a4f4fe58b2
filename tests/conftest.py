import os
from pathlib import Path

import pytest

# For commands run as other processes too.
os.environ["TRIALWEAVE_SIMULATION_KEY"] = "tests"
SHARED_DATA = Path(__file__).parents[2] / "shared" / "data"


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
