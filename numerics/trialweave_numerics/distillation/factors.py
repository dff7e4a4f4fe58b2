"""The public factors from which a site's terms are built, and the rule that each term must meet."""

from dataclasses import dataclass

import numpy as np

from trialweave_numerics.grids import public_grid
from trialweave_numerics.samples import Sample
from trialweave_protocol.bases import Levels, Ramp
from trialweave_protocol.wire import Floats

Factor = Ramp | Levels  # the kinds that distilled models use

MOST_KNOTS = 16


@dataclass(frozen=True)
class ModelLimits:
    most_terms: int
    smallest_cell: int


def public_factors(sample: Sample, smallest_cell: int) -> list[Factor]:
    """Hinges, short slopes and steps at grid points; levels; and missingness."""
    factors: list[Factor] = []
    for covariate, levels in enumerate(sample.levels):
        values = sample.covariates[:, covariate]
        missing = np.isnan(values)
        if levels:
            for level in range(levels):
                factors.append(Levels(covariate=covariate, levels=(level,)))
                if levels > 2 or missing.any():
                    factors.append(opposite(factors[-1], levels))
        elif not missing.all():
            factors += _ramps(covariate, values[~missing], smallest_cell)
        if missing.any():
            factors.append(Levels(covariate=covariate, levels=(), blank=True))
    return factors


def opposite(factor: Factor, levels: int) -> Factor:
    """One minus a ramp, or minus a set of a category's levels."""
    if isinstance(factor, Ramp):
        return factor.model_copy(
            update={"falling": not factor.falling, "missing": 1 - factor.missing}
        )
    others = tuple(level for level in range(levels) if level not in factor.levels)
    return Levels(covariate=factor.covariate, levels=others, blank=not factor.blank)


def heights(factors: list[Factor], covariates: Floats) -> Floats:
    """Factors × people."""
    values = np.empty((len(factors), len(covariates)))
    for row, factor in zip(values, factors, strict=True):
        row[:] = factor.evaluate(covariates[:, factor.covariate])
    return values


def well_supported(term: Floats, treatment: Floats, smallest_cell: int) -> bool:
    """Whether each arm has enough people for whom a term is not 0, and not at its maximum."""
    for people in (term > 0, term < term.max()):
        treated = treatment @ people
        if min(treated, people.sum() - treated) < smallest_cell:
            return False
    return True


def _ramps(covariate: int, known: Floats, smallest_cell: int) -> list[Factor]:
    grid = public_grid(known, smallest_cell)
    if not len(grid):
        return []
    # A missing number counts as a typical one, until a term for missingness says otherwise.
    typical = grid[np.abs(grid - np.median(known)).argmin()]
    if len(grid) == 1:
        typical = np.median(known)

    def ramp(low: float, high: float, falling: bool = False) -> Ramp:
        height = float(
            typical > low if low == high else min(max((typical - low) / (high - low), 0), 1)
        )
        missing = 1 - height if falling else height
        return Ramp(covariate=covariate, low=low, high=high, falling=falling, missing=missing)

    first, last = float(grid[0]), float(grid[-1])
    # Knots go where the people are, but only ever on the grid.
    shares = np.searchsorted(np.sort(known), grid) / len(known)
    wanted = np.linspace(0, 1, MOST_KNOTS + 2)[1:-1, None]
    knots = grid[np.unique(np.abs(shares - wanted).argmin(axis=1))].tolist()
    slopes = list(zip(knots[::2], knots[3::2], strict=False))
    return [
        *(ramp(knot, last) for knot in sorted({first, *knots} - {last})),
        *(ramp(first, knot, True) for knot in sorted({*knots, last} - {first})),
        *(ramp(low, high, falling) for low, high in slopes for falling in (False, True)),
        *(ramp(knot, knot, falling) for knot in knots for falling in (False, True)),
    ]
