"""A model from each trial. Left as they are, they are the aggregation "none"."""

from collections.abc import Mapping
from typing import Any

from trialweave.analyses.cate.result import CateTrial, Result
from trialweave.analyses.cate.small_trials import overall_effect
from trialweave.analyses.cate.survey import Survey, take_survey
from trialweave.analyses.federation import Answers, Federation
from trialweave.analyses.results import Estimate, grouped, nobody_left
from trialweave.analyses.steps import Steps, together
from trialweave_protocol.cohorts import CohortDefinition
from trialweave_protocol.errors import Code
from trialweave_protocol.operations.average import SumAverage
from trialweave_protocol.operations.base import BlurredEstimates, FixedRequest
from trialweave_protocol.operations.learn import FitEffect
from trialweave_protocol.plan.cate import Cate

_COUNTED = "Counted in the overall effect only, and given the effect in a new setting"
_ADVICE = 'Each is too small for a model of its own; aggregation = "hierarchical" needs none.'


def aggregate(options: Cate, rows: CohortDefinition, federation: Federation) -> Steps[Result]:
    return (yield from fit_locally(options, federation))[1]


def fit_locally(
    options: Cate, federation: Federation, kind: type[FixedRequest[Any]] = FitEffect
) -> Steps[tuple[Survey, Result]]:
    """The result of no pooling. Trials too small for a model still count in the overall effect."""
    survey = yield from take_survey(federation)
    if not survey.described:
        small = dict.fromkeys(survey.overviews, Code.TOO_SMALL.meaning)
        raise nobody_left(survey.absent | small, _ADVICE)
    fits, overall = yield from together(federation.ask(kind), overall_effect(federation))
    return survey, _result(options, survey, federation, fits, overall)


def _result(
    options: Cate, survey: Survey, federation: Federation, fits: Answers[Any], overall: Estimate
) -> Result:
    if not fits.given:
        raise nobody_left(survey.absent | fits.reasons)
    roster, rows = federation.roster, survey.rows
    used = list(roster.answering(federation.permit(SumAverage)))
    silent = [name for name in used if name not in fits.given]
    left_out = dict.fromkeys(survey.overviews.keys() - set(used), Code.TOO_SMALL.meaning)
    learner = "linear" if options.aggregation == "meta-analysis" else options.learner
    models = {name: fit.model for name, fit in fits.given.items() if fit.model}
    return Result(
        method=options.method,
        aggregation=options.aggregation,
        learner=learner,
        measure=rows.scale.measure,
        n=roster.people(rows, used),
        sites_used=roster.sites_of(used),
        sites_pooled=roster.sites_of(silent),
        sites_left_out=survey.absent | dict(sorted(left_out.items())),
        warnings=grouped((name, _COUNTED) for name in silent),
        estimates={"overall": overall},
        trials={
            name: CateTrial.of(
                roster.standings[name],
                rows,
                estimates=_average(fit.average, sum(survey.overviews[name].clusters)),
                learner=learner,
            )
            for name, fit in fits.given.items()
        },
        models=models,
        new_setting=list(models.values()),
        new_setting_df=len(fits.given) - 2,
    )


def _average(average: BlurredEstimates, clusters: int) -> Mapping[str, Estimate]:
    variance, df = average.covariance[0, 0], max(clusters - 2, 1) if clusters else None
    return {"overall": Estimate.of(average.values[0], variance, df)} if variance > 0 else {}
