"""The public vocabulary: each covariate's shapes, their near variants, and their prior weights.

A term is a product of at most three shapes. Everything here follows from the public axes.
"""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import combinations
from math import factorial, log, prod

import numpy as np

from trialweave_numerics.hierarchical.axes import typical_values
from trialweave_protocol.axes import Axis
from trialweave_protocol.bases import Curve, Factor, Levels, Ramp, Term
from trialweave_protocol.wire import Floats

HIGHEST_ORDER = 3
CUTS = (0.07, 0.15, 0.27, 0.38, 0.5, 0.62, 0.73, 0.85, 0.93)
BENDS = (0.15, 0.32, 0.5, 0.68, 0.85)
SLOPES = ((0.05, 0.35), (0.2, 0.5), (0.35, 0.65), (0.5, 0.8), (0.65, 0.95), (0.15, 0.85))
CURVE_KNOTS = (0, 0.02, 0.06, 0.12, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.88, 0.94, 0.98, 1)
# A shape's share of its covariate's prior weight.
LINE_WEIGHT, CURVE_WEIGHT, BLANK_WEIGHT = 0.3, 0.04, 0.1
STEP_WEIGHT, BEND_WEIGHT, RAMP_WEIGHT = 0.03, 0.02, 0.008


class Shapes:
    """One covariate's shapes: `lines` and `bows` are the plainest, `catalogue` has them all."""

    def __init__(self, covariate: int, axis: Axis) -> None:
        self.covariate, self.axis = covariate, axis
        self.typical = typical_values(axis)
        self.knots: list[float] = sorted(set(axis.quantiles))
        self.lines: list[Factor] = []
        self.bows: list[Factor] = []
        self._variants: dict[Factor, list[Factor]] = {}
        self._ramps: dict[tuple[float, float, bool], Ramp] = {}
        others = self._category_shapes() if axis.levels else self._number_shapes()
        if axis.blanks:
            others.append(Levels(covariate=covariate, levels=(), blank=True))
        self.catalogue = list(dict.fromkeys([*self.lines, *self.bows, *others]))

    def _category_shapes(self) -> list[Factor]:
        count = self.axis.levels
        if count == 2:
            self.lines = [Curve(covariate=self.covariate, knots=(0, 1), heights=(-1, 1))]
            return [self._levels([1])]
        self.lines = [self._levels([level]) for level in range(count if count > 1 else 0)]
        # Levels are often listed in order, so runs of them are worth a look.
        groups = [tuple(range(end)) for end in range(2, count - 1)]
        groups += list(combinations(range(count), 2)) if 3 < count <= 7 else []
        return [self._levels(group) for group in groups]

    def _number_shapes(self) -> list[Factor]:
        if not self.knots:
            return []
        ends = np.array([self.knots[0], self.knots[-1]])
        self.lines = [self._curve(ends, ends)]
        spans = [(cut, cut) for cut in CUTS]
        if len(np.unique(self.typical)) <= 2:
            cut = max(
                (knot for knot in self.knots if knot < self.typical[-1]), default=self.knots[0]
            )
            return [self.ramp(cut, cut)]
        spans += [*SLOPES, *((bend, 1) for bend in BENDS), *((0, bend) for bend in BENDS)]
        ramps = [self.ramp(self._at(low), self._at(high)) for low, high in spans]
        knots = np.unique([self._at(share) for share in CURVE_KNOTS])
        ranks = np.interp(knots, self.typical, np.linspace(0, 1, len(self.typical)))
        centred = knots - self.typical.mean()
        self.bows = [self._curve(knots, centred**2)]
        curves = [ranks, np.abs(centred), centred**3, np.sin(2 * np.pi * ranks)]
        curves += [np.cos(waves * np.pi * ranks) for waves in (2, 3, 4)]
        if self.typical[0] > 0:
            curves.append(np.log(np.maximum(knots, self.typical[0])))
        return [*ramps, *(self._curve(knots, heights) for heights in curves)]

    def _at(self, share: float) -> float:
        return self.axis.quantiles[round(share * (len(self.axis.quantiles) - 1))]

    def _levels(self, levels: Iterable[int], blank: bool = False) -> Levels:
        return Levels(covariate=self.covariate, levels=tuple(sorted(levels)), blank=blank)

    def _curve(self, knots: Floats, heights: Floats) -> Curve:
        centred = heights - np.interp(self.typical, knots, heights).mean()
        scaled = np.round(centred / (np.abs(centred).max() or 1.0), 4)
        return Curve(
            covariate=self.covariate, knots=tuple(knots.tolist()), heights=tuple(scaled.tolist())
        )

    def ramp(self, low: float, high: float, falling: bool = False) -> Ramp:
        """A missing number gets the ramp's mean height."""
        if (low, high, falling) not in self._ramps:
            ramp = Ramp(covariate=self.covariate, low=low, high=high, falling=falling)
            mean = round(float(ramp.evaluate(self.typical).mean()), 2)
            self._ramps[low, high, falling] = ramp.model_copy(update={"missing": mean})
        return self._ramps[low, high, falling]

    def comb(self) -> list[Term]:
        """Steps at ever finer quantiles, with the catalogue among them."""
        coarse = [(shape,) for shape in self.catalogue]
        if not self.knots:
            return coarse
        fine = [self._at(share) for share in np.linspace(0, 1, 41)[1:-1]]
        steps: list[Term] = [(self.ramp(at, at),) for at in (*fine[1::2], *fine[::2])]
        return [*steps[:19], *coarse, *steps[19:]]

    def complement(self, factor: Factor) -> Factor:
        if isinstance(factor, Ramp):
            return self.ramp(factor.low, factor.high, not factor.falling)
        if isinstance(factor, Levels) and self.axis.levels:
            others = set(range(self.axis.levels)) - set(factor.levels)
            return self._levels(others, self.axis.blanks and not factor.blank)
        return factor

    def variants(self, factor: Factor) -> list[Factor]:
        """The shapes one move away from `factor`, the most promising first."""
        if factor not in self._variants:
            if isinstance(factor, Ramp):
                found = self._ramp_variants(factor)
            elif isinstance(factor, Levels) and self.axis.levels:
                toggled = (set(factor.levels) ^ {level} for level in range(self.axis.levels))
                found = [self._levels(s) for s in toggled if 0 < len(s) < self.axis.levels]
                found += self.lines[: self.axis.levels == 2]
            else:
                found = self._curve_variants()
            self._variants[factor] = [each for each in dict.fromkeys(found) if each != factor]
        return self._variants[factor]

    def _curve_variants(self) -> list[Factor]:
        if not self.knots:
            return [self._levels([level]) for level in range(self.axis.levels)]
        spans = [(0, 1), (0.5, 1), (0, 0.5), (0.15, 0.85), (0.5, 0.5)]
        ramps = [
            self.ramp(self._at(low), self._at(high), falling)
            for low, high in spans
            for falling in (False, True)
        ]
        return [*(each for each in self.catalogue if isinstance(each, Curve)), *ramps]

    def _ramp_variants(self, ramp: Ramp) -> list[Factor]:
        last = len(self.knots) - 1
        low, high = (
            min(int(end), last) for end in np.searchsorted(self.knots, [ramp.low, ramp.high])
        )
        middle = (low + high) // 2
        spans = []
        for move in sorted({max(round(last * share), 1) for share in (0.012, 0.04, 0.1)}):
            if low > 0 and high < last:
                spans += [(low - move, high - move), (low + move, high + move)]
                spans += [(low - move, high + move), (low + move, high - move)]
            if high > low:
                spans += [(low - move, high), (low + move, high)]
                spans += [(low, high - move), (low, high + move)]
        spans += [(middle, middle), (low, last), (0, high)]
        inside = [(max(start, 0), min(end, last)) for start, end in spans]
        found: list[Factor] = [
            self.ramp(self.knots[start], self.knots[end], ramp.falling)
            for start, end in inside
            if start < end or 0 < start == end < last
        ]
        if self.axis.blanks:
            found += [ramp.model_copy(update={"missing": height}) for height in (0.0, 1.0)]
        return [*found, *self.lines]

    def weight(self, factor: Factor) -> float:
        if isinstance(factor, Levels):
            if not factor.levels:
                return BLANK_WEIGHT
            size = min(len(factor.levels), self.axis.levels - len(factor.levels))
            return 0.6 / max(self.axis.levels, 2) ** min(max(size, 1), 1.7)
        if isinstance(factor, Curve):
            return LINE_WEIGHT if len(factor.knots) == 2 else CURVE_WEIGHT
        if factor.low == factor.high:
            return max(STEP_WEIGHT, 0.5 / len(self.knots))
        inside = self.knots[0] < factor.low and factor.high < self.knots[-1]
        return RAMP_WEIGHT if inside else BEND_WEIGHT


