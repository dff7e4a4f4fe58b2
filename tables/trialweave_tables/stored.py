"""Files that trialweave writes for itself or for another party."""

import os
import secrets
from collections.abc import Iterable
from pathlib import Path
from typing import TypeVar

from pydantic import ValidationError

from trialweave_protocol.errors import InputError
from trialweave_protocol.wire import Wire
from trialweave_tables.files import opening

# The largest envelope, in base 64.
MOST_BYTES = 81_000_000

Stored = TypeVar("Stored", bound=Wire)


def write_whole(path: Path, content: bytes, *, private: bool = False) -> None:
    """A reader, a crash or a full disk finds the old file or the new one, never a part."""
    draft = path.with_name(f".{secrets.token_hex(8)}.part")
    try:
        draft.touch(mode=0o600 if private else 0o666, exist_ok=False)
        with draft.open("wb") as stream:
            stream.write(content)
            stream.flush()
            os.fsync(stream.fileno())
        draft.replace(path)
    except OSError as error:
        draft.unlink(missing_ok=True)
        raise InputError(
            f"{path} cannot be written: {error.strerror}. Check the folder and the free space."
        ) from None


def write_public(path: Path, content: Wire) -> None:
    write_whole(path, content.model_dump_json(indent=2).encode() + b"\n")


def read_stored(kind: type[Stored], path: Path, what: str) -> Stored:
    """`what` completes "it is not ...", such as "a site's enrolment"."""
    with opening(path, MOST_BYTES):
        content = path.read_bytes()
    try:
        return kind.model_validate_json(content)
    except ValidationError as failure:
        errors = failure.errors()
        if any(each["loc"] == ("format",) and each["type"] == "literal_error" for each in errors):
            raise InputError(f"{path} is from a later version. Upgrade trialweave.") from None
        raise InputError(f"{path} is damaged, or is not {what}. Get a fresh copy.") from None


def stamps(paths: Iterable[Path]) -> list[tuple[int, ...]]:
    """Something that changes whenever one of these files does."""
    return [(s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in map(Path.stat, paths)]
