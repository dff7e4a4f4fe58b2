"""Conditional average treatment effects: who benefits, and by how much."""

from importlib import import_module
from typing import Any

from trialweave.analyses.cate.allocation import ask_allocation, with_allocation
from trialweave.analyses.cate.diagnostics import diagnosed, gather_evidence
from trialweave.analyses.cate.prediction import predict
from trialweave.analyses.cate.ranges import within_range
from trialweave.analyses.cate.result import Result
from trialweave.analyses.federation import Federation
from trialweave.analyses.results import scale_fields
from trialweave.analyses.steps import Steps, together
from trialweave_protocol.operations.average import SumAverage
from trialweave_protocol.plan import Plan
from trialweave_protocol.plan.cate import Aggregation, Cate

__all__ = ["Result", "analyse", "predict"]

# Each module has `aggregate(options, rows, federation)`, and is imported only if it is used.
_MODULES: dict[Aggregation, str] = {
    "hierarchical": "hierarchical",
    "tan-forest": "borrowing",
    "tan-tree": "borrowing",
    "stacking": "borrowing",
    "ensemble-forest": "ensembles",
    "ensemble-tree": "ensembles",
    "ensemble-lasso": "ensembles",
    "minimax-regret": "ensembles",
    "meta-analysis": "mixed_model",
    "trial-indicator": "pooling",
    "complete-pooling": "pooling",
    "none": "local_models",
}


def analyse(options: Cate, plan: Plan, federation: Federation) -> Steps[Result]:
    rows, module = options.rows(plan), import_module(f"{__name__}.{_MODULES[options.aggregation]}")
    parts: list[Steps[Any]] = [
        ask_allocation(federation),
        module.aggregate(options, rows, federation),
    ]
    parts += [gather_evidence(options, federation)] if options.diagnostics else []
    (survey, allocation), result, *evidence = yield from together(*parts)
    result = with_allocation(result, survey, allocation)
    result = result.but(**scale_fields(federation, federation.permit(SumAverage)))
    result = diagnosed(result, evidence[0]) if evidence else result
    return within_range(result, rows.scale.bound, "estimates", "trials", "diagnostics")
