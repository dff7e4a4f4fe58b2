"""What a trial adds to a model's masked total: its likelihood, with its own effects taken out."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np

from trialweave_numerics.likelihoods import (
    Expansion,
    Outcomes,
    penalised_mode,
    pseudo_inverse,
    square_root,
)
from trialweave_numerics.meta.stacking import Maps
from trialweave_numerics.missing.imputation import between
from trialweave_numerics.mixed_models import Block
from trialweave_numerics.triangles import lower_triangle
from trialweave_protocol.operations.products import Point
from trialweave_protocol.wire import Floats


class Sums(NamedTuple):
    score: Floats  # of the fixed effects
    information: Floats
    meat: Floats  # the score's robust variance
    squares: Floats  # a linear model's generalised sum of them, and its degrees of freedom
    # For each random effect, with u the trial's score for it and h its information: u², uh and h².
    moments: Floats
    overdispersion: Floats = np.zeros(2)  # of counts: its score and information
    # The variance of any further noise in each score, which only the gate fills in.
    further: Floats = np.zeros(1)

    @classmethod
    def nothing(cls, point: Point) -> Self:
        square = np.zeros_like(point.basis)
        return cls(square[0], square, square, np.zeros(2), np.zeros((len(point.between), 3)))

    def figures(self, point: Point) -> Floats:
        """In the order and units of `Point.parts`."""
        basis = point.basis
        matrices = [self.information, *[self.meat] * point.has_meat]
        triangles = [lower_triangle(basis.T @ each @ basis) for each in matrices]
        rest = (
            self.squares[: 2 * point.has_squares],
            self.moments.ravel()[: point.moment_parts.size],
            self.overdispersion[: len(point.overdispersion_parts)],
            np.zeros(len(basis)),
        )
        return np.concatenate([self.score @ basis, *triangles, *rest])

    @classmethod
    def of(cls, figures: Floats, point: Point) -> Self:
        """Back from `figures`, but still in the point's basis."""
        widths = np.cumsum([len(each) for each in point.parts(False)])
        score, *triangles, squares, moments, overdispersion, further = np.split(
            figures, widths[:-1]
        )
        lower, matrices = np.tri(len(score), dtype=bool), np.zeros((2, len(score), len(score)))
        for matrix, triangle in zip(matrices, triangles, strict=True):
            matrix[lower] = matrix.T[lower] = triangle if len(triangle) else 0
        rest = squares, moments.reshape(-1, 3), overdispersion, further
        return cls(score, matrices[0], matrices[1], *rest)


def likelihood_sums(design: Floats, outcomes: Outcomes, maps: Maps, point: Point) -> Sums:
    """Laplace's expansion, about the trial's best random effects and slopes given the point's."""
    dispersion, loaded = point.dispersion, maps.random @ _root(point)
    directions = np.hstack([loaded, maps.slopes])
    ridge = np.append(np.ones(loaded.shape[1]), maps.ridge)
    start = maps.fixed @ point.coefficients
    start[0] += point.form.level
    outcomes = replace(outcomes, overdispersion=point.overdispersion)
    at, place = penalised_mode(design, outcomes, start, directions, ridge * dispersion)
    information = at.information / dispersion * (_flattening(at) if point.restricted else 1)
    inverse = pseudo_inverse(directions.T @ information @ directions + np.diag(ridge))
    uncertainty = directions @ inverse @ directions.T
    remaining = np.eye(len(start)) - uncertainty @ information
    sums = _marginal(at.score / dispersion, information @ remaining, maps.fixed, maps.random)
    if point.has_meat:
        sensitivity = remaining @ maps.fixed
        bread = (uncertainty + sensitivity @ point.covariance @ sensitivity.T) / dispersion
        excess = at.meat(bread, halved=point.form.few) / dispersion**2 - information
        sums = sums._replace(meat=sums.information + sensitivity.T @ excess @ sensitivity)
    if point.overdispersion_parts:
        alpha, own = point.overdispersion, np.zeros(2)
        for counts, offset in outcomes.counts(design @ at.coefficients):
            own += counts.in_overdispersion(counts.means(offset, alpha), alpha)
        # Cox and Reid's allowance for what each trial fits to itself, as in REML.
        own += point.restricted * at.weights ** np.c_[[1, 2]] @ at.leverage(uncertainty) / 2
        sums = sums._replace(overdispersion=own)
    free = np.diag(inverse @ directions.T @ information @ directions)[ridge == 0].sum()
    squares = -2 * at.value / dispersion + ridge @ place**2
    return sums._replace(squares=np.array([squares, len(design) - outcomes.intercepts - free]))


