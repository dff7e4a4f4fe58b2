"""Running a plan from start to finish."""

import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from importlib import import_module
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, get_args

import pandas as pd
from threadpoolctl import threadpool_limits

from trialweave.analyses import method_module
from trialweave.exchange.simulation import Local, Over, Simulation
from trialweave.memory import little_upkeep
from trialweave.published import table_paths, with_tables, without_frames
from trialweave.results import Results
from trialweave.rounds.courier import Carrier, Courier
from trialweave.rounds.first_format import recorded_results
from trialweave.rounds.journal import Journal, open_journal
from trialweave.rounds.runner import Progress, Runner, Waiting
from trialweave_protocol.errors import InputError
from trialweave_protocol.keys import Manifest, PrivateKeys
from trialweave_protocol.plan import Plan
from trialweave_protocol.policies import PolicyName
from trialweave_protocol.sections import parse, suggest
from trialweave_tables import read_toml

PlanSource = str | PathLike[str] | Mapping[str, Any]
_LONGEST_PAUSE_SECONDS = 600


def read_plan(plan: PlanSource) -> Plan:
    """The plan, with what its published tables hold. A dictionary's `table` may be a data frame."""
    frames: dict[str, pd.DataFrame] = {}
    if isinstance(plan, Mapping):
        plan, frames = without_frames(plan)
        parsed = parse(Plan, plan, "the plan")
    else:
        parsed = parse(Plan, read_toml(Path(plan)), str(plan))
    return with_tables(parsed, {**table_paths(parsed, _folder_of(plan)), **frames})


def table_files(source: PlanSource, plan: Plan) -> list[Path]:
    """Published tables, which are nobody's data even if they lie among the sites' files."""
    return [path.resolve() for path in table_paths(plan, _folder_of(source)).values()]


def _folder_of(plan: PlanSource) -> Path:
    return Path() if isinstance(plan, Mapping) else Path(plan).parent


@little_upkeep()
def run(
    plan: PlanSource,
    *,
    local: Local | None = None,
    federation: str | PathLike[str] | None = None,
    mailbox: str | PathLike[str] | None = None,
    wait: float | None = None,
    policy: PolicyName | None = None,
    out: str | PathLike[str] | None = None,
    over: Over = "in-process",
    progress: Progress | None = None,
    key: str | None = None,
) -> Results:
    """Run a plan on a federation's sites, or on simulated ones with the same gate.

    Parameters
    ----------
    plan
        A TOML file, or a dictionary with the same keys.
    local
        A folder with a data file or a site's folder for each site, or a mapping from sites' names
        to files, folders or data frames. A plan of published tables alone needs none.
    federation
        The folder that `trialweave federation init` made, in place of `local`. While a site has
        not answered, this raises `Waiting`; with `out`, calling again carries on.
    mailbox
        A folder for the requests and replies of the federation's sites that exchange files.
    wait
        The most seconds to wait in a round. By default 30 minutes for a site that is at work,
        one for a site or link that is out of reach, and none for the mailbox.
    policy
        The release policy of every simulated site. By default `standard`, or what its site.toml
        says.
    out
        Where to keep the journal, results.json and report.html. Given the same folder again, the
        run resumes. By default nothing is kept.
    over
        `flower` sends the messages through a real link, to a process for each site.
    progress
        Called with the round, the number of sites that have answered, and the number asked.
    key
        With the plan's seed, it sets simulated sites' noise, so whoever has it can take the noise
        off the results. By default a random one that is kept for this user.
    """
    _require_choice("policy", policy or "standard", get_args(PolicyName))
    _require_choice("over", over, get_args(Over))
    parsed = read_plan(plan)
    contract = parsed.contract()
    if federation is None and (mailbox, wait) != (None, None):
        raise InputError("--mailbox and --wait need --federation DIR.")
    if federation is not None and (local is not None or policy or over != "in-process"):
        raise InputError("--local, --policy and --over are for simulations; drop --federation.")
    if local is None and federation is None and contract.permits:
        raise InputError("Say where the sites are: --local FOLDER, or --federation DIR.")
    with ExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory()) if out is None else out)
        journal = stack.enter_context(open_journal(folder, create=True))
        # The sites fill the cores, and one thread gives the same last digits on every exchange.
        stack.enter_context(threadpool_limits(1))
        if journal.started:
            _require_same(journal.plan(), parsed, folder)
        courier: Carrier | None = None
        if not journal.resumable:
            federation = local = None
        if federation is not None and contract.permits:
            from trialweave.deployment.carrier import open_federation

            letters = None if mailbox is None else Path(mailbox)
            sites = open_federation(Path(federation), letters, wait, parsed, journal)
            courier = stack.enter_context(sites)
        elif local is not None and contract.permits:
            earlier = journal.manifest() if journal.started else None
            contract = journal.contract() if journal.started else contract
            simulation = Simulation(
                parsed,
                contract,
                local,
                policy,
                journal.folder,
                earlier,
                without=table_files(plan, parsed),
                key=key,
                meanwhile=partial(_import_ahead, parsed, reported=out is not None),
            )
            if not journal.started:
                journal.start(parsed, simulation.manifest, simulated=True)
            exchange = stack.enter_context(simulation.exchange(over))
            courier = Courier(exchange, simulation.keys, simulation.manifest)
        elif not journal.started:
            nobody = Manifest(format=1, coordinator=PrivateKeys.generate().public, sites={})
            journal.start(parsed, nobody)
        results = _results(journal, courier, progress)
    if out is not None:
        results.save(out)
    return results


def _import_ahead(plan: Plan, reported: bool) -> None:
    for options in plan.analyses.values():
        method_module(options.method)
    if reported:
        import_module("trialweave.report.exports")
        import_module("trialweave.report.figures.pdf")


def until_done(attempt: Callable[[], Results], say: Callable[[str], None]) -> Results:
    """Each attempt is a line in the awaited sites' logs, so the pauses grow."""
    started, said = time.monotonic(), ""
    while True:
        try:
            return attempt()
        except Waiting as waiting:
            if waiting.status != said:
                started, said = time.monotonic(), waiting.status
                say(f"{said}\nAsking again until they answer. Ctrl-C stops, and loses nothing.")
        time.sleep(min(1 + (time.monotonic() - started) / 5, _LONGEST_PAUSE_SECONDS))


@little_upkeep()
def rebuild(out: str | PathLike[str]) -> Results:
    """Write results.json and report.html again from the journal alone.

    While sites are awaited, it writes the analyses that have finished, and raises `Waiting`.
    """
    with open_journal(Path(out)) as journal, threadpool_limits(1):
        if not journal.started:
            raise InputError(f"The run in {out} never started. Run the plan again.")
        try:
            results = _results(journal)
        except Waiting as waiting:
            if waiting.results is not None:
                waiting.results.save(out)
            raise
    results.save(out)
    return results


def _results(
    journal: Journal, courier: Carrier | None = None, progress: Progress | None = None
) -> Results:
    return (
        Runner(journal, courier, progress).run() if journal.resumable else recorded_results(journal)
    )


def _require_same(stored: Plan, plan: Plan, folder: Path) -> None:
    if stored != plan:
        same_text = stored.contract().plan_hash == plan.contract().plan_hash
        other = "on another version of the published table" if same_text else "of another plan"
        raise InputError(f"{folder} holds a run {other}. Use a new output folder.")


def _require_choice(name: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise InputError(f"Unknown {name} {value!r}; {suggest(value, choices)}")
