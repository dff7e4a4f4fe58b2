"""Ensembles that the coordinator fits to the trials' models, on public reference points."""

from trialweave.analyses.cate.local_models import fit_locally
from trialweave.analyses.cate.result import Result
from trialweave.analyses.federation import Federation
from trialweave.analyses.steps import Steps
from trialweave_numerics.reference_ensembles import ModelTable
from trialweave_protocol.cohorts import CohortDefinition
from trialweave_protocol.plan.cate import Cate

_SURFACES = {
    "ensemble-forest": ModelTable.forest,
    "ensemble-tree": ModelTable.tree,
    "ensemble-lasso": ModelTable.lasso,
}


def aggregate(options: Cate, rows: CohortDefinition, federation: Federation) -> Steps[Result]:
    survey, own = yield from fit_locally(options, federation)
    table = ModelTable(own.new_setting, survey.reference.rows, survey.axes)
    if options.aggregation == "minimax-regret":
        return _minimax_regret(own, table)
    surfaces = _SURFACES[options.aggregation](table).T
    return own.but(
        models={name: table.for_trial(k, surfaces[k]) for k, name in enumerate(own.models)}
    )


def _minimax_regret(own: Result, table: ModelTable) -> Result:
    """One model for every setting, whose intervals span the trials' disagreement."""
    weights = table.minimax_weights()
    model = table.for_new_setting(table.effects @ weights)
    return own.but(
        models=dict.fromkeys(own.models, model),
        new_setting=[model],
        shared=model,
        mixture=dict(zip(own.models, weights.tolist(), strict=True)),
    )
