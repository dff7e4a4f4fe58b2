"""The resident memory of `trialweave-site serve` and of the link, over 1,000 rounds (Linux).

    python benchmarks/agent_memory.py

Each round is a step of a one-stage logistic fit at new coefficients, so its answer is computed and
recorded, and does not come from the ledger.
"""

import re
import sys
from contextlib import ExitStack, closing
from datetime import UTC, datetime, timedelta
from pathlib import Path
from tempfile import TemporaryDirectory

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from consortium import as_call
from deployment.institutions import Institutions
from deployment.services import PATIENCE, Service
from trialweave.deployment.carrier import access_to
from trialweave.deployment.folder import read_coordinator
from trialweave.exchange.remote import RemoteExchange
from trialweave.rounds.courier import Courier
from trialweave.running import read_plan
from trialweave_protocol.messages import Query
from trialweave_protocol.operations.products import CrossProducts, Point
from trialweave_site.release.approval import approve
from trialweave_site.site import Site

ROUNDS, EVERY = 1000, 100
SITE = "leeds"


def resident_mebibytes(service: Service) -> float:
    status = Path(f"/proc/{service.process.pid}/status").read_text()
    return int(re.findall(r"VmRSS:\s+(\d+)", status)[0]) / 1024


def measure(folder: Path) -> None:
    federation = Institutions(folder, sizes={SITE: 400})
    contract = read_plan(federation.plan(unapproved=[SITE])).contract()
    # No real plan takes so many rounds.
    [permit] = [each for each in contract.permits if each.operation == CrossProducts.operation]
    contract = contract.model_copy(
        update={"permits": (permit.model_copy(update={"calls": ROUNDS}),)}
    )
    site = Site.open(federation.sites[SITE], federation.sites[SITE])
    approve(site, contract, "the benchmark", datetime.now(UTC) + timedelta(days=1))
    charter, keys = read_coordinator(federation.folder)
    with ExitStack() as stack:
        services = [federation.start_agent(SITE), federation.start_link()]
        for service in services:
            stack.callback(service.kill)
        exchange = RemoteExchange(access_to(charter, keys), charter.nodes, PATIENCE, PATIENCE)
        courier = Courier(stack.enter_context(closing(exchange)), keys, charter.members)
        print("Round, and MiB of the agent and of the link")
        for number in range(1, ROUNDS + 1):
            point = Point(coefficients=[0.5 * number / ROUNDS, 0.2, 0.5], bread=None)
            call = as_call(CrossProducts(rows=permit.rows, points={"moderated": point}))
            [(_, reply)] = courier.deliver({SITE: Query(contract=contract.digest(), calls=(call,))})
            assert reply.statements[0].answer, reply
            if number == 1 or number % EVERY == 0:
                print(number, *(f"{resident_mebibytes(each):.1f}" for each in services), flush=True)


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        measure(Path(scratch))
