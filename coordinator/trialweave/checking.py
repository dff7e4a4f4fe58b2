"""What a plan would ask and release, told to the analyst before anything is spent."""

from pathlib import Path
from tempfile import TemporaryDirectory

from trialweave.exchange.simulation import Local, Simulation
from trialweave.running import PlanSource, read_plan
from trialweave_protocol.disclosure import disclosures
from trialweave_protocol.permits import PolicyName


def forecast_text(source: PlanSource, local: Local | None, policy: PolicyName | None) -> str:
    plan = read_plan(source)
    contract = plan.contract()
    rounds = max(options.most_rounds for options in plan.analyses.values())
    lines = [
        plan.title,
        f"Approval code: {contract.digest()}",
        f"It takes at most {rounds} round{'s' * (rounds != 1)} after approval.",
        "",
        *disclosures(contract),
    ]
    if local is not None:
        with TemporaryDirectory() as folder:
            simulation = Simulation(plan, contract, local, policy, Path(folder))
            lines += ["", "On these sites' data:", *simulation.forecast()]
    return "\n".join(lines)
