"""Private keys on disk, readable by their owner only."""

import errno
import os
import shlex
from pathlib import Path
from tempfile import NamedTemporaryFile

from trialweave_protocol.errors import InputError
from trialweave_protocol.keys import PrivateKeys
from trialweave_tables.stored import read_stored, write_whole

KEYS = "keys.json"


def create_keys(folder: Path) -> PrivateKeys:
    keys, path = PrivateKeys.generate(), folder / KEYS
    if path.exists():
        raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), str(path))
    write_whole(path, keys.to_bytes(), private=True)
    return keys


def rotate_keys(folder: Path) -> PrivateKeys:
    keys = read_keys(folder).rotated()
    write_whole(folder / KEYS, keys.to_bytes(), private=True)
    return keys


def read_keys(folder: Path) -> PrivateKeys:
    path = folder / KEYS
    if not path.is_file():
        raise InputError(f"{path} is missing. Check the folder, or restore a backup.")
    if open_to_others(path) and _keeps_permissions(folder):
        raise InputError(f"{path} can be read by others. Run: chmod 600 {shlex.quote(str(path))}")
    return read_stored(PrivateKeys, path, "a file of keys", "Restore it from a backup")


def open_to_others(path: Path) -> bool:
    return os.name == "posix" and bool(path.stat().st_mode & 0o077)


def _keeps_permissions(folder: Path) -> bool:
    """A Windows drive under WSL, or a network folder, shows one mode for all, whatever is asked."""
    try:
        with NamedTemporaryFile(dir=folder) as private:
            return not open_to_others(Path(private.name))
    except OSError:
        return True
