"""What the ledger remembers: approvals, budgets and the log."""

import math
from collections.abc import Iterator
from datetime import UTC, datetime

from trialweave_protocol.disclosure import briefly
from trialweave_protocol.errors import Code
from trialweave_protocol.messages import Trial
from trialweave_site.release.audit import Entry
from trialweave_site.release.ledger import Approval, LedgerTransaction
from trialweave_site.settings import Settings
from trialweave_site.views.blocks import Block, Grid, counted

CODE_LENGTH = 12
_OWN_WORDS = {"declined": "refused by the steward", "sent from store": "sent as recorded"}


def approvals(transaction: LedgerTransaction) -> tuple[list[Approval], Grid]:
    """Current ones first, by their expiry."""
    ordered = sorted(
        transaction.approvals().values(), key=lambda each: (not each.current, each.expires)
    )
    header = "Plan", "Code", "State", "Expires", "Approved by", "Answers", "μ"
    rows = [
        (
            each.title,
            each.contract[:CODE_LENGTH],
            state_of(each),
            f"{each.expires:%Y-%m-%d}",
            each.approver,
            f"{each.reserved:,}",
            f"{math.sqrt(each.mu_squared or 0):.2f}",
        )
        for each in ordered
    ]
    return ordered, Grid("", header, rows)


def state_of(approval: Approval) -> str:
    if approval.current:
        days = math.ceil((approval.expires - datetime.now(UTC)).total_seconds() / 86400)
        return f"approved, {counted(days, 'day')} left"
    if approval.revoked:
        return "revoked"
    return "lapsed with version 0.1.0" if approval.mu_squared is None else "expired"


def budgets(transaction: LedgerTransaction, settings: Settings) -> Iterator[Block]:
    spent, mu = (
        transaction.budget_taken(dict.fromkeys(transaction.approvals(), 0)),
        transaction.mu_spent(),
    )
    figures = [
        ("Answers", f"{spent:,}", f"{transaction.budget_taken():,}", f"{settings.budget:,}"),
        (
            "Privacy (μ)",
            f"{max(mu.values(), default=0):.2f}",
            f"{transaction.mu_taken():.2f}",
            f"{settings.privacy_budget:.2f}",
        ),
    ]
    yield Grid("", ("", "Spent", "With all that is approved", "Budget"), figures, figures=True)
    told: dict[tuple[str, str], dict[str, float]] = {}
    for each in transaction.disclosures():
        told.setdefault((each.trial, each.outcome), {})[each.asked] = each.figures_per_person
    rows = [
        (f"{Trial(site=settings.name, label=label)}, {outcome}", f"{100 * sum(each.values()):.0f}")
        for (label, outcome), each in told.items()
    ]
    if rows:
        title = "How much has been told, or may be, of each outcome"
        yield Grid(title, ("", "Figures per 100 people"), rows, figures=True)


def log(transaction: LedgerTransaction, search: str = "") -> tuple[Grid, str]:
    """The entries that have every word of `search`, and the verdict on the whole log."""
    entries = transaction.verify()
    titles = {digest: each.title for digest, each in transaction.approvals().items()}
    titles |= {digest: each.title for digest, each in transaction.proposals().items()}
    words = search.casefold().split()
    rows = [_row(each, titles.get(each.contract, "")) for each in entries]
    rows = [row for row in rows if all(word in " ".join(row).casefold() for word in words)]
    verdict = f"The log is intact: {len(entries):,} entries, with times in UTC."
    verdict += f" The search finds {len(rows):,}." * bool(words)
    header = "Time", "Event", "Code", "Plan", "Asked by", "Trial", "Answer", "Details"
    return Grid("", header, rows), verdict


def _row(entry: Entry, title: str) -> tuple[str, ...]:
    detail = entry.detail.removeprefix(repr(title)).removeprefix(", ")
    code, _, reason = detail.partition(": ")
    if code in set(Code):
        meaning = Code(code).meaning
        detail = meaning if reason == meaning else f"{meaning}: {reason}"
    return (
        f"{entry.time:%Y-%m-%d %H:%M:%S}",
        _OWN_WORDS.get(entry.event, entry.event),
        entry.contract[:CODE_LENGTH],
        title,
        entry.analyst,
        entry.trial,
        briefly(entry.operation),
        detail,
    )
