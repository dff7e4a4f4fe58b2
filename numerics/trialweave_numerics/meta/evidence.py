"""What is public of an analysis's trials before any total of scores: sizes, rows and scales."""

from functools import cached_property
from typing import NamedTuple, Self, cast

import numpy as np
from scipy.special import expit

from trialweave_numerics.derivations import derive
from trialweave_numerics.meta.gauging import Gauged, gauged, ratio_sums
from trialweave_numerics.meta.stacking import Effects, with_usual_means
from trialweave_numerics.meta.term_scales import Described, TermScales
from trialweave_numerics.meta.whole_numbers import ArmMoments
from trialweave_numerics.missing.attenuation import restoring_factor
from trialweave_protocol.layout import (
    DIFFERENCES,
    OVERALL,
    has_interactions,
)
from trialweave_protocol.operations.products import Gauge, Method, RegressionScores
from trialweave_protocol.operations.regress import Regress, Regressions
from trialweave_protocol.operations.standing import Overview
from trialweave_protocol.record import Record
from trialweave_protocol.regression_models import OF_ODDS
from trialweave_protocol.wire import Floats

TINY_ARM = 5  # people; the same under every policy, so that the estimator is too
# Trials' own estimates are biased, or infinite, where a cell has fewer people than this for each
# effect. A model is fitted from scores if such trials hold much of the information, or if tiny
# ones hold some of it, or if those with an all but empty cell pull the estimate by so many errors.
_SPARSE_CELL, _EMPTY_CELL = 4, 2
_MOST_SPARSE, _MOST_TINY, _MOST_PULL = 0.2, 0.05, 0.6


class Trial(NamedTuple):
    overview: Overview
    exact: bool  # whether its site's policy is `open`
    sizes: Floats  # by arm
    answer: Regressions | None

    @property
    def compares(self) -> bool:
        return bool(self.sizes.min() > 0)


