"""Noisy sums of scores as evidence about a regression, read with the help of made-up people.

A look sums columns × residual over the real people. Its mean is linear in the error of the fit
that the residual was taken from, and made-up people give the slope and the covariance. Where they
differ from the real ones, that matters only in proportion to the error, which each round shrinks.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from trialweave_numerics.terms.moments import Moments
from trialweave_numerics.terms.search import whitener
from trialweave_protocol.bases import Term
from trialweave_protocol.wire import Floats

# Two looks along one direction differ by this share of their variance, through clips and weights.
LEAST_DIFFERENCE = 0.04
LEAST_NOVELTY = 2e-3  # the share of a term's variance that must be unknown for it to be asked
PATIENCE = 8  # a term's claim to be asked falls as 1 ÷ (this + its place in the list)
LEAST_VARIANCE = 0.8  # of a released regression in any direction, as a share of the median one
DIGITS = 3


class Figures(NamedTuple):
    """Independent, with unit noise."""

    response: Floats  # their change per unit of the true function at each made-up person
    values: Floats


class Look(NamedTuple):
    """Each array has a row for each made-up person, scaled to the real people they stand for."""

    sums: Floats  # as they would be had the residual been taken from no fit at all
    response: Floats  # the sums' change per unit of the true function at each person
    scatter: Floats  # its cross-products are the sums' covariance, per unit of `variance`
    variance: float  # of the residuals
    noise: float  # the variance that the gate added to each sum
    fit: Floats  # the function that the residual was taken from


@dataclass
class Looks:
    """At one function: the prognosis or the effect."""

    information: Floats  # that each made-up person's real people hold, per unit of variance
    taken: list[Look] = field(default_factory=list)
    # The columns asked for, as loadings on terms, and their noise as a share of their variance.
    terms: list[Term] = field(default_factory=lambda: [()])
    loadings: Floats = field(default_factory=lambda: np.zeros((1, 0)))
    blur: Floats = field(default_factory=lambda: np.zeros(0))
    mismatch: float = 0.0  # the mean square error of the made-up people's correlations

    def __post_init__(self) -> None:
        self._shape = np.zeros((0, 0))  # the cross-products of all the looks' scatters
        for place in range(len(self.taken)):
            self._extend(place)

    def _extend(self, place: int) -> None:
        newest, known = self.taken[place].scatter, len(self._shape)
        across = np.vstack([look.scatter.T @ newest for look in self.taken[: place + 1]])
        self._shape = np.block([[self._shape, across[:known]], [across.T]])

    def add(self, look: Look, terms: Sequence[Term], loadings: Floats) -> None:
        """The `terms` must begin with those asked for so far."""
        padded = np.pad(self.loadings, ((0, len(terms) - len(self.terms)), (0, 0)))
        self.terms, self.loadings = list(terms), np.hstack([padded, loadings])
        sampling = look.variance * np.square(look.scatter).sum(axis=0) + 1e-300
        self.blur = np.append(self.blur, look.noise / sampling + LEAST_DIFFERENCE)
        self.taken.append(look)
        self._extend(len(self.taken) - 1)

    @property
    def variance(self) -> float:
        return min(look.variance for look in self.taken)

    def whitened(self, latest: Floats | None) -> Figures:
        """A look whose own fit was far from the `latest` one counts for less."""
        if not self.taken:
            return Figures(np.zeros((len(self.information), 0)), np.zeros(0))
        shape = self._shape
        covariance, start = self.variance * shape, 0
        for look in self.taken:
            own = slice(start, start := start + len(look.sums))
            drift = 0.0 if latest is None else _spread(latest - look.fit, self.information)
            more = look.variance - (1 - LEAST_DIFFERENCE * (len(self.taken) > 1)) * self.variance
            covariance[own, own] += (more + self.mismatch * drift) * shape[own, own]
            covariance[own, own] += look.noise * np.eye(len(look.sums))
        root = whitener(covariance)
        response = np.hstack([look.response for look in self.taken])
        return Figures(response @ root, np.concatenate([look.sums for look in self.taken]) @ root)


def _spread(values: Floats, weights: Floats) -> float:
    return float(weights @ np.square(values - weights @ values / weights.sum()))


def next_columns(
    gram: Floats,
    earlier: Floats,
    blur: Floats,
    wanted: Sequence[int],
    most: int,
    least: float = LEAST_NOVELTY,
) -> Floats:
    """Loadings for up to `most` uncorrelated columns of unit variance, on the terms of `gram`.

    They measure what the `earlier` columns left unknown of the `wanted` terms, the first of which
    have the strongest claim.
    """
    wanted = list(wanted)
    overlap = earlier.T @ gram
    known = overlap @ earlier
    known += np.diag(blur * np.diag(known) + 1e-12)
    news = np.eye(len(gram))[:, wanted] - earlier @ np.linalg.solve(known, overlap[:, wanted])
    unknown = gram[wanted] @ news
    variances = np.maximum(np.diag(gram)[wanted], 1e-9)
    left, claims = np.diag(unknown).copy(), 1 / (PATIENCE + np.arange(len(wanted)))
    root, chosen = np.zeros((most, len(wanted))), list[int]()
    while len(chosen) < most and (left > least * variances).any():
        shares = left / variances
        place = int(((shares > least) * np.sqrt(shares.clip(0)) * claims).round(6).argmax())
        done = len(chosen)
        root[done] = (unknown[place] - root[:done, place] @ root[:done]) / np.sqrt(left[place])
        left -= root[done] ** 2
        chosen.append(place)
    news = news[:, chosen]
    return (news @ whitener(news.T @ gram @ news)).round(DIGITS) if chosen else news


def from_scores(
    basis: Floats, weights: Floats, scores: Floats, covariance: Floats, gram: Floats
) -> Figures:
    """Released scores of the columns of `basis`, whose real cross-products are `gram`."""
    weighted = basis * weights[:, None]
    inverse, root = whitener(weighted.T @ basis), whitener(covariance)
    return Figures(weighted @ (inverse @ (inverse.T @ gram @ root)), scores @ root)


def from_coefficients(
    basis: Floats, weights: Floats, coefficients: Floats, root: Floats
) -> Figures:
    """A released regression on the columns of `basis`, with a `root` of its covariance.

    Blurring can leave that all but singular, so no direction may be far better known than most.
    """
    weighted = basis * weights[:, None]
    gram = weighted.T @ basis
    directions = whitener(gram)
    errors = directions.T @ gram @ root
    variances, vectors = np.linalg.eigh(errors @ errors.T)
    if not len(variances) or not variances[-1] > 0:
        return Figures(np.zeros((len(basis), 0)), np.zeros(0))
    known = variances[variances > 1e-9 * variances[-1]]
    least = LEAST_VARIANCE * known[(len(known) - 1) // 2]
    directions = directions @ vectors / np.sqrt(np.maximum(variances, least))
    return Figures(weighted @ directions, coefficients @ gram @ directions)


def moments_of(figures: Figures, design: Floats) -> Moments:
    response, values = figures
    return Moments.of_rows(response.T @ design, values)


def evident_fit(moments: Moments, least: float) -> Floats:
    """Forward selection after the first column, while a chi-squared reaches `least`."""
    gram, cross, chosen = moments.gram.copy(), moments.cross.copy(), list[int]()
    floor, place = 1e-6 * np.diag(moments.gram) + 1e-300, 0
    while gram[place, place] > floor[place]:
        chosen.append(place)
        cross -= gram[place] * cross[place] / gram[place, place]
        gram -= np.outer(gram[place], gram[place]) / gram[place, place]
        squares = cross**2 / np.where(np.diag(gram) > floor, np.diag(gram), np.inf)
        if squares[place := int(squares.argmax())] < least:
            break
    fit = np.zeros(len(cross))
    fit[chosen] = np.linalg.solve(moments.gram[np.ix_(chosen, chosen)], moments.cross[chosen])
    return fit
