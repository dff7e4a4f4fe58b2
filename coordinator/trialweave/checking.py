"""What a plan would ask and release, told to the analyst before anything is spent."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory

from trialweave.checks.results import Checks
from trialweave.exchange.simulation import Local, Simulation
from trialweave.rounds.courier import Courier
from trialweave.rounds.journal import open_journal
from trialweave.rounds.runner import Runner
from trialweave.running import PlanSource, read_plan, table_files
from trialweave_protocol.disclosure import disclosures
from trialweave_protocol.plan import Plan
from trialweave_protocol.plan.base import Options
from trialweave_protocol.plan.meta import Regression
from trialweave_protocol.policies import PolicyName
from trialweave_protocol.public_times import crowding


def forecast_text(source: PlanSource, local: Local | None, policy: PolicyName | None) -> str:
    plan = read_plan(source)
    contract = plan.contract()
    rounds = max(_most_rounds(options, plan) for options in plan.analyses.values())
    crowded = crowding(contract.permits)
    lines = [
        plan.title,
        f"Approval code: {contract.digest()}",
        f"It takes at most {rounds} round{'s' * (rounds != 1)} after approval.",
        *_trusted_as_trials(plan),
        *([f"Warning: only an `open` site can approve this. {crowded}"] if crowded else []),
        "",
        *(disclosures(contract) if contract.permits else ["No site is asked for anything."]),
    ]
    if local is not None and contract.permits:
        with TemporaryDirectory() as folder:
            simulation = Simulation(
                plan, contract, local, policy, Path(folder), without=table_files(source, plan)
            )
            lines += ["", "On these sites' data:", *simulation.forecast()]
        # The files are at hand, so exact figures can name a small site, or a single bad value.
        lines += ["", "Integrity checks:", *_findings(examine_locally(source, local, "open"))]
    return "\n".join(lines)


def examine_locally(source: PlanSource, local: Local, policy: PolicyName) -> dict[str, Checks]:
    """Each analysis's integrity checks on simulated sites, with nothing fitted."""
    plan = read_plan(source)
    with TemporaryDirectory() as folder, open_journal(Path(folder), create=True) as journal:
        simulation = Simulation(
            plan, plan.contract(), local, policy, journal.folder, without=table_files(source, plan)
        )
        journal.start(plan, simulation.manifest)
        with simulation.exchange("in-process") as exchange:
            courier = Courier(exchange, simulation.keys, simulation.manifest)
            return Runner(journal, courier).examine()


def _findings(checks: Mapping[str, Checks]) -> Iterator[str]:
    analyses = defaultdict(list)
    for name, own in checks.items():
        for finding in own.findings:
            analyses[finding.fatal, finding.message.rstrip(".")].append(name)
    for (fatal, message), names in analyses.items():
        yield f"  - {', '.join(names)}{' would fail' * fatal}: {message}."
    if not analyses:
        yield "  Nothing was found."


def _trusted_as_trials(plan: Plan) -> Iterator[str]:
    for name, options in plan.analyses.items():
        for site in sorted(set(options.sites or ()) & plan.observational_sites):
            yield f"Warning: {name} takes the observational site {site} for a randomised trial."


def _most_rounds(options: Options, plan: Plan) -> int:
    if isinstance(options, Regression):
        return options.rounds(options.rows(plan))
    return options.most_rounds
