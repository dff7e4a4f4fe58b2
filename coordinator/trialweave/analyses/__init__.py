"""Analyses: generators that yield requests, are sent the answers, and return a typed result.

A method's module has `analyse(options, plan, federation)` and its `Result` class, and `predict`
if it gives effects for profiles. It is imported only when a plan uses it.
"""

from importlib import import_module
from types import ModuleType

_MODULES = {
    "two-stage": "meta.two_stage",
    "one-stage": "meta.one_stage",
    "aggregate": "meta.aggregate",
    "network": "network",
    "subgroups": "subgroups",
    "cate": "cate",
    "rule": "rule",
    "transport": "transport",
    "fusion": "fusion",
}


def method_module(method: str) -> ModuleType:
    return import_module(f"{__name__}.{_MODULES[method]}")
