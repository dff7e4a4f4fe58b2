"""The names and order of a regression's columns and counts, on which both sides rely.

For each arm but the control, the columns are its indicator and that times each moderating term.
Then comes every term. Terms are centred in their trial.
"""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from trialweave_protocol.cohorts import CohortDefinition
from trialweave_protocol.operations.standing import SURELY_SOMEONE
from trialweave_protocol.wire import Flags

# The models: without interactions, with them, linear for risk differences, and a meta-regression.
OVERALL, MODERATED, DIFFERENCES, REGRESSED = "overall", "moderated", "differences", "regressed"
TREATMENT, INTERCEPT = "treatment", "(intercept)"
# Where nobody reaches the horizon, an arm's curve has ended if fewer than this share were censored.
_NEGLIGIBLE_CENSORING = 0.1

Centres = dict[str, float | str]


def key_of(term: str) -> str:
    return f"{TREATMENT}:{term}"


def effect_keys(rows: CohortDefinition) -> list[str]:
    return [TREATMENT, *map(key_of, rows.moderating_terms)]


def effects_width(rows: CohortDefinition) -> int:
    return (rows.arms - 1) * (1 + len(rows.moderating_terms))


def width_of(rows: CohortDefinition) -> int:
    return effects_width(rows) + len(rows.terms)


def has_differences(rows: CohortDefinition) -> bool:
    """Whether a linear model is fitted too, since predictions are risk differences."""
    return rows.kind.has_events and rows.family in ("logistic", "poisson")


def has_pseudo_values(rows: CohortDefinition) -> bool:
    return rows.kind.has_follow_up and rows.family == "linear"


def pseudo_range(rows: CohortDefinition) -> float:
    """The most that the mean of pseudo-values can be: the horizon, or a chance of 1."""
    return (rows.model.horizon or 1.0) if rows.measure == "restricted-mean-difference" else 1.0


def pseudo_part(rows: CohortDefinition) -> float | None:
    """What one event moves their total by. A part taken from the rows would date a lone event."""
    if not has_pseudo_values(rows):
        return None
    return pseudo_range(rows) / (2 if rows.measure == "restricted-mean-difference" else 1)


def event_sign(rows: CohortDefinition) -> int:
    """The gate shifts events, and an event lowers survival. With the wrong sign, the noise in an
    estimate would cancel that in the count of events."""
    return -1 if rows.measure in ("restricted-mean-difference", "survival-difference") else 1


def visit_key(visit: str) -> str:
    return f"visit[{visit}]"


def visit_models(rows: CohortDefinition) -> dict[str, str]:
    """The overall model again at each other visit of a repeated outcome, and that visit."""
    return {visit_key(v): v for v in rows.visits if rows.outcome and v != rows.outcome.at}


def model_names(rows: CohortDefinition) -> list[str]:
    return [OVERALL, *[MODERATED] * bool(rows.moderators), *[DIFFERENCES] * has_differences(rows)]


def has_interactions(rows: CohortDefinition, model: str) -> bool:
    return bool(rows.moderators) and model in (MODERATED, DIFFERENCES)


def number_terms(rows: CohortDefinition) -> list[str]:
    return rows.terms_of([name for name, each in rows.modelled.items() if not each.levels])


def cells(rows: CohortDefinition) -> list[str]:
    """What is counted in each arm: each level, and who is off a moderating number's median."""
    return [
        cell
        for name, each in rows.modelled.items()
        for cell in each.cells(name) or [name] * (name in rows.moderators)
    ]


def term_means(
    rows: CohortDefinition, counts: ArrayLike, numbers: Sequence[float | None], people: float
) -> dict[str, float]:
    """A trial's, among those who have each term. `counts` are of `cells`, and of all arms together.

    A term that nobody has is left out.
    """
    counted = dict(zip(cells(rows), np.clip(counts, 0, None).tolist(), strict=True))
    given = zip(number_terms(rows), numbers, strict=True)
    means = {term: mean for term, mean in given if mean is not None}
    for name, each in rows.modelled.items():
        levels = each.cells(name)
        if known := max(people, 1) if rows.complete else sum(counted[level] for level in levels):
            means |= {level: min(counted[level] / known, 1) for level in levels[1:]}
    return means


def comparable_terms(rows: CohortDefinition, counts: ArrayLike, exact: bool) -> Flags:
    """The moderating terms for which every arm has people to compare, by the counts of `cells`."""
    fewest = np.reshape(counts, (-1, rows.arms)).min(axis=1)
    filled = dict(zip(cells(rows), fewest >= (1 if exact else SURELY_SOMEONE), strict=True))
    flags = []
    for name in rows.moderators:
        levels = rows.covariates[name].level_names
        reference = filled[f"{name}[{levels[0]}]" if levels else name]
        flags += [reference and filled.get(term, True) for term in rows.terms_of([name])]
    return np.array(flags, dtype=bool)


def falls_short(follow_up: ArrayLike, sizes: ArrayLike, exact: bool, fewest: int = 0) -> bool:
    """From each arm's people followed to the horizon, and then those censored before it.

    It takes `fewest` censored people. With a handful, deaths may be why nobody is left.
    """
    followed, censored = np.reshape(follow_up, (2, -1))
    least = 1 if exact else SURELY_SOMEONE
    enough = np.maximum(max(least, fewest), _NEGLIGIBLE_CENSORING * np.asarray(sizes))
    return bool(((followed < least) & (censored >= enough)).any())


def moderators_only(rows: CohortDefinition) -> CohortDefinition:
    covariates = {name: rows.covariates[name] for name in rows.moderators}
    return CohortDefinition(covariates=covariates, model=rows.model)


def centres(rows: CohortDefinition, means: Mapping[str, float]) -> tuple[Centres, dict[str, float]]:
    """Where `treatment` is reported, in words and by term. `means` are the terms' pooled means."""
    moderators, at = moderators_only(rows), Centres()
    for name, each in moderators.covariates.items():
        mean = means.get(name, 0) * each.scale
        number = mean if each.center is None else each.center
        at[name] = each.level_names[0] if each.levels else number
    profile = np.array([[0 if isinstance(value, str) else value for value in at.values()]], float)
    return at, dict(zip(moderators.terms, moderators.expand(profile)[0].tolist(), strict=True))
