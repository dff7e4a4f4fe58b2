"""One person's part in each figure of a model's masked total, from released figures alone."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from trialweave_numerics.meta.evidence import TINY_ARM
from trialweave_numerics.meta.model import Model
from trialweave_numerics.meta.stacking import across_key, mean_key
from trialweave_numerics.mixed_models import MixedFit
from trialweave_protocol.layout import (
    INTERCEPT,
    TREATMENT,
    key_of,
    number_terms,
    pseudo_part,
    pseudo_range,
)
from trialweave_protocol.operations.products import Point
from trialweave_protocol.regression_models import spline_columns
from trialweave_protocol.wire import Floats

# A member may lie, and steep coefficients would single people out. So none exceeds these: on a log
# scale for each standard deviation of its column, or in a linear model's residual deviations.
STEEPEST_LOG, STEEPEST_LINEAR = 4.0, 30.0
# A lopsided centre of three does not set the noise for all, but keeps this much of its own part.
_LEAST_OF_OWN_PART = 0.75
# Where no rows help it, the effect on a number has the noise of a person 1.75 SDs out. Two would
# come to 1.41 ÷ √(people an arm) standard errors, which leaves no room under the promised 1.5.
_OF_TWO_DEVIATIONS = 1.75 / 2
_ROUGH_VARIANCE = 1.2  # about how far its own noise raises a row's variance


class Reach(NamedTuple):
    """By trial and fixed effect, what is expected from released figures alone."""

    parts: Floats  # one person's in the score
    information: Floats


def part_at_weight(excess: Floats) -> Floats:
    """A robust variance that is `excess` times the model's takes weight from every person.

    Their part falls in step with it. Only the root is used, since a row's variance is rough.
    """
    return np.sqrt(_ROUGH_VARIANCE / excess.clip(_ROUGH_VARIANCE))


class Units:
    def __init__(self, model: Model, overdispersion: float | None = None) -> None:
        self.model, self.evidence, self.stack, self.rows = (
            model,
            model.evidence,
            model.stack,
            model.rows,
        )
        # Of counts, unless each trial fits its own.
        self.overdispersion: float | None = None
        if model.stack.family == "negative-binomial" and not model.stack.own_fits:
            rough = self.evidence.moments.overdispersion
            self.overdispersion = rough if overdispersion is None else overdispersion

    def point(self, fit: MixedFit) -> Point:
        stack, coefficients, alpha = self.stack, fit.coefficients, self.overdispersion
        reach = self.reach(fit)
        parts = reach.parts.max(axis=0)
        if self.evidence.guarded:
            steepest = STEEPEST_LINEAR * self._widest if self.model.linear else STEEPEST_LOG
            coefficients = coefficients.clip(-(limits := steepest / self._deviations), limits)
        # Σu², Σuh and Σh² change by 2u, h and 2h times a person's part in u or in h.
        varying = [stack.fixed.index(name) for name in stack.random]
        own, information = reach.parts[:, varying], reach.information[:, varying]
        if stack.form.few:
            # A tiny trial has no slope of its own to take a share of its interaction's score.
            own[:, 1:] = self.reach(fit, by_arm=True).parts[:, varying[1:]]
            # Among a few people, one who is far out on a number makes up most of its information.
            sizes = np.array([each.sizes.sum() for each in self.evidence.trials.values()]).clip(2)
            numbers = np.isin(stack.random, list(map(key_of, number_terms(self.rows))))
            own = own * (1 + np.outer(TINY_ARM / sizes, numbers))
        moments = [
            own * np.hypot(2 * np.sqrt(information), own),
            own * np.hypot(information, own**2 / 2),
            own**2 * np.hypot(information, own**2 / 4),
        ]
        return Point(
            form=stack.form,
            coefficients=coefficients,
            covariance=fit.covariance,
            between=fit.between,
            dispersion=fit.residual_variance,
            basis=self._basis(parts),
            moment_parts=np.max(moments, axis=1).T,
            has_meat=stack.robust and not stack.own_fits,
            has_squares=self.model.linear and not stack.own_fits,
            event_square=self._event_square / fit.residual_variance,
            overdispersion=alpha or 0.0,
            overdispersion_parts=()
            if alpha is None
            else self.evidence.moments.overdispersion_parts(alpha),
            restricted=alpha is not None and (stack.random_effects or not stack.method.one_stage),
        )

    @property
    def _event_square(self) -> float:
        """An event costs up to the whole horizon, so its square would otherwise date a lone one."""
        part = pseudo_part(self.rows)
        return part * pseudo_range(self.rows) if part else float(self.rows.kind.has_events)

    @property
    def _widest(self) -> float:
        return float(np.sqrt(max([self.model.dispersion, *self.model.dispersions.values()])))

    @cached_property
    def _deviations(self) -> Floats:
        """Each fixed column's standard deviation, roughly."""
        spreads = {TREATMENT: 0.4, INTERCEPT: 0.4}
        for term, spread in self.evidence.spreads.items():
            spreads |= dict.fromkeys([term, key_of(term)], spread)
            spreads |= dict.fromkeys([across_key(term), mean_key(term)], self._farthest(term) / 2)
            if self.stack.own_fits and term in self.model.terms:
                # An effect at distant centres can be large, and singles nobody out.
                spreads[TREATMENT] /= 1 + abs(self._distance(term))
        return np.array([spreads[name] for name in self.stack.fixed])

    def _distance(self, term: str) -> float:
        return (self.stack.means[term] - self.stack.origin[term]) / self.stack.spreads[term]

    def _farthest(self, term: str) -> float:
        """Of a trial's mean from that of all."""
        evidence, spread = self.evidence, self.evidence.spreads[term]
        if given := evidence.method.trial_values.get(term):
            means, least = list(given.values()), spread
        else:
            means = [each[term] for each in evidence.trial_means.values() if term in each]
            least = spread if len(means) < len(evidence.trials) else spread / 10
        return max([least, *(abs(mean - evidence.means[term]) for mean in means)])

    def _unit(self, name: str, dispersion: float) -> tuple[float, Floats]:
        """In one trial, an outcome's part in a score, and each arm's information."""
        evidence, stack, rows = self.evidence, self.stack, self.rows
        sizes = evidence.trials[name].sizes.clip(1)
        if stack.own_fits:
            dispersion = self.model.dispersions.get(name, dispersion)
        if rows.kind.is_whole:
            parts, information = evidence.moments.score(name, self.overdispersion)
            return float(parts.max()), sizes * information
        if not self.model.linear:
            risks = evidence.risks(name)
            variances = risks * (1 - risks * (stack.family == "logistic"))
            return 1 / dispersion, sizes * variances / dispersion
        part = 2 * np.sqrt(dispersion) if rows.kind.has_scale else 1.0
        return max(part, pseudo_part(rows) or 0) / dispersion, sizes / dispersion

    @cached_property
    def _treated_share(self) -> float:
        """Of all the information."""
        arms = np.sum([self._unit(name, 1)[1] for name in self.evidence.trials], axis=0)
        return float(arms[1] / arms.sum())

    def _levers(self, arms: Floats, by_arm: bool) -> Floats:
        """By trial, how far the treatment's score moves with one outcome."""
        shares = arms / arms.sum(axis=1, keepdims=True)
        # A trial with one arm has no such score, unless its intercept is drawn towards the others'.
        overviews = [each.overview for each in self.evidence.trials.values()]
        adds = [self.rows.model.intercept or not o.exact or all(o.people) for o in overviews]
        if by_arm:
            levers = np.linalg.norm(shares, axis=1)
        else:
            pooled = max(self._treated_share, 1 - self._treated_share)
            levers = shares.max(axis=1)
            levers = np.clip(pooled, _LEAST_OF_OWN_PART * levers, levers)
            levers *= _OF_TWO_DEVIATIONS if self.stack.form.few else 1
        return np.where(adds, levers, 0)

    def reach(self, fit: MixedFit, by_arm: bool = False) -> Reach:
        """`by_arm` gives each arm's total a part of its own, as in a trial's row. Events always
        have that, since a few of them could be counted."""
        by_arm |= self.rows.kind.has_events or self.rows.kind.is_whole
        stack, evidence, numbers = self.stack, self.evidence, number_terms(self.rows)
        units = [self._unit(name, fit.residual_variance) for name in evidence.trials]
        part, arms = np.array([each[0] for each in units]), np.array([each[1] for each in units])
        whole = arms.sum(axis=1)
        effect = Reach(part * self._levers(arms, by_arm), arms.prod(axis=1) / whole)
        columns = {TREATMENT: effect, INTERCEPT: Reach(part * np.sqrt(1 + by_arm), whole)}
        for term in self.rows.terms:
            spread, share = stack.spreads[term], stack.means[term]
            size = spread if term in numbers else np.hypot(share, 1 - share)
            for name, base in (key_of(term), effect), (term, columns[INTERCEPT]):
                columns[name] = Reach(base.parts * size, base.information * spread**2)
            if term in numbers and term in self.model.terms:
                parts, information = columns[key_of(term)]
                columns[key_of(term)] = Reach(parts * self._kept(term, information), information)
        if stack.own_fits and not evidence.method.joint:
            # By itself, the effect at the centres is known less well than that at the means.
            squares = {term: self._distance(term) ** 2 for term in self.model.terms}
            along = np.sqrt(1 + sum(each for term, each in squares.items() if term in numbers))
            information = effect.information / (1 + sum(squares.values()))
            columns[TREATMENT] = Reach(effect.parts / along, information)
        for name, variance in zip(stack.random, np.diag(fit.between), strict=True):
            kept = 1 / (1 + variance * columns[name].information)
            columns[name] = Reach(columns[name].parts * kept, columns[name].information * kept)
        for term in stack.form.across:
            size = self._farthest(term)
            for name, key in (across_key(term), TREATMENT), (mean_key(term), INTERCEPT):
                columns[name] = Reach(columns[key].parts * size, columns[key].information)
        if not (stack.within or stack.own_fits):
            for term in self.model.terms:
                own, across = columns[key_of(term)], columns[TREATMENT].parts * self._farthest(term)
                columns[key_of(term)] = own._replace(parts=np.maximum(own.parts, across / 2))
        return Reach(*np.transpose([columns[name] for name in stack.fixed], (1, 2, 0)))

    def _kept(self, term: str, information: Floats) -> Floats:
        """By trial, how much of the usual part a person has in a number's interaction."""
        evidence, place = self.evidence, 1 + self.model.terms.index(term)
        if not self.stack.own_fits:
            # A tiny trial's own mean lies near each of its people.
            return 1 - 1 / np.array([each.sizes.sum() for each in evidence.trials.values()]).clip(2)
        rows = [evidence.effects(name, self.model.source) for name in evidence.trials]
        variances = np.array([each.covariance[place, place] if each else 0 for each in rows])
        return part_at_weight(variances * information)

    def _basis(self, parts: Floats) -> Floats:
        """Columns keep their own meaning, unless they are so alike that noise would merge them."""
        stack, rows, basis = self.stack, self.rows, np.diag(1 / parts)
        for name, knots in rows.model.knots.items():
            covariate, terms = rows.covariates[name], rows.terms_of([name])
            values = stack.means[name] + stack.spreads[name] * ndtri(np.linspace(0.005, 0.995, 100))
            curved = spline_columns(values * covariate.scale + (covariate.center or 0), knots)
            alike = np.cov(np.column_stack([values * covariate.scale, curved]).T)
            scales = np.sqrt(np.diag(alike).clip(1e-12 * alike[0, 0]))
            alike = alike / np.outer(scales, scales) + 1e-4 * np.eye(len(terms))
            for names in terms, list(map(key_of, terms)):
                if names[0] in stack.fixed:
                    places = list(map(stack.fixed.index, names))
                    basis[:, places] = basis[:, places] @ np.linalg.inv(np.linalg.cholesky(alike)).T
        # Taken about the treated share, an interaction's score does not inherit its slope's noise.
        for term in set(self.model.terms).intersection(stack.fixed):
            slope, interaction = stack.fixed.index(term), stack.fixed.index(key_of(term))
            basis[slope] -= self._treated_share * basis[interaction]
        if stack.own_fits and self.evidence.method.joint:
            distances = [stack.means[term] - stack.origin[term] for term in self.model.terms]
            basis[0] -= distances @ basis[1 : 1 + len(distances)]
        return basis
