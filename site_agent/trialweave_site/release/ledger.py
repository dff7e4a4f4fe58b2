"""What the ledger remembers, beside the audit log: every approval, answer and charge."""

import hashlib
import math
import sqlite3
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from datetime import UTC, datetime
from typing import Any, Literal, NamedTuple

import numpy as np

from trialweave_protocol.cohorts import CohortDefinition
from trialweave_protocol.errors import Code, Refusal
from trialweave_protocol.messages import Statement
from trialweave_protocol.permits import Contract
from trialweave_protocol.policies import PolicyName
from trialweave_protocol.wire import Wire
from trialweave_site.release.audit import AuditLog, Entry, LedgerError
from trialweave_site.release.lots import Hashes

FORMAT = 2
# Rows are only ever added, and of two with the same key the later holds.
_TABLES = {
    "contracts": "contract TEXT, text TEXT",
    "approvals": "contract TEXT, approval TEXT",
    "statements": "contract TEXT, data TEXT, trial TEXT, request TEXT, state TEXT, statement TEXT",
    "calls": "contract TEXT, analysis TEXT, trial TEXT, permit TEXT, step INTEGER, epoch TEXT, "
    "request TEXT, approval TEXT",
    "charges": "contract TEXT, analysis TEXT, trial TEXT, epoch TEXT, draw TEXT, share REAL, "
    "mu_squared REAL",
    "cohorts": "contract TEXT, trial TEXT, rows TEXT, hashes BLOB",
    "disclosures": "contract TEXT, trial TEXT, outcome TEXT, asked TEXT, figures REAL",
    "carried": "answers INTEGER",
}
_CARRIED = "a lost ledger"  # in place of a plan, for what it may have recorded
_INDEXES = [
    "CREATE INDEX statements_by_request ON statements (request, trial)",
    "CREATE INDEX calls_by_analysis ON calls (contract, analysis)",
]
# Of format 1. The audit log vouches for their rows, so they are kept, but none is ever sent.
_RETIRED = "row_sets", "answers", "routes", "anchors"
SCHEMA = [
    *(f"CREATE TABLE IF NOT EXISTS {table} ({columns})" for table, columns in _TABLES.items()),
    *_INDEXES,
    "CREATE TABLE IF NOT EXISTS envelopes (fingerprint TEXT PRIMARY KEY)",
    f"PRAGMA user_version = {FORMAT}",
]

State = Literal["released", "held", "declined"]
Stored = tuple[Statement, State]


class Grant(Wire):
    """A steward's approval of one analysis, which later plans with that analysis can rest on."""

    data: str
    account: str  # the plan that reserved its budget, and to which its answers are charged
    given: str  # the plan that the steward approved
    expires: datetime


class Approval(Wire):
    contract: str  # its digest
    title: str
    approver: str
    expires: datetime
    data_hash: str
    policy: PolicyName
    reserved: int  # answers per trial
    revoked: bool = False
    # Reserved for steered answers. An approval of format 1 has none, and has lapsed.
    mu_squared: float | None = None
    grants: dict[str, Grant] = {}  # by the analysis's terms

    @property
    def current(self) -> bool:
        return not self.revoked and self.mu_squared is not None and datetime.now(UTC) < self.expires


class Turn(NamedTuple):
    """One of the calls that a permit allows. It is answered for one request only."""

    contract: str  # the grant's account
    analysis: str  # its terms
    trial: str
    permit: str
    step: int
    epoch: str


class Charge(NamedTuple):
    contract: str
    analysis: str
    trial: str
    epoch: str
    draw: str  # names the noise, so that a repeat of it is free
    share: float  # of the analysis's allowance
    mu_squared: float


class Disclosure(NamedTuple):
    contract: str
    trial: str
    outcome: str
    asked: str  # the request and the data
    figures_per_person: float


class ApprovedCohort(NamedTuple):
    contract: str
    trial: str
    rows: CohortDefinition
    hashes: Hashes  # keyed, of each person's values


