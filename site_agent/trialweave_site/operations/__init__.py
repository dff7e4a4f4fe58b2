"""How each operation's statistics are computed.

An operation is a function of its request and its cohort, and of nothing else: it has no policy, no
secret and no way out. It is in the module named like the request's, and is imported when first
needed, so that a regression does not pay for the learners.
"""

from collections.abc import Callable
from importlib import import_module
from threading import Lock
from typing import Any

from trialweave_protocol.operations import function_name, module_name, requests
from trialweave_protocol.operations.base import FixedRequest

_IMPORTING = Lock()  # simulated sites share a process, and must not see a half-imported library


def module_of(operation: str) -> str:
    return f"{__name__}.{module_name(operation)}"


def computation(operation: str) -> Callable[..., Any]:
    with _IMPORTING:
        compute = getattr(import_module(module_of(operation)), function_name(operation))
        kind = requests()[operation]
        if not (kind.of_everyone and issubclass(kind, FixedRequest) and kind.portion):
            return compute
        from trialweave_site.cohort.pseudo_outcomes import scored

    return lambda request, cohort: compute(request, scored(cohort))
