"""A site: its data, its policy, its keys and its ledger."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from trialweave_protocol.keys import PrivateKeys
from trialweave_protocol.policies import PolicyName
from trialweave_site.cohort.dataset import Dataset
from trialweave_site.release.ledger import Ledger
from trialweave_site.settings import Settings
from trialweave_tables.keyfiles import create_keys, read_keys

LEDGER = "ledger.sqlite"


@dataclass(frozen=True)
class Site:
    name: str
    dataset: Dataset
    keys: PrivateKeys
    ledger: Ledger
    seed: bytes  # stays here: whoever knew it could redraw the noise
    policy: PolicyName = "standard"
    review: bool = False
    budget: int | None = None
    privacy_budget: float | None = None
    published: tuple[str, ...] = ()
    smallest_pool: int = 2
    fewest_sites: int = 1

    @classmethod
    def open(cls, folder: Path, state: Path) -> Self:
        """`folder` has site.toml, and `state` the keys and the ledger."""
        settings, keys = Settings.read(folder), read_keys(state)
        return cls(
            name=settings.name,
            dataset=Dataset.read(folder, settings),
            keys=keys,
            ledger=ledger_in(state, keys),
            seed=keys.derive("seed"),
            policy=settings.policy,
            review=settings.review,
            budget=settings.budget,
            privacy_budget=settings.privacy_budget,
            published=settings.published,
            smallest_pool=settings.smallest_pool,
            fewest_sites=settings.fewest_sites,
        )


def set_up(folder: Path, durable: bool = True) -> Path:
    """Give a folder new keys and an empty ledger."""
    folder.mkdir(parents=True, exist_ok=True)
    ledger_in(folder, create_keys(folder), durable).create()
    return folder


def ledger_in(folder: Path, keys: PrivateKeys, durable: bool = True) -> Ledger:
    return Ledger(folder / LEDGER, keys.derive("audit"), durable)
