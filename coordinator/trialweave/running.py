"""Running a plan from start to finish."""

from collections.abc import Mapping
from contextlib import ExitStack
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, get_args

from threadpoolctl import threadpool_limits

from trialweave.exchange.simulation import Local, Over, Simulation
from trialweave.results import Results
from trialweave.rounds.courier import Courier
from trialweave.rounds.journal import open_journal
from trialweave.rounds.runner import Progress, Runner
from trialweave_protocol.errors import InputError
from trialweave_protocol.permits import PolicyName
from trialweave_protocol.plan import Plan
from trialweave_protocol.sections import parse, suggest
from trialweave_tables import read_toml

PlanSource = str | PathLike[str] | Mapping[str, Any]


def read_plan(plan: PlanSource) -> Plan:
    if isinstance(plan, Mapping):
        return parse(Plan, plan, "the plan")
    return parse(Plan, read_toml(Path(plan)), str(plan))


def run(
    plan: PlanSource,
    *,
    local: Local,
    policy: PolicyName | None = None,
    out: str | PathLike[str] | None = None,
    over: Over = "in-process",
    progress: Progress | None = None,
) -> Results:
    """Run a plan on simulated sites, through the same gate as deployed ones.

    Parameters
    ----------
    plan
        A TOML file, or a dictionary with the same keys.
    local
        A folder with a data file or a site's folder for each site, or a mapping from sites' names
        to files, folders or data frames.
    policy
        The release policy of every site. By default `standard`, or what its site.toml says.
    out
        Where to keep the journal, results.json and report.html. Given the same folder again, the
        run resumes. By default nothing is kept.
    over
        `flower` sends the messages through a real link, to a process for each site.
    progress
        Called with the round, the number of sites that have answered, and the number asked.
    """
    _require_choice("policy", policy or "standard", get_args(PolicyName))
    _require_choice("over", over, get_args(Over))
    parsed = read_plan(plan)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory()) if out is None else out)
        journal = stack.enter_context(open_journal(folder, create=True))
        # The sites fill the cores, and one thread gives the same last digits on every exchange.
        stack.enter_context(threadpool_limits(1))
        if not journal.started:
            simulation = Simulation(parsed, parsed.contract(), local, policy, journal.folder)
            journal.start(parsed, simulation.manifest)
        elif journal.plan() == parsed:
            contract, manifest = journal.contract(), journal.manifest()
            simulation = Simulation(parsed, contract, local, policy, journal.folder, manifest)
        else:
            raise InputError(f"{folder} holds a run of another plan. Use a new output folder.")
        exchange = stack.enter_context(simulation.exchange(over))
        courier = Courier(exchange, simulation.keys, simulation.manifest)
        results = Runner(journal, courier, progress).run()
    if out is not None:
        results.save(out)
    return results


def rebuild(out: str | PathLike[str]) -> Results:
    """Write results.json and report.html again from the journal alone."""
    with open_journal(Path(out)) as journal, threadpool_limits(1):
        if not journal.started:
            raise InputError(f"The run in {out} never started. Run the plan again.")
        results = Runner(journal).run()
    results.save(out)
    return results


def _require_choice(name: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise InputError(f"Unknown {name} {value!r}; {suggest(value, choices)}")
