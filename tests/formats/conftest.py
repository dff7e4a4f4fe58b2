import shutil
from pathlib import Path

import pytest

from formats.sample import SAMPLES

ARCHIVES = sorted(SAMPLES.glob("*.tar.xz"))


@pytest.fixture(scope="session", params=ARCHIVES, ids=lambda path: path.name)
def pristine(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pristine")
    shutil.unpack_archive(request.param, folder, filter="data")
    return folder


@pytest.fixture
def sample(pristine, tmp_path, monkeypatch):
    """A copy of each release's sample, as the current folder."""
    monkeypatch.chdir(shutil.copytree(pristine, tmp_path / "sample"))
    return Path.cwd()
