"""Nothing leaves without a record, nothing leaves twice, and tampering shows."""

import os
import signal
import sqlite3
import sys
from contextlib import closing

import numpy as np
import pytest

from consortium import Consortium
from simulated import plan, trial
from toy_operations import ToyFigures, ToyScores, contract
from trialweave_protocol.envelopes import unseal
from trialweave_protocol.messages import Reply
from trialweave_site.release.audit import LedgerError


@pytest.fixture
def site(tmp_path, toys):
    sites = Consortium(tmp_path, {"a": trial(100, 1)})
    sites.approve(contract(plan(overall={"method": "two-stage", "adjust": ["age", "sex"]})))
    sites.request = ToyFigures(rows=sites.rows("toy"))
    return sites


def handle_until_killed(gate, envelope, last_line):
    """What a forked agent sent before it was killed at its `last_line`, and how many it ran."""
    receiving, sending = os.pipe()
    if (child := os.fork()) == 0:
        lines = 0

        def count(frame, event, argument):
            nonlocal lines
            lines += 1
            if lines == last_line:
                os.kill(os.getpid(), signal.SIGKILL)
            return count

        files = ("gate.py", "ledger.py", "audit.py", "envelopes.py")
        sys.settrace(lambda frame, *_: count if frame.f_code.co_filename.endswith(files) else None)
        try:
            reply = gate.handle(envelope)
            os.write(sending, lines.to_bytes(4) + reply)
        finally:
            os._exit(0)
    os.close(sending)
    with os.fdopen(receiving, "rb") as pipe:
        sent = pipe.read()
    os.waitpid(child, 0)
    return sent[4:], int.from_bytes(sent[:4])


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_an_agent_killed_at_any_point(site):
    path = site.sites["a"].ledger.path
    fresh = path.read_bytes()
    site.answer("a", site.request)  # so that each child finds everything imported
    path.write_bytes(fresh)
    site.restart("a")
    sealed, lines = handle_until_killed(site.gates["a"], site.envelope("a", site.request), 0)
    [expected] = unseal(Reply, sealed, site.manifest.sites["a"], site.keys).statements
    assert site.log("a")[-1].event == "released"

    recorded = set()
    # Densest at the end, where the record is written and the reply is sealed.
    for last_line in {*np.linspace(1, lines, 25, dtype=int), *range(lines - 50, lines + 1, 2)}:
        path.write_bytes(fresh)
        site.restart("a")
        sealed, _ = handle_until_killed(
            site.gates["a"], site.envelope("a", site.request), last_line
        )
        assert not sealed
        site.restart("a")
        recorded.add(site.log("a")[-1].event == "released")
        assert site.ask("a", site.request) == expected
        assert [entry.event for entry in site.log("a")].count("released") == 1
    assert recorded == {False, True}


def test_nothing_is_sent_if_the_record_fails(site):
    with closing(sqlite3.connect(site.sites["a"].ledger.path)) as database:
        database.execute(
            "CREATE TRIGGER full BEFORE INSERT ON audit BEGIN SELECT RAISE(FAIL, 'full'); END"
        )
    with pytest.raises(LedgerError, match="nothing is sent"):
        site.ask("a", site.request)
    assert site.log("a")[-1].event == "approved"


def test_nothing_is_sent_once_the_ledger_has_gone(site):
    site.answer("a", site.request)
    site.sites["a"].ledger.path.unlink()
    with pytest.raises(LedgerError, match="nothing is sent"):
        site.ask("a", site.request)
    assert not site.sites["a"].ledger.path.exists()


@pytest.mark.parametrize(
    "edit",
    [
        "UPDATE audit SET entry = replace(entry, 'a test', 'somebody')",
        "DELETE FROM audit WHERE position = 2",
        "DELETE FROM audit WHERE position = 3",
        "DELETE FROM audit",
        "DELETE FROM head",
        "DELETE FROM statements",
        "UPDATE statements SET statement = replace(statement, '50', '51')",
        "UPDATE calls SET step = 9",
        "UPDATE statements SET state = 'held'",
        "UPDATE approvals SET approval = replace(approval, 'standard', 'open')",
        "DELETE FROM charges",
        "UPDATE charges SET mu_squared = 0",
    ],
)
def test_tampering_is_detected(site, edit):
    site.enrol()
    site.answer("a", ToyScores(rows=site.rows("toy"), ages=(60,), length=1, share=0.5))
    with closing(sqlite3.connect(site.sites["a"].ledger.path)) as database, database:
        assert database.execute(edit).rowcount
    with pytest.raises(LedgerError, match="tampered"):
        site.log("a")
    with pytest.raises(LedgerError, match="tampered"):
        site.restart("a")


def test_a_later_format_is_refused(site):
    with closing(sqlite3.connect(site.sites["a"].ledger.path)) as database:
        database.execute("PRAGMA user_version = 3")
    with pytest.raises(LedgerError, match="Upgrade"):
        site.log("a")
