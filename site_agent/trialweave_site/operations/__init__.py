"""How each operation's answer is computed.

An operation is a function of its request and a `Context`, in the module named like the request's.
It is imported when first needed, so that a regression does not pay for the learners.
"""

from collections.abc import Callable
from importlib import import_module
from threading import Lock
from typing import Any

from trialweave_protocol.operations import requests

_IMPORTING = Lock()  # simulated sites share a process, and must not see a half-imported library


def module_of(operation: str) -> str:
    return f"{__name__}.{requests()[operation].__module__.rpartition('.')[2]}"


def computation(operation: str) -> Callable[..., Any]:
    with _IMPORTING:
        return getattr(import_module(module_of(operation)), operation.replace("-", "_"))
