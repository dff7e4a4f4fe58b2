"""A trial's people under weights: their means, and how those would vary from sample to sample.

Scores and influences have a column per arm, the treated first.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from trialweave_numerics.arm_models import arms
from trialweave_numerics.balancing import Projector, effective_size
from trialweave_numerics.regression import with_intercept
from trialweave_numerics.tall_matrices import take_rows
from trialweave_protocol.operations.weigh import (
    Contrast,
    Trend,
    Weigh,
)
from trialweave_protocol.wire import Flags, Floats
from trialweave_site.cohort.cohort import Cohort
from trialweave_site.operations.context import Context
from trialweave_site.operations.outcome_models import (
    OutcomeModels,
    low_leverage_width,
    modelled_terms,
    terms_of_whole,
)
from trialweave_site.operations.target_weights import TargetWeights, target_weights
from trialweave_site.release.coarsening import (
    coarse_means,
    coarse_products,
    coarse_spread,
    rounded_spreads,
)
from trialweave_site.release.features import releasable_features
from trialweave_site.release.policy import ROWS_PER_MODEL_TERM

_THIN = 30  # an effective sample size


@dataclass(frozen=True)
class WeightedTrial:
    """The `people` of the `whole` cohort, under their weights."""

    request: Weigh
    context: Context
    whole: Cohort
    people: Flags

    @cached_property
    def cohort(self) -> Cohort:
        return self.whole.take(self.people)

    @cached_property
    def columns(self) -> Floats:
        terms, features = self.cohort.columns(), self.request.features
        return np.hstack([terms, features.evaluate(terms)]) if features else terms

    @cached_property
    def found(self) -> TargetWeights:
        gaps = self.columns - self.request.target_means
        return target_weights(self.request, self.cohort, gaps, self.context)

    @cached_property
    def in_arm(self) -> Flags:
        return np.column_stack(arms(self.cohort.treated))

    @cached_property
    def shown(self) -> Flags:
        """The terms and features whose slopes may leave."""
        policy, features = self.context.policy, self.request.features
        if self.people.all():
            shown = self.context.remember(terms_of_whole, self.request.restricted_mean)
        else:
            shown = modelled_terms(self.cohort, policy)
        if not features:
            return shown
        terms, values = np.hsplit(self.columns, [len(shown)])
        room = len(terms) // ROWS_PER_MODEL_TERM - 1 - len(shown)
        extra = releasable_features(features, terms, values, policy, room)
        extra &= np.ptp(values, axis=0) > 0
        wider = np.append(shown, extra & (np.cumsum(extra) <= room))
        places = np.flatnonzero(wider)
        if len(places) > shown.sum():
            width = low_leverage_width([self.columns[:, place] for place in places])
            wider[places[max(width, shown.sum()) :]] = False
        return wider

    @cached_property
    def reached(self) -> Floats:
        """A feature that may not leave reads as if it were matched."""
        told = self.shown | (np.arange(len(self.shown)) < len(self.request.rows.terms))
        told |= np.ptp(self.columns, axis=0) == 0
        means = coarse_means(self.columns, self.found.weights, self.context.policy)
        return np.where(told, means, self.request.target_means)

    def unadjusted(self) -> Contrast:
        equal = np.full(len(self.cohort), 1 / len(self.cohort))
        means, scores = self._ratios(equal)
        sizes = self.in_arm.sum(axis=0)
        influence = equal[:, None] * scores * np.sqrt(sizes / np.maximum(sizes - 1, 1))
        return self._contrast(means, self._padded(influence), self._no_slopes())

    def weighted(self) -> Contrast:
        means, scores = self._ratios(self.found.weights)
        return self._contrast(means, *self._linearised(scores, fitted=False))

    def modelled(self, models: OutcomeModels, relayed: bool) -> tuple[Contrast, Contrast]:
        """Imputation's part and the doubly robust estimate's, beyond what the target adds."""
        request, weights, best = self.request, self.found.weights, models.best[self.people]
        # Against the very model that the target averages, so that the copy's error cancels.
        rest = best - relayed * models.portable[self.people]
        # As much of the rest as the columns explain has a known mean in the target.
        fit = self._unpenalised(weights).fit(rest)
        missed = (request.target_means - weights @ self.columns) * self.found.reaches
        known, slopes = weights @ rest + missed @ fit.slopes, self._no_slopes()
        slopes[: len(fit.slopes)] = fit.slopes
        # The textbook estimator divides by the chance of treatment, not by the weighted share.
        textbook = not (request.learners or request.by_arm or request.partial)
        chance = self.cohort.probability if textbook else weights @ self.cohort.treatment
        scores = fit.residuals + self._errors(best, float(chance))
        if textbook and self.found.chances is not None:
            scores *= self.found.mass / request.target_size
        influence, more = self._linearised(scores, fitted=request.folds == 1)
        fits = models.regressions
        imputation = fits.influence(self._padded(weights)) if fits else influence
        return (
            self._contrast(known, imputation, slopes),
            self._contrast(known + weights @ scores, influence, slopes + more),
        )

    def trend(self, models: OutcomeModels) -> Trend:
        policy, best, n = self.context.policy, models.best[self.people], len(self.cohort)
        scores, equal = best + self._errors(best, self.cohort.treatment.mean()), np.full(n, 1 / n)
        columns = self.columns if self.shown.all() else self.columns * self.shown
        deviations, root = coarse_spread(columns, policy, self.context.random("scramble"))
        reached, own = (
            coarse_means(columns, weights, policy) for weights in (self.found.weights, equal)
        )
        return Trend(
            slopes=self._unpenalised(equal).fit(scores).slopes,
            root=root * rounded_spreads(deviations, policy),
            shift=reached - own,
        )

    def _errors(self, predictions: Floats, chance: float) -> Floats:
        return self.in_arm * (self.cohort.outcome[:, None] - predictions) / [chance, 1 - chance]

    def _ratios(self, weights: Floats) -> tuple[Floats, Floats]:
        """Each arm is normalised by its own weight, so the outcome's zero does not matter."""
        shares = weights @ self.in_arm
        means = (weights * self.cohort.outcome) @ self.in_arm / shares
        return means, self._errors(means, shares[0])

    def _unpenalised(self, weights: Floats) -> Projector:
        return Projector(self.columns, weights, np.where(self.shown, 0, np.inf))

    @cached_property
    def _strata(self) -> list[tuple[Flags, Projector]]:
        found, strata = self.found, []
        for people, penalties in found.strata:
            # The rest of a short trial's way is made up along every column.
            penalties = np.where(self.shown, penalties if found.reaches else 0, np.inf)
            weights = found.weights[people] / found.weights[people].sum()
            strata.append((people, Projector(take_rows(self.columns, people), weights, penalties)))
        return strata

    def _linearised(self, scores: Floats, fitted: bool) -> tuple[Floats, Floats]:
        """Each person's influence on the scores' weighted means, and those means' slopes.

        Weighting removes what the columns explain, and hands it to the target's sampling error.
        """
        found, influence, slopes = self.found, np.empty_like(scores), self._no_slopes()
        if found.chances is not None and found.reaches:
            return self._stacked(scores, found.chances)
        for people, projector in self._strata:
            weights, fit = found.weights[people], projector.fit(scores[people])
            # Heavy rows pull a fit towards themselves. A power of a half undoes that; the rest is
            # for the models' own noise, which only held-out residuals show, and only in part.
            inflation = (1 - np.minimum(projector.leverage, 0.9)) ** (-1 if fitted else -2 / 3)
            influence[people] = (weights * inflation)[:, None] * fit.residuals
            slopes[: len(fit.slopes)] += weights.sum() * fit.slopes
        return self._padded(influence * self._thin_allowance(scores, influence)), slopes

    def _thin_allowance(self, scores: Floats, influence: Floats) -> float:
        """A few heavy rows can lie near the fit by luck, so the trial's usual noise is a floor."""
        size, n = effective_size(self.found.weights), len(scores)
        own = np.square(influence @ [1, -1]).sum()
        if size >= min(_THIN, n / 2) or not own:
            return 1.0
        fit = self._unpenalised(np.full(n, 1 / n)).fit(scores)
        return float(np.sqrt(max(np.mean(np.square(fit.residuals @ [1, -1])) / size / own, 1)))

    def _stacked(self, scores: Floats, chances: Floats) -> tuple[Floats, Floats]:
        """Likewise for logistic weights: the sandwich of their score and the mean's equation."""
        assert self.request.features is not None
        design = with_intercept(self.request.features.standardised(self.columns))
        kept, weights = np.append(True, self.shown), self.found.weights
        design, centred = design[:, kept], weights[:, None] * (scores - weights @ scores)
        # The information over both populations, as the trial's own rows estimate it.
        solver = design @ np.linalg.pinv((design.T * chances) @ design, hermitian=True)
        coefficients, slopes = solver.T @ centred, self._no_slopes()
        slopes[len(self.shown) :][kept] = self.found.mass * coefficients
        influence = centred - chances[:, None] * (design @ coefficients)
        return self._padded(influence / (1 - np.minimum(weights, 0.9))[:, None]), slopes

    def _no_slopes(self) -> Floats:
        """With logistic weights, the target's features are its scores: one more than the terms."""
        scored = self.found.chances is not None and self.found.reaches
        return np.zeros((len(self.shown) * (1 + scored) + scored, 2))

    def _padded(self, values: Floats) -> Floats:
        padded = np.zeros((len(self.whole), *values.shape[1:]))
        padded[self.people] = values
        return padded

    def _contrast(self, means: Floats, influence: Floats, slopes: Floats) -> Contrast:
        units = influence
        if self.whole.rows.cluster:
            cluster = np.unique(self.whole.cluster, return_inverse=True)[1]
            units = np.column_stack([np.bincount(cluster, each) for each in influence.T])
            units *= np.sqrt(len(units) / max(len(units) - 2, 1))
        squares = np.square(units @ [1, -1])
        # Satterthwaite's degrees of freedom, from how unevenly the units carry the variance.
        unevenness = np.square(squares - squares.mean()).sum()
        df = 2 * squares.sum() ** 2 / unevenness if unevenness else len(units)
        covariance = units.T @ units
        if self.whole.rows.cluster and self.context.policy.guarded:
            random = self.context.random(f"coarsen contrast {self.request.substance()}")
            covariance = coarse_products(covariance, len(units), random)
            variance = np.array([1, -1]) @ covariance @ [1, -1]
        else:
            variance = squares.sum()
        return Contrast(
            treated=means[0],
            control=means[1],
            variance=variance,
            arm_variances=np.diag(covariance),
            # One digit: the exact figure is a fourth moment, which is mostly the extremes'.
            df=max(int(float(f"{min(df, len(units) - 2):.1g}")), 2),
            slopes=slopes @ [1, -1],
            control_slopes=slopes[:, 1],
        )
