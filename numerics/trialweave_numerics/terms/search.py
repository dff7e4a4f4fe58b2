"""A site's stepwise search for prognostic and effect terms, on its own rows.

The model is outcome = prognosis(x) + contrast · effect(x), where the contrast is the treatment
less its probability. A term stays while its gain in likelihood pays for its prior weight.
"""

from collections.abc import Container, Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np

from trialweave_numerics.tall_matrices import combined
from trialweave_numerics.terms.heavy_tails import effective_people, winsorised
from trialweave_numerics.terms.library import (
    HIGHEST_ORDER,
    BasisEvaluator,
    TermLibrary,
    covariates_of,
    product,
)
from trialweave_protocol.bases import Term
from trialweave_protocol.wire import Floats, Integers

ROWS_PER_TERM = 10
SHORTLIST, HUBER_STEPS = 6, 3
FEW_PEOPLE = 12  # a term that rests on fewer has its evidence discounted in proportion
MOST_LINE_PARENTS = 12
MANY_CANDIDATES = 60  # with fewer, bounding their profits saves no time
# Beyond the prior weight, in units of chi-squared: the price of fitting one more coefficient.
ENTRY_PRICE = 2.0


class Choice(NamedTuple):
    modifies: bool  # an effect term, as opposed to a prognostic one
    term: Term


