"""Every request and signed answer of a run, stored before an analysis sees it.

Resuming, waiting for sites and rebuilding results with no site present are all a replay of this.
"""

import json
import math
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from trialweave_protocol.errors import InputError
from trialweave_protocol.keys import Manifest
from trialweave_protocol.messages import Call, Statement
from trialweave_protocol.permits import Contract
from trialweave_protocol.plan import Plan

FORMAT = 1
FOLDER = "journal"
_FILE = "journal.sqlite"
_SCHEMA = f"""
CREATE TABLE IF NOT EXISTS run (plan TEXT, contract TEXT, manifest TEXT);
CREATE TABLE IF NOT EXISTS requests (digest TEXT PRIMARY KEY, operation TEXT, request TEXT);
CREATE TABLE IF NOT EXISTS steps (analysis TEXT, step INTEGER, position INTEGER, site TEXT,
    label TEXT, digest TEXT, PRIMARY KEY (analysis, step, position));
CREATE TABLE IF NOT EXISTS answers (site TEXT, label TEXT, digest TEXT, statement TEXT,
    PRIMARY KEY (site, label, digest));
PRAGMA user_version = {FORMAT};
PRAGMA journal_mode = WAL;
"""


class Question(NamedTuple):
    site: str
    call: Call

    @property
    def key(self) -> tuple[str, str, str]:
        return self.site, self.call.label, self.call.fingerprint


class Journal:
    def __init__(self, database: sqlite3.Connection, folder: Path) -> None:
        self._database, self.folder = database, folder
        self._run = database.execute("SELECT plan, contract, manifest FROM run").fetchone()

    @property
    def started(self) -> bool:
        return self._run is not None

    def start(self, plan: Plan, manifest: Manifest) -> None:
        parts = plan.model_dump_json(exclude_none=True), plan.contract().to_bytes().decode()
        self._run = *parts, manifest.to_bytes().decode()
        with self._database:
            self._database.execute("INSERT INTO run VALUES (?, ?, ?)", self._run)

    def plan(self) -> Plan:
        return Plan.model_validate_json(self._run[0])

    def contract(self) -> Contract:
        return Contract.model_validate_json(self._run[1])

    def manifest(self) -> Manifest:
        return Manifest.model_validate_json(self._run[2])

    def settle(self, analysis: str, step: int, questions: Sequence[Question]) -> list[Question]:
        """The step's questions as they were first asked, since last digits differ by machine."""
        query = """SELECT site, label, operation, request FROM steps
            JOIN requests USING (digest) WHERE analysis = ? AND step = ? ORDER BY position"""
        stored = [
            Question(site, Call(label=label, operation=operation, request=request))
            for site, label, operation, request in self._database.execute(query, (analysis, step))
        ]
        if not stored:
            self._store_step(analysis, step, questions)
            return list(questions)
        if len(stored) != len(questions) or not all(map(_same_question, stored, questions)):
            raise InputError(
                f"{self.folder}: the analysis {analysis!r} now asks other questions than the "
                "journal holds. Use the version that wrote it, or a new output folder."
            )
        return stored

    def standings(self) -> list[Statement]:
        rows = self._database.execute("SELECT statement FROM answers WHERE digest = ''")
        return [Statement.model_validate_json(text) for (text,) in rows]

    def answer(self, question: Question) -> Statement | None:
        query = "SELECT statement FROM answers WHERE (site, label, digest) = (?, ?, ?)"
        row = self._database.execute(query, question.key).fetchone()
        return Statement.model_validate_json(row[0]) if row else None

    def store_answers(self, statements: Iterable[Statement]) -> None:
        rows = ((s.trial.site, s.trial.label, s.request, s.to_bytes().decode()) for s in statements)
        with self._database:
            self._database.executemany("INSERT OR IGNORE INTO answers VALUES (?, ?, ?, ?)", rows)

    def _store_step(self, analysis: str, step: int, questions: Sequence[Question]) -> None:
        requests = {(call.fingerprint, call.operation, call.request) for _, call in questions}
        steps = ((analysis, step, position, *each.key) for position, each in enumerate(questions))
        with self._database:
            self._database.executemany("INSERT OR IGNORE INTO requests VALUES (?, ?, ?)", requests)
            self._database.executemany("INSERT INTO steps VALUES (?, ?, ?, ?, ?, ?)", steps)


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
            version = database.execute("PRAGMA user_version").fetchone()[0]
            if version > FORMAT:
                raise InputError(f"{path} was written by a later version. Upgrade trialweave.")
            # An answer that a power cut loses here is asked for again, and comes from the ledger.
            database.execute("PRAGMA synchronous = NORMAL")
            if version < FORMAT:
                database.executescript(_SCHEMA)
            yield Journal(database, folder)
    except sqlite3.DatabaseError as error:
        raise InputError(
            f"{path} cannot be used ({error}). If the disk is full, make room and run again. "
            "Otherwise use a new output folder."
        ) from error


def _same_question(stored: Question, asked: Question) -> bool:
    def content(question: Question) -> list[Any]:
        site, call = question
        return [site, call.label, call.operation, json.loads(call.request)]

    return stored.key == asked.key or _close(content(stored), content(asked))


def _close(stored: Any, asked: Any) -> bool:
    if isinstance(stored, dict) and isinstance(asked, dict):
        return stored.keys() == asked.keys() and all(_close(stored[k], asked[k]) for k in stored)
    if isinstance(stored, list) and isinstance(asked, list):
        return len(stored) == len(asked) and all(map(_close, stored, asked))
    if isinstance(stored, float) and isinstance(asked, float):
        return math.isclose(stored, asked, rel_tol=1e-6, abs_tol=1e-9)
    return stored == asked