class Evidence:
    def __init__(self, record: Record) -> None:
        self.record, self.permit = record, record.permit(RegressionScores)
        self.rows, roster = self.permit.rows, record.roster
        self.method = Method.model_validate(self.permit.settings["method"])
        self.guarded = roster.policy(self.permit).guarded
        answers = record.answers(Regress)
        self.trials: dict[str, Trial] = {}
        for name, overview in roster.answering(self.permit).items():
            exact, answer = roster.standings[name].policy == "open", answers.get(name)
            trial = Trial(overview, exact, np.array(overview.analysed(not exact), float), answer)
            if trial.compares or not overview.exact or (self.method.one_stage and any(trial.sizes)):
                self.trials[name] = trial
        self.people = max(sum(float(each.sizes.sum()) for each in self.trials.values()), 1)

    @classmethod
    def of(cls, record: Record) -> Self:
        if cls.__name__ not in record.memory:
            record.memory[cls.__name__] = cls(record)
        return cast(Self, record.memory[cls.__name__])

    @cached_property
    def answered(self) -> dict[str, Regressions]:
        return {name: each.answer for name, each in self.trials.items() if each.answer}

    @cached_property
    def comparing(self) -> dict[str, Trial]:
        return {name: each for name, each in self.trials.items() if each.compares}

    @property
    def needs_gauge(self) -> bool:
        """Whether so few people are in trials with rows that their scales will not do."""
        known = sum(self.trials[name].sizes.sum() for name in self.answered)
        permitted = any(each.operation == Gauge.operation for each in self.record.permits)
        return permitted and known < self.people / 4

    @cached_property
    def gauge(self) -> Gauged | None:
        if not self.needs_gauge:
            return None
        permit = self.record.permit(Gauge)
        return gauged(derive(self.record, permit), self.record.total(permit), self.people)

    def effects(self, name: str, model: str) -> Effects | None:
        answer = self.answered.get(name)
        if model == OVERALL and self.has_published_row(name):
            return self.from_totals(name)
        given = answer.effects.get(model) if answer and name not in self.silent(model) else None
        factor = 1 if model == DIFFERENCES else self.restored.get(name, 1)
        return Effects(factor * given.values, factor**2 * given.covariance) if given else None

    @cached_property
    def restored(self) -> dict[str, float]:
        """By trial that never collected a covariate, what adjusting for it would multiply a log
        odds ratio by."""
        rows, factors = self.rows, {}
        slopes = [
            (a.slopes, self.trials[n].sizes.sum()) for n, a in self.answered.items() if a.slopes
        ]
        for name in self.trials if slopes and rows.imputes_covariates else ():
            if lacked := rows.terms_of(self._uncollected(name)):
                factors[name] = restoring_factor(slopes, np.isin(rows.terms, lacked))
        return factors

    def _uncollected(self, name: str) -> list[str]:
        said = self.record.roster.uncollected(self.rows, name)
        return [each for each in said if each in self.rows.modelled]

    def silent(self, model: str) -> set[str]:
        """The trials that have no part in a model, for lack of its moderators."""
        trials = self.trials if has_interactions(self.rows, model) else {}
        return {name for name in trials if {*self.rows.moderators} <= {*self._uncollected(name)}}

    def has_published_row(self, name: str) -> bool:
        """Whether the trial's overall effect follows from totals that it has made public."""
        rows, trial = self.rows, self.trials[name]
        adjusted = (
            rows.visits or rows.covariates or rows.strata or rows.cluster or rows.model.penalised
        )
        adjusted = adjusted or bool(rows.outcome_handling)
        needs_more = adjusted or rows.kind.has_follow_up or rows.kind.is_whole
        return trial.overview.published and not (needs_more or trial.exact)

    def from_totals(self, name: str) -> Effects:
        """The unadjusted effect. As is usual, an empty cell adds a half to all four."""
        overview, _, sizes, _ = self.trials[name]
        if not self.rows.kind.has_events:
            values, variances = np.array(overview.means), np.square(overview.sds) / sizes
        else:
            events = np.array(overview.events, dtype=float)
            half = 0.5 * (min(events.min(), (sizes - events).min()) <= 0)
            risks, counted = (events + half) / (sizes + 2 * half), sizes + 2 * half
            values, variances = {
                "logistic": (np.log(risks / (1 - risks)), 1 / (counted * risks * (1 - risks))),
                "poisson": (np.log(risks), (1 - risks) / (counted * risks)),
                "linear": (events / sizes, risks * (1 - risks) / counted),
            }[self.rows.family]
        return Effects(np.diff(values), variances.sum().reshape(1, 1))

    @cached_property
    def scales(self) -> TermScales:
        described = {
            name: Described(
                np.reshape(answer.counts, (-1, self.rows.arms)),
                answer.numbers,
                self.trials[name].sizes.sum(),
                self._uncollected(name),
            )
            for name, answer in self.answered.items()
        }
        return TermScales(self.rows, described, self.gauge, self.guarded)

    @cached_property
    def trial_means(self) -> dict[str, dict[str, float]]:
        """By trial and term."""
        known = self.scales.known
        return {name: with_usual_means(self.rows, own, self.means) for name, own in known.items()}

    @cached_property
    def spreads(self) -> dict[str, float]:
        """Of the terms, and of any moderators whose values the plan gives by trial."""
        given = self.method.trial_values.items()
        return self.scales.spreads | {n: float(np.std([*own.values()]) or 1) for n, own in given}

    @cached_property
    def means(self) -> dict[str, float]:
        given = self.method.trial_values.items()
        return self.scales.means | {n: float(np.mean([*own.values()])) for n, own in given}

    @cached_property
    def moments(self) -> ArmMoments:
        """Of a level or a count."""
        trials = {name: (each.overview, each.sizes) for name, each in self.trials.items()}
        return ArmMoments(self.rows, trials, self.gauge)

    @cached_property
    def events(self) -> dict[str, Floats]:
        """By arm, of the trials that give them. A level is its share of the way up its scale."""
        outcome = self.rows.outcome
        if outcome and self.rows.kind.is_whole:
            top = max(len(outcome.levels) - 1, 1)
            given = {n: t for n, t in self.trials.items() if t.overview.means}
            return {name: each.sizes * each.overview.means / top for name, each in given.items()}
        given = {name: each for name, each in self.trials.items() if each.overview.events}
        return {name: np.array(each.overview.events, float) for name, each in given.items()}

    @cached_property
    def totals(self) -> tuple[Floats, Floats]:
        """Events and people by arm, as far as they are known."""
        if self.gauge:
            return self.gauge.events, np.sum([each.sizes for each in self.trials.values()], axis=0)
        sizes = sum((self.trials[name].sizes for name in self.events), np.zeros(2))
        return sum(self.events.values(), np.zeros(2)), sizes

    def risks(self, name: str | None = None) -> Floats:
        """By arm, and never 0 or 1. A trial that gives none has those of all."""
        events, sizes = self.totals
        if name in self.events:
            events, sizes = self.events[name], self.trials[name].sizes
        return (events.clip(0, sizes) + 0.5) / (sizes + 1)

    @cached_property
    def rough_ratio(self) -> float:
        """The logarithm of Mantel and Haenszel's, which needs no event in any one trial."""
        odds, sums = self.rows.family in OF_ODDS, np.zeros(2)
        for name, events in self.events.items():
            times = np.abs(self.trials[name].overview.exposures or 1.0) + 1e-100
            sums += ratio_sums(events, self.trials[name].sizes * times / times.mean(), odds)
        above, below = (self.gauge.ratio_sums if self.gauge else sums).clip(0.25)
        return float(np.log(above / below))

    def _cells(self, name: str) -> Floats:
        """Events by arm and, where they have a limit, a second row of what is left of it."""
        sizes, rows = self.trials[name].sizes, self.rows
        if not (rows.kind.has_events or rows.kind.is_whole) or rows.model.penalised:
            return np.empty((0, 2))
        events = self.events.get(name, self.risks() * sizes)
        return np.array([events, sizes - events][: 1 if rows.kind.has_scale else 2])

    def is_sparse(self, name: str, effects: int) -> bool:
        sizes, cells = self.trials[name].sizes, self._cells(name)
        if self.rows.family == "negative-binomial":
            # Its own overdispersion takes as much as an effect does. Its events are steadied, or
            # their noise would choose the estimator.
            effects, cells = effects + 1, sizes * self.moments.means(name)
        return bool(sizes.min() < TINY_ARM * effects or (cells < _SPARSE_CELL * effects).any())

    def _pull(self, name: str) -> float:
        """How many more people the common ratio would put in a trial's empty cell."""
        sizes, pull = self.trials[name].sizes, 0.0
        for side, counts in zip((1, -1), self._cells(name).clip(0), strict=False):
            if counts.min() < _EMPTY_CELL:
                share = expit(side * self.rough_ratio + np.log(sizes[1] / sizes[0]))
                pull = max(pull, counts.sum() * [1 - share, share][counts.argmin()] - counts.min())
        return pull

    def has_few(self, effects: int) -> bool:
        """Whether a model with so many effects is to be fitted from scores."""
        if len(self.trials) == len(self.answered) == 1:
            return False
        whole = sparse = tiny = pulls = 0.0
        for name, (_, _, sizes, _) in self.comparing.items():
            risk = self.risks(name) @ sizes / sizes.sum() if self.rows.kind.has_events else 1
            unit = risk if self.rows.kind.has_scale else risk * (1 - risk)
            if self.rows.kind.is_whole:
                unit = self.moments.score(name).information.mean()
            whole += (information := unit * sizes.prod() / sizes.sum())
            sparse += information * self.is_sparse(name, effects)
            tiny += information * (sizes.min() < TINY_ARM)
            pulls += self._pull(name) ** 2
        limits = (sparse, _MOST_SPARSE), (tiny, _MOST_TINY), (pulls, _MOST_PULL**2)
        return self.needs_gauge or any(found > most * whole for found, most in limits)
