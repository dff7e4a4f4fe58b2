"""The mixed model for repeated measures: at each visit a regression on the same columns, with an
unstructured covariance between a person's visits, by restricted maximum likelihood.

People who came to the same visits share an inverse covariance. So after one pass over the rows, the
fit reads only the cross-products of each such pattern, and takes no longer for more people.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from trialweave_numerics.likelihoods import independent_columns, pseudo_inverse
from trialweave_numerics.tall_matrices import weighted_products
from trialweave_protocol.wire import Flags, Floats, Integers

_MOST_STEPS, _MOST_HALVINGS = 100, 20
_SETTLED = 1e-10  # in the log-likelihood, which is about 1e-5 standard errors
_LEAST_EIGENVALUE = 1e-6  # of the covariance, in units of each visit's own residual variance
# Where a trial cannot estimate the covariance, made-up people steady it: as many as its emptiest
# pair of visits lacks of one degree of freedom for each visit and this many more.
_SPARE = 3
# Theirs is the usual pattern of rating scales: 0.75 between neighbours, falling towards 0.5.
_LASTING, _FADING = 0.5, 0.5
_LAGS = 2  # earlier visits for which their pull is undone. More would add only variance
_MOST_REFITTED = 300  # people. With more, one step is within about 2% of the jackknife's error
_BLOCK = 4096  # people at a time


class _Pattern(NamedTuple):
    """Stacked by pattern of visits. A missed visit counts as 0."""

    seen: Flags  # patterns × visits
    people: Floats
    columns: Floats  # X'X
    crossed: Floats  # Y'X
    squares: Floats  # Y'Y


class _Point(NamedTuple):
    """The generalised least squares at one covariance."""

    covariance: Floats
    weights: Floats  # each pattern's inverse of it, with zeros at the missed visits
    coefficients: Floats  # visits × columns
    inverse: Floats  # their covariance, visits × columns × visits × columns
    value: float  # the restricted log-likelihood


@dataclass(frozen=True)
class RepeatedMeasures:
    """`outcomes` are people × visits, with NaN where one was missed. There is always a fit."""

    columns: Floats  # with any intercept, and of about unit scale
    outcomes: Floats

    @cached_property
    def coefficients(self) -> Floats:
        """Visits × columns. One that its visit cannot estimate is 0."""
        plain, scales, _ = self._alone
        return plain + scales[:, None] * (self._best.coefficients + self._undoing[0])

    def variance(self, visit: int) -> float:
        """The residual one. It borrows nothing from other visits, so small trials' are fair.

        Where they are steadied, it also allows for how little they know of their covariance.
        """
        own = self._best.covariance[visit, visit] * self._alone[2][visit]
        return float(own * (1 + self._undoing[1][visit]))

    def information(self, visit: int) -> Floats:
        """About one visit's coefficients, for a residual variance of 1 there."""
        size = len(self.coefficients[visit])
        whole = _kronecker(self._best.weights, self._patterns.columns)
        own = np.arange(len(whole)) // size == visit
        others = self._estimable.ravel() & ~own
        crossed = whole[np.ix_(others, own)]
        taken = crossed.T @ np.linalg.solve(whole[np.ix_(others, others)], crossed)
        return (whole[np.ix_(own, own)] - taken) * self._best.covariance[visit, visit]

    @property
    def steadied(self) -> bool:
        """Whether the people were too few to estimate the covariance by themselves."""
        return self._prior > 0

    def without_each(self, visit: int, exactly: bool = False) -> Floats:
        """People × columns: how one visit's coefficients change if a person is left out."""
        if exactly and len(self.columns) <= _MOST_REFITTED and not self.steadied:
            return self._refitted[:, visit] - self.coefficients[visit]
        return self._stepped(visit)

    @cached_property
    def _undoing(self) -> tuple[Floats, Floats]:
        """What takes the made-up people's bias from the coefficients, and by visit the share that
        this adds to their variance (Kackar and Harville's term).

        That bias is alike in all tiny trials, so pooling would not shrink it. One linear step on
        the real people's likelihood, in each visit's regression on the last few, takes about half
        of it away and needs no maximum.
        """
        best, patterns = self._best, self._patterns
        shape, covariance, own = best.coefficients.shape, best.covariance, np.eye(len(self._guess))
        if not self.steadied:
            return np.zeros(shape), np.zeros(len(own))
        first, second = np.nonzero(np.tri(len(own)) - np.tri(len(own), k=-_LAGS - 1))
        pairs = covariance[first, :, None] * covariance[second, None, :]
        directions = (pairs + pairs.swapaxes(1, 2)).reshape(-1, own.size).T
        # The coefficients use up as many people with every visit, of whom one is kept.
        complete = int(self._seen.all(axis=1).sum())
        curvature = self._curvature(
            best, -min(int(self._estimable.sum(axis=1).min()), complete - 1)
        )
        spread = directions @ pseudo_inverse(directions.T @ curvature @ directions) @ directions.T
        inverse = best.inverse.reshape(best.coefficients.size, -1)
        moves, variances = inverse @ _falls(best, patterns), np.diag(inverse)
        added = 2 * np.sum(moves @ spread * moves, axis=1) / np.where(variances, variances, np.inf)
        change = -moves @ spread @ _score(best, patterns).ravel()
        return change.reshape(shape), added.reshape(shape).max(axis=1)

    @cached_property
    def _refitted(self) -> Floats:
        others = ~np.eye(len(self.columns), dtype=bool)
        fits = (RepeatedMeasures(self.columns[kept], self.outcomes[kept]) for kept in others)
        return np.array([fit.coefficients for fit in fits])

    def _stepped(self, visit: int) -> Floats:
        """Exact for the covariance as it stands, which then takes one step of Newton's method."""
        best, patterns, visits = self._best, self._patterns, len(self.coefficients)
        weights, inverse = best.weights, best.inverse
        falls = _falls(best, patterns)
        moves = inverse.reshape(len(falls), -1) @ falls
        curvature = self._curvature(best, self._prior)
        if not self._prior:
            # Where dropout follows earlier outcomes, the expected information is not the observed.
            mixed = _kronecker(weights, _weighted_squares(best, patterns))
            mixed += _kronecker(_weighted_squares(best, patterns), weights)
            curvature = mixed - curvature - 2 * falls.T @ moves
        moves = moves.reshape(visits, -1, visits**2)[visit] @ pseudo_inverse(curvature)
        changes = np.empty_like(self.columns)
        for start in range(0, len(changes), _BLOCK):
            block = slice(start, start + _BLOCK)
            x, own = self.columns[block], weights[self._pattern[block]]
            residuals = (self._standardised[block] - x @ best.coefficients.T)[:, :, None]
            spread = np.tensordot(x, inverse, (1, 3))
            fitted = np.einsum("isat,ia->ist", spread, x)
            # A person who alone gives a coefficient has no residual, and so moves nothing.
            slack = (1 + 1e-9) * np.eye(visits) - own @ fitted
            left_out = np.linalg.solve(slack, weighted := own @ residuals)
            score = left_out * weighted.transpose(0, 2, 1) - own + own @ fitted @ own
            score = (score + score.transpose(0, 2, 1)).reshape(len(x), -1) / 2
            changes[block] = score @ moves.T - (spread[:, visit] @ left_out)[:, :, 0]
        return changes * self._alone[1][visit]

    @cached_property
    def _seen(self) -> Flags:
        return ~np.isnan(self.outcomes)

    @cached_property
    def _estimable(self) -> Flags:
        return np.array([independent_columns(each) for each in self._by_visit])

    @cached_property
    def _by_visit(self) -> list[Floats]:
        """The cross-products of the people who came."""
        return [weighted_products(self.columns, 1.0 * seen) for seen in self._seen.T]

    @cached_property
    def _alone(self) -> tuple[Floats, Floats, Floats]:
        """Each visit's own least squares, the unit of its residuals, and their mean square."""
        plain, squares = np.zeros(self._estimable.shape), np.zeros(len(self._estimable))
        for visit, (products, kept) in enumerate(zip(self._by_visit, self._estimable, strict=True)):
            y, inverse = (
                np.nan_to_num(self.outcomes[:, visit]),
                pseudo_inverse(products[kept][:, kept]),
            )
            plain[visit, kept] = inverse @ (y @ self.columns)[kept]
            found = np.square(y - self.columns @ plain[visit]) @ self._seen[:, visit]
            squares[visit] = found * (found > 1e-20 * (y @ y))
        spare = (self._seen.sum(axis=0) - self._estimable.sum(axis=1)).clip(1) * (squares > 0)
        typical = squares.sum() / spare.sum() if spare.any() else 1.0
        # A visit of very few people borrows the others' variance.
        borrowed = (_SPARE + 1 - spare).clip(0)
        units = np.sqrt((squares + borrowed * typical) / (spare + borrowed))
        return plain, units, squares / spare.clip(1)

    @cached_property
    def _standardised(self) -> Floats:
        plain, scales, _ = self._alone
        return np.where(self._seen, (self.outcomes - self.columns @ plain.T) / scales, 0)

    @cached_property
    def _pattern(self) -> Integers:
        return np.unique(self._seen @ 2 ** np.arange(self._seen.shape[1]), return_inverse=True)[1]

    @cached_property
    def _patterns(self) -> _Pattern:
        sizes, width = np.bincount(self._pattern), self.columns.shape[1]
        order = np.argsort(self._pattern, kind="stable")
        both = np.split(np.hstack([self.columns, self._standardised])[order], sizes.cumsum()[:-1])
        products = np.array([each.T @ each for each in both])
        x, y = slice(width), slice(width, None)
        seen = self._seen[order[sizes.cumsum() - 1]]
        people = sizes.astype(float)
        return _Pattern(seen, people, products[:, x, x], products[:, y, x], products[:, y, y])

    @cached_property
    def _guess(self) -> Floats:
        visits = np.arange(self.outcomes.shape[1])
        return _LASTING + (1 - _LASTING) * _FADING ** np.abs(visits - visits[:, None])

    @property
    def _best(self) -> _Point:
        return self._fit[0]

    @property
    def _prior(self) -> float:
        return self._fit[1]

    @cached_property
    def _fit(self) -> tuple[_Point, float]:
        """And the number of made-up people that it took."""
        seen, rank = self._patterns.seen, self._estimable.sum(axis=1)
        spare = (seen.T * self._patterns.people) @ seen - np.minimum(rank, rank[:, None])
        prior = float(max(len(rank) + _SPARE - max(spare.min(), 0), 0))
        point, settled = self._climb(prior)
        if settled or prior:
            return point, prior
        # The likelihood has no maximum, as when one visit follows from the others.
        return self._climb(_SPARE)[0], _SPARE

    def _climb(self, prior: float) -> tuple[_Point, bool]:
        """Fisher's scoring, on the entries of the covariance."""
        point, patterns = self._at(self._guess, prior), self._patterns
        for _ in range(_MOST_STEPS):
            precision, score = np.linalg.inv(point.covariance), _score(point, patterns)
            score += prior * (precision @ self._guess @ precision - precision)
            step = np.linalg.solve(self._curvature(point, prior), score.ravel())
            if step @ score.ravel() < _SETTLED:
                return point, True
            step = (step.reshape(score.shape) + step.reshape(score.shape).T) / 2
            for share in 0.5 ** np.arange(_MOST_HALVINGS):
                if np.linalg.eigvalsh(tried := point.covariance + share * step)[0] > (
                    _LEAST_EIGENVALUE
                ):
                    reached = self._at(tried, prior)
                    if reached.value >= point.value - 1e-13 * abs(point.value):
                        break
            else:
                return point, False
            point = reached
        return point, bool(np.vdot(step, score) < 1e-4)

    def _curvature(self, point: _Point, prior: float) -> Floats:
        """Twice the expected information about the entries of the covariance."""
        precision, people = np.linalg.inv(point.covariance), self._patterns.people[:, None, None]
        made_up = prior * np.kron(precision, precision)
        return _kronecker(people * point.weights, point.weights) + made_up

    def _at(self, covariance: Floats, prior: float) -> _Point:
        patterns, kept = self._patterns, self._estimable.ravel()
        both = patterns.seen[:, :, None] & patterns.seen[:, None, :]
        padded = np.where(both, covariance, np.eye(len(covariance)))
        weights = np.linalg.inv(padded) * both
        information = _kronecker(weights, patterns.columns)[np.ix_(kept, kept)]
        inverse = np.zeros((len(kept), len(kept)))
        inverse[np.ix_(kept, kept)] = np.linalg.inv(information)
        totals = (weights @ patterns.crossed).sum(axis=0)
        coefficients = (inverse @ totals.ravel()).reshape(totals.shape)
        deviance = (
            patterns.people @ np.linalg.slogdet(padded)[1]
            + np.linalg.slogdet(information)[1]
            + np.vdot(weights, _residual_squares(coefficients, patterns))
            + prior * np.linalg.slogdet(covariance)[1]
            + prior * np.trace(np.linalg.solve(covariance, self._guess))
        )
        inverse = inverse.reshape(totals.shape * 2)
        return _Point(covariance, weights, coefficients, inverse, -deviance / 2)


