"""Finding the plan that a steward means: a file, or one that the ledger has."""

from pathlib import Path
from typing import NamedTuple

from trialweave_protocol.errors import Code, InputError
from trialweave_protocol.operations.standing import STANDING
from trialweave_protocol.permits import Contract
from trialweave_protocol.plan import Plan
from trialweave_protocol.sections import parse
from trialweave_site.release.ledger import LedgerTransaction
from trialweave_site.site import has_history, ledger_of
from trialweave_tables import read_toml

_SHORTEST_CODE = 8
NEED_APPROVAL = Code.NOT_APPROVED, Code.EXPIRED, Code.DATA_CHANGED, Code.USED_UP, Code.SPENT


class Awaiting(NamedTuple):
    contract: Contract
    analysts: list[str]  # who have asked for it

    def __str__(self) -> str:
        return f"“{self.contract.title}”" + f", from {', '.join(self.analysts)}" * bool(
            self.analysts
        )


def awaiting(transaction: LedgerTransaction) -> dict[str, Awaiting]:
    """By code, the new plans, and those that were asked for after their approval had ended."""
    asked: dict[str, set[str]] = {code: set() for code in transaction.proposals()}
    for entry in transaction.verify():
        # A site gives its standing only under a current approval.
        stood = entry.operation == STANDING and entry.event != "refused"
        if stood or entry.event in ("approved", "carried over", "revoked"):
            asked.pop(entry.contract, None)
        elif entry.event == "refused" and entry.detail.partition(":")[0] in NEED_APPROVAL:
            asked.setdefault(entry.contract, set()).add(entry.analyst)
    known = {code: transaction.contract(code) for code in asked if transaction.knows(code)}
    # A plan of 0.1.0 is of requests that no longer exist.
    return {
        code: Awaiting(contract, sorted(asked[code] - {""}))
        for code, contract in known.items()
        if contract.format > 1
    }


def read_contract(path: Path) -> Contract:
    return parse(Plan, read_toml(path), str(path)).contract()


def named(folder: Path, plan: str | None) -> Contract:
    """By its file, or the start of its approval code. With neither, the one plan that waits."""
    if plan and (Path(plan).exists() or not has_history(folder)):
        return read_contract(Path(plan))
    with ledger_of(folder).transaction() as transaction:
        waiting = awaiting(transaction)
        if not plan:
            if len(waiting) == 1:
                return next(iter(waiting.values())).contract
            raise InputError(
                f"{len(waiting) or 'No'} plans await you. Give a plan's file, or a code from: "
                "trialweave-site approvals"
            )
        # An approval of 0.1.0 is of requests that no longer exist.
        known = [
            code for code, each in transaction.approvals().items() if each.mu_squared is not None
        ]
        codes = [code for code in {*waiting, *known} if code.startswith(plan)]
        if len(codes) == 1 and len(plan) >= _SHORTEST_CODE:
            return transaction.contract(codes[0])
    raise InputError(f"{plan} does not exist, and is not a plan's code. Check it, and the folder.")
