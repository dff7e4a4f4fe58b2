"""One model of a meta-analysis: its form, where it starts, and the units of its masked total."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.special import logit, ndtri

from trialweave_numerics.meta.evidence import Evidence
from trialweave_numerics.meta.stacking import SLOPE_SPREAD, Effects, Stack, across_key, mean_key
from trialweave_numerics.meta_analysis import heterogeneity
from trialweave_numerics.mixed_models import Block, MixedFit, Structure, fit_mixed
from trialweave_protocol.layout import (
    DIFFERENCES,
    INTERCEPT,
    MODERATED,
    OVERALL,
    REGRESSED,
    TREATMENT,
    has_pseudo_values,
    key_of,
    number_terms,
)
from trialweave_protocol.operations.products import Form, Point
from trialweave_protocol.regression_models import spline_columns
from trialweave_protocol.wire import Floats

MOST_UNSTRUCTURED = 6  # terms; their 21 variances and covariances are as much as trials support
_FEWEST_DF = 2  # that interactions across trials must leave to the variation between trials
# A member may lie, and steep coefficients would single people out. So none exceeds these: on a log
# scale for each standard deviation of its column, or in a linear model's residual deviations.
_STEEPEST_LOG, _STEEPEST_LINEAR = 4.0, 30.0


class Reach(NamedTuple):
    """By trial and fixed effect, what is expected from released figures alone."""

    parts: Floats  # one person's in the score
    information: Floats


class Model:
    def __init__(self, evidence: Evidence, name: str) -> None:
        self.evidence, self.name, self.rows = evidence, name, evidence.rows
        self.linear = name == DIFFERENCES or self.rows.family == "linear"
        self.source = OVERALL if name == REGRESSED else name  # of the trials' own estimates
        self.terms = self.rows.moderating_terms * (name in (MODERATED, DIFFERENCES))
        few = evidence.has_few(1 + len(self.terms))
        form = Form(name=name, across=self._across(few), few=few, level=self._levels()[0])
        self.stack = Stack(evidence.method, self.rows, form, evidence.means, evidence.spreads)
        # Under `open`, each trial sends all its cross-products for a one-stage model.
        self.exact = evidence.method.one_stage and not evidence.guarded

    def _across(self, few: bool) -> tuple[str, ...]:
        """The terms whose means differ between enough trials. Of a spline, its straight part."""
        evidence, rows, method = self.evidence, self.rows, self.evidence.method
        if self.name == REGRESSED:
            return *method.trial_values, *rows.terms_of(rows.model.averaged)
        if not (method.within and (method.one_stage or few)):
            return ()
        straight = {t for name in rows.moderators for t in rows.covariates[name].terms(name)}

        def differs(term: str) -> bool:
            means = [each[term] for each in evidence.trial_means.values()]
            unseen = len(means) < len(evidence.trials)
            return unseen or bool(np.ptp(means) > 1e-9 * (1 + abs(evidence.means[term])))

        terms = tuple(term for term in self.terms if term in straight and differs(term))
        spare = len(evidence.trials) - 1 - len(terms)
        return terms * (spare >= (0 if method.pooling == "common" else _FEWEST_DF))

    @property
    def informing(self) -> int:
        """The number of trials that compare the arms, however small."""
        own = self.evidence.means.keys() - self.evidence.method.trial_values.keys()
        means = dict.fromkeys(own, 0.0)
        return sum(self.stack.means_of(name, means) is not None for name in self.evidence.comparing)

    def _levels(self) -> tuple[float, float]:
        """The middle and variance of the controls' outcomes, for a random intercept to start at."""
        evidence, kind = self.evidence, self.rows.kind
        if not self.rows.model.intercept:
            return 0.0, 0.0
        large = [name for name, each in evidence.trials.items() if each.overview.large]
        if has_pseudo_values(self.rows):
            risks = np.array([evidence.risks(name)[0] for name in large or [None]])
            levels = (self.rows.model.horizon or 0) * (1 - risks / 2)
        elif kind.has_events:
            risks = np.array([evidence.risks(name)[0] for name in large or [None]])
            logistic = self.rows.family == "logistic"
            levels = risks if self.linear else logit(risks) if logistic else np.log(risks)
        else:
            means = [evidence.trials[name].overview.means[0] for name in large]
            levels = np.array([evidence.gauge.means[""]] if evidence.gauge else means or [0.0])
        return float(np.median(levels)), float(levels.var())

    @cached_property
    def dispersions(self) -> dict[str, float]:
        """How far each trial's row says that its outcomes vary, beside its model's own law."""
        evidence, found = self.evidence, {}
        for name, trial in evidence.comparing.items():
            effects = evidence.effects(name, OVERALL)
            if self.linear and self.rows.kind.has_scale:
                if effects and effects.covariance.item() > 0:
                    # Noise of two standard deviations in each arm's total is not the outcome's.
                    noise = 0 if trial.exact or evidence.has_published_row(name) else 4
                    per_person = (1 / trial.sizes + noise / trial.sizes**2).sum()
                    found[name] = effects.covariance.item() / per_person
            elif self.linear or self.rows.family == "poisson":
                risks = evidence.risks(name)
                variances = risks * (1 - risks) if self.linear else 1 - risks
                found[name] = float(np.average(variances, weights=1 / trial.sizes))
        return found

    @cached_property
    def dispersion(self) -> float:
        """Of the model for all; or where trials enter by their own fits, the least of theirs."""
        evidence, found = self.evidence, self.dispersions
        if self.stack.own_fits:
            return min(found.values(), default=1.0)
        if self.linear and self.rows.kind.has_scale and evidence.gauge:
            return evidence.gauge.spreads[""] ** 2
        if not (self.linear and found):
            return 1.0
        sizes = [evidence.trials[name].sizes.sum() for name in found]
        return float(np.average(list(found.values()), weights=sizes))

    @cached_property
    def blocks(self) -> dict[str, Block]:
        """The trials that have a row."""
        evidence, stack, blocks = self.evidence, self.stack, {}
        for name, answer in evidence.answered.items():
            means, trial = stack.means_of(name, evidence.trial_means[name]), evidence.trials[name]
            effects = evidence.effects(name, self.source)
            if means is None or effects is None:
                continue
            if self.exact:
                intercepts = len(trial.overview.strata) or not self.rows.model.intercept
                summary, people = answer.products[self.name].values, int(trial.sizes.sum())
                blocks[name] = stack.of_products(summary, means, people, intercepts)
                continue
            if self.linear and not stack.own_fits and name in self.dispersions:
                scale = self.dispersion / self.dispersions[name]
                effects = Effects(effects.values, effects.covariance * scale)
            if block := stack.of_effects(effects, means):
                blocks[name] = block
        return blocks

    @cached_property
    def start(self) -> MixedFit:
        """The fit to the rows, whose variances include their noise."""
        evidence, stack = self.evidence, self.stack
        blocks = [
            block
            for name, block in self.blocks.items()
            if not stack.form.few
            or (self.exact and self.linear)
            or not evidence.is_sparse(name, 1 + len(self.terms))
        ]
        width, count = len(stack.fixed), len(stack.random)
        fit = MixedFit(np.zeros(width), np.zeros((width, width)), np.zeros((count, count)))
        if any(block.expanded[count:-1].any() for block in blocks):
            fit = fit_mixed(blocks, self._between(blocks))
        if self.exact and self.linear:
            return fit
        coefficients, between = fit.coefficients.copy(), fit.between.copy()
        if stack.form.few and not self.linear:
            # Counts say nothing of a hazard ratio where nearly everyone has the event.
            by_counts = stack.family != "cox" or evidence.gauge or evidence.risks().max() < 0.5
            if not blocks or (by_counts and len(blocks) < len(evidence.comparing) / 2):
                coefficients[:] = np.eye(width)[0] * evidence.rough_ratio
        for place, name in enumerate(stack.random):
            # Rows hold no intercepts or slopes, so these variances start from a guess.
            if name not in stack.effects and not (self.exact and blocks):
                guess = SLOPE_SPREAD**2 * self.dispersion / stack.spreads.get(name, 1) ** 2
                between[place, place] = max(guess, self._levels()[1] * (name == INTERCEPT))
        covariance = fit.covariance * (not stack.form.few)
        return MixedFit(coefficients, covariance, between, self.dispersion)

    def _between(self, blocks: list[Block]) -> Floats | Structure:
        method, count = self.evidence.method, len(self.stack.random)
        if method.pooling == "dl":
            variances = []
            for place in range(count):
                own = [each.expanded for each in blocks if each.expanded[place, place] > 0]
                columns = [
                    count + place,
                    *range(count + count, 2 * count + len(self.stack.form.across)),
                ]
                weights = np.array([each[place, place] for each in own])
                rows = np.reshape(
                    [each[place, [*columns, -1]] for each in own], (-1, len(columns) + 1)
                )
                rows = rows / weights[:, None]
                enough = len(own) > len(columns) and np.linalg.matrix_rank(rows[:, :-1]) == len(
                    columns
                )
                variances.append(
                    heterogeneity(rows[:, -1], 1 / weights, rows[:, :-1]).dersimonian_laird
                    if enough
                    else 0
                )
            return np.diag(variances)
        supported = min(MOST_UNSTRUCTURED, len(blocks) - 1)
        free = method.unstructured and self.stack.own_fits and count <= supported
        return "unstructured" if free else "diagonal"

    def point(self, fit: MixedFit) -> Point:
        stack, coefficients = self.stack, fit.coefficients
        reach = self.reach(fit)
        parts = reach.parts.max(axis=0)
        if self.evidence.guarded:
            steepest = _STEEPEST_LINEAR * self._widest if self.linear else _STEEPEST_LOG
            coefficients = coefficients.clip(-(limits := steepest / self._deviations), limits)
        # Σu², Σuh and Σh² change by 2u, h and 2h times a person's part in u or in h.
        varying = [stack.fixed.index(name) for name in stack.random]
        own, information = reach.parts[:, varying], reach.information[:, varying]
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
            has_squares=self.linear and not stack.own_fits,
        )

    @property
    def _widest(self) -> float:
        return float(np.sqrt(max([self.dispersion, *self.dispersions.values()])))

    @cached_property
    def _deviations(self) -> Floats:
        """Each fixed column's standard deviation, roughly."""
        spreads = {TREATMENT: 0.4, INTERCEPT: 0.4}
        for term, spread in self.evidence.spreads.items():
            spreads |= dict.fromkeys([term, key_of(term)], spread)
            spreads |= dict.fromkeys([across_key(term), mean_key(term)], self._farthest(term) / 2)
            if self.stack.own_fits and term in self.terms:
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
            means = [each[term] for each in evidence.trial_means.values()]
            least = spread if len(means) < len(evidence.trials) else spread / 10
        return max([least, *(abs(mean - evidence.means[term]) for mean in means)])

    def _unit(self, name: str, dispersion: float) -> tuple[float, Floats]:
        """In one trial, an outcome's part in a score, and each arm's information."""
        evidence, stack, rows = self.evidence, self.stack, self.rows
        sizes = evidence.trials[name].sizes.clip(1)
        if stack.own_fits:
            dispersion = self.dispersions.get(name, dispersion)
        if not self.linear:
            risks = evidence.risks(name)
            variances = risks * (1 - risks * (stack.family == "logistic"))
            return 1 / dispersion, sizes * variances / dispersion
        part = 2 * np.sqrt(dispersion) if rows.kind.has_scale else 1.0
        return max(part, (rows.model.horizon or 0) / 2) / dispersion, sizes / dispersion

    def reach(self, fit: MixedFit) -> Reach:
        stack, evidence, numbers = self.stack, self.evidence, number_terms(self.rows)
        units = [self._unit(name, fit.residual_variance) for name in evidence.trials]
        part, arms = np.array([each[0] for each in units]), np.array([each[1] for each in units])
        # With one person's part in each arm's total, and in each arm's total of a level.
        whole = arms.sum(axis=1)
        effect = Reach(part * np.linalg.norm(arms, axis=1) / whole, arms.prod(axis=1) / whole)
        columns = {TREATMENT: effect, INTERCEPT: Reach(part * np.sqrt(2), whole)}
        for term in self.rows.terms:
            spread, share = stack.spreads[term], stack.means[term]
            size = spread if term in numbers else np.hypot(share, 1 - share)
            for name, base in (key_of(term), effect), (term, columns[INTERCEPT]):
                columns[name] = Reach(base.parts * size, base.information * spread**2)
        if stack.own_fits and not evidence.method.joint:
            # By itself, the effect at the centres is known less well than that at the means.
            squares = {term: self._distance(term) ** 2 for term in self.terms}
            along = np.sqrt(1 + sum(each for term, each in squares.items() if term in numbers))
            information = effect.information / (1 + sum(squares.values()))
            columns[TREATMENT] = Reach(effect.parts / along, information)
        for name, variance in zip(stack.random, np.diag(fit.between), strict=True):
            kept = 1 / (1 + variance * columns[name].information)
            columns[name] = Reach(columns[name].parts * kept, columns[name].information * kept)
        for term in stack.form.across:
            size = self._farthest(term)
            for name, base in (across_key(term), TREATMENT), (mean_key(term), INTERCEPT):
                columns[name] = Reach(columns[base].parts * size, columns[base].information)
        if not (stack.within or stack.own_fits):
            for term in self.terms:
                own, across = columns[key_of(term)], columns[TREATMENT].parts * self._farthest(term)
                columns[key_of(term)] = own._replace(parts=np.maximum(own.parts, across / 2))
        return Reach(*np.transpose([columns[name] for name in stack.fixed], (1, 2, 0)))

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
        if stack.own_fits and self.evidence.method.joint:
            distances = [stack.means[term] - stack.origin[term] for term in self.terms]
            basis[0] -= distances @ basis[1 : 1 + len(distances)]
        return basis
