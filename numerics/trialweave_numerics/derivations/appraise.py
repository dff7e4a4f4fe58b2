"""The terms of the diagnostics' regression, and the models that rank people for their groups."""

from collections.abc import Iterator, Sequence
from itertools import combinations, groupby, zip_longest
from typing import Any, NamedTuple

import numpy as np

from trialweave_numerics.derivations import derive
from trialweave_numerics.derivations.average import outcome_part
from trialweave_numerics.derivations.describe import public_axes
from trialweave_numerics.derivations.learn import local_models
from trialweave_numerics.distillation.factors import spikes
from trialweave_numerics.terms.library import library_of
from trialweave_numerics.terms.reference import reference_of
from trialweave_protocol.axes import Axis
from trialweave_protocol.bases import Combination, Curve, Factor, Levels, Ramp, Term
from trialweave_protocol.cohorts import CohortDefinition
from trialweave_protocol.noise import total_noise
from trialweave_protocol.operations.appraise import SumLines
from trialweave_protocol.permits import Permit
from trialweave_protocol.policies import OVERALL_FIGURES
from trialweave_protocol.record import Record

MOST_LINES = 200
MOST_BENDS = 80
PEOPLE_PER_BEND = 80  # counting the lines too
MOST_PAIRED = 12
# The groups tell of a dozen new sums of outcomes, to anyone and to a site that knows its own part.
FEWEST_FOR_GROUPS, FEWEST_BESIDE_A_SITE = 250, 150
MOST_RANKING_MODELS = 12  # of the largest trials; more would add little but length to the request


class Line(NamedTuple):
    name: str | None  # None for a missing value's indicator, which only adjusts the others
    factor: Factor
    height: float  # its rise over one of the plan's units


def lines_of(rows: CohortDefinition, axes: Sequence[Axis]) -> list[Line]:
    """Each covariate has a turn before any has a second, so that a lack of room is shared."""
    own = (list(each) for _, each in groupby(_lines(rows, axes), lambda e: e.factor.covariate))
    turns = [line for turn in zip_longest(*own) for line in turn if line]
    return sorted(turns, key=lambda line: line.name is None)


def linear_factors(rows: CohortDefinition, axes: Sequence[Axis]) -> list[Factor]:
    """Of the linear meta-analysis, the most needed first."""
    return [*(line.factor for line in lines_of(rows, axes)), *spikes(axes)]


def _room_of(record: Record, permit: Permit) -> int:
    """For figures about the outcome in one masked total."""
    people = record.roster.people_in(permit)
    return record.roster.policy(permit).room(people) + OVERALL_FIGURES


def has_groups(record: Record, permit: Permit) -> bool:
    roster = record.roster
    people = roster.people_in(permit)
    others = roster.without_largest_site(permit)
    enough = people >= FEWEST_FOR_GROUPS and others >= FEWEST_BESIDE_A_SITE
    return enough or not roster.policy(permit).guarded


def sum_lines(record: Record, permit: Permit, step: int) -> dict[str, Any]:
    axes, most = public_axes(record), min((_room_of(record, permit) - 1) // 3, MOST_LINES)
    people = record.roster.people_in(permit)
    terms: list[Term] = [(line.factor,) for line in lines_of(permit.rows, axes)[:most]]
    terms += list(_bends(axes))[: np.clip(people // PEOPLE_PER_BEND - len(terms), 0, MOST_BENDS)]
    spreads = reference_of(library_of(axes)).design(terms).std(axis=0)
    sizes = [
        1.0 if any(isinstance(f, Levels) for f in term) else float(f"{max(2 * spread, 0.05):.2g}")
        for term, spread in zip(terms, spreads, strict=True)
    ]
    return {"axes": axes, "part": outcome_part(record, permit), "terms": terms, "sizes": sizes}


def sum_groups(record: Record, permit: Permit, step: int) -> dict[str, Any]:
    if not has_groups(record, permit):
        raise ValueError("the trials have too few people for groups")
    first, overviews = record.permit(SumLines), record.roster.answering(permit).values()
    request = derive(record, first)
    controls = [
        permit.rows.kind.levels(permit.rows, each).means[0] for each in overviews if each.large
    ]
    return {name: getattr(request, name) for name in request.derived} | {
        "centre": float(np.median(controls)) if controls else 0.0,
        "lines": record.total(first) if len(overviews) > 1 else None,
        "noise": float(total_noise(request, first, record.roster)[0]),
    }


def sum_model_groups(record: Record, permit: Permit, step: int) -> dict[str, Any]:
    overviews = record.roster.answering(permit)
    models = list(local_models(record).items())[: MOST_RANKING_MODELS + 1]
    return sum_groups(record, permit, step) | {
        "models": {
            name: Combination(terms=model.basis.terms, coefficients=tuple(model.coefficients))
            for name, model in models
        },
        "shares": {name: max(sum(overviews[name].people), 1) for name, _ in models},
    }


def _lines(rows: CohortDefinition, axes: Sequence[Axis]) -> Iterator[Line]:
    for place, (name, covariate) in enumerate(rows.covariates.items()):
        axis = axes[place]
        if axis.levels:
            for level, term in enumerate(covariate.terms(name), start=1):
                yield Line(term, Levels(covariate=place, levels=(level,)), 1.0)
        elif axis.quantiles:
            low, middle, high = _at(axis, 0, 0.5, 1)
            ramp = Ramp(covariate=place, low=low, high=high, missing=(middle - low) / (high - low))
            yield Line(name, ramp, covariate.scale / (high - low))
        if axis.blanks:
            yield Line(None, Levels(covariate=place, levels=(), blank=True), 1.0)


def _bends(axes: Sequence[Axis]) -> Iterator[Term]:
    """A V in each number, or a step at a spike; then products of two covariates."""
    slopes: list[Factor] = []
    for place, axis in enumerate(axes):
        if axis.levels == 2:
            slopes.append(Curve(covariate=place, knots=(0, 1), heights=(-1, 1)))
        elif axis.quantiles:
            low, inner, middle, high = _at(axis, 0.1, 0.2, 0.5, 0.9)
            if low < inner and low < middle < high:
                yield (Curve(covariate=place, knots=(low, middle, high), heights=(1, -1, 1)),)
            elif len(set(axis.quantiles)) > 2:
                yield (Ramp(covariate=place, low=inner, high=inner),)
            if low < high:
                slopes.append(Curve(covariate=place, knots=(low, high), heights=(-1, 1)))
    yield from combinations(slopes[:MOST_PAIRED], 2)


def _at(axis: Axis, *shares: float) -> list[float]:
    return [axis.quantiles[round(share * (len(axis.quantiles) - 1))] for share in shares]
