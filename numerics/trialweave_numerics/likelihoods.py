"""One trial's likelihood as a function of its slopes: the intercept or baseline hazard is its own.

Expansions of several trials therefore add up to that of a model stratified by trial.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from trialweave_numerics.negative_binomial import Counted, best_overdispersion
from trialweave_numerics.proportional_odds import profile_likelihood
from trialweave_numerics.regression import NotEstimable, expit, softplus, with_intercept
from trialweave_numerics.survival import partial_likelihood
from trialweave_numerics.tall_matrices import (
    are_centred,
    column_variances,
    constant_columns,
    less_means,
    quadratic_forms,
    weighted_products,
)
from trialweave_protocol.regression_models import Family
from trialweave_protocol.wire import Flags, Floats, Integers

_MOST_STEPS = 200
_LEAST_INFORMATION = 1e-6  # about a standardised slope; with less, the outcome is separated
_SMALLEST_EIGENVALUE = 1e-11
_MOST_MODE_STEPS = 30
_LARGEST_PREDICTOR = 50.0
_SMALL_STRATUM = 30  # people; with more, an intercept's bias in an odds ratio is negligible
_BY_ROWS = "cox", "proportional-odds"  # whose people's parts of the score are rows


@dataclass(frozen=True)
class Outcomes:
    family: Family
    values: Floats  # for a Cox model, the times
    event: Flags
    cluster: Integers | None = None
    efron: bool = True
    stratum: Integers | None = None  # each has its own intercept or baseline hazard
    profiled: bool = True  # if not, any intercept is one of the design's columns
    conditional: bool = False  # whether to take out the bias that small strata give an odds ratio
    exposure: Floats | None = None  # of counts
    overdispersion: float | None = None  # theirs; by default the likeliest at each expansion

    @property
    def informative(self) -> bool:
        """Whether the likelihood depends on the slopes at all."""
        if self.family == "linear" or not self.profiled:
            return len(self.values) > 0
        if self.family == "proportional-odds":
            return bool((self.values != self.values[:1]).any())
        return bool(self.event.any() and not (self.family == "logistic" and self.event.all()))

    @cached_property
    def strata(self) -> list[tuple[Integers, "Outcomes"]]:
        """Each one's people, and their outcomes."""
        assert self.stratum is not None
        order = np.argsort(self.stratum, kind="stable")
        groups = np.split(order, np.flatnonzero(np.diff(self.stratum[order])) + 1)
        return [(own, self._among(own)) for own in groups]

    def _among(self, people: Integers) -> "Outcomes":
        exposure = None if self.exposure is None else self.exposure[people]
        own = replace(self, values=self.values[people], event=self.event[people], exposure=exposure)
        return replace(own, cluster=None, stratum=None)

    def counts(self, predictor: Floats) -> list[tuple[Counted, Floats]]:
        """Of each stratum that has events, with its people's offsets."""
        if self.stratum is not None and len(predictor):
            return [each for own, within in self.strata for each in within.counts(predictor[own])]
        offset = predictor if self.exposure is None else predictor + np.log(self.exposure)
        return [(Counted(self.values), offset)] if self.informative else []

    @property
    def intercepts(self) -> int:
        """That are profiled out."""
        return self.profiled * (1 if self.stratum is None else len(self.strata))

    def centred(self, design: Floats) -> Floats:
        """Less its means in each stratum."""
        if self.stratum is None or not len(design):
            return less_means(design, design.sum(axis=0) / max(len(design), 1))
        centred = np.empty_like(design)
        for people, own in self.strata:
            centred[people] = own.centred(design[people])
        return centred


