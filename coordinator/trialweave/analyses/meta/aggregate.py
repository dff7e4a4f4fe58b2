"""Meta-analysis and meta-regression of a table of published results. No site is asked."""

from typing import Any

from trialweave.analyses.federation import Federation
from trialweave.analyses.meta.asymmetry import funnel_of
from trialweave.analyses.meta.meta_regression import meta_regress
from trialweave.analyses.meta.pooling import TrialEffects, pool_jointly, pool_separately
from trialweave.analyses.meta.result import Matrix, Result, TrialRow, joint_tests
from trialweave.analyses.meta.sources import overall_effects
from trialweave.analyses.steps import Failure, Steps
from trialweave_protocol.layout import OVERALL, TREATMENT
from trialweave_protocol.plan import Plan
from trialweave_protocol.plan.meta import Aggregate

__all__ = ["Result", "analyse"]


def analyse(options: Aggregate, plan: Plan, federation: Federation) -> Steps[Result]:
    yield from ()
    table = options.published
    if table is None:
        raise Failure(f"The table {options.table} has not been read.")
    trials = {name: TrialEffects.published(study) for name, study in table.studies.items()}
    keys = list(dict.fromkeys(key for trial in trials.values() for key in trial.values))
    # The overall effect and the subgroups' are two descriptions of the same people.
    apart = [OVERALL] if OVERALL in keys else []
    rest = [key for key in keys if key not in apart]
    estimates = pool_separately(trials, apart, options).estimates if apart else {}
    warnings, fields = list(table.notes), dict[str, Any]()
    if rest:
        model = (pool_jointly if options.joint else pool_separately)(trials, rest, options)
        estimates |= model.estimates
        warnings += filter(None, [model.note])
        fields = {"covariance": model.covariance, "heterogeneity": model.heterogeneity}
        fields["between"] = Matrix(keys=tuple(rest), values=model.fit.between)

    if terms := [term for name in options.moderators for term in table.terms[name]]:
        values = {name: study.means for name, study in table.studies.items()}
        groups = [apart] if apart else [rest] if options.joint else [[key] for key in rest]
        for group in reversed(groups):
            regressed = meta_regress(trials, group, values, terms, options)
            model, warnings = regressed.model, warnings + regressed.warnings
            # `treatment` may already stand for the effect in the first subgroup.
            estimates = estimates | model.estimates | estimates
            fields = {"covariance": model.covariance, "heterogeneity": model.heterogeneity}
            fields["between"] = Matrix(keys=tuple(group), values=model.fit.between)
            fields["meta_regression"] = regressed.summary
        if apart and TREATMENT not in keys:
            estimates[TREATMENT] = estimates[TREATMENT].model_copy(update={"at": table.at})
    if covariance := fields.get("covariance"):
        fields["tests"] = joint_tests(table.terms, estimates, covariance)

    return Result(
        method=options.method,
        measure=table.measure,
        n=sum(study.n for study in table.studies.values()),
        sites_used=[],
        sites_left_out={},
        warnings=list(dict.fromkeys(warnings)),
        estimates=estimates,
        trials={
            name: TrialRow(n=table.studies[name].n, estimates=trial.estimates())
            for name, trial in trials.items()
        },
        published=list(trials),
        funnel=funnel_of(overall_effects(table.studies), table.measure),
        **fields,
    )
