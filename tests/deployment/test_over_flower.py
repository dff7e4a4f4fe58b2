"""A link and agents as processes. Whatever befalls them, the results and the releases are those
of the same sites in one process."""

import json
import resource
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import pytest

import trialweave as library
from commandline import trialweave
from deployment.institutions import BINARY, LEARNER, Institutions, succeed
from deployment.services import Proxy, Service, eventually
from trialweave.exchange import grid


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    federation = Institutions(tmp_path_factory.mktemp("deployed"))
    with ExitStack() as stack:
        proxy = stack.enter_context(Proxy(federation.address, federation.port))
        link, agents = federation.start_link(), {}
        stack.callback(link.kill)
        for name in federation.sites:
            environment = {"HTTPS_PROXY": proxy.url} if name == "oslo" else {}
            agents[name] = federation.start_agent(name, **environment)
            stack.callback(agents[name].kill)
        yield SimpleNamespace(federation=federation, link=link, agents=agents, proxy=proxy)


@pytest.fixture
def federation(running):
    """With every site attached."""
    eventually(lambda: not trialweave("federation", "status", running.federation.folder).status)
    return running.federation


@contextmanager
def same_outcome(federation, text=BINARY):
    plan = federation.plan(text)
    expected = federation.in_process(plan)
    yield plan
    assert federation.outcome(plan) == expected


def run(federation, plan, **options):
    return library.run(plan, federation=federation.folder, out=plan.with_suffix(""), **options)


def after_round_one(act):
    """A progress callback that acts when round 1 is in, just before round 2 is sent."""
    return lambda number, answered, asked: (number, answered) == (1, asked) and act()


def run_with_fault_in_round_two(federation, plan, agent, fault):
    """The agent is frozen until the fault, so that it strikes with a message on its way."""
    timer = threading.Timer(1.0, lambda: (fault(), agent.process.send_signal(signal.SIGCONT)))

    def freeze():
        agent.process.send_signal(signal.SIGSTOP)
        timer.start()

    # Sooner than the resend after silence, so the loss must be noticed.
    run(federation, plan, progress=after_round_one(freeze), wait=100)
    timer.join()


def test_results_are_those_in_process_and_logs_are_structured(federation, running):
    with same_outcome(federation, BINARY + LEARNER) as plan:
        succeed(federation.run(plan))
    assert running.proxy.asked == {federation.address}
    assert federation.steward("leeds", "status").status == 0
    assert "up" in federation.operate("health")
    for service in (running.link, *running.agents.values()):
        assert all({"time", "level", "message"} <= json.loads(x).keys() for x in service.lines)
    assert "Replied" in running.agents["leeds"].log


def test_a_run_says_who_awaits_approval_and_resumes(federation):
    plan = federation.plan(unapproved=["oslo"])
    ran = federation.run(plan)
    assert ran.status == 3
    assert "Answered: St Mary's, leeds." in ran.err
    assert "Waiting for oslo: the site has no current approval" in ran.err
    succeed(federation.steward("oslo", "approve", plan))
    succeed(federation.steward("oslo", "revoke", plan))
    assert "oslo: the site's steward has revoked the plan" in federation.run(plan).err
    succeed(federation.steward("oslo", "approve", plan))
    succeed(federation.run(plan))


def test_two_analysts_at_once(federation):
    plans = [federation.plan(), federation.plan(BINARY.replace('["age", "sex"]', '["age"]'))]
    expected = [federation.in_process(plan) for plan in plans]
    together = threading.Barrier(2, timeout=100)
    with ThreadPoolExecutor() as pool:
        meet = after_round_one(together.wait)
        list(pool.map(lambda plan: run(federation, plan, progress=meet), plans))
    assert [federation.outcome(plan) for plan in plans] == expected


def test_an_agent_killed_in_mid_round(federation, running):
    agent = running.agents["St Mary's"]
    with same_outcome(federation) as plan:
        run_with_fault_in_round_two(federation, plan, agent, agent.restart)


def test_the_link_killed_in_mid_round(federation, running):
    with same_outcome(federation) as plan:
        agent = running.agents["St Mary's"]
        run_with_fault_in_round_two(federation, plan, agent, running.link.restart)


def test_the_coordinator_killed_in_mid_round(federation, running):
    agent = running.agents["St Mary's"]
    with same_outcome(federation) as plan:
        coordinator = Service("trialweave", *federation.run_arguments(plan))
        try:
            coordinator.await_log("Round 1")
            agent.process.send_signal(signal.SIGSTOP)
            time.sleep(0.5)
            assert coordinator.process.poll() is None
        finally:
            coordinator.kill()
            agent.process.send_signal(signal.SIGCONT)
        succeed(federation.run(plan))


def test_a_partition_that_heals(federation, running):
    def cut_off_oslo(number, answered, asked):
        if (number, answered) == (0, asked):
            running.proxy.cut = True
            threading.Timer(2.5, setattr, (running.proxy, "cut", False)).start()

    with same_outcome(federation) as plan:
        run(federation, plan, progress=cut_off_oslo, wait=100)
    assert "out of reach" in running.agents["oslo"].log


