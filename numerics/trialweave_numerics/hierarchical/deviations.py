"""How sites differ from the shared surface, along a few columns: a sparse random-effects model.

Site k's coefficient on column j is  γ_j + s_j·(ρ_j·η_k + sqrt(1 − ρ_j²)·ε_kj),  where s_j may be
exactly zero and the one factor η lets deviations move together. A site may instead stand apart,
and then neither borrows nor counts toward γ or s.
The Gibbs sampler integrates the coefficients out.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from trialweave_numerics.regression import expit
from trialweave_protocol.wire import Flags, Floats

SWEEPS, BURN_IN = 60, 12
# Relative to the spread of the sites' raw estimates.
SPREADS = np.geomspace(0.25, 2.5, 9)
CORRELATIONS = np.array([0.0, 0.75, -0.75, 0.98, -0.98])
CORRELATION_SHARES = np.array([0.6, 0.1, 0.1, 0.1, 0.1])
SUSPECT = 3.0  # times the median site's misfit: such a site starts apart


@dataclass(frozen=True)
class Priors:
    """The prior for each column, which has unit variance among people (or is the intercept)."""

    odds: Floats  # that the coefficient varies at all
    correction_variances: Floats  # of γ, the common correction to the shared surface
    usual_sites: float  # for each one that stands apart, as counts in a beta prior


class Evidence(NamedTuple):
    """Each site's likelihood, relative to that of the shared surface."""

    information: Floats  # sites × columns × columns
    scores: Floats
    apart: Floats  # the log of its marginal likelihood with an effect of its own


@dataclass(frozen=True)
class Deviations:
    means: Floats  # sites × columns, if the site does not stand apart
    covariances: Floats
    responses: Floats  # how a site's coefficients follow an error in the shared surface
    common: Floats
    common_covariance: Floats
    common_response: Floats
    between: Floats  # the covariance of a new site's deviation
    varies: Floats  # each column's posterior probability of varying
    apart: Floats  # each site's posterior probability of standing apart


def fit_deviations(evidence: Evidence, priors: Priors, rng: np.random.Generator) -> Deviations:
    sampler = _Sampler(evidence, priors, rng)
    draws = []
    for sweep in range(SWEEPS):
        sampler.sweep(settled=sweep > 2)
        if sweep >= BURN_IN:
            draws.append(sampler.conditional())
    means, covariances, responses, common, common_covariance, common_response, *rest = (
        np.array(each) for each in zip(*draws, strict=True)
    )
    # Draws count for a site as far as it shares the surface in them.
    weights = 1 - rest[-1] + 1e-9
    weights /= weights.sum(axis=0)
    centres = np.einsum("dk,dki->ki", weights, means)
    scatter, common_scatter = means - centres, common - common.mean(axis=0)
    covariances += scatter[..., None] * scatter[..., None, :]
    return Deviations(
        centres,
        np.einsum("dk,dkij->kij", weights, covariances),
        np.einsum("dk,dkij->kij", weights, responses),
        common.mean(axis=0),
        common_covariance.mean(axis=0) + common_scatter.T @ common_scatter / len(draws),
        common_response.mean(axis=0),
        *(each.mean(axis=0) for each in rest),
    )


