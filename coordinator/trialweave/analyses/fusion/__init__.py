"""Trials plus observational data: the first is unbiased but small, the second large but suspect."""

from trialweave.analyses.federation import Federation
from trialweave.analyses.fusion.auto import combine
from trialweave.analyses.fusion.comparison import compare
from trialweave.analyses.fusion.findings import fusion_result
from trialweave.analyses.fusion.gathering import gather
from trialweave.analyses.fusion.recipes import Evidence, recipe_of
from trialweave.analyses.fusion.result import Result, predict
from trialweave.analyses.steps import Failure, Steps
from trialweave_numerics.fusion.sources import Unsupported
from trialweave_protocol.plan import Plan
from trialweave_protocol.plan.fusion import Fusion

__all__ = ["Result", "analyse", "predict"]


def analyse(options: Fusion, plan: Plan, federation: Federation) -> Steps[Result]:
    try:
        gathered = yield from gather(options, plan, federation)
        compared, name = compare(gathered), options.estimator
        if name == "auto":
            return fusion_result(gathered, compared, combine(gathered, compared))
        between = float(compared.pooled_error[0])
        evidence = Evidence(gathered.total(1), gathered.observational[name], between)
        return fusion_result(gathered, compared, recipe_of(name, gathered)(evidence))
    except Unsupported as reason:
        raise Failure(str(reason)) from None
