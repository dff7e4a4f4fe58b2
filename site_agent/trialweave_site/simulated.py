"""A site made from a file, a data frame or a site's folder, to try a plan on one machine.

It has the same gate as a deployed site, but throwaway keys, a fresh ledger, a steward who approves
at once, and a secret from the plan's seed and the user's simulation key.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from trialweave_protocol.errors import InputError
from trialweave_protocol.keys import Manifest
from trialweave_protocol.permits import Contract
from trialweave_protocol.policies import PolicyName
from trialweave_site.cohort.dataset import Dataset
from trialweave_site.release.approval import approve
from trialweave_site.release.gate import Gate
from trialweave_site.release.study import Study
from trialweave_site.settings import SETTINGS, Settings
from trialweave_site.site import Site, ledger_in, set_up
from trialweave_tables import SUFFIXES, Table
from trialweave_tables.keyfiles import read_keys

Source = Any  # a path, or a pandas DataFrame


class Changed(InputError):
    """A run was started on other data, or under another policy or key."""


@dataclass(frozen=True)
class SimulatedSite:
    name: str
    source: Source
    contract: Contract
    policy: PolicyName | None  # by default the site's own
    secret: str
    state: Path  # where its keys and ledger are kept

    @property
    def size(self) -> int:
        """Roughly its data's bytes."""
        if not isinstance(self.source, Path):
            return 8 * getattr(self.source, "size", 0)
        files = self.source.iterdir() if self.source.is_dir() else [self.source]
        return sum(file.stat().st_size for file in files if file.is_file())

    def approved(self) -> Study:
        expires = datetime.now(UTC) + timedelta(days=30)
        site = self._site()
        with site.ledger.transaction() as transaction:
            earlier = transaction.approvals().get(self.contract.digest())
        study = approve(site, self.contract, "the simulation", expires, detailed=True)
        if earlier and earlier.data_hash != study.data_hash:
            raise Changed(f"{self.name} has other data than it had")
        if not (isinstance(self.source, Path) and self.source.is_dir()):
            # Its one plan has drawn its cohorts, so the cells would only take up memory.
            table, trials = site.dataset.table, site.dataset.trials
            bare = Dataset(Table(table.name, [], len(table)), trials=trials)
            study.site = replace(site, dataset=bare)
        return study

    def handler(self, manifest: Manifest) -> Callable[[bytes], bytes]:
        """For a process of the site's own, once the plan is approved."""
        return Gate(self._site(), manifest).handle

    def _site(self) -> Site:
        rules: dict[str, Any] = {}
        if isinstance(self.source, Path) and self.source.is_dir():
            settings = Settings.read(self.source)
            dataset = Dataset.read(self.source, settings)
            rules = settings.model_dump(
                include={"policy", "published", "smallest_pool", "fewest_sites"}
            )
        else:
            name = None if isinstance(self.source, Path) else f"the data of {self.name}"
            dataset = Dataset.bare(self.source, [each.rows for each in self.contract.permits], name)
        keys = read_keys(self.state if self.state.exists() else set_up(self.state, durable=False))
        ledger = ledger_in(self.state, keys, durable=False)
        seed = f"{self.secret} {self.name}".encode()
        if self.policy:
            rules["policy"] = self.policy
        return Site(self.name, dataset, keys, ledger, seed, **rules)


def find_sites(path: Path, without: Collection[Path] = ()) -> dict[str, Source]:
    """Each data file in a folder, and each folder with a site.toml, by its site's name."""
    if not path.exists():
        raise InputError(f"{path} does not exist. Give a folder with one data file per site.")
    whole = path.is_file() or (path / SETTINGS).is_file()
    sites: dict[str, Path] = {}
    for entry in [path] if whole else sorted(path.iterdir()):
        # Hidden files, and the lock files that spreadsheets leave, are nobody's data.
        if entry.resolve() in without or (entry.name.startswith((".", "~$")) and not whole):
            continue
        if (entry / SETTINGS).is_file():
            name = Settings.read(entry).name
        elif entry.is_file() and (whole or entry.suffix.lower() in SUFFIXES):
            name = entry.stem
        else:
            continue
        if name in sites:
            raise InputError(f"{sites[name]} and {entry} are both the site {name!r}. Keep one.")
        sites[name] = entry
    if not sites:
        kinds = ", ".join(sorted(SUFFIXES))
        raise InputError(f"{path} has no data file ({kinds}) and no folder with a {SETTINGS}.")
    return sites
