"""Files that trialweave writes for itself or for another party."""

import codecs
import getpass
import logging
import os
import secrets
import subprocess
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from pydantic import ValidationError

from trialweave_protocol.errors import InputError, is_later, later_version
from trialweave_protocol.wire import Wire
from trialweave_tables.files import opening

# The largest envelope, in base 64.
MOST_BYTES = 161_000_000
# Parsing takes memory by the value, and the largest manifest has about 5,000.
MOST_VALUES = 100_000

Stored = TypeVar("Stored", bound=Wire)

_log = logging.getLogger("trialweave.files")


def create_private(path: Path) -> None:
    """An empty file for its owner alone, as far as its folder can keep others out."""
    path.touch(mode=0o600, exist_ok=False)
    if sys.platform == "win32":
        # Windows ignores the mode. The other two are the system and its administrators.
        grants = [f"{who}:F" for who in (getpass.getuser(), "*S-1-5-18", "*S-1-5-32-544")]
        program = Path(os.environ["SYSTEMROOT"], "System32", "icacls.exe")
        command = [program, path, "/grant:r", *grants, "/inheritance:r"]
        if subprocess.run(command, capture_output=True).returncode:
            _log.warning("%s cannot be closed to other users. Check who can open it.", path.parent)


def path_from(folder: Path, path: Path) -> str:
    """Relative, so that the two can move together, unless they are on different drives."""
    try:
        return Path(os.path.relpath(path, folder)).as_posix()
    except ValueError:
        return path.absolute().as_posix()


def write_whole(path: Path, content: bytes, *, private: bool = False) -> None:
    """A reader, a crash or a full disk finds the old file or the new one, never a part."""
    draft = path.with_name(f".{secrets.token_hex(8)}.part")
    try:
        if private:
            create_private(draft)
        with draft.open("wb") as stream:
            stream.write(content)
            stream.flush()
            os.fsync(stream.fileno())
        draft.replace(path)
        _sync_folder(path.parent)
    except OSError as error:
        draft.unlink(missing_ok=True)
        raise InputError(
            f"{path} cannot be written: {error.strerror}. Check the folder and the free space."
        ) from None


def _sync_folder(folder: Path) -> None:
    """So that the new name survives a power cut. Windows and some shares cannot be asked to."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def write_public(path: Path, content: Wire) -> None:
    write_whole(path, content.model_dump_json(indent=2).encode() + b"\n")


def read_stored(
    kind: type[Stored], path: Path, what: str, cure: str = "Get a fresh copy"
) -> Stored:
    """`what` completes "it is not ...", such as "a site's enrolment"."""
    with opening(path, MOST_BYTES):
        # Editors and mail programs on Windows may add a byte-order mark.
        content = path.read_bytes().removeprefix(codecs.BOM_UTF8)
    damaged = InputError(f"{path} is damaged, or is not {what}. {cure}.")
    if content.count(b",") + content.count(b"[") + content.count(b"{") > MOST_VALUES:
        raise damaged
    try:
        return kind.model_validate_json(content)
    except ValidationError as failure:
        if any(e["loc"] == ("format",) and is_later(e["input"]) for e in failure.errors()):
            raise later_version(path) from None
        raise damaged from None


def stamps(paths: Iterable[Path]) -> list[tuple[int, ...]]:
    """Something that changes whenever one of these files does."""
    return [(s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in map(Path.stat, paths)]
