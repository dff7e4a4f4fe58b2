"""Simulated sites: the one place where the coordinator's package touches the site's."""

import shutil
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, Literal

import pyarrow

from trialweave.exchange import Exchange, require_named_sites
from trialweave.exchange.in_process import InProcessExchange
from trialweave.exchange.simulation_key import simulation_key
from trialweave.exchange.workers import Worker
from trialweave_numerics.cores import usable_cores
from trialweave_protocol.errors import InputError
from trialweave_protocol.keys import Manifest, PublicKeys
from trialweave_protocol.permits import Contract
from trialweave_protocol.plan import Plan
from trialweave_protocol.policies import PolicyName
from trialweave_site.forecast import forecast
from trialweave_site.operations import module_of
from trialweave_site.release.gate import Gate
from trialweave_site.simulated import Changed, SimulatedSite, find_sites
from trialweave_tables.keyfiles import create_keys, read_keys

Local = str | PathLike[str] | Mapping[str, Any]
Over = Literal["in-process", "flower"]

_PERMITS_PER_PROCESS = 150  # of small sites; they take about twice as long as its start


class Simulation:
    """Sites that have read their data and approved the plan, with their state under `folder`."""

    def __init__(
        self,
        plan: Plan,
        contract: Contract,
        local: Local,
        policy: PolicyName | None,
        folder: Path,
        earlier: Manifest | None = None,
        without: Collection[Path] = (),
        key: str | None = None,
        meanwhile: Callable[[], object] | None = None,
    ) -> None:
        """`without` are resolved paths in a `local` folder that are not sites' files.

        `meanwhile` is called if there are other processes to wait for, since they start late.
        """
        sources = _sources(local, without)
        require_named_sites(plan, sources)
        state = folder / "simulation"
        if earlier is None:
            # Whatever is here is from an attempt that stopped before it had asked anything.
            shutil.rmtree(state, ignore_errors=True)
            state.mkdir()
        elif list(earlier.sites) != list(sources):
            raise InputError(
                f"{folder.parent} holds a run on other sites. Use a new output folder."
            )
        self.keys = read_keys(state) if earlier else create_keys(state)
        # Under `open` there is no noise to hide, and anyone should be able to repeat the run.
        secret = f"{plan.seed} {'' if policy == 'open' else key or simulation_key()}"
        self._sites = {
            name: SimulatedSite(name, source, contract, policy, secret, state / f"site-{number}")
            for number, (name, source) in enumerate(sources.items(), start=1)
        }
        self._groups = _Groups(self._sites)
        try:
            keys = self._groups.gather("approve", meanwhile=meanwhile)
        except Changed:
            raise InputError(
                f"{folder.parent} holds a run on other data, or under another policy or "
                "simulation key. Use a new output folder."
            ) from None
        self.manifest = Manifest(format=1, coordinator=self.keys.public, sites=keys)
        self._operations = {permit.operation for permit in contract.permits + contract.checks}

    @contextmanager
    def exchange(self, over: Over) -> Iterator[Exchange]:
        with closing(self._groups):
            if over == "in-process":
                self._groups.gather("open", self.manifest)
                yield self._groups
                return
        from trialweave.exchange.loopback import loopback_federation

        factories = {name: partial(s.handler, self.manifest) for name, s in self._sites.items()}
        preload = sorted(set(map(module_of, self._operations)))
        with loopback_federation(factories, preload=preload) as exchange:
            yield exchange

    def forecast(self) -> list[str]:
        """A paragraph for each analysis at each trial."""
        with closing(self._groups):
            return [each for site in self._groups.gather("forecast").values() for each in site]


