"""How each operation's statistics are computed.

An operation is a function of its request and its cohort, and of nothing else: it has no policy, no
secret and no way out. It is in the module named like the request's, and is imported when first
needed, so that a regression does not pay for the learners.
"""

from collections.abc import Callable
from importlib import import_module
from threading import Lock
from typing import Any

from trialweave_protocol.operations import function_name, module_name

_IMPORTING = Lock()  # simulated sites share a process, and must not see a half-imported library


def module_of(operation: str) -> str:
    return f"{__name__}.{module_name(operation)}"


def computation(operation: str) -> Callable[..., Any]:
    with _IMPORTING:
        return getattr(import_module(module_of(operation)), function_name(operation))
