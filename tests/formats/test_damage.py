"""Whatever befalls a file or a message, it is used or refused with advice, never a traceback."""

import json
import sqlite3
from contextlib import closing, suppress
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from commandline import trialweave, trialweave_site
from consortium import Consortium
from formats.damage import altered, corrupted, damaged_json, damaged_toml, fuzzing
from formats.sample import FEDERATION
from simulated import plan, trials
from trialweave import InputError, Waiting, run
from trialweave.deployment.folder import read_coordinator
from trialweave.exchange.in_process import InProcessExchange
from trialweave.exchange.mailbox import Mailbox
from trialweave.rounds.courier import Courier
from trialweave.rounds.journal import open_journal
from trialweave.rounds.runner import Runner
from trialweave_protocol import record
from trialweave_protocol.charter import Letter
from trialweave_protocol.envelopes import read, seal, unseal
from trialweave_protocol.errors import Code
from trialweave_protocol.messages import Query
from trialweave_protocol.operations.regress import Regress
from trialweave_site.release.ledger import LedgerTransaction
from trialweave_tables.keyfiles import read_keys
from trialweave_tables.stored import read_stored

MANIFEST = f"{FEDERATION}/manifest.json"


def is_used_or_refused(ran):
    return ran.status == 0 or (ran.status == 2 and ran.err.startswith("Error: "))


def queries_to_oslo():
    charter, _ = read_coordinator(Path(FEDERATION))
    return {
        path: unseal(
            Query,
            read_stored(Letter, path, "a request").envelope,
            charter.members.coordinator,
            read_keys(Path("oslo")),
        )
        for path in sorted(Path("letters").glob("*.request"), key=lambda path: path.stat().st_size)
    }


# None of these commands opens a connection, so a damaged address is never contacted.
@pytest.mark.parametrize(
    ("pattern", "program", "arguments"),
    [
        ("plan.toml", trialweave, ["check", "plan.toml"]),
        ("oslo/site.toml", trialweave_site, ["check", "plan.toml", "--site", "oslo"]),
        ("oslo/keys.json", trialweave_site, ["enrol", "--site", "oslo"]),
        ("late/enrolment.json", trialweave, ["federation", "add", FEDERATION, None, "--replace"]),
        (MANIFEST, trialweave, ["federation", "renew", FEDERATION]),
        (MANIFEST, trialweave, ["federation", "remove", FEDERATION, "york"]),
        ("letters/*.request", trialweave_site, ["answer", None, "--site", "oslo", "--yes"]),
        (
            "run/results.json",
            trialweave,
            ["predict", "run", "profiles.csv", "--analysis", "hierarchical"],
        ),
    ],
    ids=["plan", "settings", "keys", "enrolment", "link", "manifest", "request", "results"],
)
def test_a_damaged_file(sample, pattern, program, arguments):
    path = min(Path().glob(pattern), key=lambda path: path.stat().st_size)
    damaged = damaged_toml if path.suffix == ".toml" else damaged_json

    @fuzzing
    @given(damaged(path.read_bytes()))
    def check(content):
        path.write_bytes(content)
        ran = program(*(word or path for word in arguments))
        assert is_used_or_refused(ran), ran.err

    check()


def test_a_damaged_reply_is_the_true_one_or_is_still_awaited(sample):
    charter, keys = read_coordinator(sample / FEDERATION)
    # A first query is sealed with the manifest, which its file's name does not rest on.
    request, query = next(each for each in queries_to_oslo().items() if each[1].calls)
    path, mailbox = request.with_suffix(".reply"), Mailbox(request.parent, keys, charter.members, 0)
    content = path.read_bytes()
    [true] = mailbox.deliver({"oslo": query})

    @fuzzing
    @given(damaged_json(content))
    def check(content):
        path.write_bytes(content)
        replies = list(mailbox.deliver({"oslo": query}))
        assert replies == [true] or (not replies and path.name in mailbox.why_silent("oslo"))

    check()


