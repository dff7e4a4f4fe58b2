"""What a fitted one-stage model says: estimates, each trial's effects, and effects for profiles."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from trialweave.analyses.meta.result import (
    FEW_TRIALS,
    Across,
    EffectLine,
    EffectModels,
    Matrix,
    PooledEstimate,
    prediction_interval,
)
from trialweave.analyses.results import Estimate
from trialweave_numerics.likelihoods import pseudo_inverse
from trialweave_numerics.meta.freedom import degrees_of_freedom
from trialweave_numerics.meta.model import Model
from trialweave_numerics.meta.stacking import Stack, across_key
from trialweave_numerics.mixed_models import Block, MixedFit, fit_mixed
from trialweave_protocol.layout import (
    INTERCEPT,
    TREATMENT,
    centres,
    has_differences,
    key_of,
    moderators_only,
    width_of,
)
from trialweave_protocol.wire import Floats


@dataclass(frozen=True)
class FitSummary:
    model: Model
    fit: MixedFit
    covariance_of_fixed: Floats  # the model's or the sandwich, with any noise
    blocks: Mapping[str, Block]  # of the trials that have a row, and of published studies
    trial_means: Mapping[str, Mapping[str, float]]
    wald: bool

    @property
    def stack(self) -> Stack:
        return self.model.stack

    def _unit(self, name: str) -> Floats:
        return np.array([each == name for each in self.stack.fixed], dtype=float)

    def _known(self, name: str) -> bool:
        return bool(self._unit(name) @ self.fit.estimable)

    def _estimate(self, contrast: Floats, df: float | None, origin: float = 0) -> Estimate:
        variance = float(contrast @ self.covariance_of_fixed @ contrast)
        return Estimate.of(origin + float(contrast @ self.fit.coefficients), variance, df)

    @cached_property
    def _terms(self) -> list[str]:
        return [term for term in self.stack.terms if self._known(key_of(term))]

    @cached_property
    def _across(self) -> list[str]:
        return [term for term in self.stack.form.across if self._known(across_key(term))]

    def _spare_trials(self, key: str) -> int:
        """The degrees of freedom that the trials give a random effect's mean."""
        used = 1 + (len(self._across) if key == TREATMENT else 0)
        return self._informing(key) - used if self.stack.random_effects else 0

    def _informing(self, key: str) -> int:
        """The number of trials that say something of this fixed effect."""
        evidence, place = self.model.evidence, len(self.stack.random) + self.stack.fixed.index(key)
        shown = sum(block.expanded[place, place] > 0 for block in self.blocks.values())
        if self.model.exact:
            return int(shown)
        # A trial with no row in this model is taken to inform it.
        if key not in self.stack.effects:
            return len(evidence.trials)
        return int(shown) + len(self.model.comparing - self.blocks.keys())

    def _df(self, key: str | None) -> float | None:
        evidence = self.model.evidence
        if self.wald:
            return None
        if key and (spare := self._spare_trials(key)) > 0:
            return spare
        if clusters := sum(sum(each.overview.clusters) for each in evidence.trials.values()):
            return max(clusters - len(evidence.trials) - 1, 1)
        if not self.model.linear:
            return None
        contrasts = sum(block.contrasts for block in self.blocks.values())
        contrasts = contrasts or round(evidence.people) - len(evidence.trials)
        return max(contrasts - int(self.fit.estimable.sum()), 1)

    def _at_centres(self, across: list[str]) -> Floats:
        """In a trial whose means of the `across` terms are at the centres too."""
        stack = self.stack
        return self._unit(TREATMENT) + sum(
            (stack.origin[term] - stack.means[term])
            * self._unit(across_key(term) if term in across else key_of(term))
            for term in stack.terms
        )

    @cached_property
    def _contrasts(self) -> dict[str, Floats]:
        if not self._known(TREATMENT):
            return {}
        slopes = {key: self._unit(key) for key in map(key_of, self._terms)}
        return {TREATMENT: self._at_centres(self._across)} | slopes

    @cached_property
    def _variances(self) -> dict[str, float]:
        return dict(zip(self.stack.random, np.diag(self.fit.between).tolist(), strict=True))

    @cached_property
    def estimates(self) -> dict[str, PooledEstimate]:
        stack, estimates = self.stack, {}
        common = None
        if stack.random_effects and 1 < self._informing(TREATMENT) < FEW_TRIALS:
            common = self._common()
        for key, contrast in self._contrasts.items():
            df, trials = self._df(key), self._informing(key)
            if df and (spare := self._spare_trials(key)) > 0:
                df = degrees_of_freedom(self.model, self.fit, key, trials, trials - spare)
            estimate, tau2 = self._estimate(contrast, df), self._variances.get(key, 0)
            spread = tau2 + estimate.se**2
            estimates[key] = PooledEstimate(
                **dict(estimate),
                tau2=tau2,
                prediction=prediction_interval(estimate.estimate, spread, self._spare_trials(key)),
                common=common and common._estimate(contrast, None),
                at=centres(stack.rows, stack.means)[0] if key == TREATMENT else None,
            )
        return estimates

    def _common(self) -> "FitSummary | None":
        """The fit with no random effect but the intercept's, as far as the rows show the change."""
        fit, blocks = self.fit, list(self.blocks.values())
        if self.model.comparing - self.blocks.keys():
            return None
        kept = np.diag([name == INTERCEPT for name in self.stack.random])
        random, common = (fit_mixed(blocks, each) for each in (fit.between, fit.between * kept))
        if not all(
            random.estimable[np.flatnonzero(each)].all() for each in self._contrasts.values()
        ):
            return None
        ratios = np.diag(common.covariance) / np.where(
            random.estimable, np.diag(random.covariance), 1
        )
        coefficients = fit.coefficients + common.coefficients - random.coefficients
        covariance = self.covariance_of_fixed * np.sqrt(np.outer(ratios, ratios))
        return replace(
            self, fit=replace(fit, coefficients=coefficients), covariance_of_fixed=covariance
        )

    @cached_property
    def covariance(self) -> Matrix:
        contrasts = np.array(list(self._contrasts.values())).reshape(-1, len(self.stack.fixed))
        values = contrasts @ self.covariance_of_fixed @ contrasts.T
        return Matrix(keys=tuple(self._contrasts), values=values)

    def _to_effects(self, name: str | None) -> Floats:
        """From a trial's own coefficients to its effect at the centres, and its slopes."""
        stack, own = self.stack, np.eye(1 + width_of(self.stack.rows))
        means = {**stack.means, **self.trial_means.get(name or "", {})}
        effects = own[[1, *(2 + stack.terms.index(term) for term in self._terms)]]
        effects[0] += [stack.origin[term] - means[term] for term in self._terms] @ effects[1:]
        return effects

    @cached_property
    def trials(self) -> dict[str, dict[str, Estimate]]:
        """Each trial's effects: shrunken under random effects, or else from its rows alone."""
        trials = {}
        for name, block in self.blocks.items():
            effects = self._to_effects(name)
            if self.stack.random_effects:
                own = self.fit.own(block)
                coefficients, covariance = own.coefficients, own.covariance
                known: Any = [True] * len(effects)
            else:
                information = block.products[:-1, :-1]
                inverse = pseudo_inverse(information)
                coefficients = inverse @ block.products[:-1, -1]
                covariance = inverse * self.fit.dispersion(block)
                known = np.isclose(effects @ inverse @ information, effects, atol=1e-6).all(axis=1)
            trials[name] = {
                key: Estimate.of(effect @ coefficients, effect @ covariance @ effect)
                for key, effect, shown in zip(self._contrasts, effects, known, strict=False)
                if shown
            }
        return trials

    def details(self) -> dict[str, Any]:
        """The fields of a one-stage result that describe this model."""
        stack, fit, df = self.stack, self.fit, self._df(TREATMENT)
        across = {}
        for term in self._across:
            contrast = self._unit(across_key(term))
            gap = contrast - self._unit(key_of(term))
            across[term] = Across(
                across=self._estimate(contrast, df),
                gap=self._estimate(gap, df) if term in self._terms else None,
            )
        coefficients = {
            term: self._estimate(self._unit(term), self._df(term if term in stack.terms else None))
            for term in stack.rows.terms
            if self._known(term)
        }
        if self._known(INTERCEPT):
            coefficients[INTERCEPT] = self._intercept()
        of_rows = self.model.linear
        return {
            "covariance": self.covariance,
            "across": across,
            "average_trial": self._estimate(self._at_centres([]), df) if across else None,
            "coefficients": coefficients,
            "variances": self._variances | ({"residual": fit.residual_variance} if of_rows else {}),
            "deviations": {
                name: {
                    key: float(deviation)
                    for key, deviation in zip(stack.random, fit.own(block).deviations, strict=True)
                    if self.model.exact or key in stack.effects
                }
                for name, block in self.blocks.items()
                if stack.random
            },
        }

    def _intercept(self) -> Estimate:
        """The controls' mean where every term is 0, in a trial of average mix."""
        stack = self.stack
        contrast = self._unit(INTERCEPT) - sum(
            stack.means[term] * self._unit(term) for term in stack.rows.terms
        )
        return self._estimate(contrast, self._df(INTERCEPT), stack.form.level)

    def effect_models(self) -> EffectModels | None:
        stack, fit, rows = self.stack, self.fit, self.stack.rows
        if not self._contrasts:
            return None
        origin, df = np.array([stack.origin[term] for term in self._terms]), self._df(TREATMENT)
        # What the sandwich adds to the model's variance, it adds to each trial's too.
        extra, lines = self.covariance_of_fixed - fit.covariance, {}
        for name, block in self.blocks.items():
            own, effects = fit.own(block), self._to_effects(name)
            covariance = own.covariance + own.sensitivity @ extra @ own.sensitivity.T
            lines[name] = EffectLine(
                origin=origin,
                coefficients=effects @ own.coefficients,
                covariance=effects @ covariance @ effects.T,
                df=df,
            )
        fixed, random = (self._to_effects(None) @ each for each in stack.maps(stack.means)[:2])
        return EffectModels(
            measure=rows.kind.difference if has_differences(rows) else rows.measure,
            rows=moderators_only(rows),
            terms=tuple(self._terms),
            new_setting=EffectLine(
                origin=origin,
                coefficients=fixed @ fit.coefficients,
                covariance=fixed @ self.covariance_of_fixed @ fixed.T
                + random @ fit.between @ random.T,
                df=self._spare_trials(TREATMENT) - 1 if stack.random_effects else df,
            ),
            trials=lines,
        )
