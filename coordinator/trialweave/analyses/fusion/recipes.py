"""A published estimator is a recipe: its fit from the sums on its design's columns."""

from collections.abc import Callable, Sequence
from importlib import import_module
from typing import NamedTuple

from trialweave.analyses.fusion.gathering import Gathered
from trialweave.analyses.fusion.result import Fit
from trialweave_numerics.fusion.sums import Sums


class Evidence(NamedTuple):
    trials: Sums
    observational: Sequence[Sums]
    between: float = 0.0  # the variance that differences among trials leave in their mean


Recipe = Callable[[Evidence], Fit]


def recipe_of(estimator: str, gathered: Gathered) -> Recipe:
    module = import_module(f"{__package__}.{estimator.replace('-', '_')}")
    recipe: Recipe = module.recipe(gathered.schedule.designs[estimator], gathered)
    return recipe
