"""What the steward's subcommands share."""

import getpass
from pathlib import Path
from typing import Annotated

import typer

from trialweave_protocol.text import printable

Folder = Annotated[Path, typer.Option("--site", help="The folder that holds site.toml.")]
By = Annotated[str | None, typer.Option(help="Your name, for the log; by default your login.")]
InFull = Annotated[bool, typer.Option("--in-full", help="Also show every detail.")]


def who(by: str | None) -> str:
    return by or getpass.getuser()


def show(*lines: str) -> None:
    typer.echo(printable("\n".join(lines)))
