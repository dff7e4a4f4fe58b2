"""Letting an analysis name a covariate in another letter case than [covariates] does."""

from collections.abc import Collection
from typing import Any

from trialweave_protocol.sections import spelt

# The keys, at any depth of an analysis, whose values or own keys are covariates' names.
_NAMING = frozenset(
    {
        *("covariates", "moderators", "adjust", "confounders", "subgroups", "splines"),
        *("trial_moderators", "means", "sds", "expected", "prespecified"),
    }
)


def with_covariates_spelt(plan: Any) -> Any:
    if not isinstance(plan, dict):
        return plan
    plan = {spelt(key, ["covariates", "analyses"], plan): value for key, value in plan.items()}
    names, analyses = plan.get("covariates"), plan.get("analyses")
    if not isinstance(names, dict) or not isinstance(analyses, dict):
        return plan
    return plan | {"analyses": {name: _within(each, names) for name, each in analyses.items()}}


def _within(options: Any, names: Collection[str]) -> Any:
    if not isinstance(options, dict):
        return options
    return {
        key: (_named if spelt(key, _NAMING) in _NAMING else _within)(value, names)
        for key, value in options.items()
    }


def _named(given: Any, names: Collection[str]) -> Any:
    if isinstance(given, dict):
        return {spelt(name, names, given): value for name, value in given.items()}
    if isinstance(given, list | tuple):
        return [spelt(name, names) for name in given]
    return spelt(given, names)
