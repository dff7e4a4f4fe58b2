"""Sites with no network, and the upkeep of keys, which needs none either."""

import io
import json

import pytest

from commandline import trialweave
from deployment.institutions import BINARY, LEARNER, SIZES, Institutions, succeed
from trialweave.deployment.folder import read_charter, read_coordinator
from trialweave_protocol.envelopes import seal
from trialweave_protocol.keys import PrivateKeys
from trialweave_protocol.messages import Query
from trialweave_site.membership import news
from trialweave_site.serve.agent import Agent


@pytest.fixture
def federation(tmp_path):
    return Institutions(tmp_path, by_mail=SIZES)


def request_to(federation, name):
    [path] = federation.mailbox.glob(f"{name[:2]}*.request")
    return path


def finish(federation, plan):
    while (ran := federation.run(plan)).status == 3:
        requests = list(federation.mailbox.glob("*.request"))
        assert requests, ran.err
        for request in requests:
            assert not request.with_suffix(".reply").exists(), ran.err
            name = json.loads(request.read_text())["site"]
            succeed(federation.steward(name, "answer", request, "--yes"))
    succeed(ran)


def test_results_are_those_in_process_and_the_mailbox_is_left_empty(federation):
    plan = federation.plan(BINARY + LEARNER)
    expected = federation.in_process(plan)
    finish(federation, plan)
    assert federation.outcome(plan) == expected
    assert not list(federation.mailbox.iterdir())


def test_the_steward_reads_the_answer_and_may_keep_it_back(federation, monkeypatch):
    plan = federation.plan()
    assert str(federation.mailbox) in federation.run(plan).err
    request = request_to(federation, "leeds")
    monkeypatch.setattr("sys.stdin", io.StringIO("n\ny\n"))
    declined = federation.steward("leeds", "answer", request)
    assert declined.status == 1
    assert "People (exact)" in declined.out
    assert not request.with_suffix(".reply").exists()
    assert "released" not in federation.steward("leeds", "log").out
    succeed(federation.steward("leeds", "answer", request))
    assert "Answered: leeds" in federation.run(plan).err


def test_a_request_shows_and_releases_its_own_answers_and_no_other_plans(federation, monkeypatch):
    def answer(plan, *options):
        for path in federation.mailbox.glob("*"):
            path.unlink()
        federation.run(plan)
        return federation.steward("leeds", "answer", request_to(federation, "leeds"), *options)

    first, second = federation.plan(), federation.plan(BINARY.replace("center = 60", "center = 50"))
    monkeypatch.setattr("sys.stdin", io.StringIO("n\nn\n"))
    answer(first)
    answer(second)
    assert "plan 2" not in succeed(answer(first, "--yes"))
    held = federation.steward("leeds", "review").out
    assert ("overview, in “plan 2”" in held, "plan 1" in held) == (True, False)


def test_lost_damaged_and_stale_files_cause_no_second_release(federation):
    plan = federation.plan()
    expected = federation.in_process(plan)
    federation.run(plan)
    request = request_to(federation, "leeds")
    reply = request.with_suffix(".reply")
    succeed(federation.steward("leeds", "answer", request, "--yes"))
    reply.write_bytes(reply.read_bytes()[:200])
    assert f"{reply} is damaged" in federation.run(plan).err
    succeed(federation.steward("leeds", "answer", request, "--yes"))
    first = reply.read_bytes()
    # A reply outlives the request file that it answers.
    request.unlink()
    for name in ("oslo", "St Mary's"):
        succeed(federation.steward(name, "answer", request_to(federation, name), "--yes"))
    assert "Approval: 3 of 3" in federation.run(plan).err
    stale = request_to(federation, "leeds").with_suffix(".reply")
    stale.write_bytes(first)
    assert "its reply is to another request" in federation.run(plan).err
    stale.unlink()
    finish(federation, plan)
    assert federation.outcome(plan) == expected


