"""Past a limit the refusal is quick and takes little memory; short of it, the work is done."""

import subprocess
import sys
from pathlib import Path

import pytest

import trialweave
from commandline import PLAN
from enclave import enclave
from scaling import cells, inputs
from simulated import plan, trials
from trialweave.rounds import courier
from trialweave_protocol import envelopes
from trialweave_protocol.messages import enclosed, statements_in
from trialweave_protocol.record import Record

CAPS = 'ulimit -d 1500000 -t 20 && exec "$@"'  # kilobytes of data, and seconds of CPU
PROGRAMS = Path(sys.executable).parent
HEAD = PLAN.partition("[covariates]")[0]


def categories(n, levels):
    entry = f'{{ type = "category", levels = {list(range(levels))} }}'
    return "[covariates]\n" + "".join(f"x{index} = {entry}\n" for index in range(n))


def analyses(n):
    return "".join(f'[analyses.a{index}]\nmethod = "cate"\n' for index in range(n))


def refusal(program, *arguments):
    command = ["bash", "-c", CAPS, "capped", PROGRAMS / program, *arguments]
    ran = subprocess.run(command, capture_output=True, text=True)
    assert ran.returncode == 2, ran.stderr
    return ran.stderr


PLANS = {
    "limit of 1 MB": lambda: PLAN + "#" * 1_000_000,
    "limit of 32 levels": lambda: "a." * 400_000 + "a = 1",
    "limit of 100": lambda: HEAD + analyses(20_000),
    "limit of 500": lambda: HEAD + categories(15_000, 2) + analyses(1),
    "limit of 2 MB": lambda: HEAD + categories(500, 100) + analyses(100),
    "listed twice": lambda: PLAN.replace("treated = 1", f"treated = {[*range(1, 10**5), 0]}"),
}


@pytest.mark.parametrize("words", PLANS)
def test_a_plan(tmp_path, words):
    (tmp_path / "plan.toml").write_text(PLANS[words]())
    assert words in refusal("trialweave", "check", tmp_path / "plan.toml")


def test_sites_are_counted_before_any_is_read(tmp_path):
    (tmp_path / "plan.toml").write_text(PLAN)
    for index in range(1001):
        (tmp_path / f"{index}.csv").touch()
    said = refusal("trialweave", "check", tmp_path / "plan.toml", "--local", tmp_path)
    assert "limit of 1,000" in said


@pytest.mark.parametrize(
    ("start", "filling", "times", "words"),
    [
        (b"", b" ", 161_000_001, "limit of 161 MB"),
        (b'{"envelope": [', b"0,", 40_000_000, "damaged"),
        (b"", b"[", 50_000, "damaged"),
    ],
    ids=["bytes", "values", "nesting"],
)
def test_a_mailbox_file(tmp_path, start, filling, times, words):
    path = tmp_path / "large.request"
    path.write_bytes(start + filling * times + b"0]}")
    assert words in refusal("trialweave-site", "answer", path, "--site", tmp_path)
    path.unlink()


def test_a_site_with_many_trials_answers_in_several_messages(tmp_path, monkeypatch):
    sites = enclave(tmp_path, trials([90, 100, 110, 120, 130, 140]))
    whole = plan(a={"method": "two-stage", "moderators": "age"})
    replies, verified = [], courier.verified
    monkeypatch.setattr(courier, "verified", lambda *a: replies.append(len(a[1])) or verified(*a))
    expected = trialweave.run(whole, local=sites).to_dict()
    first, _total = replies
    # The first reply has the standings, and as many of the trials' own fits as there is room for.
    room = 0.95 * first
    replies.clear()
    monkeypatch.setattr(envelopes, "MOST_BYTES", room)
    assert trialweave.run(whole, local=sites).to_dict() == expected
    assert len(replies) > 2
    assert max(replies) <= room


def test_a_call_that_no_message_can_hold_is_refused_with_the_cure(monkeypatch):
    monkeypatch.setattr(envelopes, "MOST_BYTES", 100)
    with pytest.raises(trialweave.InputError, match="fewer covariates"):
        trialweave.run(plan(a={"method": "two-stage"}), local=trials([90, 100]))


def test_too_much_to_check_fails_that_analysis_alone(monkeypatch):
    monkeypatch.setattr("trialweave.rounds.runner.most_evidence", lambda: 3000)
    wide = {"method": "two-stage", "moderators": ["age", "sex"]}
    analyses = plan(wide=wide, narrow={"method": "two-stage", "sites": "s00"})
    results = trialweave.run(analyses, local=trials([200] * 4))
    assert list(results.succeeded) == ["narrow"]
    assert "fewer covariates or sites" in results.analyses["wide"].error


def test_transport_on_a_hundred_covariates_leaves_room_for_a_hundred_sites(monkeypatch):
    shape, sent, evidence = cells.Shape(2, 1000, 100), [], Record.evidence

    def measured(record, permit):
        lists = evidence(record, permit)
        statements = (each for text in lists.values() for each in statements_in(text))
        [own] = enclosed(each for each in statements if each.trial.site == "trial000").values()
        sent.append(len(own))
        return lists

    monkeypatch.setattr(Record, "evidence", measured)
    frames = {name: inputs.table(name, shape) for name in inputs.site_names("transport", shape)}
    assert trialweave.run(inputs.plan_of("transport", shape), local=frames, key="k").succeeded
    assert 0 < 101 * max(sent) < envelopes.most_evidence()
