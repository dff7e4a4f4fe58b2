"""Trials plus observational data: the first is unbiased but small, the second large but suspect."""

from importlib import import_module

from trialweave.analyses.federation import Federation
from trialweave.analyses.fusion.auto import compare
from trialweave.analyses.fusion.findings import fusion_result
from trialweave.analyses.fusion.result import Result, predict
from trialweave.analyses.fusion.sources import gather
from trialweave.analyses.steps import Steps, together
from trialweave_protocol.plan import Plan
from trialweave_protocol.plan.fusion import Fusion

__all__ = ["Result", "analyse", "predict"]


def analyse(options: Fusion, plan: Plan, federation: Federation) -> Steps[Result]:
    sources = yield from gather(options, plan, federation)
    if options.estimator == "auto":
        compared = yield from compare(sources)
        return fusion_result(sources, compared, compared.fit)
    # Each module has `estimate(sources)`, which shares a round with the comparison.
    module = import_module(f"{__name__}.{options.estimator.replace('-', '_')}")
    finish, compared = yield from together(module.estimate(sources), compare(sources))
    return fusion_result(sources, compared, finish(float(compared.pooled_error[0])))
