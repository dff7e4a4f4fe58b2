"""Setting a site up, and keeping it."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from trialweave_site.commands.common import By, Folder, show, who
from trialweave_site.commands.federation import enrol

app = typer.Typer()


@app.command()
def console(
    folder: Folder = Path(),
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any that is free.")] = 0,
    by: By = None,
) -> None:
    """Do a steward's work in a web page, which only this computer can open."""
    from trialweave_site.console.app import serve

    def announce(address: str) -> None:
        show(
            "Open this address in a browser on this computer. It works once.",
            address,
            "To stop, close the console in the page, or press Ctrl-C here.",
        )

    serve(folder, port, who(by), announce)


@app.command()
def init(
    folder: Folder = Path(),
    name: Annotated[str | None, typer.Option(help="By default the folder's name.")] = None,
    data: Annotated[Path | None, typer.Option(help="The file of patient rows.")] = None,
) -> None:
    """Write site.toml, the site's keys and an empty ledger. An existing site.toml is kept."""
    from trialweave_site.settings import SETTINGS
    from trialweave_site.site import found, unprotected

    found(folder, name, data)
    show(
        f"The site is set up in {folder.resolve()}.",
        *unprotected(folder),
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
def backup(
    target: Annotated[Path, typer.Argument(metavar="FILE", help="A new file, or its folder.")],
    folder: Folder = Path(),
    by: By = None,
) -> None:
    """Copy the keys, the ledger and the settings into one file. `serve` can keep running."""
    from trialweave_site.recovery import back_up

    path = back_up(folder, target, who(by))
    show(f"Wrote {path}. It holds your keys, so keep it as you keep patient data.")


@app.command()
def restore(
    file: Annotated[Path | None, typer.Argument(help="The latest backup, if you have one.")] = None,
    folder: Folder = Path(),
    approved: Annotated[
        list[Path] | None,
        typer.Option(metavar="PLAN", help="A plan approved or renewed since the last record."),
    ] = None,
    no_others: Annotated[
        bool, typer.Option("--no-other-plans", help="Declare that you approved no others.")
    ] = False,
    by: By = None,
) -> None:
    """Recover from lost keys or a lost ledger. What was spent, or may have been, still counts."""
    from trialweave_site import recovery
    from trialweave_site.plans import read_contract

    contracts = [read_contract(path) for path in approved or ()]
    show(*recovery.restore(folder, file, contracts, no_others, who(by)))
