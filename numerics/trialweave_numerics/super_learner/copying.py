"""The super learner's portable copy: lines, a few products, and public terms for the rest."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from trialweave_numerics.arm_models import training_sets
from trialweave_numerics.distillation.factors import Factor, ModelLimits, heights, public_factors
from trialweave_numerics.distillation.selection import MOST_LEVERAGE, select_terms
from trialweave_numerics.likelihoods import pseudo_inverse
from trialweave_numerics.regression import with_intercept
from trialweave_numerics.samples import Sample
from trialweave_numerics.tall_matrices import (
    highest_leverages,
    row_blocks,
    signed_products,
    standardise,
)
from trialweave_protocol.bases import Basis, Term
from trialweave_protocol.wire import Flags, Floats, Integers

MOST_PRODUCTS = 6  # for the effect, and as many for the baseline
MOST_TERMS = (10, 4)
MOST_ROWS = 3000
# In people. A term that is tiny throughout the trial may be at its full height in the target,
# where a huge coefficient would do harm that no residual could show.
_RIDGE = 0.1
# From the arms' outcomes to the effect and the baseline, and back.
_TO_PARTS = np.array([[1, 0.5], [-1, 0.5]])
_TO_ARMS = np.linalg.inv(_TO_PARTS)

Pair = tuple[int, int]


class Copy(NamedTuple):
    products: list[Pair]  # of standardised lines
    basis: Basis | None
    coefficients: Floats  # (intercept, lines, products, basis) × arms: the folds' copies averaged
    held_out: Floats  # each row's predictions from the copy of the fold that did not see it


def copy_surfaces(
    sample: Sample,
    lines: Floats,
    measured: Flags,
    surfaces: Floats,
    fold: Integers,
    spare: int,
    smallest_cell: int,
) -> Copy:
    """All folds share one design, so the average of their predictions is itself a small model.

    `measured` marks the lines with many values. `spare` coefficients are on offer beyond each arm's
    intercept and lines, and the effect has the first call on them.
    """
    n, parts, plain = len(sample), surfaces @ _TO_PARTS, with_intercept(lines)
    centres, spreads = standardise(standardised := plain[:, 1:])
    products = _Products(plain, measured)
    public = _PublicTerms(sample, smallest_cell)
    own = surfaces[fold, np.arange(n), np.where(sample.treatment == 1, 0, 1)]
    # The sampling variance of the average effect. The weights see to what the copy misses.
    tolerance = 4 * np.mean(np.square(sample.outcome - own)) / n + 1e-12 * sample.outcome.var()
    chosen: list[tuple[list[Pair], list[Term]]] = []
    for surface, most in zip(parts.mean(axis=0).T, MOST_TERMS, strict=True):
        pairs, left = products.best(surface, tolerance, spare)
        terms = public.best(left, tolerance, min(most, spare - len(pairs)))
        chosen.append((pairs, terms))
        spare -= len(pairs) + len(terms)

    pairs = list(dict.fromkeys(pair for some, _ in chosen for pair in some))
    terms = list(dict.fromkeys(term for _, some in chosen for term in some))
    design = with_intercept(
        standardised,
        *(standardised[:, first] * standardised[:, second] for first, second in pairs),
        Basis(terms=((), *terms)).evaluate(sample.covariates)[:, 1:],
    )
    width = 1 + lines.shape[1]
    leverage = highest_leverages(design, MOST_LEVERAGE)
    kept = int(np.count_nonzero(leverage[width:] <= MOST_LEVERAGE))
    pairs, terms = pairs[:kept], terms[: max(kept - len(pairs), 0)]
    design = design[:, : width + kept]

    ridge = np.diag([1e-9] * (width + len(pairs)) + [_RIDGE] * len(terms))
    fits = np.zeros((len(surfaces), design.shape[1], 2))
    whole = design.T @ design + ridge
    for fit, part, rows in zip(fits, parts, training_sets(fold), strict=True):
        unseen = design[~rows]
        gram, cross = whole - unseen.T @ unseen, design.T @ (part.T * rows).T
        for column, (own_pairs, own_terms) in enumerate(chosen):
            wanted = [
                *(each in own_pairs for each in pairs),
                *(each in own_terms for each in terms),
            ]
            used = np.array([True] * width + wanted)
            fit[used, column] = np.linalg.solve(gram[used][:, used], cross[used, column])
    fits = fits @ _TO_ARMS
    coefficients = fits.mean(axis=0)
    coefficients[1:width] /= spreads[:, None]
    coefficients[0] -= centres @ coefficients[1:width]
    held_out = (design @ fits)[fold, np.arange(n)]
    return Copy(pairs, Basis(terms=tuple(terms)) if terms else None, coefficients, held_out)


class _Products:
    """The squares and products of standardised lines, which follow the intercept in `design`."""

    def __init__(self, design: Floats, measured: Flags) -> None:
        self.design, self.inverse = design, pseudo_inverse(design.T @ design)
        squares = (np.square(design[rows, 1:]) for rows in row_blocks(len(design)))
        self.sizes = np.maximum(sum(block.T @ block for block in squares), 1e-9)
        # A product of two indicators would be a cell of their table.
        self.allowed = np.triu(measured[:, None] | measured)

    def best(self, surface: Floats, tolerance: float, spare: int) -> tuple[list[Pair], Floats]:
        """Those that copy most of a surface, and what they and the lines leave."""
        design, lines, open_pairs = self.design, self.design[:, 1:], self.allowed.copy()
        directions = np.empty((0, len(lines)))  # what each product adds, at unit length

        def beyond(values: Floats) -> Floats:
            values = values - design @ (self.inverse @ (values @ design))
            return values - (directions @ values) @ directions

        left, pairs = beyond(surface), list[Pair]()
        while len(pairs) < min(MOST_PRODUCTS, spare) and open_pairs.any():
            gains = open_pairs * np.square(signed_products(lines, left)) / self.sizes
            first, second = divmod(int(gains.argmax()), len(gains))
            direction = beyond(lines[:, first] * lines[:, second])
            # A product that the lines span leaves only rounding, which must not be scaled up.
            direction /= np.sqrt(direction @ direction + 1e-15 * len(left))
            gain = float(direction @ left) ** 2
            if gain < max(len(left) * tolerance / 4, float(left @ left) / 10):
                break
            left, open_pairs[first, second] = left - (direction @ left) * direction, False
            directions = np.vstack([directions, direction])
            pairs.append((first, second))
        return pairs, left


class _PublicTerms:
    def __init__(self, sample: Sample, smallest_cell: int) -> None:
        self.sample, self.smallest_cell = sample, smallest_cell
        self.rows = sample.some_rows(MOST_ROWS, seed=0)

    @cached_property
    def _offered(self) -> tuple[list[Factor], Floats]:
        factors = public_factors(self.sample, self.smallest_cell)
        return factors, heights(factors, np.asfortranarray(self.sample.covariates[self.rows]))

    def best(self, surface: Floats, tolerance: float, most: int) -> list[Term]:
        if most < 1 or np.mean(np.square(surface)) <= tolerance:
            return []
        limits = ModelLimits(1 + most, max(self.smallest_cell, len(self.rows) // 50))
        treatment, surface = self.sample.treatment[self.rows], surface[self.rows]
        return select_terms(*self._offered, treatment, surface, limits, tolerance)[1:]
