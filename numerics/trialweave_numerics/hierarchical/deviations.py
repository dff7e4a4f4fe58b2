"""How sites differ from the shared surface, along a few columns: a sparse random-effects model.

Site k's coefficient on column j is  γ_j + s_j·(ρ_j·η_k + sqrt(1 − ρ_j²)·ε_kj),  where s_j may be
exactly zero and the one factor η lets deviations move together. Any coefficient may instead be an
outlier, and a site may lack a shared feature altogether, so that an odd site is not pulled toward
the rest. The Gibbs sampler integrates the coefficients out.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from trialweave_protocol.wire import Floats

SWEEPS, BURN_IN = 60, 12
# Relative to the spread of the sites' raw estimates.
SPREADS = np.geomspace(0.25, 2.5, 9)
CORRELATIONS = np.array([0.0, 0.75, -0.75, 0.98, -0.98])
CORRELATION_SHARES = np.array([0.6, 0.1, 0.1, 0.1, 0.1])
# The chance that a site's coefficient is an outlier, before and after another of its own is.
OUTLIER_CHANCE, REPEAT_CHANCE = 0.01, 0.15


@dataclass(frozen=True)
class Priors:
    """The prior for each column, which has unit variance among people (or is the intercept)."""

    odds: Floats  # that the coefficient varies at all
    correction_variances: Floats  # of γ, the common correction to the shared surface
    sizes: Floats  # the coefficient in the shared surface, which a site may lack; else 0


@dataclass(frozen=True)
class Deviations:
    means: Floats  # sites × columns
    covariances: Floats
    responses: Floats  # how a site's coefficients follow an error in the shared surface
    common: Floats
    common_covariance: Floats
    common_response: Floats
    between: Floats  # the covariance of a new site's deviation
    varies: Floats  # each column's posterior probability of varying
    unusual: Floats  # each site's posterior probability of having an outlier


def fit_deviations(
    information: Floats, scores: Floats, priors: Priors, rng: np.random.Generator
) -> Deviations:
    """From each site's information matrix and its scores about the shared surface."""
    sampler = _Sampler(information, scores, priors, rng)
    draws = []
    for sweep in range(SWEEPS):
        sampler.sweep()
        if sweep >= BURN_IN:
            draws.append(sampler.conditional())
    means, covariances, responses, common, common_covariance, common_response, *rest = (
        np.array(each) for each in zip(*draws, strict=True)
    )
    scatter, common_scatter = means - means.mean(axis=0), common - common.mean(axis=0)
    return Deviations(
        means.mean(axis=0),
        covariances.mean(axis=0) + np.einsum("dki,dkj->kij", scatter, scatter) / len(draws),
        responses.mean(axis=0),
        common.mean(axis=0),
        common_covariance.mean(axis=0) + common_scatter.T @ common_scatter / len(draws),
        common_response.mean(axis=0),
        *(each.mean(axis=0) for each in rest),
    )