@dataclass(frozen=True)
class Expansion:
    """A log-likelihood to second order about `coefficients`."""

    outcomes: Outcomes
    coefficients: Floats
    value: float
    information: Floats
    score: Floats
    # Each person's part of the score: a multiple of their centred row or, with a baseline hazard
    # or thresholds, a row. They are worked out only for a sandwich.
    parts: Callable[[], Floats]
    weights: Floats  # the variance function at each person; in a Cox model, their hazard
    residuals: Floats  # in a Cox model, the martingale ones
    centred: Floats  # the design less its weighted means
    level: Floats  # those means, and then the linear predictor's; zero where there are strata
    shares: Floats  # each person's leverage on their intercept

    def summary(self) -> Floats:
        """Weighted cross-products of the centred design and the working outcome, flat; their
        total weight; and `level`."""
        slopes = self.information @ self.coefficients + self.score
        if self.outcomes.family == "linear":
            squares = np.square(self.residuals + self.centred @ self.coefficients).sum()
        else:
            # No estimate depends on this entry. It is what a residual variance of 1 would give.
            squares = slopes @ pseudo_inverse(self.information) @ slopes + len(self.weights)
        products = np.block([[self.information, slopes[:, None]], [slopes, squares]])
        return np.hstack([products.ravel(), self.weights.sum(), self.level])

    def moved(self, design: Floats, outcomes: Outcomes, coefficients: Floats) -> "Expansion":
        """About other coefficients. A linear model keeps its cross-products, the costly part."""
        if self.outcomes.family != "linear":
            return expand(design, outcomes, coefficients)
        residuals = self.residuals - self.centred @ (coefficients - self.coefficients)
        value = -float(residuals @ residuals) / 2
        score, parts = residuals @ self.centred, lambda: residuals
        return replace(
            self,
            coefficients=coefficients,
            value=value,
            score=score,
            parts=parts,
            residuals=residuals,
        )

    @cached_property
    def bread(self) -> Floats:
        """Of a fit to these rows alone."""
        return pseudo_inverse(self.information)

    @cached_property
    def _own_leverage(self) -> Floats:
        cox = self.outcomes.family == "cox"
        own = pseudo_inverse(weighted_products(self.centred, self.weights)) if cox else self.bread
        return self.shares + self.weights * quadratic_forms(self.centred, own)

    def leverage(self, bread: Floats | None = None) -> Floats:
        """By default in a fit to these rows alone."""
        if bread is None or bread is vars(self).get("bread"):
            return self._own_leverage
        return self.shares + self.weights * quadratic_forms(self.centred, bread)

    def meat(
        self, bread: Floats | None, halved: bool = False, onto: Floats | None = None
    ) -> Floats:
        """The score's robust variance, with each person or cluster left out of the fit in turn.

        `bread` is the inverse information of the whole fit. This is HC3 for people and CR3 for
        clusters. For a Cox model, or with no `bread`, it is the plain sandwich's. `halved` gives
        HC2, since HC3 is too large by a quarter where an intercept has only five people.
        With `onto`, it is of those combinations of the score.
        """
        cluster, parts = self.outcomes.cluster, self.parts()
        if self.outcomes.family == "cox":
            parts = parts if cluster is None else _by_cluster(parts, cluster)
        elif cluster is None:
            if bread is not None:
                parts = left_out(parts, self.leverage(bread), halved)
            if parts.ndim == 1:
                columns = self.centred if onto is None else (onto.T @ self.centred.T).T
                return weighted_products(columns, np.square(parts))
        elif bread is None:
            parts = _by_cluster(self.centred * self.residuals[:, None], cluster)
        else:
            design = with_intercept(self.centred)
            inverse = np.pad(bread, (1, 0))
            inverse[0, 0] = self.outcomes.profiled / max(self.weights.sum(), 1e-300)
            scales = np.sqrt(np.where(np.diag(inverse) > 0, np.diag(inverse), 1))
            design, inverse = design * scales, inverse / np.outer(scales, scales)
            weighted = design * self.weights[:, None]
            own = np.stack([_by_cluster(weighted * x[:, None], cluster) for x in design.T], axis=1)
            scores = _by_cluster(design * self.residuals[:, None], cluster)[:, :, None]
            slack = np.eye(len(inverse)) - own @ inverse
            parts = ((np.linalg.pinv(slack, 1e-9) @ scores)[:, :, 0] / scales)[:, 1:]
        parts = parts if onto is None else parts @ onto
        return parts.T @ parts


def left_out(parts: Floats, leverage: Floats, halved: bool = False) -> Floats:
    """Each person's part of the score, had the fit not seen them."""
    slack = 1 - leverage
    return (parts.T / np.where(slack > 1e-10, slack, np.inf) ** (1 - halved / 2)).T


def _by_cluster(values: Floats, cluster: Integers) -> Floats:
    position = np.unique(cluster, return_inverse=True)[1]
    return np.column_stack([np.bincount(position, column) for column in values.T])


def square_root(products: Floats) -> Floats:
    """R with R'R = `products`, whatever the columns' scales, and no more rows than its rank."""
    scales = np.sqrt(np.maximum(np.diag(products), 0))
    divisors = np.where(scales > 0, scales, np.inf)
    values, vectors = np.linalg.eigh(products / np.outer(divisors, divisors))
    spanned = values > _SMALLEST_EIGENVALUE
    return (vectors[:, spanned] * np.sqrt(values[spanned])).T * scales


