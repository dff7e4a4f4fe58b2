"""The working model that residuals are taken from: a shared fit, and each trial's gap from it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from trialweave_numerics.average_effect import randomised
from trialweave_numerics.hierarchical.calibration import Calibration
from trialweave_numerics.hierarchical.looks import (
    Figures,
    Look,
    evident_fit,
    from_coefficients,
    moments_of,
)
from trialweave_numerics.hierarchical.spread import spread_of
from trialweave_numerics.pseudo_outcomes.released import Inflation
from trialweave_numerics.scores import between, largest_contrast, largest_residual
from trialweave_numerics.terms.library import BasisEvaluator
from trialweave_protocol.bases import Term, risk_scale
from trialweave_protocol.operations.losses import Losses
from trialweave_protocol.operations.surfaces import OwnFit
from trialweave_protocol.wire import Floats

EVIDENT = 7.0  # the chi-squared at which a trial's gap along a term is worth taking out
LOGISTIC_STEPS = 5
BLURRED_LEVEL = 1.5  # a model whose level has so many times the average's variance gives way to it


class Function(NamedTuple):
    """Of the covariates."""

    terms: Sequence[Term] = ()
    coefficients: Floats = np.zeros(0)

    def on(self, heights: BasisEvaluator) -> Floats:
        return heights.design(self.terms) @ self.coefficients

    def plus(self, other: "Function", times: float = 1.0) -> "Function":
        sums = dict(zip(self.terms, self.coefficients.tolist(), strict=True))
        for term, coefficient in zip(other.terms, other.coefficients.tolist(), strict=True):
            if coefficient:
                sums[term] = sums.get(term, 0.0) + times * coefficient
        return Function(list(sums), np.array(list(sums.values())))


class Model(NamedTuple):
    """With limits, the prognosis is in log odds, and the effect relative to their risk scale."""

    prognosis: Function = Function()
    effect: Function = Function()


class Family(NamedTuple):
    """How the outcome's mean and its noise are modelled."""

    # Of the mean. Far below the upper one, the log odds of its share are its logarithm.
    limits: tuple[float, float] | None = None
    # A bounded outcome's variance, over that of one that is always at a limit.
    dispersion: float | None = None
    log_spread: Function = Function()  # of any other's noise
    relative: bool = False  # whether effects are multiples of the prognosis's risk scale


