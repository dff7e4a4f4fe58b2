"""The steward's command. Each subcommand imports what it needs, so that --help is quick."""

import getpass
import sys
from datetime import UTC, datetime, timedelta
from io import TextIOWrapper
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Annotated

import typer

from trialweave_protocol.errors import InputError, message_of
from trialweave_protocol.text import printable

if TYPE_CHECKING:
    from trialweave_protocol.permits import Contract
    from trialweave_site.release.ledger import Ledger

app = typer.Typer(
    help="Decide what leaves your site, and see what has.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)

Folder = Annotated[Path, typer.Option("--site", help="The folder that holds site.toml.")]
PlanFile = Annotated[Path, typer.Argument(metavar="PLAN", help="The analyst's plan, a TOML file.")]
By = Annotated[str | None, typer.Option(help="Your name, for the log; by default your login.")]


@app.command()
def init(
    folder: Folder = Path(),
    name: Annotated[str | None, typer.Option(help="By default the folder's name.")] = None,
    data: Annotated[Path | None, typer.Option(help="The file of patient rows.")] = None,
) -> None:
    """Write site.toml, the site's keys and an empty ledger. An existing site.toml is kept."""
    from trialweave_protocol.schemas import schema_text
    from trialweave_site.drafting import draft_settings
    from trialweave_site.settings import SETTINGS, Settings
    from trialweave_site.site import LEDGER, set_up
    from trialweave_tables.drafts import write_draft
    from trialweave_tables.keyfiles import KEYS

    for path in (folder / KEYS, folder / LEDGER):
        if path.exists():
            raise InputError(f"{path} exists, so this site is set up. Nothing was changed.")
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / SETTINGS).exists():
        draft = draft_settings(folder, name or folder.resolve().name, data)
        write_draft(folder / SETTINGS, draft, schema_text(Settings))
    # A mistake in the settings must come to light before there are keys.
    Settings.read(folder)
    set_up(folder)
    _show(
        f"The site is set up in {folder.resolve()}.",
        f"Read {SETTINGS}, then run: trialweave-site check PLAN",
    )
    enrol(folder)


@app.command()
def schema() -> None:
    """Print site.toml's JSON Schema, with which an editor completes and checks it."""
    from trialweave_protocol.schemas import schema_text
    from trialweave_site.settings import Settings

    sys.stdout.write(schema_text(Settings))


@app.command()
def check(plan: PlanFile, folder: Folder = Path()) -> None:
    """On your own data: what would leave, to whom, and what it would cost in privacy."""
    from trialweave_site.briefing import briefing
    from trialweave_site.release.approval import prepare
    from trialweave_site.site import LEDGER, Site, set_up
    from trialweave_tables.keyfiles import KEYS

    contract = _contract(plan)
    with TemporaryDirectory() as scratch:
        # A site that has no keys yet has no history either, so throwaway ones tell the same.
        is_set_up = (folder / KEYS).exists() or (folder / LEDGER).exists()
        site = Site.open(folder, folder if is_set_up else set_up(Path(scratch)))
        _show(*briefing(prepare(site, contract)))


@app.command()
def approve(
    plan: PlanFile,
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
) -> None:
    """Let the site answer this plan, on the data as they are now."""
    from trialweave_site.briefing import costs
    from trialweave_site.release import approval
    from trialweave_site.site import Site

    contract, expires = _contract(plan), datetime.now(UTC) + timedelta(days=days)
    site, approver = Site.open(folder, folder), by or getpass.getuser()
    study = approval.approve(site, contract, approver, expires, detailed=detailed)
    with site.ledger.transaction() as book:
        cost = list(costs(study, book))
    approved = f"Approved {contract.title!r} until {expires:%Y-%m-%d}."
    _show(approved, f"Approval code: {study.digest}", *cost)


@app.command()
def revoke(
    plan: Annotated[str, typer.Argument(help="The plan's file, or its approval code.")],
    folder: Folder = Path(),
    by: By = None,
) -> None:
    """Stop answering a plan. Answers that have left are not recalled."""
    from trialweave_site.release import approval

    approved = _contract(Path(plan)) if Path(plan).exists() else plan
    title = approval.revoke(_ledger(folder), approved, by or getpass.getuser())
    _show(f"Revoked {title!r}. No further answer will leave.")


@app.command()
def review(
    folder: Folder = Path(),
    release: Annotated[list[str] | None, typer.Option(help="An answer's code, or `all`.")] = None,
    refuse: Annotated[list[str] | None, typer.Option(help="An answer's code, or `all`.")] = None,
    by: By = None,
) -> None:
    """Show the held answers in full, or release or refuse them."""
    from trialweave_site.release.review import decide, describe

    ledger = _ledger(folder)
    if release or refuse:
        count = decide(ledger, release or [], refuse or [], by or getpass.getuser())
        _show(f"Decided on {count} answer{'s' * (count != 1)}.")
        return
    with ledger.transaction() as book:
        held, approvals = book.held(), book.approvals()
    for statement in held:
        _show(describe(statement, approvals[statement.contract].title))
    _show("Give --release CODE or --refuse CODE for each." if held else "No answer is held.")


