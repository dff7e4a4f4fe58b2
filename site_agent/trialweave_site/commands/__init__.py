"""The steward's command. Each subcommand imports what it needs, so that --help is quick."""

import sys
from io import TextIOWrapper

import typer
import typer.core

from trialweave_protocol.errors import InputError, message_of
from trialweave_protocol.text import printable
from trialweave_site.commands import decisions, federation, upkeep

# With rich installed, typer escapes brackets even in plain help, as in \[required].
typer.core.HAS_RICH = False

app = typer.Typer(
    help="Decide what leaves your site, and see what has.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
for part in (upkeep, decisions, federation):
    app.add_typer(part.app)


def main() -> None:
    if isinstance(sys.stdout, TextIOWrapper):
        # Redirected on Windows, the output has an encoding that lacks μ.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app()
    except (InputError, OSError) as error:
        typer.echo(printable(f"Error: {message_of(error)}"), err=True)
        sys.exit(2)