@dataclass
class Trial:
    """One that released a fit of its own or, without `own`, all the others together."""

    size: int
    heights: BasisEvaluator  # its made-up people
    chance: Floats
    own: OwnFit | None = None
    allocation: Function = field(default_factory=Function)
    level_from_average: bool = False
    level_variance: float | None = None  # of its average effect, if not as the trial gave it
    spread: float = 1.0  # of its residuals, relative to the other trials'
    gap: Model = field(default_factory=Model)
    family: Family = field(default_factory=Family)
    losses: Losses | None = None
    inflation: Inflation | None = None  # by those losses, at its made-up people

    @cached_property
    def contrast_variance(self) -> Floats:
        return self.chance * (1 - self.chance) * randomised(self.chance)

    @cached_property
    def _effect_columns(self) -> tuple[Floats, Floats]:
        """Of its own model, with their means."""
        assert self.own
        design, weights = self.heights.design(self.own.effect.basis.terms), self.contrast_variance
        return design, weights @ design / (weights.sum() + 1e-300)

    @cached_property
    def level(self) -> tuple[float, float]:
        """Its average effect, and the variance that it gave for that."""
        assert self.own
        model, average, means = self.own.effect, self.own.average, self._effect_columns[1]
        variance, modelled = average.covariance.item(), np.sum((means @ model.covariance_root) ** 2)
        # The average rests on the same outcomes, with less of the gate's noise.
        if self.level_from_average or 0 < BLURRED_LEVEL * variance < modelled:
            return average.values.item(), variance
        return float(means @ model.coefficients), float(modelled)

    @cached_property
    def effect_figures(self) -> Figures:
        assert self.own
        model, (design, means), (level, variance) = (
            self.own.effect,
            self._effect_columns,
            self.level,
        )
        coefficients, root = (
            model.coefficients.copy(),
            np.pad(model.covariance_root, ((0, 0), (0, 1))),
        )
        # The level's error is apart from the slopes', whatever the blurred covariance says.
        coefficients[0] = level - means[1:] @ coefficients[1:]
        root[0] = -means[1:] @ root[1:]
        root[0, -1] = np.sqrt(self.level_variance or variance)
        return from_coefficients(design, self.contrast_variance, coefficients, root)

    @cached_property
    def prognosis_figures(self) -> Figures:
        assert self.own
        model = self.own.prognosis
        design = self.heights.design(model.basis.terms)
        ones = np.ones(len(design))
        return from_coefficients(design, ones, model.coefficients, model.covariance_root)

    def residual_variance(self) -> float:
        """As the covariance of its own prognosis implies.

        By the median direction, since made-up people may have far more of a narrow term.
        """
        assert self.own
        model = self.own.prognosis
        errors = self.heights.design(model.basis.terms) @ model.covariance_root
        variances = np.linalg.eigvalsh(errors.T @ errors) * self.size / len(errors)
        variances = variances[variances > 1e-6 * variances.max(initial=0)]
        return float(variances[(len(variances) - 1) // 2]) if len(variances) else 0.0

    def relative(self, shared: Model) -> Floats:
        """What effects are multiplied by."""
        if not self.family.relative:
            return np.ones(len(self.chance))
        return risk_scale(shared.prognosis.plus(self.gap.prognosis).on(self.heights))

    def measure_gap(self, shared: Model) -> None:
        """Along the terms of its own fit, as far as that differs evidently from the shared one."""
        if self.own is None:
            return
        terms, fitted = self.own.prognosis.basis.terms, shared.prognosis.on(self.heights)
        design, gap = self.heights.design(terms), np.zeros(len(terms))
        (response, values), limits = self.prognosis_figures, self.family.limits
        for step in range(LOGISTIC_STEPS if limits else 1):
            mean, slope = fitted + design @ gap, np.ones(len(fitted))
            if limits:
                mean, slope = between(limits, mean), _slope(limits, mean)
            target = values - (mean - slope * (design @ gap)) @ response
            moments = moments_of(Figures(response, target), design * slope[:, None])
            change = evident_fit(moments, EVIDENT) - gap
            # A linear model of a risk can ask for one beyond 0 or 1, which no log odds reach.
            size = np.sqrt(np.mean(np.square(design @ change))) if limits else 0
            gap += change / max(size * (1 + step) / 1.5, 1)
        self.gap = Model(Function(terms, gap))

        terms, relative = self.own.effect.basis.terms, self.relative(shared)
        response, values = self.effect_figures
        target = values - (relative * shared.effect.on(self.heights)) @ response
        design = self.heights.design(terms) * relative[:, None]
        gap = evident_fit(moments_of(Figures(response, target), design), EVIDENT)
        self.gap = self.gap._replace(effect=Function(terms, gap))


def _slope(limits: tuple[float, float], log_odds: Floats) -> Floats:
    return np.asarray(np.ptp(limits) * np.maximum(risk_scale(log_odds) / 4, 1e-3))


class Crowd:
    """The made-up people whom a sum is over: those of one trial, or some from each."""

    def __init__(self, trials: Sequence[Trial], rows: int) -> None:
        sizes = np.array([trial.size for trial in trials])
        wanted = np.ceil(rows * sizes / sizes.sum()).astype(int).tolist()
        self.trials, self.shares = trials, sizes / sizes.sum()
        self.counts = [min(n, len(each.chance)) for n, each in zip(wanted, trials, strict=True)]
        self.starts = np.cumsum([0, *self.counts[:-1]])
        self.heights = trials[0].heights
        if len(trials) > 1 or self.counts[0] < len(trials[0].chance):
            self.heights = BasisEvaluator(
                self._gather([each.heights.covariates for each in trials])
            )
        self.people = np.repeat(sizes / self.counts, self.counts)  # that each stands for
        self.chance = self._gather([trial.chance for trial in trials])
        self.contrast_variance = self._gather([trial.contrast_variance for trial in trials])
        inflations = [each.inflation or np.ones((2, len(each.chance))) for each in trials]
        self.inflation = Inflation(
            *(self._gather([each[j] for each in inflations]) for j in (0, 1))
        )
        self.calibration: Calibration | None = None  # of looks at the effect
        self.follow(Model())

    @property
    def family(self) -> Family:
        return self.trials[0].family

    @family.setter
    def family(self, family: Family) -> None:
        for trial in self.trials:
            trial.family = family

    @property
    def bounded(self) -> bool:
        return self.family.dispersion is not None

    def follow(self, shared: Model) -> None:
        """Take up the shared fit and the trials' gaps."""
        self.memory: dict[object, tuple[Any, ...]] = {}  # for what rests on them
        self.fitted = [function.on(self.heights) for function in shared]
        prognosis, effect = (
            whole + self._gather([trial.gap[role].on(trial.heights) for trial in self.trials])
            for role, whole in enumerate(self.fitted)
        )
        (limits, dispersion, log_spread, relative), ones = self.family, np.ones(len(effect))
        uneven = spread_of(log_spread.on(self.heights))
        self.unit = uneven * np.repeat([trial.spread for trial in self.trials], self.counts)
        self.variance = self.unit**2
        # A steered sum's columns are multiplied by this, so that steady people count for more.
        self.emphasis = ones if relative else 1 / uneven
        self.risk_scale = risk_scale(prognosis) if limits else ones
        self.relative = self.risk_scale if relative else ones
        self.slope = _slope(limits, prognosis) if limits else ones
        if limits and dispersion is not None:
            self.variance = np.ptp(limits) * dispersion * self.slope
            mean = between(limits, prognosis)
            self.unit = largest_residual(limits, mean, self.relative * effect, self.chance)
        self.variance = self.variance * self.inflation.variance
        self.unit = self.unit * self.inflation.unit

    def mean_gap(self, contrasted: bool) -> Function:
        mean = Function()
        for trial, share in zip(self.trials, self.shares, strict=True):
            mean = mean.plus(trial.gap[contrasted], share)
        return mean

    def information(self, contrasted: bool) -> Floats:
        """About the function at each made-up person, per unit of the residuals' variance."""
        return (
            self.people * (self.contrast_variance if contrasted else self.slope**2) / self.variance
        )

    def weights(self, contrasted: bool) -> Floats:
        """How far each made-up person's real people move a steered sum, by the terms' level."""
        slope = self.contrast_variance * self.relative if contrasted else self.slope
        return self.people * slope * self.emphasis / self.unit

    def design(self, terms: Sequence[Term], contrasted: bool) -> Floats:
        design = self.heights.design(terms)
        if contrasted and self.family.relative:
            design *= self.relative[:, None]
        return design

    def centred(self, columns: Floats, weights: Floats) -> Floats:
        """Within trials, since each trial's residuals are taken from its own level."""
        centred = np.empty_like(columns)
        for start, count in zip(self.starts, self.counts, strict=True):
            own = slice(start, start + count)
            means = weights[own] @ columns[own] / (weights[own].sum() + 1e-300)
            np.subtract(columns[own], means, out=centred[own])
        return centred

    def look(
        self, columns: Floats, sums: Floats, contrasted: bool, variance: float, noise: float
    ) -> Look:
        """At the average trial's function, from steered `sums` of the columns times residuals."""
        gain, scatter = self.slope / self.unit, np.sqrt(self.variance) / self.unit
        fit = self.fitted[contrasted] + self.mean_gap(contrasted).on(self.heights)
        if contrasted:
            weights = largest_contrast(self.chance)
            gain = self.contrast_variance / weights / self.unit
            scatter *= np.sqrt(self.contrast_variance) / weights
            fit *= self.relative
        emphasis = self.emphasis[:, None]
        centred = self.centred(columns / emphasis, self.weights(contrasted)) * emphasis
        response = centred * (gain * self.people)[:, None]
        centred *= (scatter * np.sqrt(self.people))[:, None]
        if contrasted and self.calibration:
            response = self.calibration.response(response)
            centred = self.calibration.scatter(centred)
        return Look(sums + fit @ response, response, centred, variance, noise, fit)

    def _gather(self, arrays: Sequence[Floats]) -> Floats:
        return np.concatenate([each[:n] for each, n in zip(arrays, self.counts, strict=True)])