@app.command()
def log(folder: Folder = Path()) -> None:
    """Verify the audit log, and print it."""
    with _ledger(folder).transaction() as book:
        entries = book.verify()
    for entry in entries:
        parts = entry.event, entry.contract[:12], entry.trial, entry.operation, entry.detail
        line = "  ".join([f"{entry.time:%Y-%m-%d %H:%M:%S}", *filter(None, parts)])
        _show(line.replace("\n", "\\n"))
    _show(f"The log is intact: {len(entries)} entries, with times in UTC.")


@app.command()
def enrol(folder: Folder = Path()) -> None:
    """Write enrolment.json, the public file that the federation's operator needs."""
    from trialweave_protocol.charter import ENROLMENT
    from trialweave_site.membership import write_enrolment
    from trialweave_site.settings import Settings

    enrolment = write_enrolment(folder, Settings.read(folder).name)
    _show(
        f"To join a federation, send {folder / ENROLMENT} to its operator. It holds no secret.",
        f"Its fingerprint, to tell them by another way: {enrolment.fingerprint}",
    )


@app.command()
def join(
    manifest: Annotated[Path, typer.Argument(help="The operator's manifest.json.")],
    fingerprint: Annotated[
        str,
        typer.Option(
            prompt="The fingerprint that the operator told you",
            help="As the operator told it to you, by another way than the file came.",
        ),
    ],
    folder: Folder = Path(),
    by: By = None,
) -> None:
    """Accept a federation's manifest: its coordinator, its link and its other sites."""
    from trialweave_site import membership
    from trialweave_site.settings import Settings
    from trialweave_tables.keyfiles import read_keys

    charter = membership.offered(manifest, Settings.read(folder).name, read_keys(folder))
    if not charter.has_fingerprint(fingerprint):
        raise InputError(
            f"{manifest} does not have that fingerprint, so it was not accepted. Check what you "
            "typed, then ask the operator for the file again."
        )
    membership.join(folder, charter, by or getpass.getuser())
    _show(f"Joined the federation of {', '.join(charter.members.sites)}.")


@app.command()
def serve(
    folder: Folder = Path(),
    relay: Annotated[
        str | None,
        typer.Option(help="Answer a SuperNode's relay instead, at 127.0.0.1:PORT or unix:PATH."),
    ] = None,
    settings: Annotated[
        Path | None, typer.Option(help="The folder of site.toml, if it is not beside the keys.")
    ] = None,
) -> None:
    """Answer over Flower, automatically within approved plans. It only connects outward."""
    from trialweave_site.serve.agent import serve

    serve(settings or folder, folder, relay)


@app.command()
def status(folder: Folder = Path()) -> None:
    """Say whether `serve` is in touch with the link. The status is 1 if not."""
    from trialweave_site.serve.health import is_serving

    serving = is_serving(folder)
    idle = f"No agent in {folder.resolve()} is in touch with a link."
    _show("The agent is serving." if serving else idle)
    raise typer.Exit(0 if serving else 1)


@app.command()
def answer(
    file: Annotated[Path, typer.Argument(help="A .request file from the analyst.")],
    folder: Folder = Path(),
    out: Annotated[
        Path | None, typer.Option(help="The folder for the reply; by default the request's.")
    ] = None,
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask before writing.")] = False,
    by: By = None,
) -> None:
    """Answer a mailbox request, showing the answer before writing it."""
    from trialweave_protocol.charter import REPLY
    from trialweave_site.release.review import describe
    from trialweave_site.serve.mailbox import Draft
    from trialweave_tables.stored import write_public

    draft, reply = Draft(folder, file), (out or file.parent) / file.with_suffix(REPLY).name
    _show(*(describe(statement, draft.title) for statement in draft.statements))
    if not yes and not typer.confirm("Release this, and write the reply?"):
        _show("Nothing was written. To refuse an answer: trialweave-site review --refuse CODE")
        raise typer.Exit(1)
    write_public(reply, draft.release(by or getpass.getuser()))
    _show(f"Take {reply} to the analyst. Only the coordinator can read it.")


@app.command()
def rotate(
    folder: Folder = Path(),
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask first.")] = False,
    by: By = None,
) -> None:
    """Replace the site's keys. The ledger is kept, and every approved plan is revoked."""
    from trialweave_site import membership

    if not yes:
        typer.confirm("This revokes every approved plan. Replace the keys?", abort=True)
    for title in membership.rotate(folder, by or getpass.getuser()):
        _show(f"Revoked {title!r}. It can start afresh under a new title.")
    _show("The keys are replaced. Once you have joined the new manifest, restart `serve`.")
    enrol(folder)


def main() -> None:
    if isinstance(sys.stdout, TextIOWrapper):
        # Redirected on Windows, the output has an encoding that lacks μ.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app()
    except (InputError, OSError) as error:
        typer.echo(printable(f"Error: {message_of(error)}"), err=True)
        sys.exit(2)


def _show(*lines: str) -> None:
    typer.echo(printable("\n".join(lines)))


def _contract(path: Path) -> "Contract":
    from trialweave_protocol.plan import Plan
    from trialweave_protocol.sections import parse
    from trialweave_tables import read_toml

    return parse(Plan, read_toml(path), str(path)).contract()


def _ledger(folder: Path) -> "Ledger":
    from trialweave_site.site import ledger_in
    from trialweave_tables.keyfiles import read_keys

    return ledger_in(folder, read_keys(folder))
