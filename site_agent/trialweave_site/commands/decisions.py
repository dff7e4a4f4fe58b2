"""Deciding on plans and answers, and seeing what was decided."""

from datetime import UTC, datetime, timedelta
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Annotated

import typer

from trialweave_site.commands.common import By, Folder, InFull, show, who

if TYPE_CHECKING:
    from trialweave_protocol.permits import Contract
    from trialweave_site.briefing import Briefing
    from trialweave_site.site import Site

app = typer.Typer()

Plan = Annotated[
    str | None,
    typer.Argument(help="The plan's file, or its approval code; by default the one that waits."),
]
Codes = Annotated[
    list[str] | None, typer.Option(metavar="CODE", help="An answer's code, or `all`.")
]


def present(site: "Site", contract: "Contract", in_full: bool = False) -> "Briefing":
    from trialweave_site.briefing import briefing
    from trialweave_site.plans import awaiting
    from trialweave_site.release.approval import prepare
    from trialweave_site.views.blocks import as_text

    brief = briefing(prepare(site, contract))
    with site.ledger.transaction() as transaction:
        asked = awaiting(transaction).get(contract.digest())
    senders = [f"It comes from {', '.join(asked.analysts)}."] if asked and asked.analysts else []
    show(as_text([contract.title, *senders, *brief.blocks], in_full), "")
    return brief


@app.command()
def check(plan: Plan = None, folder: Folder = Path(), in_full: InFull = False) -> None:
    """On your own data: what would leave, to whom, and what it would cost in privacy."""
    from trialweave_site.plans import named
    from trialweave_site.release.approval import DETAIL
    from trialweave_site.site import Site, has_history, set_up

    contract = named(folder, plan)
    with TemporaryDirectory() as scratch:
        # A site that has no keys yet has no history either, so throwaway ones tell the same.
        site = Site.open(folder, folder if has_history(folder) else set_up(Path(scratch)))
        brief = present(site, contract, in_full)
    command = f"trialweave-site approve {'PLAN' if plan else contract.digest()[:12]}"
    invitation = DETAIL if brief.detailed else f"If you agree, run: {command}"
    show(brief.obstacle or invitation, "Nothing was released.")


@app.command()
def approve(
    plan: Plan = None,
    folder: Folder = Path(),
    by: By = None,
    days: Annotated[int, typer.Option(min=1, max=3650, help="Until it expires.")] = 90,
    detailed: Annotated[
        bool,
        typer.Option(
            "--more-than-one-figure-per-five-people",
            help="Agree to that much about an outcome, over this plan and earlier ones.",
        ),
    ] = False,
    yes: Annotated[bool, typer.Option("--yes", help="With no PLAN, do not ask first.")] = False,
) -> None:
    """Let the site answer this plan, on the data as they are now."""
    from trialweave_site.briefing import costs
    from trialweave_site.plans import named
    from trialweave_site.release import approval
    from trialweave_site.site import Site

    contract, expires = named(folder, plan), datetime.now(UTC) + timedelta(days=days)
    site = Site.open(folder, folder)
    if not plan:
        # It came from the coordinator, so the steward may not have seen it.
        present(site, contract)
        if not yes:
            typer.confirm("Approve this plan?", abort=True)
    study = approval.approve(site, contract, who(by), expires, detailed=detailed)
    with site.ledger.transaction() as transaction:
        cost = list(costs(study, transaction))
    approved = f"Approved {contract.title!r} until {expires:%Y-%m-%d}."
    show(approved, f"Approval code: {study.digest}", *cost)


@app.command()
def revoke(
    plan: Annotated[str, typer.Argument(help="The plan's file, or its approval code.")],
    folder: Folder = Path(),
    by: By = None,
) -> None:
    """Stop answering a plan, or turn down one that waits. No answer is recalled."""
    from trialweave_site.plans import read_contract
    from trialweave_site.release import approval
    from trialweave_site.site import ledger_of

    approved = read_contract(Path(plan)) if Path(plan).exists() else plan
    title = approval.revoke(ledger_of(folder), approved, who(by))
    show(f"Revoked {title!r}. No further answer will leave.")


@app.command()
def approvals(folder: Folder = Path()) -> None:
    """List approved and waiting plans, expiry dates, and what is spent of the budgets."""
    from trialweave_site.membership import news
    from trialweave_site.plans import awaiting
    from trialweave_site.settings import Settings
    from trialweave_site.site import ledger_of
    from trialweave_site.views import records
    from trialweave_site.views.blocks import Points, as_text

    settings = Settings.read(folder)
    with ledger_of(folder).transaction() as transaction:
        transaction.verify()
        plans, table = records.approvals(transaction)
        budgets, waiting = list(records.budgets(transaction, settings)), awaiting(transaction)
    show(as_text([table if plans else "No plan has been approved.", *budgets]))
    if waiting:
        listed = Points([f"{c[: records.CODE_LENGTH]}  {each}" for c, each in waiting.items()])
        show("", as_text(["These await you. Read one with: trialweave-site check CODE", listed]))
    if changes := news(folder, settings.name):
        show("", *changes, "To accept it, run: trialweave-site join")


@app.command()
def review(
    folder: Folder = Path(),
    release: Codes = None,
    refuse: Codes = None,
    undo: Annotated[
        list[str] | None, typer.Option(metavar="CODE", help="Hold a refused answer again.")
    ] = None,
    in_full: InFull = False,
    by: By = None,
) -> None:
    """Show the held answers as tables, release or refuse them, or undo a refusal."""
    from trialweave_site.release.review import decide, undo_refusals
    from trialweave_site.site import ledger_of
    from trialweave_site.views.answers import ALREADY_TOLD, kept_back
    from trialweave_site.views.blocks import Points, as_text, counted

    ledger = ledger_of(folder)
    if undo:
        count = undo_refusals(ledger, undo, who(by))
        show(f"Undid {counted(count, 'refusal')}. {ALREADY_TOLD}")
    if release or refuse:
        count = decide(ledger, release or [], refuse or [], who(by))
        show(f"Decided on {counted(count, 'answer')}.")
    if undo or release or refuse:
        return
    held, refused = kept_back(ledger)
    for answer in held:
        show(as_text(answer.blocks, in_full), "")
    show("Give --release CODE or --refuse CODE for each." if held else "No answer is held.")
    if refused:
        listed = Points([f"{each.code}  {each.title}" for each in refused])
        show("", as_text(["You refused these. To hold one again, give --undo CODE.", listed]))


@app.command()
def log(
    folder: Folder = Path(),
    search: Annotated[str, typer.Option(help="Only entries with all of these words.")] = "",
) -> None:
    """Verify the audit log, and print it."""
    from trialweave_site.site import ledger_of
    from trialweave_site.views import records
    from trialweave_site.views.blocks import as_text

    with ledger_of(folder).transaction() as transaction:
        show(as_text(records.log(transaction, search)))
