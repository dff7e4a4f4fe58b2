"""What a plan would ask and release, told to the analyst before anything is spent."""

from pathlib import Path
from tempfile import TemporaryDirectory

from trialweave.exchange.simulation import Local, Simulation
from trialweave.running import PlanSource, read_plan, table_files
from trialweave_protocol.disclosure import disclosures
from trialweave_protocol.permits import PolicyName
from trialweave_protocol.plan import Plan
from trialweave_protocol.plan.base import Options
from trialweave_protocol.plan.meta import Regression


def forecast_text(source: PlanSource, local: Local | None, policy: PolicyName | None) -> str:
    plan = read_plan(source)
    contract = plan.contract()
    rounds = max(_most_rounds(options, plan) for options in plan.analyses.values())
    lines = [
        plan.title,
        f"Approval code: {contract.digest()}",
        f"It takes at most {rounds} round{'s' * (rounds != 1)} after approval.",
        "",
        *(disclosures(contract) if contract.permits else ["No site is asked for anything."]),
    ]
    if local is not None and contract.permits:
        with TemporaryDirectory() as folder:
            simulation = Simulation(
                plan, contract, local, policy, Path(folder), without=table_files(source, plan)
            )
            lines += ["", "On these sites' data:", *simulation.forecast()]
    return "\n".join(lines)


def _most_rounds(options: Options, plan: Plan) -> int:
    if isinstance(options, Regression):
        return options.rounds(options.rows(plan))
    return options.most_rounds
