"""The diagnostics' two rounds, which run beside any aggregation, and their place in its result.

The first gives the projection and the test, and the second the ranked groups.
"""

from typing import NamedTuple

import numpy as np

from trialweave.analyses.cate.findings import Calibration, Diagnostics
from trialweave.analyses.cate.interpretation import interpret
from trialweave.analyses.cate.prediction import average_in_new_setting
from trialweave.analyses.cate.projection import Projection, project
from trialweave.analyses.cate.result import Heterogeneity, Result
from trialweave.analyses.cate.small_trials import differ_p, steadied
from trialweave.analyses.cate.survey import Survey, take_survey
from trialweave.analyses.cate.validation import Validation, held_out_trials, validate
from trialweave.analyses.federation import Federation
from trialweave.analyses.results import Interval, critical_value
from trialweave.analyses.steps import Failure, Steps
from trialweave_numerics.meta_analysis import pool
from trialweave_protocol.operations.appraise import SumGroups, SumModelGroups
from trialweave_protocol.plan.cate import Cate

FEWEST_FOR_PREDICTION = 3


class Evidence(NamedTuple):
    """What the trials' outcomes say, whatever the aggregation makes of them."""

    survey: Survey
    projection: Projection
    validation: Validation


def gather_evidence(options: Cate, federation: Federation) -> Steps[Evidence | Failure]:
    """Diagnostics that fail must not take the estimates with them.

    They are advanced after the aggregation, so any local models are in by their second round.
    """
    try:
        survey = yield from take_survey(federation)
        projection = yield from project(survey, federation)
        if not projection.lines:
            return Evidence(survey, projection, Validation())
        kind = SumModelGroups if options.checks_local_models else SumGroups
        return Evidence(survey, projection, (yield from validate(federation, kind)))
    except (Failure, ArithmeticError, np.linalg.LinAlgError) as error:
        return Failure(str(error))


def diagnosed(result: Result, evidence: Evidence | Failure) -> Result:
    if isinstance(evidence, Failure):
        warnings = [*result.warnings, f"There are no diagnostics: {evidence}"]
        return result.but(warnings=warnings, diagnostics=None)
    survey, projection, validation = evidence
    averages = {n: t.estimates["overall"] for n, t in result.trials.items() if t.estimates}
    steady = steadied({name: each.se**2 for name, each in averages.items()}, survey.overviews)
    effects, variances = (
        np.array([e.estimate for e in averages.values()]),
        np.array([*steady.values()]),
    )
    between_trials_p = new_setting = None
    if len(effects) > 1:
        pooled = pool(effects, variances, "reml")
        between_trials_p = differ_p(
            pooled.q, len(effects) - 1, map(survey.overviews.__getitem__, steady)
        )
    if len(effects) >= FEWEST_FOR_PREDICTION:
        margin = critical_value(len(effects) - 2) * (pooled.variance + pooled.tau2) ** 0.5
        new_setting = Interval(lower=pooled.estimate - margin, upper=pooled.estimate + margin)
    if result.aggregation == "hierarchical":
        new_setting = average_in_new_setting(result, survey.reference.rows)
    # The hierarchical learner has checked its own model.
    calibration = (result.diagnostics and result.diagnostics.calibration) or Calibration(
        slope=validation.slope, trials=held_out_trials(result, survey, projection)
    )
    missed = (
        "projection"
        if result.heterogeneity
        else "projection, and the test of whether the effect varies,"
    )
    warning = f"The trials have too few people for the {missed} to include: "
    return result.but(
        warnings=result.warnings
        + [warning + ", ".join(projection.untested)] * bool(projection.untested),
        heterogeneity=result.heterogeneity
        or Heterogeneity(p=projection.p, between_trials_p=between_trials_p),
        diagnostics=Diagnostics(
            **interpret(result, survey)._asdict(),
            projection=projection.slopes,
            ranked_by=validation.ranked_by,
            by_predicted_effect=validation.by_predicted_effect,
            by_baseline=validation.by_baseline,
            calibration=calibration if any(dict(calibration).values()) else None,
            new_setting=new_setting,
        ),
    )
