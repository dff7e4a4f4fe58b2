"""A published estimator is a recipe: what it needs of each source, and its fit from the sums."""

from collections.abc import Callable, Sequence
from importlib import import_module
from typing import NamedTuple

from trialweave.analyses.fusion.result import Fit
from trialweave.analyses.fusion.sources import Sources, unusable
from trialweave.analyses.fusion.sums import Regression, Sums
from trialweave.analyses.steps import Steps, together


class Evidence(NamedTuple):
    trials: Sums
    observational: Sequence[Sums]
    between: float = 0.0  # the variance that differences among trials leave in their mean


class Recipe(NamedTuple):
    trials: Regression
    observational: Sequence[Regression]
    fit: Callable[[Evidence], Fit]


def recipe_of(estimator: str, sources: Sources) -> Recipe:
    module = import_module(f"{__package__}.{estimator.replace('-', '_')}")
    recipe: Recipe = module.recipe(sources)
    return recipe


def evidence_for(recipe: Recipe, sources: Sources) -> Steps[Evidence]:
    site = sources.observational
    trials, *observational = yield from together(
        sources.trials.regress(sources.comparison(recipe.trials)),
        *map(site.regress, recipe.observational),
    )
    for answer in observational:
        if isinstance(answer, str):
            raise unusable(site.name, answer)
    return Evidence(trials.total, observational)
