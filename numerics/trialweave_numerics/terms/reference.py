"""Made-up people who follow the public axes, for relating terms to each other without any data."""

from collections.abc import Sequence
from functools import cached_property, lru_cache
from math import prod

import numpy as np

from trialweave_numerics.terms.axes import typical_values
from trialweave_numerics.terms.library import BasisEvaluator, TermLibrary
from trialweave_numerics.terms.search import Search
from trialweave_protocol.bases import Term
from trialweave_protocol.wire import Floats

ROWS = 3000
SEARCHED_ROWS = 1200
MOST_IMITATED = 16  # covariates
BLANK_SHARE = 0.15


class Reference:
    """The covariates are independent, and the same wherever the axes are."""

    def __init__(self, library: TermLibrary) -> None:
        rng = np.random.default_rng(0)
        self.library = library
        self.rows = np.empty((ROWS, len(library.axes)), order="F")
        for column, axis in zip(self.rows.T, library.axes, strict=True):
            column[:] = rng.permutation(typical_values(axis, ROWS))
            column[rng.random(ROWS) < (axis.blank_share or BLANK_SHARE) * axis.blanks] = np.nan
        self.design = BasisEvaluator(self.rows).design
        self._last: tuple[Sequence[Term], Floats] = ((), np.zeros((0, 0)))

    @cached_property
    def distinct(self) -> int:
        """How many kinds of people there can be."""
        return prod(len(np.unique(column)) for column in self.rows.T)

    def gram(self, terms: Sequence[Term]) -> Floats:
        """Mean cross-products."""
        known, gram = self._last
        if known != list(terms):
            design = self.design(terms)
            gram = design.T @ design / ROWS
            self._last = (list(terms), gram)
        return gram

    def variances(self, terms: Sequence[Term]) -> Floats:
        """Where the first term is the intercept."""
        gram = self.gram(terms)
        return np.maximum(np.diag(gram) - gram[0] ** 2, 0)

    def imitate(self, terms: Sequence[Term], values: Floats, noise: float) -> list[Term]:
        """A few terms that match `values` on these rows, as far as `noise` per row would show.

        The values are a function of `terms`, the most important of which come first.
        """
        ones, heights = np.ones(SEARCHED_ROWS), BasisEvaluator(self.rows[:SEARCHED_ROWS])
        among = list(dict.fromkeys(factor.covariate for term in terms for factor in term))
        search = Search(self.library, heights, ones, 12, among[:MOST_IMITATED])
        found = search.run(
            values[:SEARCHED_ROWS], ones[:, None], (False,), noise=noise * SEARCHED_ROWS
        )
        return [choice.term for choice in found]


@lru_cache(maxsize=2)
def reference_of(library: TermLibrary) -> Reference:
    return Reference(library)