def repeatable_root(products: Floats) -> Floats:
    """That root, turned one way whichever eigenvectors a machine's LAPACK happens to choose."""
    root = square_root(products)
    guide = np.random.default_rng(0).standard_normal(root.T.shape)
    left, _, right = np.linalg.svd(root / np.linalg.norm(root, axis=0).clip(1e-150) @ guide)
    return np.asarray(root.T @ left @ right).T


def pseudo_inverse(products: Floats) -> Floats:
    """A generalised inverse that does not depend on the columns' scales."""
    diagonal = products.diagonal()
    scales = np.sqrt(np.where(diagonal > 0, diagonal, np.inf))[:, None]
    values, vectors = np.linalg.eigh(products / (scales * scales.T))
    spanned = np.abs(values) > _SMALLEST_EIGENVALUE * np.abs(values).max(initial=0)
    vectors = vectors[:, spanned] / scales
    return (vectors / values[spanned]) @ vectors.T


def independent_columns(products: Floats) -> Flags:
    """The columns that are no combination of earlier ones."""
    with suppress(np.linalg.LinAlgError):
        # As a rule all are, and one call shows it.
        if (kept := np.diag(np.linalg.cholesky(products)) ** 2 > 1e-9 * np.diag(products)).all():
            return kept
    products = products.copy()
    kept = np.zeros(len(products), dtype=bool)
    for position, floor in enumerate(1e-9 * np.diag(products)):
        if (pivot := products[position, position]) > max(floor, 0):
            kept[position] = True
            products -= np.outer(products[position], products[position]) / pivot
    return kept


def expand(design: Floats, outcomes: Outcomes, coefficients: Floats) -> Expansion:
    design = np.asfortranarray(design)  # NumPy sums a narrow matrix's columns far faster so
    if outcomes.family == "negative-binomial" and outcomes.overdispersion is None:
        likeliest = best_overdispersion(outcomes.counts(design @ coefficients))
        outcomes = replace(outcomes, overdispersion=likeliest)
    if outcomes.stratum is not None and len(design):
        return _stratified(design, outcomes, coefficients)
    (n, width), family, values = design.shape, outcomes.family, outcomes.values
    if not outcomes.informative:
        none, flat = np.zeros(n), np.zeros_like(design)
        parts = flat if family in _BY_ROWS else none
        nothing = np.zeros((width, width)), np.zeros(width), lambda: parts, none, none, flat
        return Expansion(outcomes, coefficients, 0, *nothing, np.zeros(width + 1), none)
    predictor, alpha = design @ coefficients, outcomes.overdispersion or 0.0
    if family == "proportional-odds":
        small = outcomes.conditional and n < _SMALL_STRATUM
        at = profile_likelihood(design, predictor, values, small)
        shares = at.weights / at.weights.sum()
        return Expansion(outcomes, coefficients, *at, np.zeros(width + 1), shares)
    if outcomes.profiled:
        predictor = _with_own_intercept(predictor - predictor.mean(), outcomes)
    if family == "linear":
        fitted, weights = predictor, np.ones(n)
        value = -float(np.square(values - fitted).sum()) / 2
    elif family == "logistic":
        fitted = expit(predictor)
        weights = np.maximum(fitted * (1 - fitted), 1e-300)
        value = -float((softplus(predictor) - values * predictor).sum())
    elif family == "negative-binomial":
        ((counts, offset),) = outcomes.counts(predictor)
        fitted = counts.means(offset, alpha)
        weights, value = fitted / (1 + alpha * fitted), counts.value(fitted, alpha)
    else:
        fitted = weights = np.exp(np.minimum(predictor, _LARGEST_PREDICTOR))
        value = float(values @ predictor - fitted.sum())

    level, centred = np.zeros(width + 1), design
    if outcomes.profiled:
        level = np.append(weights @ design, weights @ predictor) / weights.sum()
        if not are_centred(design, level[:-1]):
            centred = less_means(design, level[:-1])
    shares = outcomes.profiled * weights / weights.sum()
    if family == "cox":
        value, information, score, rows, weights = partial_likelihood(
            centred, predictor, values, outcomes.event, outcomes.efron
        )
        figures = information, score, rows, weights, outcomes.event - weights, centred
        return Expansion(outcomes, coefficients, value, *figures, level, shares)
    parts = residuals = (values - fitted) / (1 + alpha * fitted) if alpha else values - fitted
    information = centred.T @ centred if family == "linear" else weighted_products(centred, weights)
    if family == "logistic" and outcomes.conditional and outcomes.profiled and n < _SMALL_STRATUM:
        # The modified profile likelihood, which is close to the conditional one. As in the
        # hypergeometric variance, the intercept costs one person.
        value += math.log(weights.sum()) / 2
        parts, information = residuals + shares * (0.5 - fitted), information * n / (n - 1)
    figures = information, parts @ centred, lambda: parts, weights, residuals, centred
    return Expansion(outcomes, coefficients, value, *figures, level, shares)


