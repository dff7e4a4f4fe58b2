"""One learner for all rows, with or without the trial among its covariates.

Where one site holds every trial, the plan's learner runs on the pooled rows there. Across sites no
rows can be pooled, so the hierarchical learner stands in, which needs only sums.
"""

from trialweave.analyses.cate import hierarchical
from trialweave.analyses.cate.local_models import fit_locally
from trialweave.analyses.cate.result import Result
from trialweave.analyses.federation import Federation
from trialweave.analyses.steps import Steps
from trialweave_numerics.derivations.learn import at_one_site
from trialweave_numerics.meta_analysis import pool
from trialweave_protocol.cohorts import CohortDefinition
from trialweave_protocol.operations.learn import FitPooled
from trialweave_protocol.plan.cate import Cate


def aggregate(options: Cate, rows: CohortDefinition, federation: Federation) -> Steps[Result]:
    if at_one_site(federation, federation.permit(FitPooled)):
        return (yield from _on_rows(options, federation)).but(pooled="rows")
    result = yield from hierarchical.aggregate(options, rows, federation)
    if options.aggregation == "complete-pooling":
        # The model ignores that trials differ, but its intervals need not.
        result = result.but(models=dict.fromkeys(result.models, result.new_setting[0]))
    unused = (
        f'learner = "{options.learner}" needs all the trials at one site, so a learner on public '
        "bases ran instead"
    )
    warnings = [unused] * (options.learner != "auto") + result.warnings
    return result.but(pooled="sums", learner="basis", warnings=warnings)


def _on_rows(options: Cate, federation: Federation) -> Steps[Result]:
    survey, own = yield from fit_locally(options, federation, FitPooled)
    if options.aggregation == "trial-indicator":
        from trialweave_numerics.reference_ensembles import ModelTable

        # These models share their errors, so they cannot be meta-analysed as independent ones.
        table = ModelTable(own.new_setting, survey.reference.rows, survey.axes)
        return own.but(new_setting=[table.for_new_setting(table.effects.mean(axis=1))])
    effects, variances = own.trial_averages()
    shared = own.new_setting[0]
    between = pool(effects, variances, "dl").tau2 if len(effects) > 1 else 0.0
    widened = shared.approximation_variance + between
    model = shared.model_copy(update={"approximation_variance": widened})
    return own.but(models=dict.fromkeys(own.trials, model), new_setting=[model], shared=shared)
