"""A finished run's journal opens whole, however a later version analyses."""

import shutil

import pytest

import trialweave
from simulated import plan, trials
from trialweave.analyses.meta import two_stage
from trialweave.analyses.steps import Failure
from trialweave.exchange.in_process import InProcessExchange
from trialweave.running import rebuild
from trialweave_protocol.operations.describe import Describe

SITES = trials([200, 150, 180])
PLAN = plan(
    changed={"method": "two-stage", "moderators": "age"},
    kept={"method": "one-stage", "effects": "common", "variance": "robust"},
)
ANALYSE = two_stage.analyse


def asks_again(*arguments):
    yield from ANALYSE(*arguments)
    return (yield from ANALYSE(*arguments))


def asks_fewer_sites(*arguments):
    yield next(ANALYSE(*arguments))[:1]


def asks_without_a_permit(options, plan, federation):
    return (yield from federation.ask(Describe))


def pools_otherwise(options, *arguments):
    return ANALYSE(options.model_copy(update={"interval": "wald"}), *arguments)


def gives_up(*arguments):
    yield from ANALYSE(*arguments)
    raise Failure("It did not converge.")


def trips(*arguments):
    yield from ANALYSE(*arguments)
    raise KeyError("a field that old answers lack")


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    out = tmp_path_factory.mktemp("finished")
    return out, trialweave.run(PLAN, local=SITES, out=out).to_dict()


@pytest.mark.parametrize(
    "later", [asks_again, asks_fewer_sites, asks_without_a_permit, pools_otherwise, gives_up, trips]
)
def test_a_result_that_cannot_be_replayed_is_kept_and_said_to_be(
    finished, tmp_path, monkeypatch, later
):
    out, expected = shutil.copytree(finished[0], tmp_path / "out"), finished[1]
    monkeypatch.setattr(two_stage, "analyse", later)
    monkeypatch.setattr(InProcessExchange, "deliver", lambda *_: pytest.fail("a site was asked"))
    for results in (trialweave.run(PLAN, local=SITES, out=out), rebuild(out)):
        given = results.to_dict()
        assert "recorded it" in given["analyses"]["changed"]["warnings"].pop()
        assert given == expected
    assert "recorded it" in (out / "report.html").read_text(encoding="utf-8")
    monkeypatch.undo()
    assert rebuild(out).to_dict() == expected


def test_a_version_that_mends_a_failure_gives_its_result(finished, tmp_path, monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.setattr(two_stage, "analyse", gives_up)
        assert list(trialweave.run(PLAN, local=SITES, out=tmp_path).failed) == ["changed"]
    assert rebuild(tmp_path).to_dict() == finished[1]
    monkeypatch.setattr(two_stage, "analyse", trips)
    assert not rebuild(tmp_path).failed
