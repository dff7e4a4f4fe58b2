"""The diagnostics' three rounds, which run beside any aggregation, and their place in its result.

The rounds are: axes; the test and the sketches; the projection and the ranked groups. A request
that the aggregation makes too is sent once.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import chdtrc

from trialweave.analyses.cate.findings import Diagnostics
from trialweave.analyses.cate.interpretation import interpret, reference_points
from trialweave.analyses.cate.projection import project
from trialweave.analyses.cate.result import Heterogeneity, Result
from trialweave.analyses.cate.survey import Survey, take_survey
from trialweave.analyses.cate.validation import validate
from trialweave.analyses.federation import Federation
from trialweave.analyses.meta.result import prediction_interval
from trialweave.analyses.steps import Failure, Steps, ask, together
from trialweave_numerics.hierarchical.moderation import moderation_p, tested_terms
from trialweave_numerics.meta_analysis import pool
from trialweave_protocol.bases import Basis
from trialweave_protocol.operations.appraise import Sketch
from trialweave_protocol.operations.learn import FitEffect
from trialweave_protocol.operations.surfaces import Question
from trialweave_protocol.plan.cate import Cate
from trialweave_protocol.variables import Rows
from trialweave_protocol.wire import Floats


@dataclass(frozen=True)
class Evidence:
    """What the trials' outcomes say, whatever the aggregation makes of them."""

    survey: Survey
    points: Floats
    moderation_p: float | None
    diagnostics: Diagnostics


def gather_evidence(options: Cate, rows: Rows, federation: Federation) -> Steps[Evidence | Failure]:
    """Diagnostics that fail must not take the estimates with them."""
    try:
        return (yield from _gather(options, rows, federation))
    except (Failure, ArithmeticError, np.linalg.LinAlgError) as error:
        return Failure(str(error))


def _gather(options: Cate, rows: Rows, federation: Federation) -> Steps[Evidence]:
    present = federation.taking_part(rows, options.trial_sites)[0]
    fitting = present if options.checks_local_models else []
    survey, fits = yield from together(
        take_survey(options, rows, federation),
        ask(dict.fromkeys(fitting, FitEffect(rows=rows, learner=options.learner))),
    )
    sketches, p = yield from together(
        ask(dict.fromkeys(survey.participants, Sketch(rows=rows, axes=survey.axes))),
        _test(options, survey),
    )
    points = reference_points(survey, sketches.given)
    if not sketches.given:
        return Evidence(survey, points, p, Diagnostics())
    noise = float(np.median([sketch.noise for sketch in sketches.given.values()]))
    local_models = {name: fit.model for name, fit in fits.given.items()}
    projection, found = yield from together(
        project(survey, noise), validate(survey, sketches.given, local_models, points)
    )
    return Evidence(survey, points, p, found.model_copy(update={"projection": projection}))


def _test(options: Cate, survey: Survey) -> Steps[float | None]:
    """The hierarchical learner's, which does not depend on any fitted effect."""
    if options.aggregation == "hierarchical":
        return None
    vocabulary = survey.trials.vocabulary
    terms = tested_terms(vocabulary, survey.room)
    question = Question(target="moderation", basis=Basis(terms=tuple(terms)))
    scores = yield from survey.trials.regress(question)
    return moderation_p(vocabulary, terms, scores.moments, np.random.default_rng(0))


def diagnosed(result: Result, evidence: Evidence | Failure) -> Result:
    if isinstance(evidence, Failure):
        return result.but(warnings=[*result.warnings, f"There are no diagnostics: {evidence}"])
    effects, variances = result.trial_averages()
    between_trials_p = new_setting = None
    if len(effects) > 1:
        pooled = pool(effects, variances, "reml")
        between_trials_p = chdtrc(len(effects) - 1, pooled.q)
        spread = pooled.variance + pooled.tau2
        new_setting = prediction_interval(pooled.estimate, spread, len(effects) - 1)
    described = interpret(result, evidence.survey, evidence.points)
    untested = [] if result.heterogeneity else evidence.survey.test_warnings()
    return result.but(
        warnings=[*untested, *result.warnings],
        heterogeneity=result.heterogeneity
        or Heterogeneity(p=evidence.moderation_p, between_trials_p=between_trials_p),
        diagnostics=evidence.diagnostics.model_copy(
            update={**described._asdict(), "new_setting": new_setting}
        ),
    )