def _stratified(design: Floats, outcomes: Outcomes, coefficients: Floats) -> Expansion:
    each = [expand(design[people], own, coefficients) for people, own in outcomes.strata]
    places = np.argsort(np.concatenate([people for people, _ in outcomes.strata]))
    weights, residuals, centred, shares = (
        np.concatenate([getattr(one, name) for one in each])[places]
        for name in ("weights", "residuals", "centred", "shares")
    )
    value, information = sum(one.value for one in each), np.sum([o.information for o in each], 0)
    score, parts = np.sum([one.score for one in each], 0), [one.parts for one in each]

    def joined() -> Floats:
        return np.concatenate([own() for own in parts])[places]

    figures = information, score, joined, weights, residuals, centred
    return Expansion(
        outcomes, coefficients, value, *figures, np.zeros(len(information) + 1), shares
    )


def _with_own_intercept(offset: Floats, outcomes: Outcomes) -> Floats:
    if outcomes.family == "linear":
        return offset + outcomes.values.mean()
    if outcomes.family == "logistic":
        return offset + _logistic_intercept(offset, float(outcomes.values.sum()))
    offset = offset - offset.max()
    events = outcomes.values if outcomes.family == "poisson" else outcomes.event
    return offset + np.log(events.sum() / np.exp(offset).sum())


def _logistic_intercept(offset: Floats, events: float) -> float:
    middle = float(np.log(events / (len(offset) - events)))
    intercept, low, high = middle, middle - offset.max(), middle - offset.min()
    for _ in range(_MOST_STEPS):
        fitted = expit(offset + intercept)
        shortfall = events - fitted.sum()
        low, high = (intercept, high) if shortfall > 0 else (low, intercept)
        step = shortfall / max(fitted @ (1 - fitted), 1e-300)
        if abs(step) < 1e-7:
            return float(intercept + step)
        intercept = intercept + step if low <= intercept + step <= high else (low + high) / 2
    return float(intercept)


def maximise(design: Floats, outcomes: Outcomes) -> Expansion:
    """The expansion at the maximum, if that is finite."""
    design = np.asfortranarray(design)
    scales = np.sqrt(column_variances(design))
    if not outcomes.informative or constant_columns(design).any():
        raise NotEstimable("the outcome or a variable is constant")
    current = expand(design, outcomes, np.zeros(len(scales)))
    floor = _SMALLEST_EIGENVALUE * len(design)
    floor = floor if outcomes.family == "linear" else _LEAST_INFORMATION
    for _ in range(_MOST_STEPS):
        curvature = current.information / np.outer(scales, scales)
        if np.linalg.eigvalsh(curvature)[0] < floor:
            break
        step = np.linalg.solve(curvature, current.score / scales) / scales
        reached = current.moved(design, outcomes, current.coefficients + step)
        if outcomes.family == "linear" or np.abs(step * scales).max() < 1e-6:
            return reached
        while reached.value < current.value - 1e-12 * abs(current.value):
            step /= 2
            reached = expand(design, outcomes, current.coefficients + step)
        current = reached
    raise NotEstimable("the outcome is separated, or the design is not of full rank")


def penalised_mode(
    design: Floats, outcomes: Outcomes, start: Floats, directions: Floats, ridge: Floats
) -> tuple[Expansion, Floats]:
    """The expansion at `start` + `directions` u, and the u that is best less ½ Σ `ridge` u².

    It never fails. Where a direction has no ridge and no finite best, it stops far out.
    """
    current, place = expand(design, outcomes, start), np.zeros(len(ridge))
    for _ in range(_MOST_MODE_STEPS if len(ridge) else 0):
        slope = current.score @ directions - ridge * place
        curvature = directions.T @ current.information @ directions + np.diag(ridge)
        step, best = pseudo_inverse(curvature) @ slope, current.value - ridge @ place**2 / 2
        gain = slope @ step
        for _ in range(_MOST_MODE_STEPS):
            reached = current.moved(design, outcomes, start + directions @ (place + step))
            if reached.value - ridge @ (place + step) ** 2 / 2 >= best - 1e-12 * abs(best):
                break
            step /= 2
        current, place = reached, place + step
        if outcomes.family == "linear" or gain < 1e-7:
            break
    return current, place
