"""What users stored with any release opens whole in this one, and a later one's is refused.

When one of these fails, mend the code and not the sample.
"""

import json
import re
import sqlite3
from contextlib import closing

import pandas as pd
import pytest

from commandline import trialweave, trialweave_site
from deployment.institutions import succeed
from formats.sample import FEDERATION, KEPT
from trialweave import Results
from trialweave.deployment.folder import read_coordinator
from trialweave.running import read_plan
from trialweave_protocol.charter import Letter
from trialweave_protocol.envelopes import unseal
from trialweave_protocol.messages import Reply
from trialweave_tables.stored import read_stored


def results_in(sample):
    return json.loads((sample / "run" / "results.json").read_bytes())


def assert_kept(stored, now, place=()):
    """Later versions may add keys and warnings, and machines differ in last digits."""
    if isinstance(stored, dict):
        for key in stored.keys() - {"format", "version", "software", "warnings"}:
            assert key in now, (*place, key)
            assert_kept(stored[key], now[key], (*place, key))
    elif isinstance(stored, list):
        assert len(now) == len(stored), place
        for each in zip(stored, now, strict=True):
            assert_kept(*each, place)
    elif isinstance(stored, float):
        assert now == pytest.approx(stored, rel=1e-6, abs=1e-9), place
    else:
        assert now == stored, place


def test_the_plan_has_the_same_meaning_and_hash(sample):
    stored, plan = results_in(sample), read_plan("plan.toml")
    # results.json spells out the defaults, so this fails if one has changed.
    assert_kept(stored["plan"], plan.model_dump(mode="json"))
    assert plan.contract().plan_hash == stored["plan_hash"]


def test_results_load_and_predict_the_stored_numbers(sample):
    results = Results.load("run")
    assert_kept(results_in(sample), results.to_dict())
    predictions = list((sample / "predictions").iterdir())
    assert len(predictions) >= 4
    for path in predictions:
        columns = ["cate", "se", "lower", "upper"]
        effects = results.predict("profiles.csv", path.stem)[columns]
        pd.testing.assert_frame_equal(effects, pd.read_csv(path)[columns], rtol=1e-6)


def test_the_journal_rebuilds_the_results_and_the_report(sample):
    stored = results_in(sample)
    (sample / "run" / "results.json").unlink()
    succeed(trialweave("report", "run"))
    assert_kept(stored, results_in(sample))
    assert stored["plan"]["title"] in (sample / "run" / "report.html").read_text(encoding="utf-8")


def test_audit_logs_verify_and_keep_every_entry(sample):
    for site in KEPT:
        stored = (sample / site / "log.txt").read_text(encoding="utf-8")
        log = succeed(trialweave_site("log", "--site", site))
        entries = re.compile(r"^[\d-]{10} [\d:]{8}\s+(\w+)", re.MULTILINE)
        assert entries.findall(log) == entries.findall(stored)
        assert "released" in entries.findall(log)


def test_old_letters_are_answered_from_the_ledger_unless_their_answers_leak(sample):
    charter, keys = read_coordinator(sample / FEDERATION)

    def reply_to(request):
        letter = read_stored(Letter, request.with_suffix(".reply"), "a reply")
        return unseal(Reply, letter.envelope, charter.members.sites["oslo"], keys)

    letters = list((sample / "letters").glob("*.request"))
    assert len(letters) > 2
    for request in letters:
        stored = reply_to(request)
        request.with_suffix(".reply").unlink()
        ran = trialweave_site("answer", request, "--site", "oslo", "--yes")
        if results_in(sample)["format"] == 1:
            assert (ran.status, "approve PLAN" in ran.err) == (2, True)
            assert not request.with_suffix(".reply").exists()
        else:
            assert reply_to(request) == stored, ran.err
    before = (sample / "oslo" / "log.txt").read_text(encoding="utf-8").count("released")
    assert succeed(trialweave_site("log", "--site", "oslo")).count("released") == before


def test_a_ledger_takes_a_new_approval_and_remembers_what_was_spent(sample):
    plan = sample / "plan.toml"
    plan.write_text(plan.read_text("utf-8").replace("Every method", "Again"), "utf-8")
    agreed = "--more-than-one-figure-per-five-people"
    with (sample / "leeds" / "site.toml").open("r+", encoding="utf-8") as settings:
        text = re.sub(r"(?m)^privacy_budget.*", "", settings.read())
        settings.seek(0)
        settings.write(f"privacy_budget = 9\n{text}\n")
        settings.truncate()
    shown = succeed(trialweave_site("approve", plan, "--site", "leeds", agreed))
    needed, taken = map(int, re.search(r"needs (\d+) answers, which makes (\d+)", shown).groups())
    assert taken > needed
    assert "intact" in succeed(trialweave_site("log", "--site", "leeds"))


def test_the_federation_keeps_its_fingerprint_and_can_be_kept_up(sample):
    fingerprint, manifest = (sample / "fingerprint.txt").read_text(), f"{FEDERATION}/manifest.json"
    succeed(trialweave_site("join", manifest, "--site", "late", "--fingerprint", fingerprint))
    assert fingerprint in succeed(
        trialweave("federation", "add", FEDERATION, "late/enrolment.json")
    )
    succeed(trialweave("federation", "renew", FEDERATION))


@pytest.mark.parametrize(
    ("path", "program", "arguments"),
    [
        ("plan.toml", trialweave, ["check", "plan.toml"]),
        ("oslo/site.toml", trialweave_site, ["enrol", "--site", "oslo"]),
        ("oslo/keys.json", trialweave_site, ["log", "--site", "oslo"]),
        ("oslo/ledger.sqlite", trialweave_site, ["log", "--site", "oslo"]),
        (
            "oslo/enrolment.json",
            trialweave,
            ["federation", "add", FEDERATION, "oslo/enrolment.json"],
        ),
        (f"{FEDERATION}/manifest.json", trialweave, ["federation", "renew", FEDERATION]),
        ("run/journal/journal.sqlite", trialweave, ["report", "run"]),
        ("run/results.json", trialweave, ["predict", "run", "profiles.csv"]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_later_format_is_refused_with_advice(sample, path, program, arguments):
    file = sample / path
    if file.suffix == ".sqlite":
        with closing(sqlite3.connect(file)) as database:
            database.execute("PRAGMA user_version = 99")
    elif file.suffix == ".toml":
        file.write_text(
            file.read_text("utf-8").replace("format = 1", "novelty = 1\nformat = 99"), "utf-8"
        )
    else:
        file.write_text(json.dumps({"novelty": 1} | json.loads(file.read_bytes()) | {"format": 99}))
    before, ran = file.read_bytes(), program(*arguments)
    assert (ran.status, file.name in ran.err, "Upgrade trialweave" in ran.err) == (2, True, True), (
        ran.err
    )
    assert file.read_bytes() == before
