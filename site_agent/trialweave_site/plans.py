"""Finding the plan that a steward means: a file, or one that the ledger has."""

from pathlib import Path

from trialweave_protocol.errors import InputError
from trialweave_protocol.permits import Contract
from trialweave_protocol.plan import Plan
from trialweave_protocol.sections import parse
from trialweave_site.site import has_history, ledger_of
from trialweave_tables import read_toml

_SHORTEST_CODE = 8


def read_contract(path: Path) -> Contract:
    return parse(Plan, read_toml(path), str(path)).contract()


def named(folder: Path, plan: str | None) -> Contract:
    """By its file, or the start of its approval code. With neither, the one plan that waits."""
    if plan and (Path(plan).exists() or not has_history(folder)):
        return read_contract(Path(plan))
    with ledger_of(folder).transaction() as book:
        waiting = book.proposals()
        if not plan:
            if len(waiting) == 1:
                return next(iter(waiting.values()))
            raise InputError(
                f"{len(waiting) or 'No'} plans await you. Give a plan's file, or a code from: "
                "trialweave-site approvals"
            )
        # An approval of 0.1.0 is of requests that no longer exist.
        known = [code for code, each in book.approvals().items() if each.mu_squared is not None]
        codes = [code for code in (*waiting, *known) if code.startswith(plan)]
        if len(codes) == 1 and len(plan) >= _SHORTEST_CODE:
            return book.contract(codes[0])
    raise InputError(f"{plan} does not exist, and is not a plan's code. Check it, and the folder.")
