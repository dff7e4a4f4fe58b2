"""A site: its data, its policy, its keys and its ledger."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from trialweave_protocol.errors import InputError
from trialweave_protocol.keys import PrivateKeys
from trialweave_protocol.policies import PolicyName
from trialweave_protocol.schemas import schema_text
from trialweave_site.cohort.dataset import Dataset
from trialweave_site.drafting import draft_settings
from trialweave_site.release.ledger_file import Ledger
from trialweave_site.settings import SETTINGS, Settings
from trialweave_tables.drafts import write_draft
from trialweave_tables.keyfiles import KEYS, create_keys, open_to_others, read_keys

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
        settings, keys = Settings.read(folder), site_keys(state)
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


def has_history(folder: Path) -> bool:
    """Whether the folder has, or has had, keys and a ledger."""
    tally = Ledger(folder / LEDGER, b"").tally_file
    return any(path.exists() for path in (folder / KEYS, folder / LEDGER, tally))


def site_keys(folder: Path) -> PrivateKeys:
    if not (folder / KEYS).exists():
        cure = "restore" if has_history(folder) else "init, or give --site FOLDER"
        raise InputError(f"{folder / KEYS} is missing. Run: trialweave-site {cure}")
    return read_keys(folder)


def found(folder: Path, name: str | None, data: Path | None) -> None:
    """Set up a new site. An existing site.toml is kept."""
    if has_history(folder):
        raise InputError(
            f"The site in {folder.resolve()} is set up already, and nothing was changed. If its "
            "keys or its ledger are lost, run: trialweave-site restore"
        )
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / SETTINGS).exists():
        draft = draft_settings(folder, name or folder.resolve().name, data)
        write_draft(folder / SETTINGS, draft, schema_text(Settings))
    # A mistake in the settings must come to light before there are keys.
    Settings.read(folder)
    set_up(folder)


def unprotected(folder: Path) -> list[str]:
    """A warning, where the folder ignores permissions and so nothing here can mend it."""
    warning = (
        f"Warning: {folder.resolve()} ignores file permissions, as Windows drives under WSL and "
        f"network folders do. Whoever can open it can read {KEYS}. Ask IT who that is."
    )
    return [warning] * open_to_others(folder / KEYS)


def ledger_of(folder: Path) -> Ledger:
    return ledger_in(folder, site_keys(folder))


def set_up(folder: Path, durable: bool = True) -> Path:
    """Give a folder new keys and an empty ledger."""
    folder.mkdir(parents=True, exist_ok=True)
    ledger_in(folder, create_keys(folder), durable).create()
    return folder


def ledger_in(folder: Path, keys: PrivateKeys, durable: bool = True) -> Ledger:
    return Ledger(folder / LEDGER, keys.derive("audit"), durable, tallied=durable)
