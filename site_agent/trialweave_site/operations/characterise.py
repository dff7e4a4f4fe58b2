"""A trial's baseline figures, and the counts from which the coordinator judges its data."""

from collections.abc import Generator
from typing import Any, NamedTuple

import numpy as np

from trialweave_protocol.operations.characterise import (
    FURTHEST,
    MOST_LINKS,
    Characterise,
    CharacteriseSmall,
    Figure,
    spread_figures,
)
from trialweave_protocol.operations.standing import SURELY_SOMEONE
from trialweave_protocol.outcomes.continuous import median
from trialweave_protocol.suspicions import MISSING_CODES
from trialweave_protocol.wire import Floats
from trialweave_site.checks.columns import known, number_columns, suspect_columns
from trialweave_site.checks.values import code_counts, out_of_range
from trialweave_site.cohort.cohort import Cohort
from trialweave_site.unreleased import Counts, Estimates, Fit, Means, Total, Unreleased

# By blurred counts. A spread of fewer values, or a link with a rarer level, would be a person's.
_FEWEST_VALUES, _FEWEST_AT_A_LEVEL = 8, 10
_HEAP, _TRIMMED = 0.2, 0.2  # shares of the people
_FAR, _VAST, _MINUTE = 5, 30, 1 / 50  # the first two in SDs, the last in typical distances


class _Shape(NamedTuple):
    distinct: int  # values in all
    heap: float  # a value that very many people share, or else NaN
    middle: float = np.nan  # of the other values
    ends: tuple[float, float] = np.nan, np.nan  # of their trimmed `logarithms`

    @classmethod
    def of(cls, values: Floats) -> "_Shape":
        distinct, counts = np.unique(values := known(values), return_counts=True)
        heaped = counts.max(initial=0) > _HEAP * len(values)
        shape = cls(len(distinct), distinct[counts.argmax()] if heaped else np.nan)
        if len(distinct) <= 2:
            return shape
        shape = shape._replace(middle=median(values[values != shape.heap] if heaped else values))
        ordered = np.sort(known(shape.logarithms(values)))
        ends = np.multiply([_TRIMMED, 1 - _TRIMMED], len(ordered) - 1)
        low, high = np.interp(ends, np.arange(float(len(ordered))), ordered)
        return shape._replace(ends=(low, high))

    def logarithms(self, values: Floats) -> Floats:
        """Of the distances from the middle. NaN for anyone who is there, or in the heap."""
        distances = np.abs(values - self.middle)
        distances[(distances == 0) | (values == self.heap)] = np.nan
        return np.log(distances, out=distances)


def _shape(cohort: Cohort, name: str, values: Floats) -> _Shape:
    memory = cohort.of_covariates if name in cohort.rows.covariates else {}
    if (key := (_Shape, name)) not in memory:
        memory[key] = _Shape.of(values)
    return _Shape(*memory[key])


def characterise(request: Characterise, cohort: Cohort) -> Generator[Any, Any, Unreleased]:
    rows, numbers = cohort.rows, number_columns(cohort)
    room = cohort.room - spread_figures(rows)
    scaled = {name: v for name, v in numbers.items() if name in rows.covariates or room >= 0}

    def count(what: str, name: str, value: int) -> Counts:
        return Counts([f"{name} {what}"], [value], of_outcome=name not in rows.covariates)

    arms = [_arm(cohort, arm) for arm in range(rows.arms)]
    shapes = {name: _shape(cohort, name, values) for name, values in scaled.items()}
    distinct = {name: count("values", name, each.distinct) for name, each in shapes.items()}
    # A missing code is nobody's outcome.
    searched = suspect_columns(cohort)
    codes = {name: code_counts(v, cohort.factors.get(name, 1)) for name, v in searched.items()}
    coded = {name: Counts([f"{name} coded"], [each.sum()]) for name, each in codes.items()}
    levels, values, suspect = yield [[arm["levels"] for arm in arms], distinct, coded]

    varied = [name for name in scaled if values[name][0] >= _FEWEST_VALUES]
    linked = yield from _linkable(cohort, varied, levels)
    most = min(room if room >= 0 else cohort.room, MOST_LINKS) if rows.outcome else 0
    return {
        "arms": arms,
        "distinct": distinct,
        "spreads": {name: _spread(cohort, name, scaled[name], shapes[name]) for name in varied},
        "links": {name: _link(cohort, name) for name in linked[:most]},
        "implausible": {
            name: count(f"outside {number.range}", name, out_of_range(searched[name], number.range))
            for name, number in rows.numbers.items()
            if number.range
        },
        "coded": coded,
        "codes": {
            name: Counts([f"{name} coded {code}" for code in MISSING_CODES], each)
            for name, each in codes.items()
            if suspect[name][0] >= SURELY_SOMEONE
        },
        "repeats": Counts(["repeated rows", "repeated ids"], cohort.repeats),
    }


