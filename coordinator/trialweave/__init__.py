"""Federated analysis of clinical trials: `trialweave.run(plan, local=...)`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trialweave.results import Results
    from trialweave.rounds.runner import Waiting
    from trialweave.running import run
    from trialweave_protocol.errors import InputError

__all__ = ["InputError", "Results", "Waiting", "run"]

_HOMES = {
    "InputError": "trialweave_protocol.errors",
    "Results": "trialweave.results",
    "Waiting": "trialweave.rounds.runner",
    "run": "trialweave.running",
}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `trialweave --help` does not wait for pandas.
    if name == "learners":
        return import_module("trialweave.learners")
    if name not in _HOMES:
        raise AttributeError(f"module 'trialweave' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
