"""Lockstep rounds, and a journal that makes every interruption harmless."""

import json
import sqlite3
from collections import Counter
from contextlib import closing
from pathlib import Path

import pytest

import trialweave
from consortium import numbers_in
from simulated import plan, trials
from trialweave.exchange.in_process import InProcessExchange
from trialweave.running import rebuild

SITES = trials([200, 150, 180, 160, 4])
PLAN = plan(
    by_age={"method": "two-stage", "moderators": "age"},
    same_again={"method": "two-stage", "moderators": "age", "pooling": "dl"},
    effects={
        "method": "cate",
        "aggregation": "tan-forest",
        "learner": "linear",
        "diagnostics": False,
    },
    moved={"method": "transport", "target": "s00", "nuisance": "parametric"},
)
DELIVER = InProcessExchange.deliver

pytestmark = pytest.mark.usefixtures("no_report")


@pytest.fixture(scope="module")
def expected():
    return trialweave.run(PLAN, local=SITES).to_dict()


def releases(out):
    """Per site, the operation of each answer that its log records as newly released."""
    found = []
    for path in sorted(out.glob("journal/simulation/site-*/ledger.sqlite")):
        with closing(sqlite3.connect(path)) as ledger:
            entries = [json.loads(text) for (text,) in ledger.execute("SELECT entry FROM audit")]
        found.append([each["operation"] for each in entries if each["event"] == "released"])
    return found


def test_analyses_share_rounds_messages_and_equal_requests(tmp_path, monkeypatch):
    deliveries = []

    def deliver(exchange, messages):
        deliveries.append(messages)
        return DELIVER(exchange, messages)

    monkeypatch.setattr(InProcessExchange, "deliver", deliver)
    results = trialweave.run(PLAN, local=SITES, out=tmp_path)
    assert results.rounds == len(deliveries) - 1 <= 5
    assert [each.count("regress") for each in releases(tmp_path)] == [1, 1, 1, 1, 0]
    assert trialweave.run(PLAN, local=SITES, out=tmp_path).to_dict() == results.to_dict()
    assert len(deliveries) == results.rounds + 1


@pytest.mark.parametrize("lost_in", [0, 1, 2])
def test_a_lost_reply_means_waiting_and_then_no_second_release(
    tmp_path, monkeypatch, expected, lost_in
):
    rounds = iter(range(10))

    def deliver(exchange, messages):
        lossy = next(rounds) == lost_in
        return [each for each in DELIVER(exchange, messages) if not (lossy and each[0] == "s02")]

    monkeypatch.setattr(InProcessExchange, "deliver", deliver)
    with pytest.raises(trialweave.Waiting, match="s02") as waiting:
        trialweave.run(PLAN, local=SITES, out=tmp_path)
    assert list(waiting.value.sites) == ["s02"]
    with pytest.raises(trialweave.Waiting):
        rebuild(tmp_path)
    assert trialweave.run(PLAN, local=SITES, out=tmp_path).to_dict() == expected
    answers = Counter()
    for each in expected["released"]:
        answers[each["site"]] += each["answers"]
    assert list(map(len, releases(tmp_path))) == list(answers.values())


@pytest.mark.parametrize("fault", ["reversed", "repeated", "damaged", "stale"])
def test_what_a_network_does_changes_nothing(monkeypatch, expected, fault):
    earlier = []

    def deliver(exchange, messages):
        replies = sorted(DELIVER(exchange, messages), reverse=True)
        first_attempt = len(earlier) % 2 == 0
        earlier.append(dict(replies))
        if fault == "reversed" or not first_attempt:
            return replies
        if fault == "repeated":
            return DELIVER(exchange, messages)
        if fault == "damaged":
            return [(site, reply[:-1]) for site, reply in replies]
        return [(site, earlier[-2].get(site, b"") if earlier[1:] else b"") for site, _ in replies]

    monkeypatch.setattr(InProcessExchange, "deliver", deliver)
    assert trialweave.run(PLAN, local=SITES).to_dict() == expected


def test_replay_tolerates_last_digits_but_not_other_questions(tmp_path, monkeypatch, expected):
    from trialweave_protocol.operations.weigh import Weigh

    def nudged_by(factor):
        def to_bytes(request):
            nudged = request.model_copy(update={"centres": request.centres * factor})
            return super(Weigh, nudged).to_bytes()

        monkeypatch.setattr(Weigh, "to_bytes", to_bytes)

    trialweave.run(PLAN, local=SITES, out=tmp_path)
    nudged_by(1 + 1e-12)
    assert rebuild(tmp_path).to_dict() == expected
    nudged_by(1.01)
    # Without its records, the journal is that of a run that has not finished.
    with closing(sqlite3.connect(tmp_path / "journal/journal.sqlite")) as journal, journal:
        journal.execute("DELETE FROM records")
    with pytest.raises(trialweave.InputError, match="other questions"):
        rebuild(tmp_path)


def test_the_python_interface(tmp_path):
    SITES["s00"].to_csv(tmp_path / "first.csv", index=False)
    results = trialweave.run(PLAN, local=SITES | {"s00": str(tmp_path / "first.csv")}, out=tmp_path)
    assert (
        set(results.estimates().analysis) == set(results.trials().analysis) == set(PLAN["analyses"])
    )
    assert "by_age" in results.summary()
    assert "srcdoc" in results._repr_html_()
    profiles = SITES["s01"].iloc[5:9]
    effects = results.predict(profiles, analysis="effects")
    assert list(effects.index) == [5, 6, 7, 8]
    loaded = trialweave.Results.load(tmp_path)
    assert loaded.to_dict() == results.to_dict()
    assert loaded.predict(profiles, analysis="effects").equals(effects)


def test_the_stroke_trial_gives_the_same_results_over_flower(shared_data):
    example = Path(__file__).parents[2] / "examples" / "ist.toml"
    # Large and tiny countries, and the target. Each site is a process.
    names = "SWIT", "NETH", "SING", "CHIL", "FRAN", "JAPA", "POLA"
    sites = {name: shared_data / "ist" / f"{name}.csv" for name in names}
    here, there = (
        trialweave.run(example, local=sites, over=over).to_dict()
        for over in ("in-process", "flower")
    )
    assert [each["status"] for each in here["analyses"].values()] == ["ok"] * 3
    assert numbers_in(there) == pytest.approx(numbers_in(here), rel=1e-9, abs=1e-12)
