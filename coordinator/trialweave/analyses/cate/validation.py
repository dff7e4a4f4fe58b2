"""Honest groups and calibration: each trial's people are ranked by the other trials' models."""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from trialweave.analyses.cate.findings import Calibration, Diagnostics, Group, Groups, HeldOutTrial
from trialweave.analyses.cate.survey import Survey
from trialweave.analyses.results import Estimate
from trialweave.analyses.steps import Steps, ask
from trialweave_protocol.bases import Combination, Term
from trialweave_protocol.models import PortableModel
from trialweave_protocol.operations.appraise import GROUPS, Scores, Sketches, Strata, Stratify
from trialweave_protocol.wire import Floats

MOST_SCORERS = 12  # the largest trials; more would add little but length to every request
# Two trials rank each other, so any chance agreement between them counts twice. That doubles the
# variance of a contrast between groups at most, and is allowed for in full.
_RECIPROCITY = 2.0
_LEAST_RELIABILITY = 0.1
_EXTREMES = np.eye(GROUPS)[-1] - np.eye(GROUPS)[0]


def validate(
    survey: Survey,
    sketches: Mapping[str, Sketches],
    local_models: Mapping[str, PortableModel],
    points: Floats,
) -> Steps[Diagnostics]:
    """Without `local_models`, the sketches predict the effect as well as the baseline."""
    sizes = {name: people.n for name, people in survey.participants.items()}
    scorers = [name for name in sketches if name in local_models or not local_models]
    scorers = sorted(scorers, key=lambda name: -sizes[name])[: MOST_SCORERS + 1]
    effects = {name: local_models.get(name, sketches[name].effect) for name in scorers}
    surfaces = {name: model.effect(points) for name, model in effects.items()}

    def scores(trial: str) -> Scores:
        others = [name for name in scorers if name != trial][:MOST_SCORERS]
        shares = np.array([sizes[name] for name in others]) / sum(sizes[name] for name in others)
        values = np.array([surfaces[name] for name in others])
        # Local models have been shrunk already, and are checked as they are.
        kept = 1.0 if local_models else _reliability(values, shares)
        level = (1 - kept) * float(shares @ values.mean(axis=1))
        return Scores(
            effect=_mixed([effects[name] for name in others], kept * shares, level),
            baseline=_mixed([sketches[name].baseline for name in others], shares, 0.0),
        )

    rows, several = survey.trials.rows, len(scorers) > 1
    answers = yield from ask(
        {
            name: Stratify(rows=rows, scores=scores(name) if several else None)
            for name in (sketches if several else scorers)
        }
    )
    by_effect = {name: each.by_effect for name, each in answers.given.items() if each.by_effect}
    by_baseline = {name: a.by_baseline for name, a in answers.given.items() if a.by_baseline}
    sources = "local-models" if local_models else "sketches"
    return Diagnostics(
        ranked_by=sources if several else "earlier-parts",
        by_predicted_effect=_groups(by_effect, sizes, _RECIPROCITY if several else 1.0),
        by_baseline=_groups(by_baseline, sizes, 1.0),
        calibration=_calibration(by_effect, sizes) if several and by_effect else None,
    )


def _reliability(surfaces: Floats, shares: Floats) -> float:
    """The share of the mean surface's variation on which different trials agree."""
    centred = surfaces - surfaces.mean(axis=1, keepdims=True)
    whole = np.square(shares @ centred).sum()
    if len(shares) < 2 or not whole:
        return 1.0
    agreed = (whole - shares**2 @ np.square(centred).sum(axis=1)) / (1 - shares @ shares)
    return float(np.clip(agreed / whole, _LEAST_RELIABILITY, 1))


def _mixed(models: list[PortableModel], weights: Floats, level: float) -> Combination:
    sums: defaultdict[Term, float] = defaultdict(float, {(): level})
    for model, weight in zip(models, weights, strict=True):
        for term, value in zip(model.basis.terms, weight * model.coefficients, strict=True):
            sums[term] += float(value)
    return Combination(terms=tuple(sums), coefficients=tuple(sums.values()))


def _groups(
    strata: Mapping[str, Strata], sizes: Mapping[str, int], inflation: float
) -> Groups | None:
    """Trials weigh as their sizes. Their variances would favour those with few events."""
    people = np.array([sizes[name] for name in strata])
    if not len(people):
        return None
    shares = people / people.sum()
    predicted, effects, controls = (
        shares @ [getattr(each, field) for each in strata.values()]
        for field in ("predicted", "effects", "controls")
    )
    variances = shares**2 @ [each.variances for each in strata.values()]
    if not variances.all():
        return None
    # The part of a group's effect that is the overall one is not inflated.
    widened = variances * (inflation - (inflation - 1) / GROUPS)
    return Groups(
        groups=[
            Group(predicted=score, effect=Estimate.of(effect, variance), control=control)
            for score, effect, variance, control in zip(
                predicted, effects, widened, controls, strict=True
            )
        ],
        difference=Estimate.of(_EXTREMES @ effects, inflation * _EXTREMES**2 @ variances),
        n=people.sum(),
        trials=len(people),
    )


def _calibration(strata: Mapping[str, Strata], sizes: Mapping[str, int]) -> Calibration:
    covariance = spread = variance = 0.0
    for name, each in strata.items():
        centred = each.predicted - each.predicted.mean()
        covariance += sizes[name] * centred @ each.effects
        spread += sizes[name] * centred @ centred
        variance += sizes[name] ** 2 * centred**2 @ each.variances
    # Models that predict the same for everyone have no slope.
    sloped = any(np.ptp(s.predicted) > 1e-6 * np.sqrt(s.variances.max()) for s in strata.values())
    return Calibration(
        slope=Estimate.of(covariance / spread, _RECIPROCITY * variance / spread**2)
        if sloped and variance
        else None,
        trials={
            name: HeldOutTrial(
                predicted=each.predicted.mean(),
                observed=Estimate.of(each.effects.mean(), each.variances.mean() / GROUPS),
                difference=Estimate.of(_EXTREMES @ each.effects, _EXTREMES**2 @ each.variances),
            )
            for name, each in strata.items()
            if each.variances.all()
        },
    )
