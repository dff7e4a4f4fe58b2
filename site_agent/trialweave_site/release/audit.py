"""The audit log: a chain of keyed hashes, so that no entry can be changed or removed unseen."""

import hmac
import sqlite3
from collections.abc import Iterator
from datetime import UTC, datetime

from trialweave_protocol.errors import InputError
from trialweave_protocol.wire import Wire

SCHEMA = [
    "CREATE TABLE audit (position INTEGER PRIMARY KEY, entry TEXT NOT NULL, link TEXT NOT NULL)",
    "CREATE TABLE head (seal TEXT NOT NULL)",
]


class LedgerError(InputError):
    """The ledger is missing or damaged, so nothing may be sent."""


class Entry(Wire):
    time: datetime
    event: str
    contract: str = ""
    trial: str = ""
    operation: str = ""
    detail: str = ""
    analyst: str = ""  # whose query led to it
    records: tuple[str, ...] = ()  # fingerprints of the rows that the event added to the ledger


class AuditLog:
    def __init__(self, database: sqlite3.Connection, key: bytes) -> None:
        self._database = database
        self._key = key
        self._records: list[str] = []
        self.analyst = ""  # whose query is being answered

    def last_link(self) -> str:
        """With its position. It stands for the whole log up to there."""
        query = "SELECT position || ' ' || link FROM audit ORDER BY position DESC"
        return next((link for (link,) in self._database.execute(query)), "")

    def has_link(self, link: str) -> bool:
        query = "SELECT 1 FROM audit WHERE position = ? AND link = ?"
        return bool(self._database.execute(query, link.partition(" ")[::2]).fetchone())

    def vouch_for(self, record: str) -> None:
        """Have the next entry cover a row of the ledger."""
        self._records.append(record)

    def start(self) -> None:
        self._database.execute("INSERT INTO head VALUES (?)", (self._link("", "head"),))
        self.append("created")

    def append(self, event: str, **fields: str) -> None:
        last = self._database.execute("SELECT link FROM audit ORDER BY position DESC").fetchone()
        previous = last[0] if last else ""
        self._require_head(previous)
        records, self._records = tuple(self._records), []
        fields |= {"analyst": self.analyst}
        entry = (
            Entry(time=datetime.now(UTC), event=event, records=records, **fields)
            .to_bytes()
            .decode()
        )
        link = self._link(previous, entry)
        self._database.execute("INSERT INTO audit (entry, link) VALUES (?, ?)", (entry, link))
        self._database.execute("UPDATE head SET seal = ?", (self._link(link, "head"),))

    def verified_entries(self) -> Iterator[Entry]:
        previous = ""
        rows = self._database.execute("SELECT entry, link FROM audit ORDER BY position")
        for number, (entry, link) in enumerate(rows.fetchall(), start=1):
            if link != self._link(previous, entry):
                raise LedgerError(f"The audit log has been tampered with at entry {number}.")
            previous = link
            yield Entry.model_validate_json(entry)
        self._require_head(previous)

    def _require_head(self, last_link: str) -> None:
        seals = self._database.execute("SELECT seal FROM head").fetchall()
        if seals != [(self._link(last_link, "head"),)]:
            raise LedgerError("The audit log has been tampered with: its last entries are gone.")

    def _link(self, previous: str, text: str) -> str:
        return hmac.new(self._key, f"{previous}\n{text}".encode(), "sha256").hexdigest()
