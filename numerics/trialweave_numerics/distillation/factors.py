"""The public factors from which a model's terms are built."""

from collections.abc import Sequence

import numpy as np

from trialweave_protocol.axes import Axis
from trialweave_protocol.bases import Levels, Ramp
from trialweave_protocol.wire import Floats

Factor = Ramp | Levels  # the kinds that distilled models use

MOST_KNOTS = 16
SPIKE_SHARE = 0.1
FEWEST = 5  # people of each arm on either side of a term


def public_factors(axes: Sequence[Axis], covariates: Floats, counted: Floats) -> list[Factor]:
    """Hinges, short slopes and steps at the axes' knots; levels; and missingness.

    `counted` is what each row counts for, by arm. It confines the knots to where the people are.
    """
    factors: list[Factor] = []
    for covariate, axis in enumerate(axes):
        for level in range(axis.levels):
            factors.append(Levels(covariate=covariate, levels=(level,)))
            if axis.levels > 2 or axis.blanks:
                factors.append(opposite(factors[-1], axis.levels))
        if axis.quantiles:
            grid = _inhabited(axis, covariates[:, covariate], counted.sum(axis=1))
            factors += _ramps(covariate, axis, grid)
        if axis.blanks:
            factors.append(Levels(covariate=covariate, levels=(), blank=True))
    return factors


def spikes(axes: Sequence[Axis]) -> list[Ramp]:
    """Steps that set apart many people at one end of a number, such as those who never smoked.

    A line would spread their difference over everyone else.
    """
    steps = []
    for covariate, axis in enumerate(axes):
        knots, ties = np.unique(axis.quantiles[1:-1], return_counts=True)
        if len(knots) > 3:
            least = max(SPIKE_SHARE * ties.sum(), 2 * np.median(ties[1:-1]) + 1)
            ends = [(knots[0], knots[0])] * int(ties[0] >= least)
            ends += [(knots[-2], knots[-1])] * int(ties[-1] >= least)
            typical = axis.quantiles[len(axis.quantiles) // 2]
            steps += [
                Ramp(covariate=covariate, low=low, high=high, missing=float(typical > low))
                for low, high in ends
            ]
    return steps


def opposite(factor: Factor, levels: int) -> Factor:
    """One minus a ramp, or minus a set of a category's levels."""
    if isinstance(factor, Ramp):
        return factor.model_copy(
            update={"falling": not factor.falling, "missing": 1 - factor.missing}
        )
    others = tuple(level for level in range(levels) if level not in factor.levels)
    return Levels(covariate=factor.covariate, levels=others, blank=not factor.blank)


def heights(factors: Sequence[Factor], covariates: Floats) -> Floats:
    """Factors × people."""
    values = np.empty((len(factors), len(covariates)))
    for row, factor in zip(values, factors, strict=True):
        row[:] = factor.evaluate(covariates[:, factor.covariate])
    return values


def well_supported(term: Floats, counted: Floats) -> bool:
    """Whether each arm has enough people for whom a term is above its least, and below its most."""
    return all(
        (people @ counted).min() >= FEWEST for people in (term > term.min(), term < term.max())
    )


def _inhabited(axis: Axis, values: Floats, counted: Floats) -> list[float]:
    """The knots with some people on both sides, and one more at each end.

    A model is level beyond those, so a slope is not carried far past the people who showed it.
    """
    grid = np.unique(axis.quantiles)
    known = ~np.isnan(values)
    bins = np.bincount(np.searchsorted(grid, values[known]), counted[known], len(grid) + 1)
    below = np.cumsum(bins)[:-1]
    first = max(np.count_nonzero(below < FEWEST) - 1, 0)
    return grid[first : np.count_nonzero(bins.sum() - below >= FEWEST) + 1].tolist()


def _ramps(covariate: int, axis: Axis, grid: list[float]) -> list[Factor]:
    if len(grid) < 2:
        return []
    # A missing number counts as a typical one, until a term for missingness says otherwise.
    typical = axis.quantiles[len(axis.quantiles) // 2]

    def ramp(low: float, high: float, falling: bool = False) -> Ramp:
        height = float(
            typical > low if low == high else min(max((typical - low) / (high - low), 0), 1)
        )
        missing = 1 - height if falling else height
        return Ramp(covariate=covariate, low=low, high=high, falling=falling, missing=missing)

    first, last = grid[0], grid[-1]
    # With their ties, so that a spike such as "never smoked" always has a knot.
    quantiles = [each for each in axis.quantiles if first <= each <= last]
    places = np.linspace(0, len(quantiles) - 1, MOST_KNOTS + 2)[1:-1].round().astype(int)
    knots = sorted({quantiles[place] for place in places} if len(grid) > MOST_KNOTS else grid)
    slopes = list(zip(knots[::2], knots[3::2], strict=False))
    return [
        *(ramp(knot, last) for knot in sorted({first, *knots} - {last})),
        *(ramp(first, knot, True) for knot in sorted({*knots, last} - {first})),
        *(ramp(low, high, falling) for low, high in slopes for falling in (False, True)),
        *(ramp(knot, knot, falling) for knot in knots for falling in (False, True)),
    ]
