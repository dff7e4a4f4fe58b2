"""One SQLite file that remembers every approval, row set and answer, beside the audit log."""

import hashlib
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

import numpy as np

from trialweave_protocol.errors import Code, Refusal
from trialweave_protocol.messages import Statement
from trialweave_protocol.permits import Contract, PolicyName
from trialweave_protocol.variables import Rows
from trialweave_protocol.wire import Flags, Wire
from trialweave_site.release import audit
from trialweave_site.release.audit import AuditLog, Entry, LedgerError
from trialweave_site.release.row_sets import EarlierRows, Hashes

FORMAT = 1
_PATIENCE = 600  # seconds; a steward's command waits for an answer that is being computed
_DURABLE = "PRAGMA synchronous = FULL"
_QUICK = "PRAGMA synchronous = OFF; PRAGMA journal_mode = TRUNCATE"  # survives a killed process
# Rows are only ever added, and of two with the same key the later holds.
_TABLES = {
    "contracts": "contract TEXT, text TEXT",
    "approvals": "contract TEXT, approval TEXT",
    "row_sets": "contract TEXT, trial TEXT, digest TEXT, rows TEXT, people BLOB, hashes BLOB",
    "answers": "contract TEXT, trial TEXT, request TEXT, operation TEXT, rows TEXT, state TEXT, "
    "statement TEXT",
    "routes": "trial TEXT, statistic TEXT, route TEXT",
    "anchors": "contract TEXT, trial TEXT",
}
_SCHEMA = [
    *audit.SCHEMA,
    *(f"CREATE TABLE {table} ({columns})" for table, columns in _TABLES.items()),
    "CREATE INDEX answers_by_request ON answers (contract, trial, request)",
    "CREATE TABLE envelopes (fingerprint TEXT PRIMARY KEY)",
    f"PRAGMA user_version = {FORMAT}",
]

State = Literal["released", "held", "declined"]


class Approval(Wire):
    contract: str  # its digest
    title: str
    approver: str
    expires: datetime
    data_hash: str
    policy: PolicyName
    reserved: int  # answers per trial
    revoked: bool = False

    @property
    def current(self) -> bool:
        return not self.revoked and datetime.now(UTC) < self.expires


