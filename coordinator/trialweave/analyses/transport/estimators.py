"""Each trial's transported estimates, and their combination over one shared target.

A pair is of the treated and the control mean, in that order.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy.special import chdtrc

from trialweave.analyses.results import critical_value
from trialweave.analyses.steps import Failure
from trialweave.analyses.transport.result import Agreement, ArmsEstimate, Ratio
from trialweave.analyses.transport.target import Description
from trialweave_numerics.meta_analysis import restricted_maximum_likelihood
from trialweave_protocol.operations.weigh import Contrast, Weighing
from trialweave_protocol.wire import Floats, Integers

DIFFERENCE, LEVEL = np.array([1.0, -1.0]), np.array([0.5, 0.5])
SIGNIFICANCE = 0.05
_ALL = slice(None)
# Prior variances of a slope per standard deviation, in units of one person's noise variance. They
# count only where the trials say next to nothing, and then widen the interval.
_TERM_PRIOR, _FEATURE_PRIOR = 1.0, 0.02


@dataclass(frozen=True)
class Bridge:
    """The slopes, pooled within trials, that carry a trial the rest of the way to the target."""

    gaps: Floats  # trials × columns: the means reached less the target's; 0 for most trials
    slopes: Floats  # columns × arms
    covariance: Floats  # trials × trials: what the slopes' error adds, per unit of noise
    noise: Floats  # one person's, between the arms

    @classmethod
    def of(cls, weighings: Sequence[Weighing], means: Floats, spreads: Floats) -> Self:
        """`spreads` are of the terms. Features are standardised already."""
        gaps = np.array(
            [w.reached - means if w.reached and w.trend else 0 * means for w in weighings]
        )
        sizes = np.array([effective_size(each) for each in weighings])
        covariances = [each.residual.covariance for each in weighings]
        noise = np.einsum("k,kab->ab", sizes**2, covariances) / sizes.sum()
        trends = [each.trend for each in weighings if each.trend]
        if not gaps.any():
            return cls(gaps, np.zeros((len(means), 2)), np.zeros((len(gaps),) * 2), noise)
        scales = np.append(spreads, np.ones(len(means) - len(spreads)))
        prior = np.where(np.arange(len(means)) < len(spreads), _TERM_PRIOR, _FEATURE_PRIOR)
        informations = np.array([trend.root.T @ trend.root for trend in trends])
        standardised = informations.sum(axis=0) / np.outer(scales, scales) + np.diag(1 / prior)
        inverse = np.linalg.inv(standardised) / np.outer(scales, scales)
        slopes = inverse @ np.einsum("kij,kja->ia", informations, [t.slopes for t in trends])
        # A trial's weighted mean shares errors with its own slopes, as far as its weights moved it.
        shared = gaps @ inverse @ np.array([trend.shift for trend in trends]).T
        return cls(gaps, slopes, gaps @ inverse @ gaps.T - shared - shared.T, noise)


def effective_size(weighing: Weighing) -> float:
    """The size of an evenly randomised trial that would be as precise."""
    return 4 / sum(1 / max(arm, 1) for arm in weighing.effective_arms)


@dataclass(frozen=True)
class Estimator:
    """One estimator in each trial."""

    contrasts: Sequence[Contrast]
    sizes: Floats  # effective
    arms: Floats  # trials × arms
    loadings: Floats  # trials × the target's averages × arms
    target_covariance: Floats  # of those averages
    bridge: Bridge | None

    @cached_property
    def _own(self) -> Floats:
        return np.array([each.covariance for each in self.contrasts])

    def variances(self, contrast: Floats) -> Floats:
        return (contrast @ self._own @ contrast).clip(min=0)

    def shared(self, contrast: Floats, trials: Integers | slice = _ALL) -> Floats:
        """The trials share one target and one bridge, so this does not shrink as they are added."""
        loadings = self.loadings[trials] @ contrast
        # Each trial brings averages of its own, on which no other trial loads.
        used = np.flatnonzero(loadings.any(axis=0))
        loadings = loadings[:, used]
        shared = loadings @ self.target_covariance[np.ix_(used, used)] @ loadings.T
        if self.bridge:
            noise = contrast @ self.bridge.noise @ contrast
            shared += noise * self.bridge.covariance[trials][:, trials]
        return shared

    def steady_variances(self, contrast: Floats) -> Floats:
        """Each trial's variance, shrunk towards what its size alone would give it.

        A variance and its estimate err together, so weighting by raw variances would bias the
        combination and overstate its precision. Differences beyond chance are kept.
        """
        noises = self.variances(contrast) * self.sizes
        typical = np.average(noises, weights=self.sizes)
        if typical <= 0:
            raise Failure("The outcome does not vary within any trial's arms. Check its codes.")
        departures = noises / typical - 1
        chance = np.array([2 / each.df for each in self.contrasts])
        excess = max(np.average(np.square(departures) - 2 * chance, weights=self.sizes), 0)
        return typical * (1 + departures * excess / (excess + chance)) / self.sizes

    def covariance(self, contrast: Floats, tau2: float = 0.0) -> Floats:
        """Between the trials, for weighing and comparing them."""
        own = self.steady_variances(contrast) + tau2
        scales = np.sqrt(np.outer(own, own))
        values, vectors = np.linalg.eigh((np.diag(own) + self.shared(contrast)) / scales)
        # Coarsened statistics can leave a direction with less variance than any estimate has.
        return (vectors * values.clip(min=0.25)) @ vectors.T * scales

    def agreement(self, contrast: Floats = DIFFERENCE) -> Agreement | None:
        if len(self.arms) < 2:
            return None
        return agreement(self.arms @ contrast, self.covariance(contrast), "trials")

    def heterogeneity(self, pooling: str, contrast: Floats = DIFFERENCE) -> float:
        test = self.agreement(contrast)
        if test is None or pooling == "common" or (pooling == "auto" and test.p >= SIGNIFICANCE):
            return 0.0
        # The part that all trials share cannot make them differ.
        covariance = self.covariance(contrast)
        own = np.diag(covariance) - np.median(covariance[np.triu_indices(len(covariance), 1)])
        floor = self.steady_variances(contrast)
        return restricted_maximum_likelihood(self.arms @ contrast, np.maximum(own, floor))

    def weights(self, tau2: float) -> Floats:
        """By precision, with the target's part left out: it is all but the same for any weights."""
        apart = replace(self, loadings=0 * self.loadings)
        weights = np.linalg.solve(apart.covariance(DIFFERENCE, tau2), np.ones(len(self.arms)))
        return weights / weights.sum()

    def in_trial(self, position: int, ratio: bool) -> ArmsEstimate:
        return self.combined(1.0 * (np.arange(len(self.arms)) == position), ratio)

    def combined(
        self, weights: Floats, ratio: bool, tau2: float = 0.0, level: float = 0.0
    ) -> ArmsEstimate:
        """Trials' effects have the variance `tau2`, and the mean of their two arms has `level`."""
        between = tau2 * np.outer(DIFFERENCE, DIFFERENCE) / 4 + level
        squares, means = np.square(weights), weights @ self.arms
        trials = np.flatnonzero(weights)

        def variance(contrast: Floats) -> float:
            own = squares @ (self.variances(contrast) + contrast @ between @ contrast)
            shared = weights[trials] @ self.shared(contrast, trials) @ weights[trials]
            total = max(own + shared, own / 4)
            # An arm without events has no spread, and an interval still needs some width.
            return float(max(total, 1e-12 * self._own.max(), 1e-300))

        # Satterthwaite: each trial's variance, and the one between trials, is itself estimated.
        parts = squares * self.variances(DIFFERENCE)
        doubt = np.square(parts) @ [1 / each.df for each in self.contrasts]
        doubt += (parts.sum() + tau2 * squares.sum()) ** 2 / max(len(parts) - 1, 1) * (tau2 > 0)
        df = min(variance(DIFFERENCE) ** 2 / doubt, self.sizes.sum()) if doubt else None
        df = None if df is None else max(df, 1.0)
        fields = {
            "treated": means[0],
            "control": means[1],
            "treated_se": np.sqrt(variance(np.array([1.0, 0.0]))),
            "control_se": np.sqrt(variance(np.array([0.0, 1.0]))),
            "tau2": tau2 if np.count_nonzero(weights) > 1 else None,
        }
        if ratio and means.min() > 0:
            log_ratio, log_variance = np.log(means) @ DIFFERENCE, variance(DIFFERENCE / means)
            margin = min(critical_value(df) * np.sqrt(log_variance), 100)
            lower, middle, upper = np.exp([log_ratio - margin, log_ratio, log_ratio + margin])
            fields["ratio"] = Ratio(estimate=middle, lower=lower, upper=upper)
        return ArmsEstimate.of(means @ DIFFERENCE, variance(DIFFERENCE), df, **fields)


