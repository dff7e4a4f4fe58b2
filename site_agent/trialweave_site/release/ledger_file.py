"""The ledger on disk: opening it, keeping a transaction whole, and noticing an old copy."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePath

from trialweave_site.release import audit
from trialweave_site.release.audit import AuditLog, LedgerError
from trialweave_site.release.ledger import FORMAT, SCHEMA, LedgerTransaction
from trialweave_tables.stored import create_private, write_whole

_PATIENCE = 600  # seconds; a steward's command waits for an answer that is being computed
_DURABLE = "PRAGMA synchronous = EXTRA"  # FULL does not sync the removal of the rollback journal
_QUICK = "PRAGMA synchronous = OFF; PRAGMA journal_mode = TRUNCATE"  # survives a killed process


@dataclass(frozen=True)
class Ledger:
    path: Path
    key: bytes
    durable: bool = True  # a simulation's ledger need not survive a power cut
    tallied: bool = True

    def create(self) -> None:
        create_private(self.path)
        with self._open() as database:
            for statement in [*audit.SCHEMA, *SCHEMA]:
                database.execute(statement)
            AuditLog(database, self.key).start()
        self.tally_file.unlink(missing_ok=True)

    @contextmanager
    def transaction(self) -> Iterator[LedgerTransaction]:
        """Everything done inside is on disk when the block ends, or none of it is."""
        with self._open() as database:
            version = database.execute("PRAGMA user_version").fetchone()[0]
            if version == 1:
                for statement in SCHEMA:
                    database.execute(statement)
            elif version != FORMAT:
                raise LedgerError(
                    f"{self.path} has format {version}, and this version reads format {FORMAT}. "
                    "Upgrade trialweave, or restore the ledger from a backup."
                )
            transaction, tally = (
                LedgerTransaction(database, self.key),
                self.tally if self.tallied else "",
            )
            if tally and not transaction.audit.has_link(tally):
                raise LedgerError(
                    f"{self.path} has lost its last entries: it is an old copy, or was tampered "
                    "with. Nothing is sent. Run: trialweave-site restore"
                )
            yield transaction
            grown = transaction.audit.last_link() != tally
        if grown and self.tallied:
            # After the commit, so that it is never ahead, and before anything is sent.
            with self._open() as database:
                write_whole(self.tally_file, AuditLog(database, self.key).last_link().encode())

    @property
    def tally_file(self) -> Path:
        return self.path.with_suffix(".tally")

    @property
    def tally(self) -> str:
        """Where the audit log ended, kept apart so that an old copy of the ledger shows."""
        try:
            return self.tally_file.read_text(encoding="ascii", errors="replace").strip()
        except FileNotFoundError:
            return ""

    def snapshot(self) -> bytes:
        """The whole file, between two transactions."""
        with self._open() as database:
            return database.serialize()

    @contextmanager
    def _open(self) -> Iterator[sqlite3.Connection]:
        # Opened afresh and never created, so that a ledger that has gone stops the site at once.
        address = f"{sqlite_uri(self.path.resolve())}?mode=rw"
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
                "Free some disk space or, if it is lost or damaged, run: trialweave-site restore"
            ) from error


def sqlite_uri(path: PurePath) -> str:
    """SQLite refuses a host's name, so a network folder's must be part of the path."""
    uri = path.as_uri()
    return uri if uri.startswith("file:///") else uri.replace("file://", "file:////", 1)
