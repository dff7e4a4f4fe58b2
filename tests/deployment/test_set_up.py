"""Enrolment, certificates and logs."""

import json
import logging
import socket
import ssl
import stat
import subprocess
import sys
import threading
from contextlib import contextmanager

import httpx
import pytest

from commandline import trialweave
from deployment.institutions import Institutions
from trialweave.deployment import folder as operator
from trialweave.deployment.serving import _FollowedRoll
from trialweave.exchange.link import Link
from trialweave_protocol.keys import PrivateKeys
from trialweave_tables.logs import JsonLines


@pytest.fixture
def federation(tmp_path):
    return Institutions(tmp_path, sizes={"leeds": 50, "oslo": 50})


@contextmanager
def link_in_a_thread(federation):
    folder = federation.folder / "link"
    link = Link(folder / "link.pem", _FollowedRoll(folder))
    with socket.create_server(("127.0.0.1", federation.port)) as listener:
        server = threading.Thread(target=link.serve, args=(listener,))
        server.start()
        try:
            yield
        finally:
            link.stop()
            server.join()


def test_secrets_are_private_and_in_no_file_that_travels(federation):
    folder, site = federation.folder, federation.sites["leeds"]
    for path in (folder / "keys.json", folder / "authority.key", folder / "link/link.pem"):
        assert stat.S_IMODE(path.stat().st_mode) == 0o600
    _, keys = operator.read_coordinator(folder)
    secrets = keys.secret, keys.link_token, json.loads((site / "keys.json").read_text())["secret"]
    for path in (folder / "manifest.json", folder / "link/manifest.json", site / "enrolment.json"):
        assert not any(secret in path.read_text() for secret in (*secrets, "PRIVATE"))


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [("127.0.0.1", "127.0.0.2", "does not have that fingerprint"), ("leeds", "york", "not list")],
)
def test_a_manifest_altered_on_its_way_is_not_joined(federation, old, new, words):
    altered, kept = federation.root / "altered.json", federation.sites["leeds"] / "manifest.json"
    genuine = kept.read_text()
    altered.write_text(genuine.replace(old, new))
    ran = federation.steward("leeds", "join", altered, "--fingerprint", federation.fingerprint)
    assert (ran.status, words in ran.err) == (2, True)
    assert kept.read_text() == genuine


def test_the_operators_mistakes(federation):
    folder, root = federation.folder, federation.root
    twin = root / "twin.json"
    twin.write_text((root / "leeds/enrolment.json").read_text().replace("leeds", "york"))
    moved, unusable = root / "moved.json", root / "unusable.json"
    enrolment = json.loads((root / "leeds/enrolment.json").read_text())
    moved.write_text(json.dumps(enrolment | {"node": PrivateKeys.generate().public_node_key}))
    keys = enrolment["keys"] | {"sealing": "0" * 64}
    unusable.write_text(json.dumps(enrolment | {"name": "york", "keys": keys}))
    before = (folder / "manifest.json").read_text()
    for arguments, words in [
        (["init", folder], "in use"),
        (["init", root / "new", "--address", "https://link"], "HOST:PORT"),
        (["init", root / "new", "--address", "0.0.0.0:9443"], "--listen"),
        (["add", folder, moved], "other keys"),
        (["add", folder, unusable], "not a site's enrolment"),
        (["add", folder, twin], "same keys as 'leeds'"),
        (["add", folder, root / "leeds/keys.json"], "not a site's enrolment"),
        (["add", root, twin], "has no manifest.json"),
        (["remove", folder, "leads"], "did you mean 'leeds'"),
    ]:
        ran = trialweave("federation", *arguments)
        assert (ran.status, words in ran.err) == (2, True), ran.err
    assert (folder / "manifest.json").read_text() == before
    assert not (root / "new").exists()


def test_a_link_that_is_down_means_a_bounded_wait(federation):
    ran = federation.run(federation.plan(), "--wait", "0.5")
    assert ran.status == 3
    assert f"leeds, oslo: the link at {federation.address} is out of reach" in ran.err
    for command in ("status", "health"):
        assert trialweave("federation", command, federation.folder).status == 1
    assert federation.steward("leeds", "status").status == 1


def test_an_expired_certificate_is_named_and_renewed_without_the_sites(federation):
    plan = federation.plan()
    operator.renew(federation.folder, days=-1 / 1440)
    with link_in_a_thread(federation):
        agent = federation.start_agent("leeds")
        try:
            assert "has expired" in federation.run(plan).err
            assert agent.wait() == 2
            status = trialweave("federation", "status", federation.folder)
            assert (status.status, "Renew it now" in status.out) == (1, True)
        finally:
            agent.kill()
        assert "has expired" in agent.log
    federation.operate("renew")
    with link_in_a_thread(federation):
        status = trialweave("federation", "status", federation.folder).out
    assert federation.fingerprint in status
    assert "leeds  not attached" in status


def test_a_client_with_strict_checks_accepts_the_certificate(federation):
    trust = ssl.create_default_context(
        cadata=operator.read_charter(federation.folder).link.authority
    )
    trust.verify_flags |= ssl.VERIFY_X509_STRICT
    with link_in_a_thread(federation):
        response = httpx.get(f"https://{federation.address}/health", verify=trust, trust_env=False)
    assert response.is_success


def test_a_damaged_certificate_is_named(federation):
    (federation.folder / "link/link.pem").write_text("-----BEGIN CERT")
    ran = trialweave("federation", "status", federation.folder)
    assert (ran.status, "link.pem is damaged" in ran.err) == (2, True)


def test_a_log_line_has_an_exceptions_type_and_place_but_not_its_text():
    value = "93 kg"
    try:
        raise ValueError(value)
    except ValueError as error:
        arguments = "%s failed: %r", ("regress", error), sys.exc_info()
        line = JsonLines().format(logging.LogRecord("site", logging.ERROR, "", 0, *arguments))
    assert value not in line
    assert json.loads(line)["message"] == "regress failed: 'ValueError'"
    assert json.loads(line)["at"][0].startswith("test_set_up.py:")


def test_a_warning_is_logged_without_its_text():
    script = "import warnings, trialweave_tables.logs as l; l.log_as_json(); warnings.warn('93 kg')"
    line = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert json.loads(line)["warning"] == "UserWarning"
    assert "93 kg" not in line
