"""Two-stage meta-analysis: a regression in each trial, and then its coefficients pooled.

Heterogeneity and each trial's weight come from the trials' rows. Where these are blurred, or where
events are too few for them, the pooled estimates then come from a masked total at those weights.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from trialweave.analyses.federation import Federation
from trialweave.analyses.meta.meta_regression import meta_regress
from trialweave.analyses.meta.pooling import (
    PooledModel,
    TrialEffects,
    Trials,
    having,
    pool_jointly,
    pool_separately,
)
from trialweave.analyses.meta.result import (
    EffectLine,
    EffectModels,
    Matrix,
    MetaRegression,
    PooledEstimate,
    Result,
    joint_tests,
    predict,
)
from trialweave.analyses.meta.sources import Sources
from trialweave.analyses.meta.totals import from_total
from trialweave.analyses.meta.visits import over_time
from trialweave.analyses.results import Estimate, grouped
from trialweave.analyses.steps import Failure, Steps
from trialweave.analyses.survival.asking import with_curves
from trialweave_numerics.derivations.products import models
from trialweave_numerics.meta.model import Model
from trialweave_numerics.meta.solution import Solution
from trialweave_numerics.meta.stacking import Effects
from trialweave_protocol.layout import (
    DIFFERENCES,
    MODERATED,
    OVERALL,
    REGRESSED,
    TREATMENT,
    centres,
    effect_keys,
    has_differences,
    key_of,
    moderators_only,
    visit_models,
)
from trialweave_protocol.plan import Plan
from trialweave_protocol.plan.meta import TwoStage
from trialweave_protocol.sections import suggest

__all__ = ["Result", "analyse", "predict"]


@with_curves
def analyse(options: TwoStage, plan: Plan, federation: Federation) -> Steps[Result]:
    sources = Sources(options, federation)
    _require_known_trials(options, [*federation.roster.trials, *sources.studies])
    solved = yield from sources.gather()
    return _SecondStage(options, sources, models(federation), solved).result()


@dataclass
class _SecondStage:
    options: TwoStage
    sources: Sources
    models: Mapping[str, Model]
    solved: Mapping[str, Solution]

    def __post_init__(self) -> None:
        self.evidence, self.rows = self.sources.evidence, self.sources.evidence.rows
        self.at, self.origin = centres(self.rows, self.evidence.means)
        self.published = {n: TrialEffects.published(s) for n, s in self.sources.studies.items()}

    def result(self) -> Result:
        rows, full = self.rows, MODERATED if self.rows.moderators else OVERALL
        trials = {name: self._own(name, full) for name in self.evidence.answered} | self.published
        if not (overall := self._pooled(trials, OVERALL, [OVERALL])):
            raise Failure(
                "No trial has a finite estimate, for lack of events or because the arm or a "
                "covariate separates the outcomes. Use fewer covariates"
                + (', or penalty = "firth".' if rows.family in ("logistic", "cox") else ".")
            )
        estimates, notes = dict(overall.estimates), list[str]()
        fields: dict[str, Any] = {"tests": {}}
        if model := self._pooled(trials, full, effect_keys(rows)):
            estimates |= model.estimates
            notes += filter(None, [model.note])
            terms = {name: rows.terms_of([name]) for name in rows.moderators}
            fields["tests"] = joint_tests(terms, estimates, model.covariance)
            fields |= {"covariance": model.covariance, "heterogeneity": model.heterogeneity}
            fields["between"] = Matrix(keys=tuple(model.estimates), values=model.fit.between)
        if TREATMENT in estimates:
            estimates[TREATMENT] = estimates[TREATMENT].model_copy(update={"at": self.at})
        warnings = [*self.sources.notes(estimates), *grouped(self._gaps(trials)), *notes]

        if self.options.trial_moderators:
            terms, regressed, summary, notes = self._regressed(trials, estimates[OVERALL].tau2)
            slopes = regressed.estimates
            estimates |= {key: each for key, each in slopes.items() if key != TREATMENT}
            fields["tests"] = joint_tests(terms, slopes, regressed.covariance) | fields["tests"]
            fields["meta_regression"] = summary
            warnings += notes

        own = {name: each.estimates() for name, each in trials.items()}
        visits, notes = over_time(rows, estimates[OVERALL], self._at_visits(trials, own))
        estimates, warnings = estimates | visits, warnings + notes

        predicting = trials
        if has_differences(rows):
            predicting = {name: self._own(name, DIFFERENCES) for name in self.evidence.answered}
            model = self._pooled(predicting, DIFFERENCES, effect_keys(rows))
        return Result(
            warnings=warnings,
            estimates=estimates,
            from_scores=[name for name in (OVERALL, MODERATED) if self._few(name)],
            effect_models=model and self._effect_models(model, predicting),
            **self.sources.fields(own),
            **fields,
        )

    def _at_visits(
        self, rows: Trials, own: dict[str, dict[str, Estimate]]
    ) -> dict[str, PooledEstimate]:
        """The pooled effects at a repeated outcome's other visits. Trials' go into `own`."""
        pooled: dict[str, PooledEstimate] = {}
        for key in visit_models(self.rows):
            trials = {}
            for name in self.evidence.answered:
                if effects := self.evidence.effects(name, key):
                    df = rows[name].df[OVERALL]
                    trials[name] = TrialEffects.of([key], *effects, {key: df})
                    own[name] |= trials[name].estimates()
            if model := self._pooled(trials, key, [key]):
                pooled |= model.estimates
        return pooled

    def _few(self, model: str) -> bool:
        return model in self.models and self.models[model].stack.form.few

    def _own(self, name: str, model: str) -> TrialEffects:
        """A trial's overall effect, and its effects in a further model."""
        evidence, rows, keys = self.evidence, self.rows, effect_keys(self.rows)
        overall, trial = evidence.effects(name, OVERALL), evidence.trials[name]
        assert overall
        if self._few(OVERALL) and not overall.covariance.any() and rows.kind.is_yes_or_no:
            # It counts through its scores, so it is shown too.
            overall = evidence.from_totals(name)
        effects = overall if model == OVERALL else evidence.effects(name, model)
        effects = effects or Effects(np.zeros(len(keys)), np.zeros((len(keys), len(keys))))
        values, covariance = effects.at(rows, evidence.trial_means[name], self.origin)
        df: dict[str, float] = {}
        if rows.cluster:
            df = dict.fromkeys([OVERALL, *keys], max(sum(trial.overview.clusters) - 2, 1))
        elif rows.family == "linear":
            adjusters = set(rows.terms) - set(rows.terms_of(rows.model.averaged))
            spare = trial.sizes.sum() - max(len(trial.overview.strata), 1) - 1 - len(adjusters)
            interactions = np.count_nonzero(np.diag(covariance)[1:])
            df = dict.fromkeys(keys, max(spare - interactions, 1)) | {OVERALL: max(spare, 1)}
        # The two models' covariance is unknown, and nothing pools them together.
        covariance = np.pad(covariance, (1, 0))
        covariance[0, 0] = overall.covariance.item()
        return TrialEffects.of([OVERALL, *keys], np.append(overall.values, values), covariance, df)

    def _pooled(self, trials: Trials, model: str, keys: list[str]) -> PooledModel | None:
        known = [key for key in keys if having(trials, key)]
        jointly = self.options.pools_jointly and len(known) > 1
        pooling = pool_jointly if jointly else pool_separately
        of_rows = pooling(trials, known, self.options) if known else None
        if model not in self.solved:
            return of_rows
        stack = self.models[model].stack
        contrasts = np.eye(len(keys), len(stack.fixed))
        if not stack.own_fits:
            contrasts[0, 1 : len(keys)] = [self.origin[t] - stack.means[t] for t in stack.terms]
        named = dict(zip(keys, contrasts, strict=True))
        published = self.published if model != DIFFERENCES else {}
        solved = self.models[model], self.solved[model]
        return from_total(*solved, named, of_rows, trials, published, self.options)

    def _gaps(self, trials: Trials) -> Iterator[tuple[str, str]]:
        """Only an exact row shows that a trial has no finite estimate."""
        keys, cure = effect_keys(self.rows), self.rows.family in ("logistic", "cox")
        cause = "too few people or events"
        cause += ', or separation (penalty = "firth" gives an estimate)' * cure
        for name in self.evidence.answered:
            lacking = [key for key in keys if key not in trials[name].values]
            if not self.evidence.trials[name].exact or self._few(OVERALL):
                continue
            if OVERALL not in trials[name].values:
                yield name, f"No finite estimate, and so no weight, for {cause}"
            elif self._few(MODERATED) or name in self.evidence.silent(MODERATED):
                continue
            elif lacking == keys:
                yield name, f"In the overall estimate only, for a constant moderator, {cause}"
            else:
                yield from ((name, f"No estimate of {key} from") for key in lacking)

    def _regressed(
        self, trials: Trials, before: float | None
    ) -> tuple[dict[str, list[str]], PooledModel, MetaRegression, list[str]]:
        """The trial-level moderators' terms, their model, its summary and any warnings."""
        model, options = self.models[REGRESSED], self.options
        values = {name: dict(study.means) for name, study in self.sources.studies.items()}
        values |= {name: dict(means) for name, means in self.evidence.trial_means.items()}
        terms = {}
        for name, given in options.trial_moderators.items():
            terms[name] = [name] if given else self.rows.terms_of([name])
            for trial in given.keys() & values.keys():
                values[trial][name] = given[trial]
        every, solution = (
            [term for own in terms.values() for term in own],
            self.solved.get(REGRESSED),
        )
        try:
            regressed = meta_regress(trials, [OVERALL], values, every, options)
        except Failure:
            if not (solution and model.stack.form.few):
                raise
            regressed = None
        if regressed and (solution is None or self.published):
            return terms, regressed.model, regressed.summary, regressed.warnings
        assert solution
        units = np.eye(len(model.stack.fixed))
        named = dict(zip([TREATMENT, *map(key_of, model.stack.form.across)], units, strict=False))
        pooled = from_total(
            model, solution, named, regressed.model if regressed else None, {}, {}, options
        )
        assert pooled
        first = pooled.estimates[TREATMENT]
        summary = MetaRegression(
            trials=model.informing,
            tau2=first.tau2 or 0,
            i2=first.i2 or 0,
            r2=max(1 - (first.tau2 or 0) / before, 0) if before else None,
        )
        notes = regressed.warnings if regressed else []
        alike = "The trials differ too little for an effect to show, in"
        lost = [term for term in every if key_of(term) not in pooled.estimates]
        notes += grouped((term, alike) for term in lost if not any(term in n for n in notes))
        return terms, pooled, summary, notes

    def _effect_models(self, model: PooledModel, trials: Trials) -> EffectModels | None:
        keys, fit, rows = list(model.estimates), model.fit, self.rows
        if TREATMENT not in keys:
            return None
        terms = tuple(term for term in rows.moderating_terms if key_of(term) in keys)
        point, df = np.array([self.origin[term] for term in terms]), model.estimates[TREATMENT].df
        count, lines = len(having(trials, TREATMENT)), {}
        if self.solved:
            count = len(self.evidence.comparing) + len(trials.keys() & self.published.keys())
        for name, trial in having(trials, *keys).items():
            own = fit.own(trial.block(keys))
            lines[name] = EffectLine(
                origin=point, coefficients=own.coefficients, covariance=own.covariance, df=df
            )
        return EffectModels(
            measure=rows.kind.difference if has_differences(rows) else rows.measure,
            rows=moderators_only(rows),
            terms=terms,
            new_setting=EffectLine(
                origin=point,
                coefficients=fit.coefficients,
                covariance=fit.covariance + fit.between,
                df=df if self.options.pooling == "common" else count - 2,
            ),
            trials=lines,
        )


def _require_known_trials(options: TwoStage, known: list[str]) -> None:
    for moderator, values in options.trial_moderators.items():
        for name in values.keys() - set(known):
            raise Failure(
                f"trial_moderators.{moderator}: no trial {name!r}; {suggest(name, known)}"
            )
