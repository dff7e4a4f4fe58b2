"""Terms: products of at most three shapes, with their prior weights and near variants."""

from collections.abc import Sequence
from functools import lru_cache
from math import factorial, log, prod

import numpy as np

from trialweave_numerics.tall_matrices import stored
from trialweave_numerics.terms.shapes import Shapes
from trialweave_protocol.axes import Axis
from trialweave_protocol.bases import Factor, Term
from trialweave_protocol.wire import Floats

HIGHEST_ORDER = 3
_MOST_KEPT_ROWS = 20_000  # with more, keeping a factor costs about as much as evaluating it


class TermLibrary:
    """All covariates' shapes. A term's kind is 0 for a line or normal scores, else its order."""

    def __init__(self, axes: Sequence[Axis]) -> None:
        self.axes = tuple(axes)
        self.shapes = [Shapes(covariate, axis) for covariate, axis in enumerate(axes)]
        self.lines: list[Term] = [(line,) for each in self.shapes for line in each.lines]
        self.bows: list[Term] = [(bow,) for each in self.shapes for bow in each.bows]
        self.singles: list[Term] = [(shape,) for each in self.shapes for shape in each.catalogue]
        self.scores: list[Term] = [(score,) for each in self.shapes for score in each.scores]
        self.spikes: list[Term] = [(spike,) for each in self.shapes for spike in each.spikes]
        # In a product, the line of a long-tailed number would rest on its few extreme values.
        self.plain: list[Term] = [(f,) for each in self.shapes for f in each.scores or each.lines]
        self._lines = {*self.lines, *self.scores}
        self._log_weights = {
            line: -log(len(self.lines) * (1 + len(self.shapes[line[0].covariate].scores)))
            for line in self._lines
        }
        # A covariate that already matters is this much likelier to matter again.
        self.log_familiarity = log(1 + len(axes) / 6)

    def kind(self, term: Term) -> int:
        return 0 if len(term) == 1 and term in self._lines else min(len(term), HIGHEST_ORDER)

    def log_weight(self, term: Term) -> float:
        """The log of the term's share of its kind's prior weight."""
        if term not in self._log_weights:
            shares = [self.shapes[f.covariate].weight(f) / len(self.shapes) for f in term]
            self._log_weights[term] = log(factorial(len(term)) * prod(shares))
        return self._log_weights[term]

    def variants(self, term: Term, place: int) -> list[Term]:
        """The term with its factor at `place` moved, reversed or left out."""
        factor, others = term[place], term[:place] + term[place + 1 :]
        shapes = self.shapes[factor.covariate]
        found = [product(others, each) for each in shapes.variants(factor)]
        if not others:
            return found
        turned = [shapes.complement(factor), *shapes.signs_near(factor)]
        return [*(product(others, each) for each in turned), others, *found]

    def boxes(self, term: Term) -> list[Term]:
        """Products of signs or steps, on a coarse grid, for which a smooth product may stand."""
        found: list[Term] = [()]
        for factor in term:
            cuts = self.shapes[factor.covariate].quartile_cuts()[: 3 if len(term) == 2 else 1]
            found = [(*start, cut) for start in found for cut in cuts or [factor]]
        signs = [self.shapes[factor.covariate].signs_near(factor) or [factor] for factor in term]
        reversing: list[Term] = (
            [(a, b) for a in signs[0] for b in signs[1]] if len(term) == 2 else []
        )
        return [*reversing, *(each for box in found for each in self.orientations(box))]

    def orientations(self, term: Term) -> list[Term]:
        """The term with each factor either way up."""
        found: list[Term] = [()]
        for factor in term:
            ways = dict.fromkeys([factor, self.shapes[factor.covariate].complement(factor)])
            found = [(*start, way) for start in found for way in ways]
        return found if len(term) > 1 else [term]


@lru_cache(maxsize=4)
def library_of(axes: tuple[Axis, ...]) -> TermLibrary:
    return TermLibrary(axes)


def product(term: Term, factor: Factor) -> Term:
    """Factors are kept in order of covariate, so that equal terms compare equal."""
    return tuple(sorted((*term, factor), key=lambda each: each.covariate))


def covariates_of(term: Term) -> tuple[int, ...]:
    return tuple(factor.covariate for factor in term)


class BasisEvaluator:
    """Evaluates terms on fixed rows. Unless those are very many, it may `keep` each factor."""

    def __init__(self, covariates: Floats, keep: bool = True) -> None:
        self.covariates = covariates
        self.known: dict[Factor, Floats] = {}
        self._keeps = keep and len(covariates) <= _MOST_KEPT_ROWS

    def design(self, terms: Sequence[Term]) -> Floats:
        design = np.empty((len(self.covariates), len(terms)), order="F")
        for column, term in zip(design.T, terms, strict=True):
            if len(term) > 1:
                np.multiply(self._height(term[0]), self._height(term[1]), out=column)
                for factor in term[2:]:
                    column *= self._height(factor)
            elif term and not self._keeps:
                term[0].evaluate(self.covariates[:, term[0].covariate], column)
            else:
                column[:] = self._height(term[0]) if term else 1
        return design

    def stored_design(self, terms: Sequence[Term], units: Sequence[float] = ()) -> Floats:
        """Each term in any unit, as `tall_matrices.stored` keeps them."""

        def rows_at(rows: slice) -> Floats:
            design = BasisEvaluator(self.covariates[rows], keep=False).design(terms)
            return np.divide(design, units, out=design) if units else design

        return stored(len(self.covariates), len(terms), rows_at)

    def _height(self, factor: Factor) -> Floats:
        height = self.known.get(factor)
        if height is None:
            height = factor.evaluate(np.ascontiguousarray(self.covariates[:, factor.covariate]))
            if self._keeps:
                self.known[factor] = height
        return height
