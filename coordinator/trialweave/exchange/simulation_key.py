"""The key behind simulated sites' noise. A plan's seed is published, so it cannot serve alone."""

import os
import secrets
from contextlib import suppress
from pathlib import Path

from platformdirs import user_state_path

from trialweave_protocol.errors import InputError

VARIABLE = "TRIALWEAVE_SIMULATION_KEY"


def simulation_key() -> str:
    """From the environment, or else a random one that is made once and kept for the user."""
    if key := os.environ.get(VARIABLE):
        return key
    path = user_state_path("trialweave") / "simulation.key"
    try:
        if not path.exists():
            _create(path)
        return path.read_text(encoding="ascii").strip()
    except OSError as error:
        raise InputError(
            f"{path}, which holds the key of simulated sites, cannot be used ({error.strerror}). "
            f"Set {VARIABLE} to a long random text, and keep that secret."
        ) from None


def _create(path: Path) -> None:
    """Whole or not at all, and if two runs start together, one key serves both."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    draft = path.with_suffix(f".{secrets.token_hex(8)}")
    draft.touch(mode=0o600)
    draft.write_text(secrets.token_hex(32), encoding="ascii")
    with suppress(FileExistsError):
        path.hardlink_to(draft)
    draft.unlink()
