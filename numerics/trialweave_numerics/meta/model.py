"""One model of a meta-analysis: its form, and where its fit starts."""

from dataclasses import replace
from functools import cached_property

import numpy as np
from scipy.special import logit

from trialweave_numerics.likelihoods import independent_columns
from trialweave_numerics.meta.evidence import Evidence
from trialweave_numerics.meta.gauging import Gauged
from trialweave_numerics.meta.stacking import SLOPE_SPREAD, Effects, Stack
from trialweave_numerics.meta_analysis import heterogeneity
from trialweave_numerics.mixed_models import Block, MixedFit, Structure, fit_mixed
from trialweave_protocol.layout import (
    DIFFERENCES,
    INTERCEPT,
    MODERATED,
    OVERALL,
    REGRESSED,
    event_sign,
    has_pseudo_values,
    pseudo_part,
    pseudo_range,
    visit_models,
)
from trialweave_protocol.operations.products import Form
from trialweave_protocol.wire import Floats

MOST_UNSTRUCTURED = 6  # terms; their 21 variances and covariances are as much as trials support
_FEWEST_ROWS, _FEWEST_PEOPLE = 4, 100  # to start from
_FEWEST_DF = 2  # that interactions across trials must leave to the variation between trials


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
        self.exact = evidence.method.one_stage and not (evidence.guarded or self.rows.completes)
        self.comparing = evidence.comparing.keys() - evidence.silent(name)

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
        spare = len(evidence.trials) - len(evidence.silent(self.name)) - 1 - len(terms)
        return terms * (spare >= (0 if method.pooling == "common" else _FEWEST_DF))

    @property
    def informing(self) -> int:
        """The number of trials that compare the arms, however small."""
        own = self.evidence.means.keys() - self.evidence.method.trial_values.keys()
        means = dict.fromkeys(own, 0.0)
        return sum(self.stack.means_of(name, means) is not None for name in self.comparing)

    def _levels(self) -> tuple[float, float]:
        """The middle and variance of the controls' outcomes, for a random intercept to start at."""
        evidence, kind = self.evidence, self.rows.kind
        if not self.rows.model.intercept:
            return 0.0, 0.0
        large = [name for name, each in evidence.trials.items() if each.overview.large]
        if has_pseudo_values(self.rows):
            risks = np.array([evidence.risks(name)[0] for name in large or [""]])
            sign, part = event_sign(self.rows), pseudo_part(self.rows) or 0
            levels = (sign < 0) * pseudo_range(self.rows) + sign * part * risks
        elif kind.has_events:
            risks = np.array([evidence.risks(name)[0] for name in large or [""]])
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
        scaled_by = self.name if self.name in visit_models(self.rows) else OVERALL
        for name, trial in evidence.comparing.items():
            effects = evidence.effects(name, scaled_by) or evidence.effects(name, OVERALL)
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
            rough = evidence.gauge.regression
            return evidence.gauge.spreads[""] ** 2 * (rough.unexplained if rough else 1)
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
                scale = self.dispersion / min(self.dispersions[name], self._most_dispersion(name))
                effects = Effects(effects.values, effects.covariance * scale)
            if block := stack.of_effects(effects, means):
                blocks[name] = block
        return self._unaliased(blocks) if self.exact and blocks else blocks

    def _most_dispersion(self, name: str) -> float:
        """A row whose variance implies more than its outcomes' spread has lopsided strata, or much
        noise. That is no reason to scale it down."""
        squares = self.squared_spreads
        if name not in squares:
            return np.inf
        return squares[name] * max(self.dispersion / float(np.median([*squares.values()])), 1)

    @cached_property
    def squared_spreads(self) -> dict[str, float]:
        """Of the outcome within arms, by trial that gives them."""
        sds = {name: each.overview.sds for name, each in self.evidence.trials.items()}
        return {name: float(np.mean(np.square(own))) for name, own in sds.items() if any(own)}

    def _unaliased(self, blocks: dict[str, Block]) -> dict[str, Block]:
        """Without the interactions that are combinations of the slopes, nor their variation."""
        stack, order = self.stack, np.array(self.stack.precedence)
        places = np.ix_(*[len(stack.random) + order] * 2)
        kept = independent_columns(np.sum([each.expanded[places] for each in blocks.values()], 0))
        lost = {stack.fixed[place] for place in order[~kept]} & {*stack.effects[1:]}
        if not lost:
            return blocks
        fixed, random = ([n not in lost for n in names] for names in (stack.fixed, stack.random))
        return {
            name: replace(each, fixed=each.fixed * fixed, random=each.random * random)
            for name, each in blocks.items()
        }

    @cached_property
    def start(self) -> MixedFit:
        """The fit to the rows, whose variances include their noise."""
        evidence, stack = self.evidence, self.stack
        rows = [
            name
            for name in self.blocks
            if not stack.form.few
            or (self.exact and self.linear)
            or not evidence.is_sparse(name, 1 + len(self.terms))
        ]
        blocks = [self.blocks[name] for name in rows]
        width, count = len(stack.fixed), len(stack.random)
        fit = MixedFit(np.zeros(width), np.zeros((width, width)), np.zeros((count, count)))
        if any(block.expanded[count:-1].any() for block in blocks):
            fit = fit_mixed(blocks, self._between(blocks))
        if self.exact and self.linear:
            return fit
        coefficients, between = fit.coefficients.copy(), fit.between.copy()
        if stack.form.few and not self.linear:
            # Counts say nothing of a hazard ratio where nearly everyone has the event. Even then
            # they are a better start than the few small trials that happen to have events enough.
            by_counts = stack.family != "cox" or evidence.gauge or evidence.risks().max() < 0.5
            people = sum(evidence.trials[name].sizes.sum() for name in rows)
            by_counts = by_counts or people < min(_FEWEST_PEOPLE, evidence.people / 2)
            most = len(blocks) >= len(evidence.comparing) / 2
            if not blocks or (by_counts and not (most and self.rows.modelled)):
                coefficients[:] = np.eye(width)[0] * evidence.rough_ratio
        elif evidence.gauge and not blocks and self.source in (OVERALL, MODERATED):
            # The noise in the information counts in proportion to the step that is left.
            coefficients[0] = evidence.gauge.differences[0]
        if evidence.gauge and self.source in (OVERALL, MODERATED):
            self._start_slopes(coefficients, evidence.gauge)
        for place, name in enumerate(stack.random):
            # Rows hold no intercepts or slopes, so these variances start from a guess.
            if name not in stack.effects and not (self.exact and blocks):
                guess = SLOPE_SPREAD**2 * self.dispersion / stack.spreads.get(name, 1) ** 2
                between[place, place] = max(guess, self._levels()[1] * (name == INTERCEPT))
        covariance = fit.covariance * (not stack.form.few)
        return MixedFit(coefficients, covariance, between, self.dispersion)

    @property
    def lacks_slopes(self) -> bool:
        """Whether the slopes start from zero, where each trial's own would serve better.

        With a link, a step from zero could overshoot. A linear model's is exact, but what the
        covariates explain would pass for variation between trials.
        """
        stack = self.stack
        places = stack.slope_places
        if stack.own_fits or not places or self.start.coefficients[places].any():
            return False
        if not self.linear:
            return True
        plain = stack.random_effects and set(stack.random) <= set(stack.effects)
        if stack.robust or not (plain and self.squared_spreads):
            return False
        explained = np.median([*self.squared_spreads.values()]) / self.dispersion - 1
        return bool(explained > self.own_slopes_error)

    @property
    def own_slopes_error(self) -> float:
        """The variance that chance in a trial's own slopes adds, beside the residual's."""
        return len(self.stack.slope_places) * len(self.evidence.trials) / self.evidence.people

    def _start_slopes(self, coefficients: Floats, gauge: Gauged) -> None:
        slopes = self.evidence.scales.rough_slopes(self.linear, self.evidence.risks())
        for term in slopes.keys() & self.stack.fixed:
            coefficients[self.stack.fixed.index(term)] = slopes[term]
        if gauge.regression and not self.linear:
            coefficients[0] = gauge.regression.effects[0]

    def _between(self, blocks: list[Block]) -> Floats | Structure:
        method, count = self.evidence.method, len(self.stack.random)
        # Beside many sparse trials, the τ² of a few others is a worse start than none.
        fewest = max(2 + len(self.stack.form.across), self.stack.form.few * _FEWEST_ROWS)
        if len(blocks) < fewest and not (self.exact and self.linear):
            return np.zeros((count, count))
        if method.pooling == "dl":
            return np.diag([self._dersimonian_laird(blocks, place) for place in range(count)])
        supported = min(MOST_UNSTRUCTURED, len(blocks) - 1)
        free = method.unstructured and self.stack.own_fits and count <= supported
        return "unstructured" if free else "diagonal"

    def _dersimonian_laird(self, blocks: list[Block], place: int) -> float:
        """A block's products for one effect are its weight times its design and its estimate."""
        count = len(self.stack.random)
        across = range(2 * count, 2 * count + len(self.stack.form.across) * (place == 0))
        own = np.array([each.expanded[place, [count + place, *across, -1]] for each in blocks])
        own = own[own[:, 0] > 0]
        design, estimates = np.hsplit(own / own[:, :1], [-1])
        if len(own) <= design.shape[1] or np.linalg.matrix_rank(design) < design.shape[1]:
            return 0.0
        return heterogeneity(estimates[:, 0], 1 / own[:, 0], design).dersimonian_laird
