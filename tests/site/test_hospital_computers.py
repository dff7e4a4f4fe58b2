"""What Windows, WSL and network folders do differently, imitated on this system."""

import errno
import ntpath
import re
import sqlite3
from contextlib import closing
from pathlib import Path, PureWindowsPath
from types import SimpleNamespace

import pytest

from commandline import trialweave, trialweave_site
from deployment.institutions import succeed
from trialweave_site.release.ledger_file import sqlite_uri
from trialweave_site.settings import Settings
from trialweave_tables import keyfiles, stored


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_sqlite_accepts_the_address_of_a_ledger_on_a_network_drive(tmp_path):
    assert sqlite_uri(PureWindowsPath("C:/a b/l.sqlite")) == "file:///C:/a%20b/l.sqlite"
    # The first folders of a local path stand in for a server and its share.
    path = tmp_path / "my #1?.sqlite"
    shared = PureWindowsPath(f"/{path}")
    with pytest.raises(sqlite3.OperationalError, match="authority"):
        sqlite3.connect(shared.as_uri(), uri=True)
    with closing(sqlite3.connect(sqlite_uri(shared), uri=True)):
        assert path.exists()


def test_a_folder_that_ignores_permissions_gets_a_warning_and_works(monkeypatch):
    stat = Path.stat

    def open_to_all(path, **options):
        real = stat(path, **options)
        return type(real)((real.st_mode | 0o777, *real[1:]))

    monkeypatch.setattr(Path, "stat", open_to_all)
    assert "ignores file permissions" in succeed(trialweave_site("init"))
    succeed(trialweave_site("log"))


def test_on_windows_a_file_is_closed_to_others_before_it_holds_a_key(monkeypatch, tmp_path):
    calls = []

    def run(command, **_):
        calls.append((command[0].name, command[1].stat().st_size, command[-1]))
        return SimpleNamespace(returncode=0)

    monkeypatch.setenv("SYSTEMROOT", "C:/Windows")
    monkeypatch.setattr(stored, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.setattr(stored, "subprocess", SimpleNamespace(run=run))
    keyfiles.create_keys(tmp_path)
    assert calls == [("icacls.exe", 0, "/inheritance:r")]


def test_data_on_another_drive_are_named_by_their_whole_path(monkeypatch, tmp_path):
    Path("rows.csv").write_text("arm,y\n1,2\n")
    monkeypatch.setattr("os.path.relpath", lambda *_: ntpath.relpath("D:/rows.csv", "C:/site"))
    succeed(trialweave_site("init", "--site", "leeds", "--data", "rows.csv"))
    assert Settings.read(Path("leeds")).data.file == str(tmp_path / "rows.csv")


def test_status_does_not_say_serving_on_a_full_disk(monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    Path("last-contact").touch()
    assert trialweave_site("status").status == 0
    monkeypatch.setattr("os.fsync", full)
    ran = trialweave_site("status")
    assert (ran.status, "No space left" in ran.out) == (1, True)


def test_each_site_sends_an_enrolment_with_a_name_of_its_own():
    assert "St-Mary-s.enrolment.json" in succeed(trialweave_site("init", "--name", "../St Mary's"))
    succeed(trialweave("federation", "init", "fed"))
    succeed(trialweave("federation", "add", "fed", "St-Mary-s.enrolment.json"))
    assert re.search(r"Keep .*authority\.key", succeed(trialweave("federation", "rotate", "fed")))


def test_help_has_no_stray_backslash():
    for ran in (trialweave("run", "--help"), trialweave_site("answer", "--help")):
        assert ("[required]" in ran.out, "\\" in ran.out) == (True, False)
