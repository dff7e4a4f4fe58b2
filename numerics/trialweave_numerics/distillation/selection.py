"""Forward selection of the few public terms that best reproduce a surface."""

import numpy as np

from trialweave_numerics.distillation.factors import Factor, well_supported
from trialweave_protocol.bases import Term
from trialweave_protocol.wire import Floats

MOST_TERMS = 60
MOST_PARENTS = 24
MOST_FACTORS = 3
# Gains are discounted by this for each factor, so that the simpler of two near-equal terms wins.
SIMPLICITY = 0.9
# A term that rests on one person swings wildly for whoever lies beyond them.
MOST_LEVERAGE = 0.75
_BLOCK = 32


def select_terms(
    factors: list[Factor],
    values: Floats,
    counted: Floats,
    surface: Floats,
    most_terms: int,
    tolerance: float,
) -> list[Term]:
    """Add the term that most lowers the mean squared error, until that is within `tolerance`.

    As in MARS, a candidate is any factor times the intercept or an earlier term. `values` are the
    factors' `heights`.
    """
    n, most = len(surface), min(most_terms, MOST_TERMS)
    owners = np.array([factor.covariate for factor in factors])
    terms: list[Term] = [()]
    directions = np.full((max(most, 1), n), n**-0.5)  # an orthonormal basis of the terms so far
    residual, leverage = surface - surface.mean(), np.full(n, 1 / n)
    parents: list[Term] = []
    parent_values = np.empty((0, n))
    # Parents × factors: each candidate's squared length beyond the terms so far, and its worth.
    lengths, worth = np.empty((2, 0, len(factors)))

    def adopt(term: Term, column: Floats) -> None:
        nonlocal parent_values, lengths, worth
        # A few factors at a time, as the squares of all would be as large again.
        blocks = (np.square(values[at : at + _BLOCK]) for at in range(0, len(values), _BLOCK))
        whole = np.concatenate([[], *(block @ np.square(column) for block in blocks)])
        beyond = whole - np.square((directions[: len(terms)] * column) @ values.T).sum(axis=0)
        fresh = ~np.isin(owners, [factor.covariate for factor in term])
        parents.append(term)
        parent_values = np.vstack([parent_values, column])
        lengths = np.vstack([lengths, beyond])
        worth = np.vstack([worth, fresh * SIMPLICITY ** len(term)])

    def best_admissible() -> tuple[Term, Floats, Floats] | None:
        gains = worth * np.square((parent_values * residual) @ values.T) / lengths.clip(min=1e-6)
        gains[lengths < 1e-6] = 0
        # A term must also earn its place: each one released says more about the site.
        while gains.size and gains.max() > n * tolerance / 20:
            parent, factor = np.unravel_index(gains.argmax(), gains.shape)
            gains[parent, factor] = worth[parent, factor] = 0
            column = parent_values[parent] * values[factor]
            if well_supported(column, counted):
                known = directions[: len(terms)]
                direction = column - (known @ column) @ known
                direction /= np.linalg.norm(direction)
                if (leverage + direction**2).max() <= MOST_LEVERAGE:
                    return (*parents[parent], factors[factor]), column, direction
        return None

    adopt((), np.ones(n))
    while len(terms) < most and residual @ residual > n * tolerance:
        if (found := best_admissible()) is None:
            break
        term, column, direction = found
        directions[len(terms)] = direction
        terms.append(term)
        residual -= (direction @ residual) * direction
        leverage += direction**2
        lengths -= np.square((parent_values * direction) @ values.T)
        if len(term) < MOST_FACTORS and len(parents) < MOST_PARENTS:
            adopt(term, column)
    return terms
