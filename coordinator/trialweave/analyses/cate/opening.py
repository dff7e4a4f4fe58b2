"""The hierarchical learner's fixed round: the trials' own fits, the test, and made-up people."""

from dataclasses import dataclass

import numpy as np
from scipy.special import logit

from trialweave.analyses.cate.allocation import Allocation
from trialweave.analyses.cate.losses import ask_losses, weight_by
from trialweave.analyses.cate.small_trials import overall_effect, steadied
from trialweave.analyses.cate.survey import Survey
from trialweave.analyses.federation import Federation
from trialweave.analyses.results import Estimate
from trialweave.analyses.steps import Steps, together
from trialweave_numerics.derivations import derive
from trialweave_numerics.hierarchical.moderation import Moderation
from trialweave_numerics.hierarchical.population import Population
from trialweave_numerics.hierarchical.working_model import Crowd, Family, Function, Trial
from trialweave_numerics.pseudo_outcomes.nuisances import NOTABLE_LOSS
from trialweave_numerics.scores import between
from trialweave_numerics.terms.library import BasisEvaluator
from trialweave_protocol.operations.standing import Overview
from trialweave_protocol.operations.surfaces import CLIPS, FitOwn, OwnFit, SumModeration
from trialweave_protocol.outcomes.scales import Scale
from trialweave_protocol.wire import Floats

MADE_UP = 3000  # people for all trials together
FEWEST_MADE_UP, MOST_MADE_UP = 200, 1500  # for a trial's own use: three for each real one
STEADY_SPREAD = 60  # people at which a trial's residual SD counts as much as the others'
FEWEST_FOR_A_LEVEL = 100  # people, for a trial's own model to be surer of it than its average is
NEAR_ZERO = 2.0  # the mean, in residual SDs
CEILING = 30  # times the highest trial's mean, beyond which no one's is carried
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
    scale = 1.0 if survey.rows.scale.bounded else _spreads(list(trials.values()), moderation)
    family, start = _family(survey.rows.scale, crowd, moderation, scale)
    crowd.family = family._replace(relative=bool(family.limits))
    clip = max(moderation.clip, WIDE_CLIP * (weighted > NOTABLE_LOSS * people))
    if family.limits and not crowd.bounded:
        # A ratio acts on the whole tail, which is the longer the more people have nothing.
        usual = between(family.limits, start.coefficients).item()
        clip = float(np.clip(round(2 * scale / usual, 1), CLIPS[-1], 2 * CLIPS[-1]))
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


def _family(
    scale: Scale, crowd: Crowd, moderation: Moderation, sd: float
) -> tuple[Family, Function]:
    """With a level at which the prognosis can start."""
    trials = [trial for trial in crowd.trials if trial.own]
    means = [each.own.prognosis.effect(each.heights.covariates) for each in trials if each.own]
    levels, sizes = [each.mean() for each in means], [trial.size for trial in trials]
    usual = float(np.average(levels, weights=sizes)) if trials else np.nan
    if scale.bounded:
        low, width = scale.limits[0], scale.bound
        shares = [((each - low) / width).clip(0.01, 0.99) for each in means]
        inflations = [trial.inflation.variance if trial.inflation else 1 for trial in trials]
        most = [np.mean(p * (1 - p) * each) for p, each in zip(shares, inflations, strict=True)]
        typical = width**2 * (np.average(most, weights=sizes) if trials else 0.25)
        family = Family(scale.limits, 1.0 if scale.binary else moderation.variance / typical)
    else:
        family = Family(log_spread=moderation.log_spread(crowd))
        # Where zero is so near that it shapes the noise, it shapes the effects too.
        if not moderation.negative and 0 < usual < NEAR_ZERO * sd:
            family = family._replace(limits=(0, float(f"{CEILING * max(levels):.3g}")))
    if not (family.limits and trials):
        return family, Function()
    share = np.clip((usual - family.limits[0]) / np.ptp(family.limits), 0.005, 0.995)
    return family, Function([()], logit([share]))


def _spreads(trials: list[Trial], moderation: Moderation) -> float:
    """Set each trial's residual SD relative to the typical one, and return that."""
    if not trials:
        return float(np.sqrt(moderation.variance))
    sizes = np.array([trial.size for trial in trials])
    logs = np.log([trial.residual_variance() + 1e-200 for trial in trials]) / 2
    typical = float(np.quantile(logs, 0.5, weights=sizes, method="inverted_cdf"))
    gaps = (logs - typical).clip(-3, 3) * sizes / (sizes + STEADY_SPREAD)
    for trial, gap in zip(trials, gaps.tolist(), strict=True):
        trial.spread = round(float(np.exp(gap)), 3)
    return float(np.exp(typical))