class Search:
    """Searches on fixed rows, which share the evaluated catalogue."""

    def __init__(
        self,
        library: TermLibrary,
        heights: BasisEvaluator,
        contrast: Floats,
        most_terms: int = 40,
        among: Container[int] | None = None,
        weights: Floats | None = None,
    ) -> None:
        """With `among`, only those covariates' shapes are screened. Any `weights` multiply the
        terms' rows, and must have multiplied the outcome's and the fixed columns'."""
        self.library, self.heights = library, heights
        self.contrast, self.weights = contrast, weights
        self.most_terms = min(len(contrast) // ROWS_PER_TERM, most_terms)
        self.shapes = [t for t in library.singles if among is None or t[0].covariate in among]
        self.lines = [
            t for t in (*library.lines, *library.scores) if among is None or t[0].covariate in among
        ]
        self.singles, end = np.empty((len(contrast), len(self.shapes)), np.float32), 0
        for each in library.shapes:
            if among is None or each.covariate in among:
                block = each.catalogue_at(heights.covariates[:, each.covariate])
                self.singles[:, end : (end := end + block.shape[1])] = block
        self.squares = np.square(self.singles)
        self.single_prices = -2 * np.array([library.log_weight(t) for t in self.shapes])
        self.single_covariates = np.array([term[0].covariate for term in self.shapes])
        self.chosen: list[Choice] = []
        self._prices: dict[Term, float] = {}
        self._spreads: dict[Choice, tuple[Floats, Floats, Floats]] = {}

    def run(
        self,
        outcome: Floats,
        fixed: Floats,
        roles: Sequence[bool],
        start: Sequence[Choice] = (),
        hints: Sequence[Choice] = (),
        noise: float = 0.0,
        binary: bool = False,
    ) -> list[Choice]:
        """Prune `start`, then add terms in the given roles, from `hints` or by growing others.

        The columns of `fixed` are always in the model. `noise` is a variance to assume on top
        of the residual one, for an outcome that has none. A `binary` outcome may have been
        shifted, yet its events are no outliers.
        """
        self.outcome, self.fixed = outcome, orthonormal(fixed)
        self.least_variance = len(outcome) * (noise + 1e-10 * float(outcome.var()) + 1e-100)
        self.long_tailed = not binary and len(np.unique(outcome)) > 2
        self.chosen = list(start)
        self._prune()
        for _ in range(2):
            before = list(self.chosen)
            while len(self.chosen) < self.most_terms and self._add(hints, roles):
                pass
            if self.chosen == before:
                break
            self._prune()
            self._polish()
            self._prune()
        return self.chosen

    def columns(self, choices: Sequence[Choice]) -> Floats:
        design = self.heights.design([choice.term for choice in choices])
        for column in compress(design.T, (choice.modifies for choice in choices)):
            column *= self.contrast
        return design if self.weights is None else design * self.weights[:, None]

    def _price(self, term: Term, familiar: set[int]) -> float:
        if (price := self._prices.get(term)) is None:
            price = self._prices[term] = ENTRY_PRICE - 2 * self.library.log_weight(term)
        known = sum([factor.covariate in familiar for factor in term])
        return max(price - 2 * self.library.log_familiarity * known, 4.0)

    def _context(self, choices: Sequence[Choice]) -> "_Context":
        span = orthonormal(np.column_stack([self.fixed, self.columns(choices)]))
        residual = self.outcome - span @ (span.T @ self.outcome)
        if self.long_tailed:
            # Otherwise a narrow term would be chosen to fit each outlier, or to undo its pull.
            for _ in range(HUBER_STEPS):
                clipped = winsorised(residual)
                correction = span @ (span.T @ clipped)
                residual = residual - correction
            residual = clipped - correction
        return _Context(span, residual, _familiar(choices))

    def _best(self, candidates: Sequence[Choice], context: "_Context") -> tuple[Choice, float]:
        """The candidate whose likelihood ratio most exceeds its price, and by how much."""
        design = self.columns(candidates)
        lengths, within = np.einsum("ij,ij->j", design, design), context.span.T @ design
        prices = np.array([self._price(c.term, context.familiar[c.modifies]) for c in candidates])
        freedom = max(len(design) - context.span.shape[1] - 1, 1)
        total = context.residual @ context.residual + self.least_variance

        def ratios(columns: Floats, new: Floats, whole: Floats) -> Floats:
            explained = np.square(context.residual @ columns) / np.maximum(
                new, 1e-7 * whole + 1e-12
            )
            return -freedom * np.log(np.maximum(1 - explained / total, 1e-9))

        def profits(among: Integers) -> Floats:
            left = design[:, among] - combined([context.span], within[:, among])
            ratio = ratios(left, np.einsum("ij,ij->j", left, left), lengths[among])
            return ratio * np.minimum(effective_people(left) / FEW_PEOPLE, 1) - prices[among]

        hopeful = np.arange(len(candidates))
        if len(candidates) > MANY_CANDIDATES:
            # Resting on few people only lowers a profit, so most can be ruled out before that.
            most = ratios(design, lengths - np.square(within).sum(axis=0), lengths) - prices
            hopeful = hopeful[
                most >= min(profits(most.argmax(keepdims=True))[0], most.max()) - 0.01
            ]
        profit = profits(hopeful)
        # Rounding makes the first of equal terms win, whatever the machine's last digits are.
        return candidates[hopeful[profit.round(3).argmax()]], float(profit.max())

    def _climb(self, choice: Choice, profit: float, context: "_Context") -> tuple[Choice, float]:
        for _ in range(4):
            places = range(len(choice.term))
            terms = [t for place in places for t in self.library.variants(choice.term, place)]
            if not terms:
                break
            better, gain = self._best([Choice(choice.modifies, t) for t in terms], context)
            if gain <= profit + 0.5:
                break
            choice, profit = better, gain
        return choice, profit

    def _add(self, hints: Sequence[Choice], roles: Sequence[bool]) -> bool:
        context = self._context(self.chosen)
        grown = self._shortlist(roles, context) if self.shapes else []
        if not grown and not hints:
            return False
        choice, profit = self._best([*hints, *grown], context)
        if profit > -6:
            choice, profit = self._climb(choice, profit, context)
        if profit > 0:
            self.chosen.append(choice)
        return profit > 0

    def _shortlist(self, roles: Sequence[bool], context: "_Context") -> list[Choice]:
        """The products of a parent and a catalogue shape that best match the residual."""
        # Both roles together, since the time goes to reading the catalogue.
        parents = [Choice(role, term) for role in roles for term in self._parents(role)]
        columns, means, spreads = self._spreads_of(parents)
        scaled = context.residual / np.sqrt(np.mean(context.residual**2) + self.least_variance)
        weighted = (columns * scaled).astype(np.float32)
        scores = weighted @ self.singles - means * weighted.sum(axis=1, keepdims=True)
        profits, found = np.square(scores) / spreads - self.single_prices, []
        for role in roles:
            own = [each.modifies == role for each in parents]
            terms = [each.term for each in compress(parents, own)]
            best = self._best_products(terms, profits[own], context.familiar[role])
            # A line costs little, and the screen underrates one whose neighbours are in the model.
            found += [Choice(role, term) for term in (*best, *self.lines)]
        return found

    def _parents(self, modifies: bool) -> list[Term]:
        terms = [choice.term for choice in self.chosen if choice.modifies == modifies]
        parts = [term[:place] + term[place + 1 :] for term in terms for place in range(len(term))]
        candidates = [(), *terms, *parts, *self.library.plain[:MOST_LINE_PARENTS]]
        return [term for term in dict.fromkeys(candidates) if len(term) < HIGHEST_ORDER]

    def _best_products(self, parents: list[Term], profit: Floats, familiar: set[int]) -> list[Term]:
        """`profit` is parents × shapes, and has paid only for the shape."""
        known = np.isin(self.single_covariates, list(familiar))
        profit += 2 * self.library.log_familiarity * known
        profit -= np.array([[self._price(term, familiar) if term else 0] for term in parents])
        profit, found = profit.round(1), []
        for _ in range(SHORTLIST):
            row, column = divmod(int(profit.argmax()), profit.shape[1])
            term = product(parents[row], self.shapes[column][0])
            profit[row, self.single_covariates == self.single_covariates[column]] = -np.inf
            if len(set(covariates_of(term))) == len(term):
                found += self.library.orientations(term)
        return found

    def _spreads_of(self, parents: Sequence[Choice]) -> list[Floats]:
        """The parents' columns, and each shape's mean and sum of squares when weighted by each."""
        if new := [parent for parent in parents if parent not in self._spreads]:
            columns = self.columns(new).T
            weights = np.square(columns).astype(np.float32)
            totals = weights.sum(axis=1, keepdims=True) + 1e-12
            means = weights @ self.singles / totals
            spreads = np.maximum(weights @ self.squares - totals * means**2, 1e-4 * totals)
            for parent, column, mean, spread in zip(new, columns, means, spreads, strict=True):
                spread[np.isin(self.single_covariates, covariates_of(parent.term))] = np.inf
                self._spreads[parent] = column, mean, spread
        return list(map(np.array, zip(*(self._spreads[each] for each in parents), strict=True)))

    def _polish(self) -> None:
        for place, choice in enumerate(self.chosen):
            context = self._context(self.chosen[:place] + self.chosen[place + 1 :])
            self.chosen[place] = self._climb(*self._best([choice], context), context)[0]

    def _prune(self) -> None:
        outcome = self.outcome - self.fixed @ (self.fixed.T @ self.outcome)
        while self.chosen:
            design = self.columns(self.chosen)
            ridge = 1e-9 * np.square(design).sum(axis=0) + 1e-12
            design -= self.fixed @ (self.fixed.T @ design)
            inverse = np.linalg.inv(design.T @ design + np.diag(ridge))
            coefficients = inverse @ (design.T @ outcome)
            residual = outcome - design @ coefficients
            residual = winsorised(residual) if self.long_tailed else residual
            total = residual @ residual + self.least_variance
            freedom = max(len(design) - design.shape[1] - self.fixed.shape[1], 1)
            profit = freedom * np.log1p(coefficients**2 / np.abs(np.diag(inverse)) / total)
            for place, choice in enumerate(self.chosen):
                others = _familiar(self.chosen[:place] + self.chosen[place + 1 :])
                profit[place] -= self._price(choice.term, others[choice.modifies])
            if profit.min() > 0:
                return
            del self.chosen[int(profit.round(3).argmin())]


class _Context(NamedTuple):
    span: Floats
    residual: Floats
    familiar: dict[bool, set[int]]


def _familiar(choices: Sequence[Choice]) -> dict[bool, set[int]]:
    familiar: dict[bool, set[int]] = {False: set(), True: set()}
    for choice in choices:
        familiar[choice.modifies].update(covariates_of(choice.term))
    return familiar


def orthonormal(design: Floats) -> Floats:
    """Orthonormal columns with the same span, whatever the design's rank."""
    return design @ whitener(design.T @ design)


def whitener(gram: Floats) -> Floats:
    """The combinations of a design's columns that are orthonormal and have the same span."""
    # An empty column gets no weight, since rounding errors would be multiplied without bound.
    lengths = np.sqrt(np.where(np.diag(gram) > 0, np.diag(gram), np.inf))
    values, vectors = np.linalg.eigh(gram / lengths / lengths[:, None])
    kept = values > 1e-9
    return np.asarray(vectors[:, kept] / np.sqrt(values[kept]) / lengths[:, None])
