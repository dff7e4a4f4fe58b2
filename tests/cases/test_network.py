"""Sites that come and go, set up with the commands that their stewards would type."""

import json

import pytest

from commandline import PLAN
from deployment.institutions import Institutions, succeed

SIZES = {"leeds": 120, "oslo": 100}


@pytest.fixture
def federation(tmp_path):
    return Institutions(tmp_path, by_mail=SIZES, sizes=SIZES)


def answer(federation, *names):
    """Each command starts the site afresh from its folder, as after a crash."""
    for request in federation.mailbox.glob("*.request"):
        if (name := json.loads(request.read_text())["site"]) in names:
            succeed(federation.steward(name, "answer", request, "--yes"))


def test_a_site_restarts_mid_run(federation):
    plan = federation.plan()
    expected = federation.in_process(plan)
    for _ in range(1 + expected[0]["rounds"]):
        assert federation.run(plan).status == 3
        # It stops after recording its answers and before they get anywhere.
        answer(federation, "leeds")
        next(federation.mailbox.glob("*.reply")).unlink()
        answer(federation, *SIZES)
    succeed(federation.run(plan))
    assert federation.outcome(plan) == expected


def test_a_site_is_slow_or_silent(federation):
    plan = federation.plan(PLAN)
    for _ in "approval", "round 1":
        federation.run(plan)
        answer(federation, "leeds")
        ran = federation.run(plan, "--wait", "0.1")
        assert ran.status == 3
        assert "Answered: leeds" in ran.err
        assert "Waiting for oslo" in ran.err
        answer(federation, "oslo")
    succeed(federation.run(plan))
