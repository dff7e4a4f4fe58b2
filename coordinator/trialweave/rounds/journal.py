"""Every request and signed answer of a run, stored before an analysis sees it.

Resuming, waiting for sites and rebuilding results with no site present are all a replay of this.
Each finished analysis' result is kept too, for later versions that would ask other questions.
"""

import json
import sqlite3
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from trialweave_protocol.envelopes import Message
from trialweave_protocol.errors import InputError, Refusal, later_version
from trialweave_protocol.keys import Manifest
from trialweave_protocol.messages import Call, Statement
from trialweave_protocol.permits import Contract
from trialweave_protocol.plan import Plan
from trialweave_protocol.wire import Wire, close

FORMAT = 2
FOLDER = "journal"
_FILE = "journal.sqlite"
_SCHEMA = f"""
CREATE TABLE IF NOT EXISTS run (plan TEXT, contract TEXT, manifest TEXT, simulated INTEGER);
CREATE TABLE IF NOT EXISTS requests (digest TEXT PRIMARY KEY, operation TEXT, request TEXT);
CREATE TABLE IF NOT EXISTS steps (analysis TEXT, step INTEGER, position INTEGER, site TEXT,
    label TEXT, digest TEXT, part TEXT, turn INTEGER, PRIMARY KEY (analysis, part, turn, position));
CREATE TABLE IF NOT EXISTS answers (site TEXT, label TEXT, digest TEXT, statement TEXT,
    PRIMARY KEY (site, label, digest));
CREATE TABLE IF NOT EXISTS records (analysis TEXT PRIMARY KEY, failed INTEGER, record BLOB);
CREATE TABLE IF NOT EXISTS waits (site TEXT PRIMARY KEY, reason TEXT);
PRAGMA user_version = {FORMAT};
PRAGMA journal_mode = WAL;
"""


class Turn(NamedTuple):
    analysis: str
    part: str  # the analysis itself, or its checks
    number: int


class Question(NamedTuple):
    site: str
    call: Call

    @property
    def key(self) -> tuple[str, str, str]:
        return self.site, self.call.label, self.call.fingerprint


class Record(Wire):
    """How an analysis ended."""

    version: str  # of trialweave
    result: dict[str, Any]  # as in results.json
    checks: dict[str, Any] | None = None  # likewise; none if it ended before it asked anything

    @property
    def failed(self) -> bool:
        return self.result.get("status") == "failed"