class Vocabulary:
    """All covariates' shapes. A term's kind is 0 for a line, and otherwise its order."""

    def __init__(self, axes: Sequence[Axis]) -> None:
        self.axes = tuple(axes)
        self.shapes = [Shapes(covariate, axis) for covariate, axis in enumerate(axes)]
        self.lines: list[Term] = [(line,) for each in self.shapes for line in each.lines]
        self.bows: list[Term] = [(bow,) for each in self.shapes for bow in each.bows]
        self.singles: list[Term] = [(shape,) for each in self.shapes for shape in each.catalogue]
        self._lines = set(self.lines)
        self._log_weights = {line: -log(len(self.lines)) for line in self.lines}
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
        return [product(others, shapes.complement(factor)), others, *found] if others else found

    def orientations(self, term: Term) -> list[Term]:
        """The term with each factor either way up."""
        found: list[Term] = [()]
        for factor in term:
            ways = dict.fromkeys([factor, self.shapes[factor.covariate].complement(factor)])
            found = [(*start, way) for start in found for way in ways]
        return found if len(term) > 1 else [term]


@lru_cache(maxsize=4)
def vocabulary_of(axes: tuple[Axis, ...]) -> Vocabulary:
    return Vocabulary(axes)


def product(term: Term, factor: Factor) -> Term:
    """Factors are kept in order of covariate, so that equal terms compare equal."""
    return tuple(sorted((*term, factor), key=lambda each: each.covariate))


def covariates_of(term: Term) -> tuple[int, ...]:
    return tuple(factor.covariate for factor in term)


class Heights:
    """Evaluates terms on fixed rows, each factor once."""

    def __init__(self, covariates: Floats, remember: bool = True) -> None:
        self.covariates = np.asfortranarray(covariates)
        self._remember = remember
        self._known: dict[Factor, Floats] = {}

    def design(self, terms: Sequence[Term]) -> Floats:
        design = np.empty((len(self.covariates), len(terms)), order="F")
        for column, term in zip(design.T, terms, strict=True):
            column[:] = self._height(term[0]) if term else 1
            for factor in term[1:]:
                column *= self._height(factor)
        return design

    def _height(self, factor: Factor) -> Floats:
        height = self._known.get(factor)
        if height is None:
            height = factor.evaluate(self.covariates[:, factor.covariate])
            if self._remember:
                self._known[factor] = height
        return height