class Book:
    """The ledger inside one transaction."""

    def __init__(self, database: sqlite3.Connection, key: bytes) -> None:
        self._execute = database.execute
        self.audit = AuditLog(database, key)

    def approvals(self) -> dict[str, Approval]:
        rows = self._execute("SELECT contract, approval FROM approvals ORDER BY rowid")
        return {contract: Approval.model_validate_json(text) for contract, text in rows}

    def store_approval(self, approval: Approval, event: str, detail: str) -> None:
        self._add("approvals", approval.contract, approval.to_bytes().decode())
        self.audit.append(event, contract=approval.contract, detail=detail)

    def contract(self, digest: str) -> Contract:
        (text,) = self._execute(
            "SELECT text FROM contracts WHERE contract = ?", (digest,)
        ).fetchone()
        return Contract.model_validate_json(text)

    def store_contract(self, digest: str, contract: Contract) -> None:
        self._add("contracts", digest, contract.to_bytes().decode())

    def store_row_set(
        self, contract: str, trial: str, rows: Rows, people: Flags, hashes: Hashes
    ) -> None:
        blobs = np.packbits(people).tobytes(), hashes.astype("<u8").tobytes()
        self._add("row_sets", contract, trial, rows.digest(), rows.to_bytes().decode(), *blobs)

    def row_sets(self, contract: str, trial: str, people: int) -> dict[str, Flags]:
        query = "SELECT digest, people FROM row_sets WHERE contract = ? AND trial = ?"
        return {
            digest: np.unpackbits(np.frombuffer(bits, dtype=np.uint8), count=people).astype(bool)
            for digest, bits in self._execute(query, (contract, trial))
        }

    def earlier_rows(self) -> list[EarlierRows]:
        query = """SELECT DISTINCT trial, rows, hashes, anchors.contract IS NOT NULL
            FROM row_sets LEFT JOIN anchors USING (contract, trial) WHERE length(hashes)"""
        return [
            EarlierRows(
                trial, Rows.model_validate_json(rows), np.frombuffer(hashes, "<u8"), anchored
            )
            for trial, rows, hashes, anchored in self._execute(query)
        ]

    def shares_site(self, contract: str) -> bool:
        """Whether an anchor must reckon with other plans. One that has given a share of all its
        people keeps to them, and it is the later plans that set people aside."""
        anchored = self._execute("SELECT 1 FROM anchors WHERE contract = ?", (contract,))
        others = self._execute("SELECT 1 FROM approvals WHERE contract != ?", (contract,))
        return anchored.fetchone() is None and others.fetchone() is not None

    def note_anchor(self, contract: str, trial: str) -> None:
        """Remember that a trial anchored a sum with nobody held back."""
        self._add("anchors", contract, trial)

    def note_envelope(self, envelope: str) -> None:
        if not self._execute("INSERT OR IGNORE INTO envelopes VALUES (?)", (envelope,)).rowcount:
            raise Refusal(Code.REPLAYED)

    def route(self, trial: str, statistic: str) -> str | None:
        query = "SELECT route FROM routes WHERE trial = ? AND statistic = ?"
        return next((route for (route,) in self._execute(query, (trial, statistic))), None)

    def store_route(self, trial: str, statistic: str, route: str) -> None:
        if self.route(trial, statistic) is None:
            self._add("routes", trial, statistic, route)

    def calls_made(self, contract: str, trial: str, operation: str, rows: str) -> int:
        query = """SELECT count(DISTINCT request) FROM answers
            WHERE (contract, trial, operation, rows) = (?, ?, ?, ?)"""
        return self._execute(query, (contract, trial, operation, rows)).fetchone()[0]

    def budget_taken(self) -> int:
        """Current approvals hold all that they reserved; others only what they spent."""
        query = """SELECT contract, max(calls) FROM (
            SELECT contract, count(DISTINCT request) AS calls
            FROM answers WHERE request != '' GROUP BY contract, trial) GROUP BY contract"""
        spent = dict(self._execute(query).fetchall())
        return sum(
            approval.reserved if approval.current else spent.get(contract, 0)
            for contract, approval in self.approvals().items()
        )

    def stored(self, contract: str, trial: str, request: str) -> tuple[Statement, State] | None:
        query = """SELECT statement, state FROM answers
            WHERE (contract, trial, request) = (?, ?, ?) ORDER BY rowid DESC"""
        row = self._execute(query, (contract, trial, request)).fetchone()
        return (Statement.model_validate_json(row[0]), row[1]) if row else None

    def held(self) -> list[Statement]:
        query = """SELECT statement, max(rowid) FROM answers GROUP BY contract, trial, request
            HAVING state = 'held' ORDER BY 2"""
        return [Statement.model_validate_json(text) for text, _ in self._execute(query)]

    def store(self, statement: Statement, state: State, detail: str = "") -> None:
        key = statement.contract, statement.trial.label, statement.request
        text = statement.to_bytes().decode()
        self._add("answers", *key, statement.operation, statement.rows, state, text)
        refused = statement.refusal and state == "released"
        self.log("refused" if refused else state, statement, detail)

    def log(self, event: str, statement: Statement, detail: str = "") -> None:
        self.audit.append(
            event,
            contract=statement.contract,
            trial=statement.trial.label,
            operation=statement.operation,
            detail=detail,
        )

    def verify(self) -> list[Entry]:
        """The audit log, once its chain holds and it accounts for every row of the ledger."""
        entries = list(self.audit.verified_entries())
        present = {
            _fingerprint(table, *row)
            for table in _TABLES
            for row in self._execute(f"SELECT rowid, * FROM {table}")
        }
        if present != {record for entry in entries for record in entry.records}:
            raise LedgerError("The ledger has been tampered with: it and the audit log disagree.")
        return entries

    def _add(self, table: str, *values: str | bytes) -> None:
        marks = ", ".join("?" * len(values))
        row = self._execute(f"INSERT INTO {table} VALUES ({marks})", values).lastrowid
        self.audit.vouch_for(_fingerprint(table, row, *values))


def _fingerprint(*values: object) -> str:
    digest = hashlib.sha256()
    for value in values:
        content = value if isinstance(value, bytes) else str(value).encode()
        digest.update(len(content).to_bytes(8))
        digest.update(content)
    return digest.hexdigest()


@dataclass(frozen=True)
class Ledger:
    path: Path
    key: bytes
    durable: bool = True  # a simulation's ledger need not survive a power cut

    def create(self) -> None:
        self.path.touch(mode=0o600, exist_ok=False)
        with self._open() as database:
            for statement in _SCHEMA:
                database.execute(statement)
            AuditLog(database, self.key).start()

    @contextmanager
    def transaction(self) -> Iterator[Book]:
        """Everything done inside is on disk when the block ends, or none of it is."""
        with self._open() as database:
            version = database.execute("PRAGMA user_version").fetchone()[0]
            if version != FORMAT:
                raise LedgerError(
                    f"{self.path} has format {version}, and this version reads format {FORMAT}. "
                    "Upgrade trialweave, or restore the ledger from a backup."
                )
            yield Book(database, self.key)

    @contextmanager
    def _open(self) -> Iterator[sqlite3.Connection]:
        # Opened afresh and never created, so that a ledger that has gone stops the site at once.
        address = f"{self.path.resolve().as_uri()}?mode=rw"
        try:
            connection = sqlite3.connect(address, timeout=_PATIENCE, isolation_level=None, uri=True)
            with closing(connection) as database:
                database.executescript(_DURABLE if self.durable else _QUICK)
                database.execute("BEGIN IMMEDIATE")
                yield database
                database.execute("COMMIT")
        except sqlite3.Error as error:
            raise LedgerError(
                f"The ledger {self.path} cannot be used ({error}), so nothing is sent. "
                "Free some disk space, or restore it from a backup."
            ) from error