def test_requests_that_a_site_cannot_answer(federation):
    plan = federation.plan(unapproved=["oslo"])
    federation.run(plan)
    leeds, oslo = request_to(federation, "leeds"), request_to(federation, "oslo")
    relabelled = federation.root / "relabelled.request"
    relabelled.write_text(leeds.read_text().replace('"leeds"', '"oslo"'))
    later = federation.root / "later.request"
    later.write_text(oslo.read_text().replace('"format": 1', '"format": 2'))
    for request, words in [
        (oslo, "approve PLAN"),
        (leeds, "is for 'leeds'"),
        (relabelled, "not a request from this federation's coordinator"),
        (later, "later version"),
        (plan, "is not a request"),
    ]:
        ran = federation.steward("oslo", "answer", request, "--yes")
        assert (ran.status, words in ran.err) == (2, True), ran.err
    assert not list(federation.root.rglob("*.reply"))
    assert "--mailbox" in trialweave(*federation.run_arguments(plan)).err
    assert "exchange files" in federation.steward("oslo", "serve").err


def test_a_site_that_rotates_its_keys_keeps_its_ledger(federation):
    first = federation.plan()
    finish(federation, first)
    enrolment = federation.sites["leeds"] / "enrolment.json"
    before = json.loads(enrolment.read_text())
    assert "Revoked 'plan 1'" in succeed(federation.steward("leeds", "rotate", "--yes"))
    after = json.loads(enrolment.read_text())
    assert not {before["node"], *before["keys"].values()} & {after["node"], *after["keys"].values()}
    assert "--replace" in trialweave("federation", "add", federation.folder, enrolment).err
    assert "for the mailbox" in federation.operate("add", enrolment, "--replace")
    federation.join("leeds")
    assert "other keys" in federation.run(first).err

    # A site that still has the old manifest would mask with the old key.
    second = federation.plan()
    federation.run(second)
    stale = federation.steward("oslo", "answer", request_to(federation, "oslo"), "--yes")
    assert "current manifest" in stale.err
    federation.join("oslo", "St Mary's")
    finish(federation, second)

    rows = federation.sites["leeds"] / "rows.csv"
    rows.write_text(rows.read_text() + "1,1,55.5,F\n")
    third = federation.plan(unapproved=["leeds"])
    assert "differs by 1 person" in succeed(federation.steward("leeds", "approve", third))
    assert "intact" in succeed(federation.steward("leeds", "log"))


def test_a_run_outlasts_a_rotation_of_the_coordinators_keys(federation):
    plan = federation.plan()
    expected = federation.in_process(plan)
    federation.run(plan)
    old = request_to(federation, "leeds")
    federation.operate("rotate")
    federation.join(*federation.sites)
    assert federation.steward("leeds", "answer", old, "--yes").status == 2
    for request in federation.mailbox.iterdir():
        request.unlink()
    finish(federation, plan)
    assert federation.outcome(plan) == expected


def test_one_command_takes_a_new_manifest_and_a_new_plan(federation, monkeypatch):
    federation.found("york", 50, "--mailbox")
    federation.run(federation.plan(unapproved=federation.sites))
    request = request_to(federation, "leeds")
    monkeypatch.setattr("sys.stdin", io.StringIO(f"{federation.fingerprint}\ny\ny\n"))
    screen = succeed(federation.steward("leeds", "answer", request))
    assert all(words in screen for words in ("york joins", "Approve this plan?", "Release this"))
    assert request.with_suffix(".reply").exists()


def test_only_a_later_manifest_from_the_operator_awaits_the_steward(federation):
    folder = federation.sites["leeds"]
    first, keys = read_coordinator(federation.folder)
    federation.operate("remove", "oslo")
    second = read_charter(federation.folder)
    federation.operate("remove", "St Mary's")
    third = read_charter(federation.folder)

    def after(charter):
        query = Query(contract="", manifest=charter.to_bytes().decode())
        Agent(folder, folder).handle(seal(query, keys, first.members.sites["leeds"]))
        return news(folder, "leeds")[1:]

    assert not after(first)
    assert not after(third.signed_by(PrivateKeys.generate()))
    assert not after(third.model_copy(update={"signature": second.signature}))
    assert after(third) == after(second) == ["The site St Mary's leaves.", "The site oslo leaves."]


def test_a_run_from_an_older_manifest_is_told_so(federation):
    plan = federation.plan()
    federation.run(plan)
    federation.operate("remove", "oslo")
    federation.join("leeds")
    ran = federation.steward("leeds", "answer", request_to(federation, "leeds"), "--yes")
    assert "a later manifest than this run's" in ran.err