@dataclass
class _Group:
    """The sites of one process. Each method's outcome is by site."""

    sites: dict[str, SimulatedSite]
    threads: int

    def approve(self) -> dict[str, PublicKeys]:
        with ThreadPoolExecutor(self.threads) as pool:
            studies = pool.map(SimulatedSite.approved, self.sites.values())
            self._studies = dict(zip(self.sites, studies, strict=True))
        pyarrow.default_memory_pool().release_unused()  # it would keep what the files took
        return {name: study.site.keys.public for name, study in self._studies.items()}

    def forecast(self) -> dict[str, list[str]]:
        return {name: list(map(str, forecast(study))) for name, study in self._studies.items()}

    def open(self, manifest: Manifest) -> dict[str, None]:
        gates = {name: Gate(s.site, manifest, s).handle for name, s in self._studies.items()}
        self.exchange = InProcessExchange(gates, self.threads)
        return {}

    def answer(self, messages: Mapping[str, bytes]) -> dict[str, bytes]:
        return dict(self.exchange.deliver(messages))


class _Groups:
    """All sites: a group in this process and, where the work repays their start, in others.

    Threads are enough for a few large sites, whose time goes to arrays, and they take less memory.
    With many sites they would leave cores idle, waiting for the interpreter's lock.
    """

    def __init__(self, sites: Mapping[str, SimulatedSite]) -> None:
        cores = usable_cores()
        permits = sum(len(site.contract.permits_of(name)) for name, site in sites.items())
        processes = max(1, min(cores, len(sites), permits // _PERMITS_PER_PROCESS))
        # Dealt by size, with the least for this process, which is the coordinator's as well.
        ordered = sorted(sites, key=lambda name: -sites[name].size)
        shares = [sorted(ordered[first::processes]) for first in reversed(range(processes))]
        threads = -(-cores // processes)
        self._own, *others = (_Group({n: sites[n] for n in share}, threads) for share in shares)
        self._workers = {Worker(group): set(group.sites) for group in others}

    def gather(
        self, method: str, *arguments: Any, meanwhile: Callable[[], object] | None = None
    ) -> dict[str, Any]:
        """Every group's outcome, in the order of the sites' names."""
        try:
            others = [worker.submit(method, *arguments) for worker in self._workers]
            outcomes = getattr(self._own, method)(*arguments)
            if others and meanwhile:
                meanwhile()
            for other in others:
                outcomes |= other.result()
        except BaseException:
            self.close()
            raise
        return dict(sorted(outcomes.items()))

    def deliver(self, messages: Mapping[str, bytes]) -> Iterator[tuple[str, bytes]]:
        """A few messages at a time, so that they are never all in memory."""

        def there(worker: Worker, sites: list[str]) -> dict[str, bytes]:
            return worker.submit("answer", {site: messages[site] for site in sites}).result()

        # A process's next messages are sealed while it answers the last.
        feeders = [ThreadPoolExecutor(2) for _ in self._workers]
        batch = 2 * self._own.threads - 1
        try:
            asked = set()
            for feeder, (worker, held) in zip(feeders, self._workers.items(), strict=True):
                sites = [site for site in messages if site in held]
                batches = (sites[start : start + batch] for start in range(0, len(sites), batch))
                asked |= {feeder.submit(there, worker, each) for each in batches}
            for reply in self._own.exchange.deliver(messages):
                yield reply
                for done in [each for each in asked if each.done()]:
                    asked.remove(done)
                    yield from done.result().items()
            for done in as_completed(asked):
                yield from done.result().items()
        finally:
            for feeder in feeders:
                feeder.shutdown(wait=False, cancel_futures=True)

    def close(self) -> None:
        """End the processes, and let go of the sites' data."""
        for worker in self._workers:
            worker.close()
        self._own, self._workers = _Group({}, 1), {}


def _sources(local: Local, without: Collection[Path]) -> dict[str, Any]:
    if not isinstance(local, Mapping):
        return dict(sorted(find_sites(Path(local), without).items()))
    if not local or not all(isinstance(name, str) and name for name in local):
        raise InputError("`local` must map each site's name to its file or data frame.")
    return {
        name: Path(source) if isinstance(source, str | PathLike) else source
        for name, source in sorted(local.items())
    }
