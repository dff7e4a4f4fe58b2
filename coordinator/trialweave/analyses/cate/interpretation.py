"""What the fitted effect looks like: importance, curves and a tree, all on made-up people."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from trialweave.analyses.cate.descriptions import conditions
from trialweave.analyses.cate.findings import Curve, Leaf, Tree
from trialweave.analyses.cate.result import Result
from trialweave.analyses.cate.survey import Survey
from trialweave.analyses.results import Estimate, critical_value
from trialweave_numerics.trees.boxes import Cut, grow_boxes
from trialweave_protocol.axes import Axis
from trialweave_protocol.bases import Levels, Ramp
from trialweave_protocol.wire import Floats

POINTS, CURVE_POINTS = 1000, 200
MOST_CURVES, MOST_LEAVES = 6, 6
# The shares of people below each point of a curve, and below each cut of the tree.
CURVE_SHARES = np.array([0.025, 0.06, 0.12, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.88, 0.94, 0.975])
CUT_SHARES = np.arange(1, 10) / 10
SMALLEST_LEAF, LEAST_GAIN = 0.05, 0.03  # shares of the people, and of the effect's variation


class Interpretation(NamedTuple):
    importance: dict[str, float]
    curves: dict[str, Curve]
    tree: Tree | None


class _AverageEffect:
    """The effect in the average trial: the result's shared model, or the mean of its models."""

    def __init__(self, result: Result) -> None:
        own = [name for name in result.models if name in result.trials]
        self.models = [result.shared] if result.shared else [result.models[name] for name in own]
        sizes = np.array([1] if result.shared else [result.trials[name].n for name in own])
        self.shares = sizes / sizes.sum()

    def __call__(self, points: Floats) -> Floats:
        return self.shares @ [model.effect(points) for model in self.models]

    def means(self, points: Floats, weights: Floats) -> tuple[Floats, Floats]:
        """The weighted means of the effect (one per row of `weights`), and their variances."""
        effects, variances = np.zeros((2, len(self.models), len(weights)))
        for place, model in enumerate(self.models):
            design = weights @ model.basis.evaluate(points)
            effects[place] = design @ model.coefficients
            variances[place] = np.square(design @ model.covariance_root).sum(axis=1)
            variances[place] += model.missed(design)
        # Averaging models removes their sampling errors, but not the smoothing bias that they
        # share, which is taken to be half of each one's error.
        variance = (self.shares + self.shares**2) @ variances / 2
        return self.shares @ effects, variance


def interpret(result: Result, survey: Survey) -> Interpretation:
    effect, rows, points = _AverageEffect(result), survey.rows, survey.reference.rows[:POINTS]
    names, surface = list(rows.covariates), effect(points)
    # Sobol's total index: how far the effect moves when one covariate is another person's.
    moved = np.zeros(len(names))
    for place in range(len(names)):
        swapped = points.copy(order="F")
        swapped[:, place] = np.roll(points[:, place], 1)
        moved[place] = np.mean(np.square(effect(swapped) - surface))
    varies = moved.sum() > 1e-20 * np.mean(surface**2)
    order = np.argsort(-moved, kind="stable").tolist()
    curves = {
        names[place]: _curve(effect, points, place, survey)
        for place in order[:MOST_CURVES]
        if survey.axes[place].levels or survey.axes[place].quantiles
    }
    return Interpretation(
        {names[place]: float(moved[place] / moved.sum()) if varies else 0.0 for place in order},
        curves,
        _tree(effect, points, surface, survey) if varies else None,
    )


def _curve(effect: _AverageEffect, points: Floats, place: int, survey: Survey) -> Curve:
    axis, covariate = survey.axes[place], list(survey.rows.covariates.values())[place]
    values = np.arange(axis.levels) if axis.levels else _quantiles(points[:, place], CURVE_SHARES)
    moved = np.tile(points[:CURVE_POINTS], (len(values), 1))
    moved[:, place] = np.repeat(values, CURVE_POINTS)
    weights = np.repeat(np.eye(len(values)), CURVE_POINTS, axis=1) / CURVE_POINTS
    means, variances = effect.means(moved, weights)
    # The few points averaged over would otherwise shift the whole curve by their own chance.
    means += effect(points).mean() - effect(points[:CURVE_POINTS]).mean()
    margins = critical_value() * np.sqrt(variances)
    return Curve(
        at=covariate.level_names or values.tolist(),
        effect=means.tolist(),
        lower=(means - margins).tolist(),
        upper=(means + margins).tolist(),
    )


def _tree(effect: _AverageEffect, points: Floats, surface: Floats, survey: Survey) -> Tree | None:
    boxes = grow_boxes(
        [cut for place, axis in enumerate(survey.axes) for cut in _cuts(place, axis)],
        points,
        surface[:, None],
        kinds=np.ones((len(points), 1)),
        fewest=round(SMALLEST_LEAF * len(points)),
        most_boxes=MOST_LEAVES,
        least_gain=LEAST_GAIN * float(surface.var()),
    )
    inside = np.array([members for _, members in boxes])
    means, variances = effect.means(points, inside / inside.sum(axis=1, keepdims=True))
    if len(boxes) < 2 or not variances.all():
        return None
    leaves = [
        Leaf(conditions=conditions(box, survey.rows), effect=Estimate.of(mean, variance))
        for (box, _), mean, variance in zip(boxes, means, variances, strict=True)
    ]
    return Tree(leaves=leaves, explained=(means @ inside).var() / surface.var())


def _cuts(place: int, axis: Axis) -> Iterator[Cut]:
    """Missing values go with the larger side of a number's cut, and with a category's others."""
    for level in range(axis.levels):
        others = tuple(each for each in range(axis.levels) if each != level)
        yield (
            Levels(covariate=place, levels=others, blank=axis.blanks),
            Levels(covariate=place, levels=(level,)),
        )
    if axis.quantiles:
        knots, middle = np.array(axis.quantiles), np.median(axis.quantiles)
        for at in np.unique(np.quantile(knots, CUT_SHARES, method="nearest")).tolist():
            below, above = (float(axis.blanks and side) for side in (at >= middle, at < middle))
            yield (
                Ramp(covariate=place, low=at, high=at, falling=True, missing=below),
                Ramp(covariate=place, low=at, high=at, missing=above),
            )


def _quantiles(values: Floats, shares: Floats) -> Floats:
    known = values[~np.isnan(values)]
    return np.unique(np.quantile(known, shares, method="nearest")) if len(known) else known
