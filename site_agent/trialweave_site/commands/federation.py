"""Joining a federation, and answering its requests."""

from pathlib import Path
from typing import Annotated

import typer

from trialweave_site.commands.common import By, Folder, InFull, show, who

app = typer.Typer()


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
    from trialweave_site.membership import accept
    from trialweave_site.settings import Settings

    charter = accept(folder, Settings.read(folder).name, manifest, fingerprint, who(by))
    show(f"Joined the federation of {', '.join(charter.members.sites)}.")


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
    in_full: InFull = False,
    by: By = None,
) -> None:
    """Answer a mailbox request, showing the answer before writing it."""
    from trialweave_protocol.charter import REPLY
    from trialweave_site.serve.mailbox import Draft
    from trialweave_site.views.blocks import as_text
    from trialweave_tables.stored import write_public

    draft, reply = Draft(folder, file), (out or file.parent) / file.with_suffix(REPLY).name
    for each in draft.answers:
        show(as_text(each.blocks, in_full), "")
    if not yes and not typer.confirm("Release this, and write the reply?"):
        show("Nothing was written. To refuse an answer: trialweave-site review --refuse CODE")
        raise typer.Exit(1)
    write_public(reply, draft.release(who(by)))
    show(f"Take {reply} to the analyst. Only the coordinator can read it.")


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
