"""The resident memory of `trialweave-site serve` and of the link, over 1,000 rounds (Linux).

    python benchmarks/agent_memory.py

The site approves a new plan for every run, so each round is computed and recorded, not repeated.
"""

import re
import sys
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

sys.path.append(str(Path(__file__).parents[1] / "tests"))

import trialweave
from deployment.institutions import Institutions
from deployment.services import Service

ROUNDS, EVERY = 1000, 100


def resident_megabytes(service: Service) -> float:
    status = Path(f"/proc/{service.process.pid}/status").read_text()
    return int(re.findall(r"VmRSS:\s+(\d+)", status)[0]) / 1024


def measure(folder: Path) -> None:
    federation = Institutions(folder, sizes={"anchor": 400, "small": 16})
    with ExitStack() as stack:
        services = [federation.start_link(), *map(federation.start_agent, federation.sites)]
        for service in services:
            stack.callback(service.kill)
        print("Rounds  link  agents (MiB)")
        rounds = shown = 0
        while rounds < ROUNDS:
            results = trialweave.run(federation.plan(), federation=federation.folder)
            assert not results.failed
            rounds += results.rounds
            if rounds >= shown:
                shown += EVERY
                print(rounds, *(f"{resident_megabytes(each):.1f}" for each in services), flush=True)


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        measure(Path(scratch))
