"""Simulated sites in processes of their own."""

import os
import signal

import psutil
import pytest

import trialweave
from simulated import plan, trials
from trialweave.exchange import simulation
from trialweave.exchange.workers import Worker

PLAN = plan(
    by_age={"method": "two-stage", "moderators": "age"},
    moved={"method": "transport", "target": "s00"},
)


@pytest.fixture
def workers(monkeypatch):
    """Those that runs have started, with two cores and no least amount of work."""
    started = []
    monkeypatch.setattr(simulation, "usable_cores", lambda: 2)
    monkeypatch.setattr(simulation, "_PERMITS_PER_PROCESS", 1)
    monkeypatch.setattr(simulation, "Worker", lambda g: started.append(Worker(g)) or started[-1])
    return started


def running(worker):
    return psutil.pid_exists(worker._process.pid)


def test_results_are_those_of_one_process(request):
    sites = trials([200, 150, 180, 4])
    expected = trialweave.run(PLAN, local=sites).to_dict()["analyses"]
    workers = request.getfixturevalue("workers")
    assert trialweave.run(PLAN, local=sites).to_dict()["analyses"] == expected
    assert list(map(running, workers)) == [False]


def test_bad_input_in_another_process_is_told_as_usual(workers):
    sites = trials([200, 150])  # the largest site goes to the worker
    sites["s00"].loc[3, "sex"] = "X"
    with pytest.raises(trialweave.InputError, match=r"(?s)s00.*sex"):
        trialweave.run(PLAN, local=sites)
    assert list(map(running, workers)) == [False]


def test_a_worker_that_is_killed_is_reported():
    worker = Worker([3, 1, 3])
    assert worker.submit("count", 3).result() == 2
    os.kill(worker._process.pid, signal.SIGTERM)
    worker._process.wait()
    with pytest.raises(ChildProcessError, match="Run the same command again"):
        worker.submit("count", 3).result()
    worker.close()


def test_a_worker_ends_when_its_parent_has_gone():
    worker = Worker([])
    worker.submit("copy").result()
    worker._calls.close()  # as the system does for a parent that is killed
    assert worker._process.wait(60) == 0
    worker.close()