class _Sampler:
    def __init__(
        self, information: Floats, scores: Floats, priors: Priors, rng: np.random.Generator
    ) -> None:
        self.information, self.scores, self.priors, self.rng = information, scores, priors, rng
        sites, width = scores.shape
        self.identity = np.eye(width)
        own = np.einsum("kjj->kj", information)
        # A column tells a site about as much as the intercept does, unless it was withheld.
        known = own > 0.02 * own[:, :1]
        typical = (own * known).sum(axis=0) / np.maximum(known.sum(axis=0), 1)
        typical = np.maximum(typical, 0.25 * typical[0])
        raw = scores / np.where(known, own, np.inf)
        self.odds = np.where(known.any(axis=0), priors.odds, 1e-9)
        self.common = np.median(raw, axis=0) * (priors.correction_variances > 0)
        variance = (own * (raw - self.common) ** 2).sum(axis=0) / typical / sites
        spreads = np.sqrt(np.maximum(variance, 1 / typical))[:, None, None] * SPREADS[:, None]
        none = np.zeros((width, 1))
        self.loading_grid = np.hstack([none, (spreads * CORRELATIONS).reshape(width, -1)])
        self.variance_grid = np.hstack(
            [none, (spreads**2 * (1 - CORRELATIONS**2)).reshape(width, -1)]
        )
        self.log_shares = np.log(np.tile(CORRELATION_SHARES, len(SPREADS)) / len(SPREADS))
        self.outlier_variances = sites * variance + 9 / typical + priors.sizes**2
        self.factor = (raw[:, 0] - raw[:, 0].mean()) / (raw[:, 0].std() + 1e-100)
        self.loadings, self.variances = np.zeros(width), np.zeros(width)
        self.outlying = np.zeros((sites, width), dtype=bool)
        self.lacking = np.zeros((sites, width), dtype=bool)

    def _prior(self) -> tuple[Floats, Floats, Floats]:
        """Per site and column: 1 where γ applies, the loading on η, and the remaining variance."""
        present = 1.0 - self.lacking
        variances = present * self.variances + self.outlying * self.outlier_variances
        return present, present * self.loadings, variances

    def _integrated(self, covariance: Floats, means: Floats) -> tuple[Floats, Floats, Floats]:
        """The information and scores for the prior means, and what stays of an error in them."""
        kept = np.asarray(np.linalg.inv(self.identity + self.information @ covariance))
        residual = self.scores - np.einsum("kij,kj->ki", self.information, means)
        return kept @ self.information, np.einsum("kij,kj->ki", kept, residual), kept

    def sweep(self) -> None:
        present, loadings, variances = self._prior()
        means = (
            present * self.common
            + loadings * self.factor[:, None]
            - self.lacking * self.priors.sizes
        )
        information, scores, _ = self._integrated(variances[:, :, None] * self.identity, means)
        for column in range(len(self.common)):
            self._draw_column(column, information, scores, means[:, column], variances[:, column])
        loadings = self._prior()[1]
        along = np.einsum("kij,kj->ki", information, loadings)
        held = (along * loadings).sum(axis=1)
        centre = ((scores * loadings).sum(axis=1) + held * self.factor) / (1 + held)
        self.factor = centre + self.rng.standard_normal(len(held)) / np.sqrt(1 + held)
        self._draw_common()

    def _draw_column(
        self, column: int, information: Floats, scores: Floats, means: Floats, variances: Floats
    ) -> None:
        """Draw a column's spread and outliers; update `information` and `scores` in place."""
        along = information[:, column].copy()
        released = 1 / np.maximum(1 - variances * along[:, column], 1e-12)
        precision = np.maximum(along[:, column] * released, 0)
        pull = scores[:, column] * released + precision * means

        def likelihood(mean: Floats | float, variance: Floats | float) -> Floats:
            growth = 1 + variance * precision
            return (
                0.5 * variance * pull**2 + pull * mean - 0.5 * precision * mean**2
            ) / growth - 0.5 * np.log(growth)

        unusual = self.outlying | self.lacking
        repeat = unusual.sum(axis=1) > unusual[:, column]
        chance = np.where(repeat, REPEAT_CHANCE, OUTLIER_CHANCE * min(self.odds[column], 1))
        common, size = self.common[column], self.priors.sizes[column]
        centres = common + self.loading_grid[column][:, None] * self.factor
        spread = self.variance_grid[column][:, None]
        usual = likelihood(centres, spread)
        outlying = np.log(chance) + likelihood(centres, spread + self.outlier_variances[column])
        lacking = np.log(chance) + likelihood(-size, 0.0) if size else np.full(len(pull), -np.inf)
        either = np.logaddexp(np.logaddexp(usual, outlying), lacking)
        others = np.count_nonzero(self.variances[1:]) - bool(column and self.variances[column])
        weights = either.sum(axis=1)
        weights[1:] += self.log_shares + np.log(self.odds[column] * (1 + others))
        pick = int(np.argmax(weights + self.rng.gumbel(size=len(weights))))
        states = np.array([usual[pick], outlying[pick], lacking])
        state = np.argmax(states + self.rng.gumbel(size=states.shape), axis=0)
        self.loadings[column], self.variances[column] = (
            self.loading_grid[column, pick],
            spread[pick, 0],
        )
        self.outlying[:, column], self.lacking[:, column] = state == 1, state == 2

        scores -= along * (np.where(state == 2, -size, centres[pick]) - means)[:, None]
        change = (
            (state != 2) * spread[pick, 0]
            + (state == 1) * self.outlier_variances[column]
            - variances
        )
        if change.any():
            step = along * (change / (1 + change * along[:, column]))[:, None]
            scores -= step * scores[:, column, None].copy()
            information -= step[:, :, None] * along[:, None, :]

    def _draw_common(self) -> None:
        present, loadings, variances = self._prior()
        self._covariance = (
            loadings[:, :, None] * loadings[:, None, :] + variances[:, :, None] * self.identity
        )
        self._state = self._integrated(self._covariance, -(self.lacking * self.priors.sizes))
        information, scores, _ = self._state
        root = np.sqrt(self.priors.correction_variances)
        pooled = (present[:, :, None] * information * present[:, None, :]).sum(axis=0)
        lower = np.linalg.cholesky(
            np.eye(len(root)) + root[:, None] * (pooled + pooled.T) / 2 * root
        )
        self._root = root[:, None] * np.linalg.inv(lower).T
        self._centre = self._root @ (self._root.T @ (present * scores).sum(axis=0))
        self.common = self._centre + self._root @ self.rng.standard_normal(len(root))

    def conditional(self) -> tuple[ArrayLike, ...]:
        """The fields of `Deviations` given the spreads and outliers, but not γ or η."""
        information, scores, kept = self._state
        present = self._prior()[0]
        follows = kept.transpose(0, 2, 1) * present[:, None, :]
        common_covariance = self._root @ self._root.T
        means = np.einsum("kij,kj->ki", self._covariance, scores) - self.lacking * self.priors.sizes
        common_response = common_covariance @ (present[:, :, None] * information).sum(axis=0)
        unusual = self.outlying | self.lacking
        surprises = (
            self.outlying * self.outlier_variances / len(scores)
            + self.lacking * self.priors.sizes**2
        )
        return (
            means + follows @ self._centre,
            self._covariance @ kept + follows @ common_covariance @ follows.transpose(0, 2, 1),
            self._covariance @ information + follows @ common_response,
            self._centre,
            common_covariance,
            common_response,
            np.outer(self.loadings, self.loadings)
            + np.diag(self.variances + surprises.mean(axis=0)),
            (self.variances > 0) | unusual.any(axis=0),
            unusual.any(axis=1),
        )