def test_lost_and_repeated_messages(federation, monkeypatch):
    push, pull = grid._InlineGrid.push_messages, grid._InlineGrid.pull_messages
    lost, repeated = [], []

    def losing(connection, message_ids):
        replies = pull(connection, message_ids)
        if replies and not lost:
            lost.append(replies.pop())
        return replies

    def repeating(connection, messages):
        # The copy arrives first, so the message that the analyst awaits is the repeat.
        if lost and len(repeated) < 2:
            node, payload = messages[0].metadata.dst_node_id, grid.agreed.payload_of(messages[0])
            repeated.extend(push(connection, [grid.new_message(connection, node, payload, 600)]))
        return push(connection, messages)

    monkeypatch.setattr(grid._InlineGrid, "pull_messages", losing)
    monkeypatch.setattr(grid._InlineGrid, "push_messages", repeating)
    with same_outcome(federation) as plan:
        run(federation, plan, wait=100)
    assert len(repeated) == 2


def test_a_silent_site_is_named_and_its_late_reply_does_no_harm(federation, running):
    agent = running.agents["leeds"].process
    with same_outcome(federation) as plan:
        agent.send_signal(signal.SIGSTOP)
        try:
            with pytest.raises(library.Waiting) as waiting:
                run(federation, plan, wait=3)
        finally:
            agent.send_signal(signal.SIGCONT)
        assert waiting.value.sites["leeds"] == "no answer within 3 s"
        run(federation, plan)


@pytest.mark.skipif(sys.platform != "linux", reason="it limits another process's files")
def test_a_site_with_a_full_disk_sends_nothing_until_there_is_room(federation, running):
    agent = running.agents["leeds"]

    def limit_files(most_bytes):
        resource.prlimit(agent.process.pid, resource.RLIMIT_FSIZE, (most_bytes, -1))

    with same_outcome(federation) as plan:
        try:
            with pytest.raises(library.Waiting, match="leeds: its agent could not answer"):
                run(federation, plan, progress=after_round_one(lambda: limit_files(0)))
        finally:
            limit_files(-1)
        agent.await_log("Free some disk space")
        run(federation, plan)


def test_a_coordinator_with_a_full_disk_resumes_when_there_is_room(federation):
    def limit_files(most_bytes):
        resource.setrlimit(resource.RLIMIT_FSIZE, (most_bytes, -1))

    with same_outcome(federation) as plan:
        try:
            with pytest.raises(library.InputError, match="disk"):
                run(federation, plan, progress=after_round_one(lambda: limit_files(0)))
        finally:
            limit_files(-1)
        run(federation, plan)


def test_an_agent_follows_edits_and_its_log_quotes_no_row(federation, running):
    plan, rows = federation.plan(), federation.sites["leeds"] / "rows.csv"
    original = rows.read_text()
    rows.write_text(original + "1,1,55.5,F\n")
    assert "leeds: the site's data or policy changed" in federation.run(plan).err
    federation.edit("leeds", '# id = "USUBJID"', 'id = "age"')
    quoted = federation.steward("leeds", "check", plan).err
    assert "leeds: its agent could not answer" in federation.run(plan).err
    running.agents["leeds"].await_log("trialweave-site check")
    assert "duplicate" in quoted
    assert "duplicate" not in running.agents["leeds"].log
    rows.write_text(original)
    federation.edit("leeds", 'id = "age"', "")
    federation.edit("leeds", "review = false", "review = true")
    assert "leeds: the answer awaits the steward's review" in federation.run(plan).err
    succeed(federation.steward("leeds", "review", "--release", "all"))
    federation.edit("leeds", "review = true", "review = false")
    succeed(federation.run(plan))


def test_one_run_mixes_the_link_and_the_mailbox_until_a_site_is_removed(federation, running):
    federation.found("enclave", 200, "--mailbox")
    federation.join("enclave")
    stale = federation.run(federation.plan())
    assert "leeds, oslo: the site has not joined the federation's current manifest" in stale.err
    federation.join(*federation.sites)
    for request in federation.mailbox.iterdir():
        request.unlink()
    with same_outcome(federation) as plan:
        while (ran := federation.run(plan)).status == 3:
            [request] = federation.mailbox.glob("enclave-*.request")
            succeed(federation.steward("enclave", "answer", request, "--yes"))
        succeed(ran)
    federation.operate("remove", "enclave")
    del federation.sites["enclave"]
    federation.join(*federation.sites)
    assert "enclave, since removed" in federation.run(plan).err
    succeed(federation.run(federation.plan()))


def test_a_site_that_is_removed_is_refused_and_one_that_never_returns_is_named(federation, running):
    agent, enrolment = running.agents["oslo"], federation.sites["oslo"] / "enrolment.json"
    federation.operate("remove", "oslo")
    federation.join("leeds", "St Mary's")
    succeed(federation.run(federation.plan()))
    assert agent.wait() == 2
    assert "does not know this site's key" in agent.log
    federation.operate("add", enrolment)
    federation.join(*federation.sites)
    ran = federation.run(federation.plan(), "--wait", "2")
    assert ran.status == 3
    assert "oslo: its agent is not attached" in ran.err
    agent.start()
