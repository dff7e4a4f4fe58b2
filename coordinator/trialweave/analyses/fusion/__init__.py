"""Trials plus observational data: the first is unbiased but small, the second large but suspect."""

from trialweave.analyses.federation import Federation
from trialweave.analyses.fusion.auto import combine
from trialweave.analyses.fusion.comparison import compare
from trialweave.analyses.fusion.findings import fusion_result
from trialweave.analyses.fusion.gathering import gather
from trialweave.analyses.fusion.recipes import evidence_for, recipe_of
from trialweave.analyses.fusion.result import Result, predict
from trialweave.analyses.steps import Steps, together
from trialweave_protocol.plan import Plan
from trialweave_protocol.plan.fusion import Fusion

__all__ = ["Result", "analyse", "predict"]


def analyse(options: Fusion, plan: Plan, federation: Federation) -> Steps[Result]:
    sources = yield from gather(options, plan, federation)
    if options.estimator == "auto":
        return fusion_result(sources, *(yield from combine(sources)))
    recipe = recipe_of(options.estimator, sources)
    evidence, compared = yield from together(evidence_for(recipe, sources), compare(sources))
    fit = recipe.fit(evidence._replace(between=float(compared.pooled_error[0])))
    return fusion_result(sources, compared, fit)
