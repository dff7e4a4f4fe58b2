"""A link, three agents and an analyst, each in a network namespace, with delay and a partition.

    python benchmarks/network_faults.py

As root on Linux, with Debian's iproute2, nftables, vde-switch and vde-wirefilter. No namespace has
a route out, and all are removed at the end. The results and each site's releases must be those of
the same sites in one process.
"""

import os
import shutil
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from deployment.institutions import SIZES, Institutions
from deployment.services import PROGRAMS, Service, eventually

DELAY_MS, JITTER_MS = 50, 10  # each way
# Longer than an agent's patience with one call, so that it has to attach again.
PARTITION_SECONDS = 45
CUT_OFF = "oslo"
LINK = "192.0.2.1"  # of a range that is reserved for examples
DROP_ALL = """table inet cut {
    chain inward { type filter hook input priority 0; policy drop; }
    chain outward { type filter hook output priority 0; policy drop; }
}"""
ROUND_TRIP = """import socket, statistics, sys, time
times = []
for _ in range(9):
    started = time.monotonic()
    socket.create_connection((sys.argv[1], int(sys.argv[2]))).close()
    times.append(time.monotonic() - started)
print(round(1000 * statistics.median(times)))"""


class Host:
    def __init__(self, stack: ExitStack, number: int) -> None:
        self.name, self._stack = f"trialweave-{os.getpid()}-{number}", stack
        subprocess.run(["ip", "netns", "add", self.name], check=True)
        stack.callback(subprocess.run, ["ip", "netns", "delete", self.name], check=True)

    def run(self, *command: object, typed: str = "") -> str:
        words = ["ip", "netns", "exec", self.name, *map(str, command)]
        ran = subprocess.run(words, input=typed, stdout=subprocess.PIPE, text=True, check=True)
        return ran.stdout

    def configure(self, *lines: str) -> None:
        self.run("ip", "-batch", "-", typed="\n".join(lines) + "\n")

    def start(self, *command: object, typed: str | None = "") -> Service:
        service = Service(shutil.which("ip"), "netns", "exec", self.name, *command, typed=typed)
        self._stack.callback(service.kill)
        return service


def network(stack: ExitStack, names: list[str], folder: Path) -> dict[str, Host]:
    """Hosts on one bridge. The first one's cable has the delay, made without the kernel's netem."""
    switch, hosts = Host(stack, 0), {}
    for bridge in ("lan", "near"):
        switch.configure(f"link add {bridge} type bridge", f"link set {bridge} up")
    for number, name in enumerate(names, start=1):
        host = hosts[name] = Host(stack, number)
        switch.configure(
            f"link add port{number} type veth peer name eth0 netns {host.name}",
            f"link set port{number} master {'near' if number == 1 else 'lan'} up",
        )
        host.configure(f"addr add 192.0.2.{number}/24 dev eth0", "link set eth0 up")
    for tap, bridge in [("tapa", "near"), ("tapb", "lan")]:
        switch.configure(f"tuntap add {tap} mode tap", f"link set {tap} master {bridge} up")
    hub = folder / "hub"
    # Both stop at the end of their input, so it is left open.
    switch.start("vde_switch", "--hub", "--tap", "tapa", "--sock", hub, typed=None)
    eventually((hub / "ctl").exists)
    delay = f"{DELAY_MS}+{JITTER_MS}"
    switch.start("wirefilter", "-v", f"{hub}:tap://tapb", "-d", delay, typed=None)
    return hosts


def measure(folder: Path, stack: ExitStack) -> None:
    hosts = network(stack, ["link", "analyst", *SIZES], folder)
    federation = Institutions(folder, host=LINK)
    analyst, steward = PROGRAMS / "trialweave", PROGRAMS / "trialweave-site"
    link = hosts["link"].start(analyst, "federation", "serve", federation.folder)
    agents = {
        name: hosts[name].start(steward, "serve", "--site", site)
        for name, site in federation.sites.items()
    }
    plan = federation.plan()
    expected = federation.in_process(plan)
    link.await_log("listening")
    for agent in agents.values():
        agent.await_log("Attached")
    trip = hosts[CUT_OFF].run(sys.executable, "-S", "-c", ROUND_TRIP, LINK, federation.port)
    print(f"Round trip to the link: {trip.strip()} ms", flush=True)

    run = hosts["analyst"].start(analyst, *federation.run_arguments(plan), "--wait", 600)
    run.await_log("Round 1")
    hosts[CUT_OFF].run("nft", "-f", "-", typed=DROP_ALL)
    time.sleep(PARTITION_SECONDS)
    assert run.process.poll() is None, "the run ended before the partition could matter"
    hosts[CUT_OFF].run("nft", "delete", "table", "inet", "cut")
    healed = time.monotonic()
    print(f"{CUT_OFF} was cut off for {PARTITION_SECONDS} s, after round 1", flush=True)
    assert run.wait(600) == 0, run.log
    assert "out of reach" in agents[CUT_OFF].log
    assert federation.outcome(plan) == expected
    print(
        f"The run of {expected[0]['rounds']} rounds ended {time.monotonic() - healed:.0f} s later."
    )
    print("Its results and releases are those of the same sites in one process.")


if __name__ == "__main__":
    with TemporaryDirectory() as scratch, ExitStack() as hosts_and_services:
        measure(Path(scratch), hosts_and_services)
