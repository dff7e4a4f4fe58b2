"""The trials' models of who was censored or dropped out, by which steered sums are weighted."""

import numpy as np

from trialweave.analyses.federation import Federation
from trialweave.analyses.steps import Steps
from trialweave_numerics.hierarchical.working_model import Trial
from trialweave_numerics.pseudo_outcomes.released import inflation
from trialweave_protocol.bases import Combination
from trialweave_protocol.cohorts import CohortDefinition
from trialweave_protocol.operations.losses import FitLosses, Losses, LossModels


def ask_losses(rows: CohortDefinition, federation: Federation) -> Steps[dict[str, Losses]]:
    """Of the large trials that lost anyone. With clusters, nothing is steered."""
    if rows.cluster:
        return {}
    roster, permit = federation.roster, federation.permit(FitLosses)
    losing = [
        name
        for name, each in roster.answering(permit).items()
        if rows.model.horizon or each.weighting(roster.standings[name].policy != "open") > 1
    ]
    if not losing:
        return {}
    answers = yield from federation.ask(FitLosses, permit)
    return {name: _losses(each) for name, each in answers.given.items() if name in losing}


def weight_by(losses: Losses | None, trial: Trial, rows: CohortDefinition) -> None:
    """A measurement's scale was taken from weighted residuals, so it has the mean inflation."""
    if losses is None:
        return
    people = trial.heights.covariates
    if not rows.scale.bounded:
        typical = float(f"{np.mean(inflation(rows, people, losses).variance):.4g}")
        losses = losses.model_copy(update={"typical": typical})
    trial.losses, trial.inflation = losses, inflation(rows, people, losses)


def _losses(models: LossModels) -> Losses:
    hazard = models.hazard
    return Losses(
        hazard=Combination(terms=hazard.basis.terms, coefficients=hazard.coefficients.tolist()),
        **({"onward": models.onward.values.tolist()} if models.onward else {}),
    )
