"""How each operation's answer is computed.

An operation is a function of its request and a `Context`. It is found by name when first needed,
so that a regression does not pay for importing the learners.
"""

from collections.abc import Callable, Iterable
from pkgutil import resolve_name
from threading import Lock
from typing import Any

_FUNCTIONS = {
    "summarise": "summarise:summarise",
    "evaluate": "summarise:evaluate",
    "regress": "regress:regress_alone",
    "score": "regress:score",
    "fit-effect": "learn:fit_effect",
    "borrow": "learn:borrow_effect",
    "fit-arms": "weigh:fit_arms",
    "weigh": "weigh:weigh",
}
_IMPORTING = Lock()  # simulated sites share a process, and must not see a half-imported library


def computation(operation: str) -> Callable[..., Any]:
    with _IMPORTING:
        return resolve_name(f"{__name__}.{_FUNCTIONS[operation]}")


def modules_for(operations: Iterable[str]) -> list[str]:
    return sorted({f"{__name__}.{_FUNCTIONS[each].partition(':')[0]}" for each in operations})
