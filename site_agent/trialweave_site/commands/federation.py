"""Joining a federation, and answering its requests."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from trialweave_protocol.errors import Code
from trialweave_site.commands.common import By, Folder, InFull, show, who
from trialweave_site.commands.decisions import approve, present

if TYPE_CHECKING:
    from trialweave_site.serve.mailbox import Unanswered

app = typer.Typer()

Fingerprint = Annotated[
    str | None,
    typer.Option(help="As the operator told it to you, by another way than the manifest came."),
]


@app.command()
def enrol(folder: Folder = Path()) -> None:
    """Write the enrolment, the public file that the federation's operator needs."""
    from trialweave_site.membership import enrolment_name, write_enrolment
    from trialweave_site.settings import Settings

    enrolment = write_enrolment(folder, Settings.read(folder).name)
    path = folder / enrolment_name(enrolment.name)
    show(
        f"To join a federation, send {path} to its operator. It holds no secret.",
        f"Its fingerprint, to tell them by another way: {enrolment.fingerprint}",
    )


@app.command()
def join(
    manifest: Annotated[
        Path | None,
        typer.Argument(help="The operator's manifest.json; by default the new one that waits."),
    ] = None,
    fingerprint: Fingerprint = None,
    folder: Folder = Path(),
    by: By = None,
) -> None:
    """Accept a federation's manifest: its analysts, its link and its other sites."""
    from trialweave_site.membership import accept, news
    from trialweave_site.settings import Settings

    name = Settings.read(folder).name
    if changes := [] if manifest else news(folder, name):
        show(*changes)
    if fingerprint is None and (manifest or changes):
        fingerprint = typer.prompt("The fingerprint that the operator told you")
    members = accept(folder, name, manifest, fingerprint or "", who(by)).members
    show(f"Joined the federation of {', '.join(members.sites)}.")
    if members.analysts:
        show(f"Its analysts, beside the operator: {', '.join(members.analysts)}.")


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
    manifest: Annotated[
        Path | None, typer.Option("--join", help="First join the operator's manifest.json.")
    ] = None,
    fingerprint: Fingerprint = None,
) -> None:
    """Answer over Flower, automatically within approved plans. It only connects outward."""
    from trialweave_site.serve.agent import serve

    if manifest:
        join(manifest, fingerprint, folder)
    serve(settings or folder, folder, relay)


@app.command()
def status(folder: Folder = Path()) -> None:
    """Say whether `serve` is in touch with the link, with room to work. The status is 1 if not."""
    from trialweave_site.serve.health import SERVING, trouble

    problem = trouble(folder)
    show(problem or SERVING)
    raise typer.Exit(1 if problem else 0)


@app.command()
def answer(
    file: Annotated[Path, typer.Argument(help="A .request file from the analyst.")],
    folder: Folder = Path(),
    out: Annotated[
        Path | None, typer.Option(help="The folder for the reply; by default the request's.")
    ] = None,
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask before writing.")] = False,
    say_why: Annotated[
        bool, typer.Option("--say-why", help="If the site cannot answer, reply with the reason.")
    ] = False,
    in_full: InFull = False,
    by: By = None,
) -> None:
    """Answer a mailbox request, showing the answer before writing it."""
    from trialweave_protocol.charter import REPLY
    from trialweave_site.serve.mailbox import Draft, Unanswered
    from trialweave_site.views.blocks import as_text
    from trialweave_tables.stored import write_public

    reply, draft = (out or file.parent) / file.with_suffix(REPLY).name, None
    put_right: list[Code] = []
    while draft is None:
        try:
            draft = Draft(folder, file)
        except Unanswered as refusal:
            if say_why:
                write_public(reply, refusal.letter)
                show(f"Take {reply} to the analyst. It says only: {refusal.code.meaning}.")
                return
            if yes or refusal.code in put_right or not _put_right(refusal, folder, by):
                raise
            put_right.append(refusal.code)
    show(f"The request comes from {draft.analyst}.", "")
    for each in draft.answers:
        show(as_text(each.blocks, in_full), "")
    if not yes and not typer.confirm("Release this, and write the reply?"):
        show("Nothing was written. To refuse an answer: trialweave-site review --refuse CODE")
        raise typer.Exit(1)
    write_public(reply, draft.release(who(by)))
    show(f"Take {reply} to the analyst. Only its sender can read it.")


def _put_right(refusal: "Unanswered", folder: Path, by: str | None) -> bool:
    """Offer the manifest or the plan that came with the request, so that one command does."""
    from trialweave_site.membership import news
    from trialweave_site.plans import awaiting
    from trialweave_site.site import Site

    site = Site.open(folder, folder)
    if refusal.code == Code.OTHER_MANIFEST and news(folder, site.name):
        join(folder=folder, by=by)
        return True
    with site.ledger.transaction() as transaction:
        asked = awaiting(transaction).get(refusal.plan)
    if not (refusal.needs_approval and asked):
        return False
    brief = present(site, asked.contract)
    if brief.obstacle or brief.detailed or not typer.confirm("Approve this plan?"):
        return False
    approve(refusal.plan, folder, by)
    return True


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
    for title in membership.rotate(folder, who(by)):
        show(f"Revoked {title!r}. Approve it again once you have joined.")
    show("The keys are replaced. Once you have joined the new manifest, restart `serve`.")
    enrol(folder)
