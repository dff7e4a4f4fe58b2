"""How much of the machine this process may use."""

import os


def usable_cores() -> int:
    """A cluster's scheduler, or `taskset`, may allow fewer than the machine has."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
