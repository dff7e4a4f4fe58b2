"""Everything that a site can be asked. Each module says what its answers disclose."""

from functools import cache
from importlib import import_module
from pkgutil import iter_modules
from typing import Any

from trialweave_protocol.operations.base import Request


@cache
def requests() -> dict[str, type[Request[Any]]]:
    """Every request that this package's modules define, by its operation's name."""
    return {
        kind.operation: kind
        for module in iter_modules(__path__)
        for kind in vars(import_module(f"{__name__}.{module.name}")).values()
        if isinstance(kind, type) and issubclass(kind, Request) and hasattr(kind, "operation")
    }


def module_name(operation: str) -> str:
    """The site's and the numerics' code for an operation is in modules named like its request's."""
    return requests()[operation].__module__.rpartition(".")[2]


def function_name(operation: str) -> str:
    return operation.replace("-", "_")