class _Sampler:
    def __init__(self, evidence: Evidence, priors: Priors, rng: np.random.Generator) -> None:
        self.evidence, self.priors, self.rng = evidence, priors, rng
        information, scores, _ = evidence
        sites, width = scores.shape
        self.identity = np.eye(width)
        own = np.einsum("kjj->kj", information)
        # A column tells a site about as much as the intercept does, unless it was withheld.
        known = own > 0.02 * own[:, :1]
        typical = (own * known).sum(axis=0) / np.maximum(known.sum(axis=0), 1)
        typical = np.maximum(typical, 0.25 * typical[0])
        raw = scores / np.where(known, own, np.inf)
        self.odds = np.where(known.any(axis=0), priors.odds, 1e-9)
        middle = np.median(raw, axis=0) * (priors.correction_variances > 0)
        squares = own * (raw - middle) ** 2
        variance = squares.sum(axis=0) / typical / sites
        spreads = np.sqrt(np.maximum(variance, 1 / typical))[:, None, None] * SPREADS[:, None]
        none = np.zeros((width, 1))
        self.loading_grid = np.hstack([none, (spreads * CORRELATIONS).reshape(width, -1)])
        self.variance_grid = np.hstack(
            [none, (spreads**2 * (1 - CORRELATIONS**2)).reshape(width, -1)]
        )
        self.log_shares = np.log(np.tile(CORRELATION_SHARES, len(SPREADS)) / len(SPREADS))
        self.factor = (raw[:, 0] - raw[:, 0].mean()) / (raw[:, 0].std() + 1e-100)
        self.loadings, self.variances = np.zeros(width), np.zeros(width)
        ridge = 0.1 * own[:, :1, None] * self.identity
        self.departures = np.linalg.solve(information + ridge, scores[..., None])[..., 0]
        self.shares = own[:, 0] / own[:, 0].sum()
        misfits = squares.sum(axis=1)
        self.apart: Flags = misfits > SUSPECT * max(float(np.median(misfits)), width)
        self.chances = self.apart.astype(np.float64)
        self.common = middle

    def _integrated(self, covariance: Floats, means: Floats) -> tuple[Floats, Floats, Floats]:
        """The information and scores for the prior means, and what stays of an error in them."""
        information, scores, _ = self.evidence
        kept = np.asarray(np.linalg.inv(self.identity + information @ covariance))
        residual = scores - np.einsum("kij,kj->ki", information, means)
        return kept @ information, np.einsum("kij,kj->ki", kept, residual), kept

    def sweep(self, settled: bool) -> None:
        """Until the spreads have `settled`, no site changes sides."""
        means = self.common + self.loadings * self.factor[:, None]
        information, scores, _ = self._integrated(np.diag(self.variances), means)
        information[self.apart], scores[self.apart] = 0, 0
        for column in range(len(self.common)):
            self._draw_column(column, information, scores, means[:, column])
        self._covariance = np.outer(self.loadings, self.loadings) + np.diag(self.variances)
        self._state = self._integrated(self._covariance, np.zeros_like(means))
        if settled:
            self._draw_sides()
        self._draw_common()
        information, scores, _ = self._state
        centre = (scores - information @ self.common) @ self.loadings
        variance = np.maximum(1 - information @ self.loadings @ self.loadings, 0)
        self.factor = centre + np.sqrt(variance) * self.rng.standard_normal(len(centre))

    def _draw_column(self, column: int, information: Floats, scores: Floats, means: Floats) -> None:
        """Draw a column's spread and loading; update `information` and `scores` in place."""
        along, before = information[:, column].copy(), self.variances[column]
        released = 1 / np.maximum(1 - before * along[:, column], 1e-12)
        precision = np.maximum(along[:, column] * released, 0)
        pull = scores[:, column] * released + precision * means
        centres = self.common[column] + self.loading_grid[column][:, None] * self.factor
        spread = self.variance_grid[column][:, None]
        growth = 1 + spread * precision
        fits = (spread * pull**2 + (2 * pull - precision * centres) * centres) / growth
        weights = 0.5 * (fits - np.log(growth)).sum(axis=1)
        others = np.count_nonzero(self.variances[1:]) - bool(column and before)
        weights[1:] += self.log_shares + np.log(self.odds[column] * (1 + others))
        pick = int(np.argmax(weights + self.rng.gumbel(size=len(weights))))
        self.loadings[column] = self.loading_grid[column, pick]
        self.variances[column] = spread[pick, 0]

        scores -= along * (centres[pick] - means)[:, None]
        if change := spread[pick, 0] - before:
            step = along * (change / (1 + change * along[:, column]))[:, None]
            scores -= step * scores[:, column, None].copy()
            information -= step[:, :, None] * along[:, None, :]

    def _draw_sides(self) -> None:
        """Whether each site stands apart, with its coefficients and η integrated out."""
        information, scores, kept = self._state
        usual = 0.5 * np.einsum("ki,ki->k", self.evidence.scores @ self._covariance, scores)
        usual += (scores - 0.5 * information @ self.common) @ self.common
        usual += 0.5 * np.linalg.slogdet(kept)[1]
        for site, draw in enumerate(self.rng.random(len(usual))):
            others = np.count_nonzero(self.apart) - self.apart[site]
            odds = (1 + others) / (self.priors.usual_sites + len(usual) - 1 - others)
            self.chances[site] = expit(self.evidence.apart[site] - usual[site] + np.log(odds))
            self.apart[site] = draw < self.chances[site]

    def _draw_common(self) -> None:
        information, scores, _ = self._state
        usual, variances = ~self.apart, self.priors.correction_variances
        # Sites that stand apart have pulled the shared surface their way, and γ may undo that.
        pull = (self.shares * self.apart) @ self.departures / max(self.shares @ usual, 0.1)
        root = np.sqrt(variances + (variances > 0) * pull**2)
        pooled = information[usual].sum(axis=0)
        lower = np.linalg.cholesky(self.identity + root[:, None] * (pooled + pooled.T) / 2 * root)
        self._root = root[:, None] * np.linalg.inv(lower).T
        self._centre = self._root @ (self._root.T @ scores[usual].sum(axis=0))
        self.common = self._centre + self._root @ self.rng.standard_normal(len(root))

    def conditional(self) -> tuple[ArrayLike, ...]:
        """The fields of `Deviations` given the spreads and the sides, but not γ or η."""
        information, scores, kept = self._state
        follows = kept.transpose(0, 2, 1)
        common_covariance = self._root @ self._root.T
        common_response = common_covariance @ information[~self.apart].sum(axis=0)
        # γ is uncertain enough for the intercept, but the other means are these sites' own.
        between = self._covariance + np.diag(
            np.diag(self._covariance) * (1 - self.identity[0])
        ) / len(scores)
        surprises = self.departures[self.apart] - self._centre
        return (
            scores @ self._covariance + follows @ self._centre,
            self._covariance @ kept + follows @ common_covariance @ kept,
            self._covariance @ information + follows @ common_response,
            self._centre,
            common_covariance,
            common_response,
            between + surprises.T @ surprises / len(scores),
            self.variances > 0,
            self.chances.copy(),
        )
