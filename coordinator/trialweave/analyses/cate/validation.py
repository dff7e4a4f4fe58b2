"""Honest groups and calibration: each trial's people are ranked by the other trials' models."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from trialweave.analyses.cate.findings import Group, Groups, HeldOutTrial
from trialweave.analyses.cate.projection import Projection
from trialweave.analyses.cate.result import Result
from trialweave.analyses.cate.survey import Survey
from trialweave.analyses.cate.trial_moments import line_products
from trialweave.analyses.federation import Federation
from trialweave.analyses.results import Estimate
from trialweave.analyses.steps import Steps
from trialweave_numerics.appraisal import RANKED_PARTS, RECIPROCITY, GroupSums
from trialweave_numerics.derivations import derive
from trialweave_numerics.derivations.appraise import has_groups
from trialweave_numerics.interactions import measured_columns
from trialweave_protocol.operations.appraise import GROUPS, SumGroups, SumModelGroups
from trialweave_protocol.wire import Floats

VAGUEST_SLOPE = 5.0  # a standard error, beyond which a model predicts much the same for all
EXTREMES = np.eye(GROUPS)[-1] - np.eye(GROUPS)[0]
_CENTRING = np.eye(GROUPS) - 1 / GROUPS


@dataclass(frozen=True)
class Validation:
    ranked_by: str | None = None
    by_predicted_effect: Groups | None = None
    by_baseline: Groups | None = None
    slope: Estimate | None = None


@dataclass(frozen=True)
class _Quarters:
    effects: Floats
    covariance: Floats
    controls: Floats
    predicted: Floats  # about their mean
    predicted_noise: float


def validate(federation: Federation, kind: type[SumGroups]) -> Steps[Validation]:
    permit = federation.permit(kind)
    if not has_groups(federation, permit):
        return Validation()
    values, noise = yield from federation.add_up(kind)
    request, trials = derive(federation, permit), list(federation.roster.answering(permit))
    several, people = len(trials) > 1, federation.roster.everyone(permit.rows, trials)
    counts = {
        "n": people if several else round(people * (1 - 1 / RANKED_PARTS)),
        "trials": len(trials),
    }
    blur = GroupSums.unpack(np.split(noise, 2)[0])
    by_effect, by_baseline = (
        _quarters(GroupSums.unpack(half), blur, request, inflation)
        for half, inflation in zip(
            np.split(values, 2), (RECIPROCITY if several else 1, 1), strict=True
        )
    )
    by_models = isinstance(request, SumModelGroups) and len(request.models) > 1
    return Validation(
        ranked_by=("local-models" if by_models else "sketches") if several else "earlier-parts",
        by_predicted_effect=_groups(by_effect, by_effect.effects, counts) if by_effect else None,
        by_baseline=_groups(by_baseline, by_baseline.controls, counts) if by_baseline else None,
        slope=_slope(by_effect) if several and by_effect else None,
    )


def held_out_trials(result: Result, survey: Survey, found: Projection) -> dict[str, HeldOutTrial]:
    """By the projection, for an aggregation that has no shared model to leave a trial out of."""
    lines = [line for line in found.lines if line.name in found.slopes]
    slopes = [_shrunk(found.slopes[line.name or ""]) / line.height for line in lines]
    factors = [line.factor for line in lines]
    means = {name: line_products(each, factors)[0, 1:] for name, each in survey.described.items()}
    return left_out(result, {name: float(each @ slopes) for name, each in means.items()})


def left_out(result: Result, means: Mapping[str, float]) -> dict[str, HeldOutTrial]:
    """The other trials' average, carried to each one's people by a model's `means` in them."""
    observed = {
        name: trial.estimates["overall"]
        for name, trial in result.trials.items()
        if trial.estimates and name in means
    }
    if len(observed) < 2:
        return {}
    modelled = np.array([means[name] for name in observed])
    sizes = np.array([result.trials[name].n for name in observed])
    levels = np.array([each.estimate for each in observed.values()]) - modelled
    predicted = modelled + (sizes @ levels - sizes * levels) / (sizes.sum() - sizes)
    return {
        name: HeldOutTrial(predicted=value, observed=estimate)
        for (name, estimate), value in zip(observed.items(), predicted, strict=True)
    }


def _shrunk(slope: Estimate) -> float:
    return slope.estimate * (1 - slope.se**2 / max(slope.estimate**2, slope.se**2))


def _quarters(
    total: GroupSums, noise: GroupSums, request: SumGroups, inflation: float
) -> _Quarters | None:
    """None where some group has hardly anyone in an arm."""
    measured = measured_columns(total.information, noise.information[0, 0]).all()
    if not measured or min(total.control_weights.min(), total.weights.min()) <= 0:
        return None
    inverse, part = np.linalg.inv(total.information), request.part
    effects = inverse @ total.scores
    variances = np.maximum(total.variances, noise.variances).clip(min=1e-24)
    sampling = inverse * variances @ inverse
    # The part of a group's effect that is the overall one is not inflated.
    sampling += (inflation - 1) * _CENTRING @ sampling @ _CENTRING
    blur = noise.scores**2 + noise.information[0, 0] ** 2 * (effects @ effects)
    controls = request.centre + part * total.control_outcomes / total.control_weights
    return _Quarters(
        part * effects,
        part**2 * (sampling + inverse * blur @ inverse),
        controls.clip(*request.rows.scale.limits),
        part * _CENTRING @ (total.predictions / total.weights),
        part * float(np.mean(noise.predictions / total.weights)),
    )


def _groups(quarters: _Quarters, observed: Floats, counts: dict[str, int]) -> Groups:
    """Predictions are known up to a constant, so they are given the mean of what is `observed`."""
    effects, covariance, level = quarters.effects, quarters.covariance, observed.mean()
    return Groups(
        groups=[
            Group(predicted=level + score, effect=Estimate.of(effect, variance), control=control)
            for score, effect, variance, control in zip(
                quarters.predicted, effects, np.diag(covariance), quarters.controls, strict=True
            )
        ],
        difference=Estimate.of(float(EXTREMES @ effects), float(EXTREMES @ covariance @ EXTREMES)),
        **counts,
    )


def _slope(quarters: _Quarters) -> Estimate | None:
    """Models that predict much the same for everyone have none."""
    predicted, noise = quarters.predicted, quarters.predicted_noise
    spread = float(predicted @ predicted)
    if spread <= max(2 * GROUPS * noise**2, 1e-12 * quarters.covariance[0, 0]):
        return None
    slope = float(predicted @ quarters.effects) / spread
    variance = float(predicted @ quarters.covariance @ predicted) / spread**2
    return Estimate.of(slope, variance + (slope * noise) ** 2 / spread)
