"""Sparing a run the upkeep of its memory."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

SELDOM = 2_000_000  # new objects between two of the garbage collector's searches
_LARGEST_REUSED = 32_000_000  # bytes; glibc's limit is 32 MiB


@contextmanager
def little_upkeep() -> Iterator[None]:
    """Most objects are the libraries' or the sites' answers, and last as long as a run."""
    # glibc hands a freed block back to the system, to be faulted in again, unless it has already
    # seen a larger one freed.
    bytes(_LARGEST_REUSED)
    usual = gc.get_threshold()
    gc.set_threshold(SELDOM)
    try:
        yield
    finally:
        gc.set_threshold(*usual)