def agreement(estimates: Floats, covariance: Floats, what: str) -> Agreement:
    solved = np.linalg.solve(covariance, np.column_stack([estimates, np.ones(len(estimates))]))
    mean = solved[:, 0].sum() / solved[:, 1].sum()
    q, df = max((estimates - mean) @ solved @ [1, -mean], 0), len(estimates) - 1
    p = chdtrc(df, q)
    verdict = "differ by more than" if p < SIGNIFICANCE else "differ by no more than"
    return Agreement(
        q=q, df=df, p=p, verdict=f"The {what}' effects in the target {verdict} chance explains."
    )


def estimators(
    weighings: Mapping[str, Weighing], target: Description, covariance: Floats, bridge: Bridge
) -> dict[str, Estimator]:
    """`covariance` is of one target person's columns and modelled outcomes."""
    models, listed = list(target.models), list(weighings.values())
    sizes, width = np.array([effective_size(each) for each in listed]), len(target.means)

    def estimator(contrasts: list[Contrast], modelled: bool) -> Estimator:
        arms = np.array([[each.treated, each.control] for each in contrasts])
        loadings = np.zeros((len(arms), len(covariance), 2))
        for row, (name, weighing) in enumerate(weighings.items()):
            own = contrasts[row]
            slopes = np.column_stack([own.control_slopes + own.slopes, own.control_slopes])
            slopes = slopes if weighing.reaches else bridge.slopes
            loadings[row, : len(slopes)] = slopes
            if modelled and weighing.relayed:
                arms[row] += target.models[name]
                effect = width + models.index(name)
                loadings[row, [effect, effect + len(models)]] = [[1, 0], [1, 1]]
        arms -= bridge.gaps @ bridge.slopes
        return Estimator(contrasts, sizes, arms, loadings, covariance / target.n, bridge)

    plain = [each.unadjusted for each in listed]
    return {
        "unadjusted": Estimator(
            plain,
            np.array([each.participants.n for each in listed], dtype=np.float64),
            np.array([[each.treated, each.control] for each in plain]),
            np.zeros((len(plain), 0, 2)),
            np.zeros((0, 0)),
            bridge=None,
        ),
        "imputation": estimator([each.imputed for each in listed], modelled=True),
        "weighting": estimator([each.weighted for each in listed], modelled=False),
        "doubly_robust": estimator([each.residual for each in listed], modelled=True),
    }
