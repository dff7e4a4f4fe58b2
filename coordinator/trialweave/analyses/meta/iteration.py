"""The rounds of a one-stage model: Newton's method, with each trial expanding its likelihood."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from trialweave.analyses.meta.extrapolation import Path, extrapolated
from trialweave.analyses.meta.result import centres
from trialweave.analyses.meta.seating import Seating
from trialweave.analyses.meta.sources import pooled_means
from trialweave.analyses.meta.stacking import Source, Stack
from trialweave.analyses.pools import masked_sum
from trialweave.analyses.results import grouped
from trialweave.analyses.steps import Failure, Steps, ask, together
from trialweave_numerics.mixed_models import MixedFit
from trialweave_protocol.layout import (
    DIFFERENCES,
    MODERATED,
    OVERALL,
    Tally,
    model_names,
)
from trialweave_protocol.operations.base import Participants
from trialweave_protocol.operations.products import (
    CrossProducts,
    Point,
    PooledProducts,
    Products,
    Summaries,
)
from trialweave_protocol.plan.meta import OneStage
from trialweave_protocol.plan.published import Study
from trialweave_protocol.variables import Rows

# The last step, in standard errors. It is taken, so the error that remains is far smaller.
_EXACT_STEP, _QUASI_LIKELIHOOD_STEP = 3e-5, 0.01
_COARSE_STEP = 0.3  # coarsened scores do not settle much further
_DIVERGING = 0.4

Points = Mapping[str, dict[str, Point]]  # by trial, and then by model


@dataclass
class Iteration:
    options: OneStage
    rows: Rows
    seating: Seating
    studies: Mapping[str, Study]
    answers: dict[str, Summaries] = field(default_factory=dict)
    intercepts: dict[str, int] = field(default_factory=dict)  # that the pool's members removed
    models: dict[str, tuple[Stack, MixedFit]] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    def run(self) -> Steps[None]:
        self.answers = yield from self._ask({})
        if not self.answers:
            raise self.seating.nobody_left()
        self._fit(model_names(self.rows, first_round=True))
        first, tolerance = dict(self.answers), self._tolerance()
        before: tuple[Points, Mapping[str, Summaries]] | None = None
        step, points = np.inf, self._points()
        for _ in range(self.options.rounds(self.rows) - 1):
            answers = yield from self._ask(points)
            self.answers |= answers
            self._fit(model_names(self.rows, first_round=False))
            # Leverages come from the round before, so a sandwich needs that one close as well.
            close = not self.options.robust or step < 100 * tolerance or tolerance != _EXACT_STEP
            step = self._step(points, first, slice(None))
            if (close and step < tolerance) or self.rows.family == "linear":
                return
            if before and tolerance == _EXACT_STEP:
                self._look_ahead(before, (points, answers))
            before, points = (points, answers), self._points()
        if before is None:
            return
        if self._step(before[0], first, slice(1 + len(self.rows.moderating_terms))) > _DIVERGING:
            raise Failure(
                "The model does not converge, most likely because an arm or a level has no events. "
                'Use broader levels or fewer covariates, or two-stage with penalty = "firth".'
            )
        if step > max(tolerance, _QUASI_LIKELIHOOD_STEP):
            self.warnings.append(f"The last round still moved the coefficients by {step:.2g} SE")

    def _look_ahead(self, *rounds: tuple[Points, Mapping[str, Summaries]]) -> None:
        (start, earlier), (middle, latest) = rounds
        end, names = self._points(), model_names(self.rows, first_round=False)
        for name in names:
            paths = {
                trial: Path(
                    earlier[trial].models[name],
                    latest[trial].models[name],
                    [points[trial][name].coefficients for points in (start, middle, end)],
                )
                for trial in latest
                if trial in earlier and name in latest[trial].models
            }
            for trial, products in extrapolated(paths).items():
                models = self.answers[trial].models | {name: products}
                self.answers[trial] = self.answers[trial].model_copy(update={"models": models})
        self._fit(names)

    def _tolerance(self) -> float:
        if any(each.policy != "open" for each in self.seating.federation.standings.values()):
            return _COARSE_STEP
        random = self.options.effects == "random" or self.rows.model.intercept
        return _QUASI_LIKELIHOOD_STEP if random else _EXACT_STEP

    def _ask(self, points: Points) -> Steps[dict[str, Summaries]]:
        seating, robust = self.seating, self.options.robust
        requests = {
            name: CrossProducts(rows=self.rows, robust=robust, points=points.get(name, {}))
            for name in seating.alone
        }
        pooled = self._ask_pool(points.get(seating.pool_name, {}))
        answers, pool = yield from together(ask(requests), pooled)
        if points:
            self._keep_earlier(answers.reasons)
        else:
            seating.leave_out(answers.reasons)
        return answers.given | pool

    def _ask_pool(self, points: dict[str, Point]) -> Steps[dict[str, Summaries]]:
        rows, seating, robust = self.rows, self.seating, self.options.robust
        if seating.pool is None:
            return {}
        try:
            sums = yield from masked_sum(
                PooledProducts,
                seating.pool,
                seating.federation,
                rows=rows,
                robust=robust,
                points=points,
            )
            tally, shares = Tally.unpack(sums, rows)
            seating.require_own_members(tally.trials)
        except Failure as error:
            if points:
                self._keep_earlier({seating.pool_name: str(error)})
            else:
                seating.lose_pool(error)
            return {}
        names = model_names(rows, first_round=not points)
        models = {
            name: Products(
                within=within, meat=meat[:-1, :-1] if robust else None, weight=0, level=None
            )
            for name, (within, meat) in zip(names, shares, strict=True)
            if name == OVERALL or not seating.withheld.lost_moderators(rows)
        }
        self.intercepts[seating.pool_name] = tally.trials
        summaries = Summaries(
            participants=Participants(n=tally.n, treated=tally.treated),
            models=models,
            means=tally.means(rows) if MODERATED in models else {},
            unadjusted_for=seating.withheld.main,
            clusters=tally.clusters if rows.cluster else None,
        )
        return {seating.pool_name: summaries}

    def _keep_earlier(self, refusals: Mapping[str, str]) -> None:
        """Leaving a trial out for its answer would bias the estimate more than this does."""
        note = "An earlier expansion stands in, as the coefficients were refused, at"
        self.warnings = list(dict.fromkeys(self.warnings + grouped((t, note) for t in refusals)))

    def _fit(self, names: list[str]) -> None:
        rows, means = self.rows, pooled_means(self.answers)
        for name in names:
            linear = name == DIFFERENCES or rows.family == "linear"
            sources = {
                trial: Source(answer.models[name], answer.means, linear * self.contrasts(trial))
                for trial, answer in self.answers.items()
                if name in answer.models
            }
            if sources:
                terms = [] if name == OVERALL else rows.moderating_terms
                # Published ratios say nothing of risk differences.
                studies = {} if name == DIFFERENCES else self.studies
                origin = centres(rows, means)[1]
                stack = Stack(self.options, rows, terms, sources, means, origin, studies)
                self.models[name] = stack, stack.fit()

    def contrasts(self, trial: str) -> int:
        """People, less the intercepts that were removed before the products were taken."""
        removed = self.intercepts.get(trial, not self.rows.model.intercept)
        return self.answers[trial].participants.n - removed

    def _points(self) -> Points:
        points: dict[str, dict[str, Point]] = {trial: {} for trial in self.answers}
        for name, (stack, fit) in self.models.items():
            for trial in stack.sources if name != DIFFERENCES else ():
                own = fit.own(block := stack.blocks[trial])
                bread = own.covariance[1:, 1:] / fit.dispersion(block)
                points[trial][name] = Point(
                    coefficients=own.coefficients[1:], bread=bread if self.options.robust else None
                )
        return points

    def _step(self, before: Points, first: Mapping[str, Summaries], columns: slice) -> float:
        """Measured by the first round's information, as later ones vanish under separation."""
        after, squares = self._points(), np.zeros((len(first), 2))
        for own, (trial, answer) in zip(squares, first.items(), strict=True):
            for position, (name, point) in enumerate(before[trial].items()):
                change = (after[trial][name].coefficients - point.coefficients)[columns]
                own[position] = (
                    change @ answer.models[name].within[:-1, :-1][columns, columns] @ change
                )
        # With random effects each trial has its own coefficients, and takes its own step.
        shared = len(first) if self.options.effects == "random" else 1
        return float(np.sqrt(squares.sum(axis=0).max() / shared))