def _residual_squares(coefficients: Floats, patterns: _Pattern) -> Floats:
    """By pattern. Entries at a missed visit mean nothing, and have no weight."""
    half = (patterns.crossed - coefficients @ patterns.columns / 2) @ coefficients.T
    return patterns.squares - half - half.transpose(0, 2, 1)


def _weighted_squares(point: _Point, patterns: _Pattern) -> Floats:
    """Those, with what the fitted coefficients took from them, between each pattern's weights."""
    taken = np.tensordot(patterns.columns, point.inverse, ([1, 2], [1, 3]))
    return point.weights @ (_residual_squares(point.coefficients, patterns) + taken) @ point.weights


def _score(point: _Point, patterns: _Pattern) -> Floats:
    """Twice the real people's, for each entry of the covariance."""
    expected = np.tensordot(patterns.people, point.weights, 1)
    return _weighted_squares(point, patterns).sum(axis=0) - expected


def _falls(point: _Point, patterns: _Pattern) -> Floats:
    """How the coefficients' score falls with each entry of the covariance."""
    crossed = point.weights @ (patterns.crossed - point.coefficients @ patterns.columns)
    falls = np.tensordot(point.weights, crossed, (0, 0)).transpose(0, 3, 1, 2)
    return (falls + falls.swapaxes(2, 3)).reshape(-1, point.covariance.size) / 2


def _kronecker(first: Floats, second: Floats) -> Floats:
    """The sum of each pattern's product."""
    products = np.tensordot(first, second, (0, 0)).transpose(0, 2, 1, 3)
    return products.reshape(first.shape[1] * second.shape[1], -1)
