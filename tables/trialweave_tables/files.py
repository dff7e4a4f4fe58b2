"""What every reader shares: the limits on input, and the step from bytes to text."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from charset_normalizer import from_bytes

from trialweave_protocol.errors import InputError

MOST_BYTES = 2_000_000_000
MOST_ROWS = 20_000_000
MOST_COLUMNS = 20_000
MOST_CELLS = 500_000_000


class Source(NamedTuple):
    """A data file, and what `read_table` was told of it."""

    path: Path
    expected: Collection[str]
    only: Collection[str] | None
    sheet: str | None
    encoding: str | None
    numbers: Collection[str]
    undecided: Collection[str]


@contextmanager
def opening(path: Path, most_bytes: int) -> Iterator[None]:
    """Check a file before reading it, and put the operating system's complaints in plain words."""
    if "\0" in str(path):
        raise InputError(f"{str(path)!r} is not a file's name. Type it again.")
    try:
        size = path.stat().st_size
        if not path.is_file():
            raise InputError(f"{path} is not a file. Give the path of the file itself.")
        if size == 0:
            raise InputError(f"{path} is empty. Save or export it again.")
        if size > most_bytes:
            raise InputError(f"{path} is larger than the limit of {most_bytes // 10**6:,} MB.")
        yield
    except FileNotFoundError:
        raise InputError(f"{path} does not exist. Check the name and the folder.") from None
    except UnicodeError:
        raise not_text(path) from None
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror or error}.") from None


def check_shape(name: str, n_rows: int, n_columns: int, most_cells: int = MOST_CELLS) -> None:
    if n_columns > MOST_COLUMNS:
        raise too_many(name, MOST_COLUMNS, "columns")
    if n_rows > MOST_ROWS:
        raise too_many(name, MOST_ROWS, "rows")
    if n_rows * n_columns > most_cells:
        raise too_many(name, most_cells, "cells")


def too_many(name: str, most: int, what: str) -> InputError:
    return InputError(
        f"{name} is over the limit of {most:,} {what}. Export only the rows and columns in use."
    )


def encoding_of(content: bytes, path: Path) -> str:
    # Codes and numbers look like noise to a model of prose, so the first that decodes them wins.
    documented = ["utf_8", "utf_16", "utf_32", "cp1252"]
    options: dict[str, Any] = {"steps": 1, "chunk_size": 1, "preemptive_behaviour": False}
    if not (match := from_bytes(content, cp_isolation=documented, threshold=10, **options).best()):
        raise not_text(path)
    return match.encoding


def not_text(path: Path) -> InputError:
    return InputError(
        f"{path} is not readable text. Save it as UTF-8, or give it the suffix of its real format. "
        "For a site's data, `encoding` under [data] in site.toml can name another code page."
    )


@contextmanager
def parsing(path: Path, kind: str) -> Iterator[None]:
    """Around a library's reader, which on a damaged file may raise anything."""
    try:
        yield
    except (InputError, MemoryError, PermissionError):
        raise
    except Exception as error:
        raise InputError(
            f"{path} is not a readable {kind} file ({str(error) or type(error).__name__}). "
            "Export it again, or save it as CSV."
        ) from None


def no_rows(source: str) -> InputError:
    return InputError(f"{source} is empty: it needs a row of column names and rows of data.")
