"""Two-stage meta-analysis: a regression in each trial, and then its coefficients pooled."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from trialweave.analyses.federation import Federation
from trialweave.analyses.meta.local_models import local_models
from trialweave.analyses.meta.meta_regression import meta_regress
from trialweave.analyses.meta.pooling import (
    PooledModel,
    TrialEffects,
    Trials,
    having,
    pool_alone,
    pool_jointly,
    pool_separately,
)
from trialweave.analyses.meta.result import (
    OVERALL,
    TREATMENT,
    EffectLine,
    EffectModels,
    Matrix,
    Result,
    centres,
    joint_tests,
    key_of,
    moderators_only,
    predict,
)
from trialweave.analyses.meta.seating import Seating, seat
from trialweave.analyses.meta.sources import (
    pooled_means,
    published_beside,
    source_warnings,
    unestimated,
)
from trialweave.analyses.results import TrialResult, grouped
from trialweave.analyses.steps import Failure, Steps
from trialweave_protocol.layout import has_differences
from trialweave_protocol.operations.regress import Effects, Regressions
from trialweave_protocol.plan import Plan
from trialweave_protocol.plan.meta import TwoStage
from trialweave_protocol.sections import suggest
from trialweave_protocol.variables import Rows

__all__ = ["Result", "analyse", "predict"]


def analyse(options: TwoStage, plan: Plan, federation: Federation) -> Steps[Result]:
    rows = options.rows(plan)
    seating, studies = seat(options, rows, federation), published_beside(options, federation)
    _require_known_trials(options, [*federation.trials, *studies])
    fits = yield from local_models(rows, options.robust, seating)
    if not fits:
        raise seating.nobody_left()

    # Centring is a linear map of the coefficients, so it needs no round of its own.
    at, origin = centres(rows, pooled_means(fits))
    trials = {
        name: _own_effects(fit, fit.moderated or fit.overall, rows, origin)
        for name, fit in fits.items()
    } | {name: TrialEffects.published(study) for name, study in studies.items()}
    estimates = {OVERALL: pool_alone(trials, OVERALL, options)}
    fields: dict[str, Any] = {"tests": {}}
    warnings = unestimated(rows, [key for key in _keys(rows) if having(trials, key)])
    warnings += source_warnings(options, fits, options.pooling != "common")
    warnings += grouped(_gaps({name: trials[name] for name in fits}, rows))
    if model := _pooled(trials, rows, options):
        estimates |= model.estimates
        warnings += filter(None, [model.note])
        terms = {name: rows.terms_of([name]) for name in rows.moderators}
        fields["tests"] = joint_tests(terms, estimates, model.covariance)
        fields |= {"covariance": model.covariance, "heterogeneity": model.heterogeneity}
        fields["between"] = Matrix(keys=tuple(model.estimates), values=model.fit.between)
    if TREATMENT in estimates:
        estimates[TREATMENT] = estimates[TREATMENT].model_copy(update={"at": at})

    if options.trial_moderators:
        terms, values = _trial_level(options, rows, fits)
        every = [term for own in terms.values() for term in own]
        regressed = meta_regress(trials, [OVERALL], values, every, options)
        slopes = regressed.model.estimates
        estimates |= {key: each for key, each in slopes.items() if key != TREATMENT}
        fields["tests"] = joint_tests(terms, slopes, regressed.model.covariance) | fields["tests"]
        fields["meta_regression"] = regressed.summary
        warnings += regressed.warnings

    predicting = trials
    if has_differences(rows):
        predicting = {
            name: _own_effects(fit, fit.differences, rows, origin)
            for name, fit in fits.items()
            if fit.differences
        }
        model = _pooled(predicting, rows, options)
    return Result(
        method=options.method,
        measure=rows.measure,
        horizon=options.horizon,
        n=sum(fit.participants.n for fit in fits.values()) + sum(s.n for s in studies.values()),
        warnings=warnings,
        estimates=estimates,
        trials={
            name: TrialResult.of(fits[name].participants, estimates=trial.estimates())
            if name in fits
            else TrialResult(n=studies[name].n, estimates=trial.estimates())
            for name, trial in trials.items()
        },
        published=list(studies),
        effect_models=model and _effect_models(model, predicting, rows, origin, options, seating),
        **seating.sites(),
        **fields,
    )


def _keys(rows: Rows) -> list[str]:
    return [TREATMENT, *map(key_of, rows.moderating_terms)]


def _gaps(trials: Trials, rows: Rows) -> Iterator[tuple[str, str]]:
    for name, trial in trials.items():
        lacking = [key for key in _keys(rows) if key not in trial.values]
        if lacking == _keys(rows):
            yield name, "In the overall estimate only, with interactions withheld or not estimable"
        else:
            for key in lacking:
                yield name, f"No estimate of {key} (withheld or not estimable) from"


def _pooled(trials: Trials, rows: Rows, options: TwoStage) -> PooledModel | None:
    keys = [key for key in _keys(rows) if having(trials, key)]
    # A spline's terms mean nothing one at a time.
    joint = options.joint or not set(options.splines).isdisjoint(rows.moderators)
    pooling = pool_jointly if joint and len(keys) > 1 else pool_separately
    return pooling(trials, keys, options) if keys else None


def _own_effects(
    fit: Regressions, effects: Effects, rows: Rows, origin: Mapping[str, float]
) -> TrialEffects:
    keys, contrasts = [TREATMENT, *map(key_of, effects.terms)], np.eye(1 + len(effects.terms))
    contrasts[0, 1:] = [origin[term] - fit.means[term] for term in effects.terms]
    # Without one of the moderators, the treatment's coefficient is at another point altogether.
    if any(set(rows.terms_of([name])).isdisjoint(effects.terms) for name in rows.moderators):
        keys, contrasts = keys[1:], contrasts[1:]
    df: dict[str, float] = {}
    if fit.clusters:
        df = dict.fromkeys([OVERALL, *keys], max(fit.clusters - 2, 1))
    elif rows.family == "linear":
        adjusters = set(rows.terms) - {*fit.unadjusted_for, *rows.terms_of(rows.model.averaged)}
        spare = fit.participants.n - 2 - len(adjusters)
        df = dict.fromkeys(keys, spare - len(effects.terms)) | {OVERALL: spare}
    # The two models' covariance is unknown, and nothing pools them together.
    covariance = np.pad(contrasts @ effects.covariance @ contrasts.T, (1, 0))
    covariance[0, 0] = fit.overall.covariance.item()
    values = np.append(fit.overall.coefficients, contrasts @ effects.coefficients)
    return TrialEffects.of([OVERALL, *keys], values, covariance, df)


def _require_known_trials(options: TwoStage, known: list[str]) -> None:
    for moderator, values in options.trial_moderators.items():
        for name in values.keys() - set(known):
            raise Failure(
                f"trial_moderators.{moderator}: no trial {name!r}; {suggest(name, known)}"
            )


def _trial_level(
    options: TwoStage, rows: Rows, fits: Mapping[str, Regressions]
) -> tuple[dict[str, list[str]], dict[str, dict[str, float]]]:
    """Each trial-level moderator's terms, and each trial's values of them."""
    studies = options.published.studies if options.published else {}
    values = {name: dict(fit.means) for name, fit in fits.items()}
    values |= {name: dict(study.means) for name, study in studies.items()}
    terms = {}
    for name, given in options.trial_moderators.items():
        terms[name] = [name] if given else rows.terms_of([name])
        for trial in given.keys() & values.keys():
            values[trial][name] = given[trial]
    return terms, values


def _effect_models(
    model: PooledModel,
    trials: Trials,
    rows: Rows,
    origin: Mapping[str, float],
    options: TwoStage,
    seating: Seating,
) -> EffectModels | None:
    keys, fit = list(model.estimates), model.fit
    if TREATMENT not in keys:
        return None
    terms = tuple(term for term in rows.moderating_terms if key_of(term) in keys)
    point, df = np.array([origin[term] for term in terms]), model.estimates[TREATMENT].df
    count, lines = len(having(trials, TREATMENT)), {}
    for name, trial in having(trials, *keys).items():
        own = fit.own(trial.block(keys))
        lines[name] = EffectLine(
            origin=point, coefficients=own.coefficients, covariance=own.covariance, df=df
        )
    return EffectModels(
        measure="risk-difference" if rows.binary else rows.measure,
        rows=moderators_only(rows),
        terms=terms,
        new_setting=EffectLine(
            origin=point,
            coefficients=fit.coefficients,
            covariance=fit.covariance + fit.between,
            df=df if options.pooling == "common" else count - 2,
        ),
        trials=lines,
        pooled=seating.pooled,
    )
