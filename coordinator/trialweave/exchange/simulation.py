"""Simulated sites: the one place where the coordinator's package touches the site's."""

import shutil
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, Literal

from trialweave.exchange import Exchange, require_named_sites
from trialweave.exchange.in_process import InProcessExchange
from trialweave_protocol.errors import InputError
from trialweave_protocol.keys import Manifest
from trialweave_protocol.permits import Contract, PolicyName
from trialweave_protocol.plan import Plan
from trialweave_site.forecast import forecast
from trialweave_site.operations import module_of
from trialweave_site.release.approval import Changed
from trialweave_site.release.gate import Gate
from trialweave_site.simulated import SimulatedSite, find_sites
from trialweave_tables.keyfiles import create_keys, read_keys

Local = str | PathLike[str] | Mapping[str, Any]
Over = Literal["in-process", "flower"]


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
    ) -> None:
        """`without` are resolved paths in a `local` folder that are not sites' files."""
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
        self._sites = {
            name: SimulatedSite(name, source, contract, policy, plan.seed, state / f"site-{number}")
            for number, (name, source) in enumerate(sources.items(), start=1)
        }
        try:
            self._studies = {name: site.approved() for name, site in self._sites.items()}
        except Changed:
            raise InputError(
                f"{folder.parent} holds a run on other data, or under another policy. "
                "Use a new output folder."
            ) from None
        keys = {name: study.site.keys.public for name, study in self._studies.items()}
        self.manifest = Manifest(format=1, coordinator=self.keys.public, sites=keys)

    @contextmanager
    def exchange(self, over: Over) -> Iterator[Exchange]:
        if over == "in-process":
            gates = {name: Gate(s.site, self.manifest, s) for name, s in self._studies.items()}
            yield InProcessExchange({name: gate.handle for name, gate in gates.items()})
            return
        from trialweave.exchange.loopback import loopback_federation

        factories = {name: partial(s.handler, self.manifest) for name, s in self._sites.items()}
        operations = {p.operation for study in self._studies.values() for p in study.permits}
        with loopback_federation(
            factories, preload=sorted(set(map(module_of, operations)))
        ) as exchange:
            yield exchange

    def forecast(self) -> list[str]:
        """A paragraph for each analysis at each trial."""
        return [str(each) for study in self._studies.values() for each in forecast(study)]


def _sources(local: Local, without: Collection[Path]) -> dict[str, Any]:
    if not isinstance(local, Mapping):
        return dict(sorted(find_sites(Path(local), without).items()))
    if not local or not all(isinstance(name, str) and name for name in local):
        raise InputError("`local` must map each site's name to its file or data frame.")
    return {
        name: Path(source) if isinstance(source, str | PathLike) else source
        for name, source in sorted(local.items())
    }