def _arm(cohort: Cohort, arm: int) -> dict[str, dict[str, Unreleased]]:
    rows = cohort.rows
    counted = arm in cohort.shown or not rows.networked
    among = (cohort.arm == arm) & counted
    figures: dict[str, dict[str, Unreleased]] = {"levels": {}, "numbers": {}, "missing": {}}
    for place, (name, covariate) in enumerate(rows.covariates.items()):
        if covariate.levels:
            *counts, lacking = cohort.level_table(place)[1:, arm] * counted
            names = [f"{term} arm {arm}" for term in covariate.terms(name)]
            figures["levels"][name] = Counts(names, counts)
        else:
            values = cohort.covariates[:, place]
            figures["numbers"][name] = Means([f"{name} arm {arm}"], values[:, None], among)
            lacking = np.count_nonzero(np.isnan(values) & among) if cohort.has_gaps else 0
        if not rows.complete:
            figures["missing"][name] = Counts([f"{name} missing arm {arm}"], [lacking])
    return figures


def _linkable(
    cohort: Cohort, varied: list[str], levels: list[dict[str, tuple[int, ...]]]
) -> Generator[Any, Any, list[str]]:
    """The covariates that vary enough. A category stands for its last level, against the rest."""
    counts = {}
    for place, name in enumerate(cohort.rows.covariates):
        if name in levels[0]:
            # It only decides, so it is no second look at the first level.
            others = cohort.level_counts(place)[:-1].sum()
            counts[name] = Counts([f"{name} before its last level"], [others])
    rest = yield counts
    common = [
        name
        for name, (others,) in rest.items()
        if min(others, sum(arm[name][-1] for arm in levels)) >= _FEWEST_AT_A_LEVEL
    ]
    return [name for name in cohort.rows.covariates if name in varied or name in common]


def _spread(cohort: Cohort, name: str, values: Floats, shape: _Shape) -> Means:
    """Without a heap such as of zeros, whose size would change it more than a unit does."""
    of_outcome = name not in cohort.rows.covariates
    names = [f"{name} distance", name][: 1 + (of_outcome and cohort.rows.kind.has_follow_up)]

    def columns() -> Floats:
        # Without its ends, a geometric mean is steady under heavy tails and near ties alike.
        return np.array([shape.logarithms(values).clip(*shape.ends), values][: len(names)]).T

    return Means(names, columns, of_outcome=of_outcome)


def _link(cohort: Cohort, name: str) -> Estimates:
    values = cohort.covariates[:, list(cohort.rows.covariates).index(name)]
    if levels := cohort.rows.covariates[name].levels:
        values = np.where(np.isnan(values), np.nan, values == len(levels) - 1)
    present, weights = known(values), np.zeros(len(values))
    if len(present) and (sd := present.std()):
        weights = np.nan_to_num(values - present.mean()) / (sd * len(present))
    # The sampling variance follows from released figures.
    fit = Fit(np.array([weights @ cohort.summands]), np.zeros((1, 1)), weights[:, None])
    return Estimates.linear(fit)


def characterise_small(request: CharacteriseSmall, cohort: Cohort) -> Total:
    figures = request.figures()
    if cohort.trial not in request.trials:
        return Total(np.zeros(len(figures)))
    columns = dict(zip(cohort.rows.covariates, cohort.covariates.T, strict=True))
    columns |= number_columns(cohort)
    sums = [_summed(request, cohort, each, columns[each.variable]) for each in figures[2:]]
    return Total(np.array([*cohort.repeats, *sums], dtype=np.float64))


def _summed(request: CharacteriseSmall, cohort: Cohort, figure: Figure, values: Floats) -> float:
    values = values if figure.arm is None else values[cohort.arm == figure.arm]
    if figure.what == "missing":
        return float(np.isnan(values).sum())
    if figure.what == "level":
        return float(np.sum(values == figure.level))
    if figure.what == "implausible":
        values = suspect_columns(cohort)[figure.variable]
        return out_of_range(values, cohort.rows.numbers[figure.variable].range)
    usual, values = request.yardsticks[figure.variable], known(values)
    scores = (values - usual.mean) / usual.sd
    summands = {
        "sum": scores.clip(-FURTHEST, FURTHEST),
        "squares": scores.clip(-FURTHEST, FURTHEST) ** 2,
        "far": np.abs(scores) > _FAR,
        "vast": np.abs(scores) > _VAST,
        "minute": (values != 0) & (np.abs(values) < _MINUTE * usual.spread),
    }
    return float(summands[figure.what].sum())