def test_a_gate_replies_to_any_envelope_and_any_signed_request(tmp_path, monkeypatch):
    sites, queries = Consortium(tmp_path, trials([60, 60])), []
    sites.approve(plan(a={"method": "two-stage", "moderators": "age"}, b={"method": "cate"}))
    keys, site = sites.keys, sites.manifest.sites["s00"]

    def noting(envelope):
        queries.append(unseal(Query, envelope, keys.public, sites.sites["s00"].keys))
        return sites.gates["s00"].handle(envelope)

    exchange = InProcessExchange({"s00": noting, "s01": sites.gates["s01"].handle})
    with open_journal(tmp_path / "out", create=True) as journal:
        journal.start(sites.plan, sites.manifest)
        Runner(journal, Courier(exchange, keys, sites.manifest)).run()
    # The run has spent its calls, which would stop every request before its operation.
    monkeypatch.setattr(LedgerTransaction, "asked", lambda *_: None)
    monkeypatch.setattr(LedgerTransaction, "share_taken", lambda *_: 0)

    @fuzzing
    @given(st.data())
    def check(data):
        query = queries[data.draw(st.integers(1, len(queries) - 1))]
        envelope = seal(query, keys, site)
        if (damaged := data.draw(corrupted(envelope))) != envelope:
            assert sites.post("s00", damaged).refusal == Code.BAD_MESSAGE
        call = query.calls[data.draw(st.integers(0, len(query.calls) - 1))]
        text = data.draw(damaged_json(call.request.encode())).decode(errors="replace")
        altered_query = query.model_copy(
            update={"calls": (call.model_copy(update={"request": text}),)}
        )
        [statement] = sites.post("s00", seal(altered_query, keys, site)).statements
        assert bool(statement.refusal) != bool(statement.answer)

    check()


def test_a_faulty_answer_costs_only_the_analysis_that_asked(monkeypatch):
    analyses = plan(
        asks={"method": "two-stage", "moderators": ["age", "sex"]},
        other={"method": "one-stage", "effects": "common"},
    )
    sites = trials([80, 90])

    @fuzzing
    @given(st.data())
    def check(data):
        faults = [data]

        def faulty(kind, text):
            if kind is Regress.answer and faults:
                text = json.dumps(faults.pop().draw(altered(json.loads(text))))
            return read(kind, text)

        monkeypatch.setattr(record, "read_repeated", faulty)
        assert "other" in run(analyses, local=sites).succeeded
        assert not faults

    check()


@pytest.mark.usefixtures("no_report")
def test_a_damaged_journal_gives_the_true_estimates_or_none(tmp_path):
    analyses = plan(a={"method": "two-stage", "moderators": "age"})
    true = run(analyses, local=trials([80, 90, 100]), out=tmp_path).estimates()
    path = tmp_path / "journal" / "journal.sqlite"
    content = path.read_bytes()
    cells = [("run", "plan"), ("run", "contract"), ("run", "manifest")]
    cells += [("requests", "request"), ("answers", "statement"), ("records", "record")]

    @fuzzing
    @given(st.data())
    def check(data):
        if data.draw(st.booleans()):
            path.write_bytes(data.draw(corrupted(content)))
        else:
            path.write_bytes(content)
            table, column = data.draw(st.sampled_from(cells))
            with closing(sqlite3.connect(path)) as database, database:
                rows = database.execute(f"SELECT rowid, {column} FROM {table}").fetchall()
                row, old = rows[data.draw(st.integers(0, len(rows) - 1))]
                new = data.draw(
                    corrupted(old) if table == "records" else damaged_json(old.encode())
                )
                database.execute(f"UPDATE {table} SET {column} = ? WHERE rowid = ?", (new, row))
        with suppress(InputError, Waiting), open_journal(tmp_path) as journal:
            if journal.started:
                results = Runner(journal).run()
                assert results.estimates().equals(true)
                assert results.summary()

    check()


def test_a_journal_whose_schema_is_no_longer_text(sample):
    path = sample / "run" / "journal" / "journal.sqlite"
    path.write_bytes(path.read_bytes().replace(b"CREATE TABLE run", b"CREATE \x88ABLE run"))
    assert "cannot be used" in trialweave("report", "run").err
