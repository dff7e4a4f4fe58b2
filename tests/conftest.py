from pathlib import Path

import pytest

SHARED_DATA = Path(__file__).parents[2] / "shared" / "data"


@pytest.fixture(scope="session")
def shared_data():
    """The real trials, which are kept outside the project."""
    if not SHARED_DATA.is_dir():
        pytest.skip(f"the real trials are not at {SHARED_DATA}")
    return SHARED_DATA
