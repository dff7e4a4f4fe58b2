"""The analyst's command. Each subcommand imports what it needs, so that --help is quick."""

import atexit
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from io import TextIOWrapper
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
import typer.core

from trialweave.deployment import commands as operator
from trialweave.memory import SELDOM
from trialweave_protocol.errors import InputError, message_of
from trialweave_protocol.text import printable

if TYPE_CHECKING:
    from trialweave.results import Results

FAILED, BAD_INPUT, WAITING = 1, 2, 3

# With rich installed, typer escapes brackets even in plain help, as in \[required].
typer.core.HAS_RICH = False

app = typer.Typer(
    help="Learn from several clinical trials together, with no patient's row leaving its site.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
app.add_typer(operator.app, name="federation")


class Policy(StrEnum):
    standard = "standard"
    strict = "strict"
    open = "open"


class Over(StrEnum):
    in_process = "in-process"
    flower = "flower"


PlanFile = Annotated[Path, typer.Argument(metavar="PLAN", help="The plan, a TOML file.")]
RunFolder = Annotated[Path, typer.Argument(metavar="DIR", help="The folder that `run` wrote.")]
Local = Annotated[
    Path | None,
    typer.Option(
        help="Simulate: each data file here is a site, as is each folder with a site.toml."
    ),
]
PolicyOption = Annotated[
    Policy | None,
    typer.Option(help="The simulated sites' release policy; by default standard, or their own."),
]
OverOption = Annotated[Over, typer.Option(help="flower starts a real link and a process per site.")]


@app.command()
def demo(
    out: Annotated[Path, typer.Option(help="Where to write.")] = Path("trialweave-demo"),
    plan: Annotated[
        Path | None, typer.Option(help="Your own plan, for which synthetic sites are made.")
    ] = None,
    over: OverOption = Over.in_process,
    files_only: Annotated[
        bool, typer.Option("--files-only", help="Write the trials and their plan, and stop.")
    ] = False,
) -> None:
    """Run the three core analyses on synthetic trials, or try your own plan on some."""
    from trialweave import running
    from trialweave.demo import KEY, write_demo
    from trialweave.demo.stand_ins import write_stand_ins

    source, sites = write_stand_ins(plan, out) if plan else write_demo(out)
    _say(
        f"Synthetic sites that fit the plan are in {sites}. Their effects are made up."
        if plan
        else f"The synthetic trials and their plan are in {out}."
    )
    if not files_only:
        where = {"local": sites, "out": out, "over": _choice(over)}
        _finish(running.run(source, **where, progress=_show_progress, key=KEY), out)


@app.command()
def init(
    paths: Annotated[
        list[Path], typer.Argument(metavar="PATH...", help="Data files, or folders as for --local.")
    ],
    out: Annotated[
        Path | None,
        typer.Option(help="A new file for the plan, with a schema beside it; by default, print."),
    ] = None,
    treatment: Annotated[str | None, typer.Option(help="Its column, in place of a guess.")] = None,
    outcome: Annotated[str | None, typer.Option(help="Its column, in place of a guess.")] = None,
) -> None:
    """Draft a commented plan from sample data files, marking each guess."""
    from trialweave.drafting import draft_plan
    from trialweave_protocol.plan import Plan
    from trialweave_protocol.schemas import schema_text
    from trialweave_tables.drafts import write_draft

    draft = draft_plan(paths, treatment, outcome)
    if out is None:
        sys.stdout.write(draft)
    else:
        write_draft(out, draft, schema_text(Plan))
        _say(f"The draft is {out}. Read its guesses, then try it with `trialweave check`.")


@app.command()
def schema() -> None:
    """Print the plan's JSON Schema, with which an editor completes and checks it."""
    from trialweave_protocol.plan import Plan
    from trialweave_protocol.schemas import schema_text

    sys.stdout.write(schema_text(Plan))


@app.command()
def check(plan: PlanFile, local: Local = None, policy: PolicyOption = None) -> None:
    """Forecast rounds, releases and conflicts. Nothing is spent or released."""
    from trialweave.checking import forecast_text

    typer.echo(printable(forecast_text(plan, local, _choice(policy))))


@app.command()
def run(
    plan: PlanFile,
    out: Annotated[Path, typer.Option(help="For the results, the report and the journal.")],
    local: Local = None,
    policy: PolicyOption = None,
    over: OverOption = Over.in_process,
    federation: Annotated[
        Path | None, typer.Option(help="A deployed federation's folder, in place of --local.")
    ] = None,
    mailbox: Annotated[
        Path | None, typer.Option(help="A folder for the sites that exchange files.")
    ] = None,
    wait: Annotated[
        float | None,
        typer.Option(help="The most seconds a round; by default 1800, or 60 for an absent site."),
    ] = None,
    until_done: Annotated[
        bool, typer.Option("--until-done", help="Keep asking while sites are awaited.")
    ] = False,
) -> None:
    """Run a plan. Run again with the same folder, it resumes."""
    from trialweave import running

    def attempt() -> "Results":
        return running.run(
            plan,
            local=local,
            federation=federation,
            mailbox=mailbox,
            wait=wait,
            policy=_choice(policy),
            out=out,
            over=_choice(over),
            progress=_show_progress,
        )

    with _waiting_is_not_an_error():
        results = running.until_done(attempt, _say) if until_done else attempt()
    _finish(results, out)


@app.command()
def predict(
    folder: RunFolder,
    profiles: Annotated[Path, typer.Argument(help="A table with a column per covariate.")],
    analysis: Annotated[str | None, typer.Option(help="Needed if several can predict.")] = None,
    sheet: Annotated[
        str | None, typer.Option(help="Of a workbook; by default found by its columns.")
    ] = None,
) -> None:
    """Write effects for covariate profiles, as CSV on standard output."""
    from trialweave.prediction import NOTE
    from trialweave.results import Results
    from trialweave.spreadsheets import write_csv

    results = Results.load(folder)
    effects = answered = results.predict(profiles, analysis, sheet=sheet)
    if NOTE in effects and len(notes := effects[NOTE].dropna()):
        answered = effects[effects[NOTE].isna()]
        _say(
            f"{profiles}: values are out of range in {len(notes):,} of {len(effects):,} profiles, "
            f"as the column {NOTE} says. The first: {notes.iloc[0]}"
        )
    named = (result for name, result in results.succeeded.items() if analysis in (None, name))
    if not all(getattr(result, "intervals", True) for result in named):
        _say('The limits are blank: this estimator has no valid interval. "auto" has one.')
    elif answered["lower"].isna().any():
        _say(
            "Some limits are blank. A new setting's need three trials, and a regression's need "
            "every moderator, at a level that some trial could estimate."
        )
    write_csv(effects, sys.stdout)


@app.command()
def report(folder: RunFolder) -> None:
    """Rebuild the results and the report from the journal alone."""
    from trialweave.rounds.runner import Waiting
    from trialweave.running import rebuild

    try:
        _finish(rebuild(folder), folder)
    except Waiting as waiting:
        if waiting.results is not None:
            _show(waiting.results, folder)
        _say(f"{waiting.status}\nTo ask them again, repeat `trialweave run`.")
        raise typer.Exit(WAITING) from None


def main() -> None:
    atexit.register(gc.freeze)  # which spares a last search of every object
    gc.set_threshold(SELDOM)
    # What is printed is also saved as plans and tables, whatever the system's own encoding.
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    try:
        app()
    except (InputError, OSError) as error:
        _say(f"Error: {message_of(error)}")
        sys.exit(BAD_INPUT)


def _choice(option: StrEnum | None) -> Any:
    return option and option.value


def _say(message: str) -> None:
    typer.echo(printable(message), err=True)


def _show(results: "Results", out: Path) -> None:
    from trialweave.stored_results import REPORT

    typer.echo(printable(results.summary()))
    _say(f"The report is {out / REPORT}.")


def _finish(results: "Results", out: Path) -> None:
    _show(results, out)
    if failed := results.failed:
        for name, failure in failed.items():
            _say(f"The analysis {name} failed. {failure.error}")
        raise typer.Exit(FAILED)


@contextmanager
def _waiting_is_not_an_error() -> Iterator[None]:
    from trialweave.rounds.runner import Waiting

    try:
        yield
    except Waiting as waiting:
        _say(str(waiting))
        raise typer.Exit(WAITING) from None


def _show_progress(number: int, answered: int, asked: int) -> None:
    """A line for each round. On a terminal it counts the sites as they answer."""
    stage = f"Round {number}" if number else "Approval"
    line = f"{stage}: {answered} of {asked} sites"
    if sys.stderr.isatty():
        typer.echo(f"\r{line}", err=True, nl=answered == asked)
    elif answered == asked:
        _say(line)