class LedgerTransaction:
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

    def proposals(self) -> dict[str, Contract]:
        """Plans that came from the coordinator, and on which the steward has not decided."""
        query = """SELECT contract, text FROM contracts
            WHERE contract NOT IN (SELECT contract FROM approvals) ORDER BY rowid"""
        return {digest: Contract.model_validate_json(text) for digest, text in self._execute(query)}

    def knows(self, digest: str) -> bool:
        return bool(
            self._execute("SELECT 1 FROM contracts WHERE contract = ?", (digest,)).fetchone()
        )

    def store_cohort(self, cohort: ApprovedCohort) -> None:
        contract, trial, rows, hashes = cohort
        self._add(
            "cohorts", contract, trial, rows.to_bytes().decode(), hashes.astype("<u8").tobytes()
        )

    def cohorts(self) -> list[ApprovedCohort]:
        return [
            ApprovedCohort(
                contract, trial, CohortDefinition.model_validate_json(rows), np.frombuffer(b, "<u8")
            )
            for contract, trial, rows, b in self._of_plans_that_count("cohorts")
        ]

    def store_disclosure(self, disclosure: Disclosure) -> None:
        self._add("disclosures", *disclosure)

    def disclosures(self, also: Collection[str] = ()) -> list[Disclosure]:
        """`also` are plans to count even if nothing is known to have been asked of them."""
        return [Disclosure(*row) for row in self._of_plans_that_count("disclosures", also)]

    def _of_plans_that_count(self, table: str, also: Collection[str] = ()) -> list[tuple[Any, ...]]:
        """A plan that ended before anything was asked of it has disclosed nothing."""
        asked = {contract for (contract,) in self._execute("SELECT DISTINCT contract FROM calls")}
        counted = asked | {contract for contract, each in self.approvals().items() if each.current}
        rows = self._execute(f"SELECT DISTINCT * FROM {table}")
        return [row for row in rows if row[0] in counted or row[0] in (_CARRIED, *also)]

    def carry_over(
        self, answers: int, mu_squared: Mapping[str, float], disclosures: list[Disclosure]
    ) -> None:
        """Count as spent what was, or may have been, recorded in a ledger that is lost."""
        self._add("carried", answers)
        for trial, squares in mu_squared.items():
            self._add("charges", *Charge(_CARRIED, "", trial, "", "", 0.0, float(squares)))
        for each in disclosures:
            self.store_disclosure(each._replace(contract=_CARRIED))

    def note_envelope(self, envelope: str) -> None:
        if not self._execute("INSERT OR IGNORE INTO envelopes VALUES (?)", (envelope,)).rowcount:
            raise Refusal(Code.REPLAYED)

    def asked(self, turn: Turn) -> str | None:
        """The request that took this turn."""
        query = """SELECT request FROM calls
            WHERE (contract, analysis, trial, permit, step, epoch) = (?, ?, ?, ?, ?, ?)"""
        return next((request for (request,) in self._execute(query, turn)), None)

    def store_call(self, turn: Turn, request: str, grant: Grant) -> None:
        if self.asked(turn) is None:
            self._add("calls", *turn, request, grant.expires.isoformat())

    def epochs(self, analysis: str, grant: Grant) -> set[str]:
        query = """SELECT DISTINCT epoch FROM calls
            WHERE (contract, analysis, approval) = (?, ?, ?) AND epoch != ''"""
        key = grant.account, analysis, grant.expires.isoformat()
        return {epoch for (epoch,) in self._execute(query, key)}

    def budget_taken(self, reserving: Mapping[str, int] | None = None) -> int:
        """In answers. Current approvals hold all that they reserved; others what they spent."""
        query = """SELECT contract, max(calls) FROM (
            SELECT contract, count(DISTINCT request) AS calls
            FROM {} WHERE request != '' GROUP BY contract, trial) GROUP BY contract"""
        tables = {"calls", "answers"} & self._tables()
        spent = dict(row for table in tables for row in self._execute(query.format(table)))
        reserved = {c: each.reserved for c, each in self.approvals().items() if each.current}
        (carried,) = self._execute("SELECT total(answers) FROM carried").fetchone()
        taken = Counter(spent) | Counter({**reserved, **(reserving or {})})
        return int(carried) + sum(taken.values())

    def store_charge(self, charge: Charge) -> None:
        """The same noise a second time tells nothing more, so it is free."""
        query = "SELECT 1 FROM charges WHERE (trial, draw) = (?, ?)"
        repeat = self._execute(query, (charge.trial, charge.draw)).fetchone()
        self._add("charges", *(charge._replace(mu_squared=0.0) if repeat else charge))

    def share_taken(self, charge: Charge) -> float:
        """Of the same allowance, by other draws."""
        query = """SELECT total(share) FROM (SELECT DISTINCT draw, share FROM charges
            WHERE (contract, analysis, trial, epoch) = (?, ?, ?, ?) AND draw != ?)"""
        return self._execute(query, charge[:5]).fetchone()[0]

    def mu_spent(self) -> dict[str, float]:
        """Each trial's running total, over all plans. Squares of μ add up."""
        query = "SELECT trial, total(mu_squared) FROM charges GROUP BY trial"
        return {trial: math.sqrt(squares) for trial, squares in self._execute(query)}

    def mu_taken(
        self, charging: Charge | None = None, reserving: Mapping[str, float] | None = None
    ) -> float:
        """The most for any trial, counting all that current approvals have reserved."""
        query = "SELECT trial, contract, total(mu_squared) FROM charges GROUP BY trial, contract"
        spent: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
        more = [(charging.trial, charging.contract, charging.mu_squared)] if charging else []
        for trial, contract, squares in [*self._execute(query), *more]:
            spent[trial][contract] += squares
        held = {c: each.mu_squared or 0 for c, each in self.approvals().items() if each.current}
        held |= reserving or {}
        return max(
            math.sqrt(sum(max(each.get(c, 0), held.get(c, 0)) for c in {*each, *held}))
            for each in [{}, *spent.values()]
        )

    def stored(self, data: str, trial: str, request: str) -> Stored | None:
        """Under whichever plan it was first asked."""
        query = """SELECT statement, state FROM statements
            WHERE (data, trial, request) = (?, ?, ?) ORDER BY rowid DESC"""
        row = self._execute(query, (data, trial, request)).fetchone()
        return (Statement.model_validate_json(row[0]), row[1]) if row else None

    def held(self, state: State = "held") -> list[Statement]:
        query = """SELECT statement, max(rowid) FROM statements
            GROUP BY contract, data, trial, request HAVING state = ? ORDER BY 2"""
        return [Statement.model_validate_json(text) for text, _ in self._execute(query, (state,))]

    def store(
        self, statement: Statement, data: str, request: str, state: State, detail: str = ""
    ) -> None:
        key = statement.contract, data, statement.trial.label, request
        self._add("statements", *key, state, statement.to_bytes().decode())
        refused = statement.refusal and state == "released"
        self.log("refused" if refused else state, statement, detail)

    def decide(self, held: Statement, state: State, detail: str) -> None:
        query = "SELECT DISTINCT data, request FROM statements WHERE statement = ?"
        for data, request in self._execute(query, (held.to_bytes().decode(),)).fetchall():
            self.store(held, data, request, state, detail)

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
            for table in self._tables()
            for row in self._execute(f"SELECT rowid, * FROM {table}")
        }
        if present != {record for entry in entries for record in entry.records}:
            raise LedgerError("The ledger has been tampered with: it and the audit log disagree.")
        return entries

    def _tables(self) -> set[str]:
        present = {name for (name,) in self._execute("SELECT name FROM sqlite_master")}
        return {*_TABLES, *present.intersection(_RETIRED)}

    def _add(self, table: str, *values: str | bytes | float) -> None:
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
