"""Private keys on disk, readable by their owner only."""

import os
import shlex
from pathlib import Path

from trialweave_protocol.errors import InputError
from trialweave_protocol.keys import PrivateKeys
from trialweave_tables.stored import read_stored, write_whole

KEYS = "keys.json"


def create_keys(folder: Path) -> PrivateKeys:
    keys, path = PrivateKeys.generate(), folder / KEYS
    path.touch(mode=0o600, exist_ok=False)
    path.write_bytes(keys.to_bytes())
    return keys


def rotate_keys(folder: Path) -> PrivateKeys:
    keys = read_keys(folder).rotated()
    write_whole(folder / KEYS, keys.to_bytes(), private=True)
    return keys


def read_keys(folder: Path) -> PrivateKeys:
    path = folder / KEYS
    if not path.is_file():
        raise InputError(f"{path} is missing. Run `init` in that folder, or restore a backup.")
    if os.name == "posix" and path.stat().st_mode & 0o077:
        raise InputError(f"{path} can be read by others. Run: chmod 600 {shlex.quote(str(path))}")
    return read_stored(PrivateKeys, path, "a file of keys", "Restore it from a backup")