class Journal:
    def __init__(self, database: sqlite3.Connection, folder: Path) -> None:
        self._database, self.folder = database, folder
        self._run = database.execute("SELECT plan, contract, manifest FROM run").fetchone()
        self._verified: set[str] = set()  # signatures

    @property
    def started(self) -> bool:
        return self._run is not None

    @property
    def simulated(self) -> bool:
        if not self.resumable:
            return (self.folder / "simulation").is_dir()
        return bool(self._database.execute("SELECT simulated FROM run").fetchone()[0])

    @property
    def resumable(self) -> bool:
        """A run of format 1 can be read, but no site answers its questions any longer."""
        return self._database.execute("PRAGMA user_version").fetchone()[0] == FORMAT

    @property
    def rounds(self) -> int:
        """The exchanges after approval's."""
        return self._database.execute("SELECT max(step) FROM steps").fetchone()[0] or 0

    def start(self, plan: Plan, manifest: Manifest, simulated: bool = False) -> None:
        parts = plan.model_dump_json(exclude_none=True), plan.contract().to_bytes().decode()
        self._run = *parts, manifest.to_bytes().decode()
        with self._database:
            self._database.execute("INSERT INTO run VALUES (?, ?, ?, ?)", (*self._run, simulated))

    def plan(self) -> Plan:
        return _parsed(Plan, self._run[0])

    def contract(self) -> Contract:
        return _parsed(Contract, self._run[1])

    def manifest(self) -> Manifest:
        return self._manifest

    @cached_property
    def _manifest(self) -> Manifest:
        return _parsed(Manifest, self._run[2])

    def settle(self, turn: Turn, step: int, questions: Sequence[Question]) -> list[Question]:
        """The turn's questions as they were first asked, since last digits differ by machine."""
        query = """SELECT site, label, digest FROM steps
            WHERE (analysis, part, turn) = (?, ?, ?) ORDER BY position"""
        keys, analysis = self._database.execute(query, turn).fetchall(), turn.analysis
        ended = self._database.execute("SELECT 1 FROM records WHERE analysis = ?", (analysis,))
        if not keys and not ended.fetchone():
            self._store_step(turn, step, questions)
            return list(questions)
        with _reading():
            stored = list(map(self._as_first_asked, keys, questions))
            same = len(keys) == len(questions) and all(map(_same_question, stored, questions))
        if not same:
            raise InputError(
                f"{self.folder}: the analysis {analysis!r} now asks other questions than the "
                "journal holds. Use the version that wrote it, or a new output folder."
            )
        return stored

    def _as_first_asked(self, key: tuple[str, str, str], asked: Question) -> Question:
        if key == asked.key:
            return asked
        (site, label, digest), query = (
            key,
            "SELECT operation, request FROM requests WHERE digest = ?",
        )
        operation, request = self._database.execute(query, (digest,)).fetchone()
        first = {"label": label, "operation": operation, "request": request}
        return Question(site, asked.call.model_copy(update=first))

    def standings(self) -> list[Statement]:
        rows = self._database.execute("SELECT statement FROM answers WHERE digest = ''")
        return [self._statement(text) for (text,) in rows]

    def lacks(self, question: Question) -> bool:
        query = "SELECT 1 FROM answers WHERE (site, label, digest) = (?, ?, ?)"
        return self._database.execute(query, question.key).fetchone() is None

    def answer(self, question: Question) -> Statement | None:
        query = "SELECT statement FROM answers WHERE (site, label, digest) = (?, ?, ?)"
        row = self._database.execute(query, question.key).fetchone()
        return self._statement(row[0]) if row else None

    def answered(self) -> Iterator[tuple[str, Statement]]:
        """Each statement after the standings, with each analysis that asked for it."""
        # The texts are read one at a time, since they can be hundreds of megabytes to sort.
        query = """SELECT ifnull(analysis, ''), answers.rowid
            FROM answers LEFT JOIN steps USING (site, label, digest)
            WHERE digest != '' ORDER BY step, analysis, position, site, label, digest"""
        for name, row in self._database.execute(query).fetchall():
            found = self._database.execute("SELECT statement FROM answers WHERE rowid = ?", (row,))
            yield name, self._statement(found.fetchone()[0])

    def store_answers(self, statements: Sequence[Statement]) -> None:
        """The courier has verified them."""
        self._verified.update(each.signature for each in statements)
        rows = ((s.trial.site, s.trial.label, s.request, s.to_bytes().decode()) for s in statements)
        with self._database:
            self._database.executemany("INSERT OR IGNORE INTO answers VALUES (?, ?, ?, ?)", rows)

    def records(self) -> dict[str, Record]:
        rows = self._database.execute("SELECT analysis, record FROM records")
        with _reading():
            return {name: _parsed(Record, zlib.decompress(packed)) for name, packed in rows}

    def store_record(self, analysis: str, record: Record) -> None:
        """Only the record of a failure is ever replaced."""
        # Unlike an answer it bears no signature, so zlib's checksum is what shows damage.
        row = analysis, record.failed, zlib.compress(record.to_bytes(), level=1)
        with self._database:
            self._database.execute("DELETE FROM records WHERE analysis = ? AND failed", (analysis,))
            self._database.execute("INSERT OR IGNORE INTO records VALUES (?, ?, ?)", row)

    def store_waits(self, reasons: Mapping[str, str]) -> None:
        with self._database:
            self._database.executemany("REPLACE INTO waits VALUES (?, ?)", reasons.items())

    def why_silent(self, site: str) -> str | None:
        """As of the last time that the run waited for it."""
        rows = self._database.execute("SELECT reason FROM waits WHERE site = ?", (site,))
        return next((reason for (reason,) in rows), None)

    def _statement(self, text: str) -> Statement:
        """A changed digit would still parse, and quietly change the results."""
        statement = _parsed(Statement, text)
        if statement.signature not in self._verified:
            with _reading():
                statement.verify(self._manifest)
            self._verified.add(statement.signature)
        return statement

    def _store_step(self, turn: Turn, step: int, questions: Sequence[Question]) -> None:
        requests = {(call.fingerprint, call.operation, call.request) for _, call in questions}
        steps = (
            (turn.analysis, step, at, *each.key, *turn[1:]) for at, each in enumerate(questions)
        )
        with self._database:
            self._database.executemany("INSERT OR IGNORE INTO requests VALUES (?, ?, ?)", requests)
            self._database.executemany("INSERT INTO steps VALUES (?, ?, ?, ?, ?, ?, ?, ?)", steps)


@contextmanager
def open_journal(out: Path, *, create: bool = False) -> Iterator[Journal]:
    folder = out / FOLDER
    path = folder / _FILE
    if create:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    elif not path.is_file():
        raise InputError(f"{out} has no journal. Give the folder that `trialweave run` wrote.")
    try:
        with closing(sqlite3.connect(path)) as database:
            with _reading():
                _prepare(database, path)
            yield Journal(database, folder)
    except sqlite3.DatabaseError as error:
        raise InputError(
            f"{path} cannot be used ({error}). If the disk is full, make room and run again. "
            "Otherwise use a new output folder."
        ) from error


@contextmanager
def _reading() -> Iterator[None]:
    """SQLite notices damage to its own structure, but not to the text in a row."""
    try:
        yield
    except (ValueError, TypeError, RecursionError, Refusal, zlib.error):
        raise sqlite3.DatabaseError("it is damaged") from None


def _parsed(kind: type[Message], text: str | bytes) -> Message:
    with _reading():
        return kind.model_validate_json(text)


def _prepare(database: sqlite3.Connection, path: Path) -> None:
    version = database.execute("PRAGMA user_version").fetchone()[0]
    if version > FORMAT:
        raise later_version(path)
    # An answer that a power cut loses here is asked for again, and comes from the ledger.
    database.execute("PRAGMA synchronous = NORMAL")
    if version == 0:
        database.executescript(_SCHEMA)


def _same_question(stored: Question, asked: Question) -> bool:
    def content(question: Question) -> list[Any]:
        site, call = question
        return [site, call.label, call.operation, json.loads(call.request)]

    return stored.key == asked.key or close(content(stored), content(asked))
