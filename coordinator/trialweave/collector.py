"""Python's garbage collector, which would search the same live objects again and again."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

SELDOM = 500_000  # new objects between two searches
SELDOMER = 50  # searches of the younger objects between two of all


@contextmanager
def seldom_collecting() -> Iterator[None]:
    """Most objects are the libraries' or the sites' answers, and last as long as a run."""
    usual = gc.get_threshold()
    gc.set_threshold(SELDOM, usual[1], SELDOMER)
    try:
        yield
    finally:
        gc.set_threshold(*usual)
