"""A trial's part in the diagnostics: scores for a regression, then effects in ranked groups."""

from collections.abc import Generator
from typing import Any

import numpy as np

from trialweave_numerics.appraisal import RANKED_PARTS, GroupSums, LineSums, Trial, quarters
from trialweave_numerics.terms.library import BasisEvaluator, library_of
from trialweave_protocol.operations.appraise import (
    GROUPS,
    OnTerms,
    SumGroups,
    SumLines,
    SumModelGroups,
)
from trialweave_protocol.outcomes.continuous import median
from trialweave_protocol.wire import Floats, Integers
from trialweave_site.cohort.cohort import Cohort
from trialweave_site.operations.allocation import allocation
from trialweave_site.unreleased import Deciding, Statistic, Total

# From the arm's median, in one person's parts. A far outlier's scores would spell out their row.
FURTHEST = 3.0


def sum_lines(request: SumLines, cohort: Cohort) -> Deciding:
    return Total(_lines(request, cohort, (yield from _trial(request, cohort))))


def sum_groups(request: SumGroups, cohort: Cohort) -> Deciding:
    trial = yield from _trial(request, cohort, request.centre)
    if request.lines is None:
        part, predictions = (
            cohort.folds(RANKED_PARTS),
            _by_earlier_parts(trial, cohort.folds(RANKED_PARTS)),
        )
    else:
        part, predictions = np.ones(len(cohort), np.intp), _by_other_trials(request, cohort, trial)
        if isinstance(request, SumModelGroups) and len(request.models) > 1:
            predictions[0] = _by_other_models(request, cohort)

    sums = []
    for prediction in np.nan_to_num(predictions):
        members = np.zeros((len(cohort), GROUPS))
        for people in (part == each for each in np.unique(part[part > 0])):
            members[people] = quarters(prediction[people], cohort.seed / 2**31)
            prediction[people] -= prediction[people].mean()
        sums.append(GroupSums.of(trial, members, prediction.clip(-FURTHEST, FURTHEST)).pack())
    return Total(np.concatenate(sums))


sum_model_groups = sum_groups


def _lines(request: OnTerms, cohort: Cohort, trial: Trial) -> Floats:
    """They do not depend on the outcome's centre, so two rounds share them."""
    if (key := (LineSums, request.axes, request.terms, request.part)) not in cohort.memory:
        cohort.memory[key] = LineSums.of(trial).pack()
    return np.array(cohort.memory[key])


def _trial(request: OnTerms, cohort: Cohort, centre: float = 0) -> Generator[Statistic, Any, Trial]:
    found = yield from allocation(library_of(request.axes), cohort)
    outcome = (cohort.outcome - centre) / request.part
    for arm in (cohort.arm == each for each in np.unique(cohort.arm)):
        middle = median(outcome[arm])
        outcome[arm] = outcome[arm].clip(middle - FURTHEST, middle + FURTHEST)
    ridge = cohort.ridge_on(request.terms, tuple(request.sizes))
    if (columns := ridge.columns) is None:
        columns = BasisEvaluator(cohort.covariates).stored_design(request.terms, request.sizes)
        ridge.centre(columns)  # at once, so that no digit depends on what is remembered
    groups = np.column_stack([found.chance, found.design[:, 1:]])
    return Trial(outcome, cohort.treatment, found.chance, cohort.cluster, groups, columns, ridge)


def _by_earlier_parts(trial: Trial, part: Integers) -> Floats:
    """Cross-fitted folds would rank each other, and their errors would then be correlated."""
    predictions = np.zeros((2, len(part)))
    for current in np.unique(part)[1:]:
        # People come in the order of their lots, so the earlier parts are the first rows.
        earlier = LineSums.of(trial.first(int(np.sum(part < current))))
        predictions[:, part == current] = earlier.predictions(trial, 0)[:, part == current]
    return predictions


def _by_other_trials(request: SumGroups, cohort: Cohort, trial: Trial) -> Floats:
    """Without this trial's own share, the total knows nothing of its outcomes."""
    assert request.lines is not None
    if (key := (_by_other_trials, request.digest())) not in cohort.choices:
        others = LineSums.unpack(request.lines - _lines(request, cohort, trial), len(request.terms))
        cohort.choices[key] = others.predictions(trial, request.noise)
    return np.array(cohort.choices[key])


def _by_other_models(request: SumModelGroups, cohort: Cohort) -> Floats:
    others = [name for name in request.models if name != cohort.trial]
    effects = np.array([request.models[name].evaluate(cohort.covariates) for name in others])
    effects = np.nan_to_num(effects - np.median(effects, axis=1, keepdims=True)) / request.part
    return np.average(effects.clip(-FURTHEST, FURTHEST), 0, [request.shares[n] for n in others])