def about_own_slopes(
    design: Floats, outcomes: Outcomes, maps: Maps, point: Point, free: Floats
) -> Sums:
    """The expansion at the trial's own fit along the `free` directions, carried back to the point.

    Each direction is a slope of 1 for a standard deviation, which is also its prior's. The moments
    stay as they are there.
    """
    start, ridge = maps.fixed @ point.coefficients, np.ones(free.shape[1])
    start[0] += point.form.level
    outcomes = replace(outcomes, overdispersion=point.overdispersion)
    shift = free @ penalised_mode(design, outcomes, start, maps.fixed @ free, ridge)[1]
    there = point.model_copy(update={"coefficients": point.coefficients + shift})
    sums = likelihood_sums(design, outcomes, maps, there)
    score = sums.score + sums.information @ shift
    squares = sums.squares + np.array([shift @ (score + sums.score), 0])
    return sums._replace(score=score, squares=squares)


def over_imputations(each: Sequence[Sums]) -> Sums:
    """Rubin's rules, for a likelihood. The mean score points at the mean estimate, and it is shrunk
    until its information is that estimate's precision."""
    if len(each) == 1:
        return each[0]
    mean = Sums(*(np.mean(figures, axis=0) for figures in zip(*each, strict=True)))
    scores = np.array([sums.score for sums in each])
    added, inverse = between(scores), pseudo_inverse(mean.information)
    kept = mean.information @ pseudo_inverse(mean.information + added)
    score, information = kept @ mean.score, kept @ mean.information
    # What the fixed effects could explain of the squares shrinks with them.
    explained = mean.score @ inverse @ score - np.mean(np.sum(scores @ inverse * scores, axis=1))
    moments = np.array([sums.moments for sums in each])
    h = np.sqrt(moments[..., 2])
    u = moments[..., 1] / np.where(h > 0, h, np.inf)
    shares = h.mean(axis=0) / (h.mean(axis=0) + np.diag(between(u))).clip(1e-300)
    u, h = shares * u.mean(axis=0), shares * h.mean(axis=0)
    return mean._replace(
        score=score,
        information=(information + information.T) / 2,
        meat=kept @ (mean.meat + added) @ kept.T,
        squares=mean.squares + np.array([explained, 0]),
        moments=np.column_stack([u * u, u * h, h * h]),
    )


def _flattening(at: Expansion) -> float:
    """Of counts, the observed information over the expected, averaged over all allocations.

    A large count drags a small trial's intercept with it, which flattens the score.
    """
    stratum, alpha = at.outcomes.stratum, at.outcomes.overdispersion or 0.0
    stratum = np.zeros(len(at.weights), dtype=np.intp) if stratum is None else stratum

    def within(weights: Floats) -> float:
        totals = np.bincount(stratum, weights).clip(1e-100)
        return float(np.sum(totals - np.bincount(stratum, weights**2) / totals)) + 1e-9

    return within(at.weights * (1 + alpha * at.residuals)) / within(at.weights)


def estimate_sums(block: Block, point: Point) -> Sums:
    precision, loaded = block.products[:-1, :-1], block.random @ _root(point)
    inverse = pseudo_inverse(np.eye(loaded.shape[1]) + loaded.T @ precision @ loaded)
    remaining = np.eye(len(precision)) - loaded @ inverse @ loaded.T @ precision
    score = (block.products[:-1, -1] - precision @ block.fixed @ point.coefficients) @ remaining
    return _marginal(score, precision @ remaining, block.fixed, block.random)


def _root(point: Point) -> Floats:
    return square_root(point.between).T if point.between.size else np.zeros((0, 0))


def _marginal(score: Floats, information: Floats, fixed: Floats, random: Floats) -> Sums:
    u, h = score @ random, np.einsum("ij,ik,kj->j", random, information, random)
    of_fixed = fixed.T @ information @ fixed
    moments = np.column_stack([u * u, u * h, h * h])
    return Sums(score @ fixed, of_fixed, of_fixed, np.zeros(2), moments)
