"""The hierarchical learner's fixed round: the trials' own fits, the test, and made-up people."""

from dataclasses import dataclass

import numpy as np

from trialweave.analyses.cate.allocation import Allocation
from trialweave.analyses.cate.losses import ask_losses, weight_by
from trialweave.analyses.cate.small_trials import overall_effect, steadied
from trialweave.analyses.cate.survey import Survey
from trialweave.analyses.federation import Federation
from trialweave.analyses.results import Estimate
from trialweave.analyses.steps import Steps, together
from trialweave_numerics.derivations import derive
from trialweave_numerics.hierarchical.families import start_for
from trialweave_numerics.hierarchical.moderation import Moderation
from trialweave_numerics.hierarchical.population import Population
from trialweave_numerics.hierarchical.working_model import Crowd, Function, Trial
from trialweave_numerics.pseudo_outcomes.nuisances import NOTABLE_LOSS
from trialweave_numerics.terms.library import BasisEvaluator
from trialweave_protocol.operations.standing import Overview
from trialweave_protocol.operations.surfaces import FitOwn, OwnFit, SumModeration
from trialweave_protocol.wire import Floats

MADE_UP = 3000  # people for all trials together
FEWEST_MADE_UP, MOST_MADE_UP = 200, 1500  # for a trial's own use: three for each real one
FEWEST_FOR_A_LEVEL = 100  # people, for a trial's own model to be surer of it than its average is
WIDE_CLIP = 3.0  # clipping biases weighted residuals, so it spares nearly all of them


@dataclass(frozen=True)
class Opening:
    overall: Estimate
    moderation: Moderation
    allocation: Allocation
    trials: dict[str, Trial]  # with a fit of their own
    crowd: Crowd  # of those, and of one that stands for any others
    start: Function  # a first prognosis
    scale: float  # the residuals' typical SD
    refused: dict[str, str]
    clip: float  # of a measurement's residuals, in that SD


def open_learning(survey: Survey, federation: Federation) -> Steps[Opening]:
    overall, fits, summed, losses = yield from together(
        overall_effect(federation),
        federation.ask(FitOwn),
        federation.add_up(SumModeration),
        ask_losses(survey.rows, federation),
    )
    allocation: Allocation = federation.memory[Allocation]
    permit, guarded = federation.permit(SumModeration), bool(summed.noise.any())
    sizes = {n: sum(o.everyone(guarded)) for n, o in federation.roster.answering(permit).items()}
    # Small trials' losses show only in their total.
    weighted = federation.roster.stood_in_for(permit.rows, sizes)
    people = sum(sum(o.analysed(guarded)) for o in federation.roster.answering(permit).values())
    people = max(people + weighted, 1)
    moderation = Moderation.of(
        survey.library, derive(federation, permit), summed.values, summed.noise, people
    )
    products = moderation.terms, moderation.gram, moderation.noise
    population = Population(survey.library, *products)

    def made_up(name: str | None, size: int, own: OwnFit | None) -> Trial:
        count = max(min(3 * size, MOST_MADE_UP), MADE_UP * size // people + 1, FEWEST_MADE_UP)
        heights = BasisEvaluator(population.people(count, survey.described.get(name or "")))
        chance = _chance(survey, survey.overviews.get(name or ""), count)
        shift = Function()
        if (chances := allocation.chances.get(name or "")) and chances.treated:
            treated, beyond = chances.treated, chances.beyond_strata
            if not survey.rows.strata:
                shift = Function([()], -chance[:1]).plus(
                    Function(treated.basis.terms, treated.coefficients)
                )
            chance = treated.effect(heights.covariates)
        if chances and (beyond := chances.beyond_strata):
            shift = Function(beyond.basis.terms, beyond.coefficients)
        chance = (chance + allocation.shift.on(heights)).clip(0, 1)
        return Trial(
            size,
            heights,
            chance,
            own,
            shift,
            survey.rows.scale.bounded or bool(survey.rows.cluster) or size < FEWEST_FOR_A_LEVEL,
        )

    trials = {name: made_up(name, sizes[name], own) for name, own in fits.given.items()}
    trials = {name: trial for name, trial in trials.items() if trial.size > 0}
    rest = people - sum(trial.size for trial in trials.values())
    silent = any(size > 0 for name, size in sizes.items() if name not in trials)
    others = [made_up(None, rest, None)] if rest > 0 and silent else []
    variances = steadied({name: each.level[1] for name, each in trials.items()}, survey.overviews)
    for name, trial in trials.items():
        trial.level_variance = variances[name]
        weight_by(losses.get(name), trial, survey.rows)
    for trial in others:
        weight_by(losses.get(max(trials, key=sizes.__getitem__, default="")), trial, survey.rows)
    crowd = Crowd([*trials.values(), *others], MADE_UP)
    crowd.family, start, scale, clip = start_for(survey.rows.scale, crowd, moderation)
    clip = max(clip, WIDE_CLIP * (weighted > NOTABLE_LOSS * people))
    return Opening(overall, moderation, allocation, trials, crowd, start, scale, fits.reasons, clip)


def _chance(survey: Survey, overview: Overview | None, count: int) -> Floats:
    """Where no covariate predicts the arm, made-up people fall into the strata at random."""
    planned = survey.rows.treatment.probability if survey.rows.treatment else None
    overviews = [overview] if overview else list(survey.overviews.values())
    arms = np.sum([each.everyone() for each in overviews], axis=0).clip(1)
    if overview is None or not overview.strata:
        return np.full(count, planned or arms[1] / arms.sum())
    strata = np.clip(overview.strata, 0, None)
    sizes = strata.sum(axis=1) + 1e-9
    chosen = np.searchsorted(np.cumsum(sizes) / sizes.sum(), (np.arange(count) * 0.618034) % 1)
    return np.asarray(strata[:, 1] / sizes)[chosen]
