"""Conditional average treatment effects: who benefits, and by how much."""

from trialweave.analyses.cate import hierarchical, tan
from trialweave.analyses.cate.prediction import predict
from trialweave.analyses.cate.result import Result
from trialweave.analyses.federation import Federation
from trialweave.analyses.steps import Steps
from trialweave_protocol.plan import Plan
from trialweave_protocol.plan.cate import Cate

__all__ = ["Result", "analyse", "predict"]

_AGGREGATIONS = {
    "hierarchical": hierarchical.aggregate,
    "tan-forest": tan.aggregate,
    "tan-tree": tan.aggregate,
}


def analyse(options: Cate, plan: Plan, federation: Federation) -> Steps[Result]:
    return _AGGREGATIONS[options.aggregation](options, options.rows(plan), federation)
