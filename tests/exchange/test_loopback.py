import json
import os
import signal
import socket
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pandas as pd
import pytest

from exchange import handlers
from trialweave.exchange.loopback import loopback_federation

# A failure to notice a dead site shows as a wait of this length.
WAIT_SECONDS = 40


@pytest.fixture(scope="module")
def exchange():
    sites = {name: partial(handlers.obedient, name) for name in ("a", "b", "mortal")}
    sites["table"] = partial(handlers.summing, pd.DataFrame({"age": [40, 2]}))
    sites["broken"] = handlers.broken
    with socket.socket() as deaf, pytest.MonkeyPatch.context() as patch:
        # Traffic sent to this proxy would be refused, since it never listens.
        deaf.bind(("127.0.0.1", 0))
        for name in ("https_proxy", "HTTPS_PROXY", "all_proxy"):
            patch.setenv(name, f"http://127.0.0.1:{deaf.getsockname()[1]}")
        patch.setenv("no_proxy", "")
        with loopback_federation(sites, wait_seconds=WAIT_SECONDS, preload=["wave"]) as exchange:
            assert os.environ["no_proxy"] == ""
            yield exchange


def test_each_site_answers_its_own_message(exchange):
    large = os.urandom(5 * 2**20)
    replies = dict(exchange.deliver({"a": large, "b": b"", "table": b"age"}))
    assert replies == {"a": b"a:" + large, "b": b"b:", "table": b"42"}


def test_replies_come_as_they_arrive(exchange):
    assert [site for site, _ in exchange.deliver({"a": b"block 2", "b": b""})] == ["b", "a"]


def test_sites_have_their_own_processes_with_one_thread_and_the_preloaded_modules(exchange):
    a, b = (json.loads(reply) for _, reply in exchange.deliver(dict.fromkeys("ab", b"describe")))
    assert len({a["process"], b["process"], os.getpid()}) == 3
    assert a["threads"] == "1"
    assert "wave" in a["modules"]


def test_nobody_waits_for_a_site_that_fails(exchange):
    started = time.monotonic()
    messages = {"a": b"raise", "b": b"hello", "mortal": b"die", "broken": b"hello"}
    assert dict(exchange.deliver(messages)) == {"b": b"b:hello"}
    assert dict(exchange.deliver({"a": b"again", "mortal": b"again"})) == {"a": b"a:again"}
    assert time.monotonic() - started < WAIT_SECONDS / 2


def test_sites_start_afresh_where_processes_cannot_be_forked(monkeypatch):
    monkeypatch.setattr("multiprocessing.get_all_start_methods", lambda: ["spawn"])
    sites = {"a": partial(handlers.obedient, "a"), "broken": handlers.broken}
    with loopback_federation(sites, wait_seconds=WAIT_SECONDS, preload=["wave"]) as exchange:
        replies = dict(exchange.deliver(dict.fromkeys(sites, b"describe")))
    assert list(replies) == ["a"]
    # A forked process would have the launcher's modules.
    assert "wave" not in json.loads(replies["a"])["modules"]


# This has no __main__ guard, and its site is busy and deaf when the script ends.
SCRIPT = """
import functools, sys
sys.path.insert(0, {tests!r})
from exchange.handlers import obedient
from trialweave.exchange.loopback import loopback_federation

try:
    with loopback_federation({{name: functools.partial(obedient, name) for name in "ab"}}) as sites:
        dict(sites.deliver(dict.fromkeys("ab", b"print")))
        for site, reply in sites.deliver({{"a": b"block 60", "b": b"sleep 0.2"}}):
            print("busy", flush=True)
except KeyboardInterrupt:
    print("interrupted")
"""


@pytest.mark.parametrize(
    ("ending", "last_words"), [(signal.SIGINT, b"interrupted\n"), (signal.SIGKILL, b"")]
)
def test_nothing_is_printed_or_left_behind(tmp_path, ending, last_words):
    script = tmp_path / "script.py"
    script.write_text(SCRIPT.format(tests=str(Path(__file__).parents[1])))
    with subprocess.Popen(
        [sys.executable, script],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        env={**os.environ, "TMPDIR": str(tmp_path), "HOME": str(tmp_path)},
        process_group=0,
        # A test run in the background inherits an ignored SIGINT.
        preexec_fn=partial(signal.signal, signal.SIGINT, signal.SIG_DFL),
    ) as parent:
        assert parent.stdout.readline() == b"busy\n", parent.communicate()
        os.killpg(parent.pid, ending)
        # Every process of the federation holds standard error, so it closes only with the last.
        assert parent.communicate(timeout=20) == (last_words, b"")
    assert list(tmp_path.iterdir()) == [script]
