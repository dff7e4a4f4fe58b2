"""The regressions whose cross-products a site releases, with its own peculiarities absorbed.

Rows are scaled to unit noise. Only sums over them ever leave the site.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from trialweave_numerics.hierarchical.people import Columns
from trialweave_numerics.hierarchical.reference import reference_of
from trialweave_numerics.hierarchical.screening import (
    Withhold,
    level_scatter,
    scatter,
    screen_roles,
    screened_products,
)
from trialweave_numerics.hierarchical.search import orthonormal, whitener
from trialweave_numerics.hierarchical.vocabulary import Heights, Vocabulary
from trialweave_numerics.hierarchical.working import Working
from trialweave_numerics.regression import expit
from trialweave_protocol.bases import Term, risk_scale
from trialweave_protocol.wire import Flags, Floats

SMALLEST_ARM = 3  # below this an arm has no variance to speak of, and takes the pooled noise
IMBALANCE = 14.0  # a chi-squared that randomising people passes once in 5,000 trials
BORROWED_FREEDOM = 15  # how many rows' worth of the pooled noise steadies a site's own


@dataclass(frozen=True)
class Moments:
    """What the coordinator knows of a regression, from one site or summed over several."""

    gram: Floats
    cross: Floats
    total: float
    freedom: float

    @classmethod
    def of(cls, products: Floats, freedom: float) -> Self:
        """From the cross-products of the design with the outcome as its last column."""
        return cls(products[:-1, :-1], products[-1, :-1], float(products[-1, -1]), freedom)

    @classmethod
    def unpack(cls, values: Floats, width: int) -> Self:
        count = width * (width + 1) // 2
        gram = np.zeros((width, width))
        gram[np.triu_indices(width)] = values[:count]
        return cls(
            gram + np.triu(gram, 1).T, values[count : count + width], *values[count + width :]
        )

    def pack(self) -> Floats:
        """As one vector, whose sum over sites is the pooled regression's."""
        upper = self.gram[np.triu_indices(len(self.cross))]
        return np.concatenate([upper, self.cross, [self.total, self.freedom]])

    def combined(self, weights: Floats) -> "Moments":
        """For new columns, each a combination of these."""
        return Moments(
            weights.T @ self.gram @ weights, self.cross @ weights, self.total, self.freedom
        )


class Averages(NamedTuple):
    """Sums that add over sites. The effects are differences in means, whatever the model says."""

    people: float = 0.0
    effect: float = 0.0  # times the number of people, with a variance to match
    variance: float = 0.0
    clipped_effect: float = 0.0  # the same, for the part of the outcome that was clipped off
    clipped_variance: float = 0.0
    squares: float = 0.0  # of the residuals
    freedom: float = 0.0
    contrast_squares: float = 0.0

    @property
    def noise(self) -> float:
        return self.squares / max(self.freedom, 1)


def averages(working: Working, pooled_noise: float = 0.0) -> Averages:
    people = working.people
    count, arms = len(people.contrast), (people.contrast > 0, people.contrast < 0)
    inflation = _inflation(working)
    sums = []
    prognosis = (
        0.0 if _predicts_treatment(working.prognosis, people.contrast) else working.prognosis
    )
    parts = (people.observed - prognosis, people.measured - working.outcome)
    for values, noise in zip(parts, (pooled_noise or working.noise, 0.0), strict=True):
        variance = working.design_effect * sum(
            (values[arm].var(ddof=1) * inflation**2 if arm.sum() >= SMALLEST_ARM else noise)
            / arm.sum()
            for arm in arms
        )
        sums += [count * (values[arms[0]].mean() - values[arms[1]].mean()), count**2 * variance]
    squares = [
        working.noise * working.freedom,
        working.freedom,
        people.contrast @ people.contrast / working.design_effect,
    ]
    return Averages(count, *sums, *squares)


def _predicts_treatment(prognosis: Floats, contrast: Floats) -> bool:
    """Beyond chance, as where classes were randomised and a covariate tells them apart.

    Adjusting for such a prognosis could move the effect by any amount.
    """
    first, second = prognosis - prognosis.mean(), contrast - contrast.mean()
    most = min(IMBALANCE / len(first), 0.5)
    return bool((first @ second) ** 2 > most * (first @ first) * (second @ second))


def screens(working: Working, withhold: Withhold) -> Floats:
    """Scatters of every screened term, for the prognosis and then for the effect."""
    rows, heights = working.people.searched, working.people.searched_heights()
    contrast, vocabulary = working.people.contrast[rows], working.people.vocabulary
    parts = (working.prognosis[rows], contrast * working.effect[rows])
    noise = working.outcome[rows] - parts[0] - parts[1]
    multipliers = (np.ones(len(rows)), contrast)

    def role(modifies: bool, beyond_singles: bool) -> tuple[Floats, Floats]:
        given = [term for term in working.terms(modifies) if beyond_singles and len(term) == 1]
        span = orthonormal(multipliers[modifies][:, None] * heights.design([(), *given]))
        signal = noise + parts[modifies]
        return multipliers[modifies], signal - span @ (span.T @ signal)

    # Products are judged beyond the terms of one covariate, which they would otherwise echo.
    found = [
        screen_roles(
            heights, terms, [role(False, beyond), role(True, beyond)], withhold, working.noise / 2
        )
        for terms, beyond in ((vocabulary.singles, False), (screened_products(vocabulary), True))
    ]
    working.people.forget_heights()
    return np.concatenate(found, axis=2)


def with_stand_ins(vocabulary: Vocabulary, terms: Sequence[Term], withheld: Flags) -> Columns:
    """Replace each withheld column by a public mix of the others.

    That tells no more than a zero would, and unlike a zero it leaves the fit unbiased.
    """
    if not withheld.any():
        return Columns(terms)
    known = [term for term, lost in zip(terms, withheld, strict=True) if not lost]
    return Columns(known, reference_of(vocabulary).stand_ins(terms, ~withheld)[0])


def prognosis_regression(working: Working, columns: Columns, pooled_noise: float) -> Moments:
    """For the shared prognosis. With a binary outcome, one Newton step from the site's own fit."""
    outcome = working.outcome - working.people.multiplier * working.effect
    scale = _scale(working, pooled_noise)
    if working.log_odds is not None:
        variance = np.maximum(risk_scale(working.log_odds) / 4, 1e-4)
        outcome = working.log_odds + (outcome - expit(working.log_odds)) / variance
        scale = np.sqrt(variance)
    # The site's own level is all but free.
    level = 10 / (scale.mean() or 1) if working.log_odds is None else 1

    def parts(rows: slice, heights: Heights) -> list[Floats]:
        return [level * heights.design([()]), columns.on(heights)]

    return _absorb(working, parts, outcome, scale, 0, 1)


def effect_regression(
    working: Working, columns: Columns, pooled_noise: float, deviations: Columns | None = None
) -> Moments:
    """`deviations` holds effect columns whose coefficients at this site are standard normal."""
    deviations = deviations or Columns([])

    def parts(rows: slice, heights: Heights) -> list[Floats]:
        multiplier = working.people.multiplier[rows, None]
        return [
            working.adjusters(rows, heights),
            working.lines(heights) * np.sqrt(working.noise),
            deviations.on(heights) * multiplier,
            *(column[rows] for column in working.added_noise),
            columns.on(heights) * multiplier,
        ]

    free = working.given.shape[1] + 1 + len(working.terms(False))
    shrunken = len(working.line_scales) + deviations.width + len(working.added_noise)
    return _absorb(working, parts, working.outcome, _scale(working, pooled_noise), free, shrunken)


def deviation_columns(
    working: Working, columns: Columns, varying: Sequence[tuple[int, float]]
) -> Columns:
    """The columns at the `varying` places, centred here and scaled to their SDs among sites."""
    weights = np.eye(columns.width)[:, [place for place, _ in varying]]
    means = columns.combined(weights).on(working.people.searched_heights()).mean(axis=0)
    weights[0] -= means * (1 - weights[0])
    return columns.combined(weights * [spread for _, spread in varying])


def without_deviations(
    working: Working, deviations: Columns, surface: Floats, pooled_noise: float
) -> Working:
    """With the site's likeliest deviation from the `surface` taken out, but for its average.

    The surface is the sites' mean, so these deviations cancel in the sum. Integrating them out
    instead would let one odd site hide from the shared fit what all the others have in common.
    """
    people, scale = working.people, _scale(working, pooled_noise)
    design = people.design(*deviations) * people.multiplier[:, None]
    scaled = design * scale[:, None]
    gram = scaled.T @ scaled + np.eye(deviations.width)
    own = np.linalg.solve(gram, (_beyond(working, surface) * scale) @ scaled)
    return replace(working, outcome=working.outcome - design[:, 1:] @ own[1:])


def _beyond(working: Working, surface: Floats) -> Floats:
    """The outcome less the prognosis and the `surface`."""
    outcome = working.outcome - working.prognosis
    # The surface is the coordinator's word, so it may not outweigh the site's own outcomes.
    limit = 4 * np.quantile(np.abs(outcome * working.precision), 0.95) / working.precision
    return outcome - np.clip(working.people.contrast * surface, -limit, limit)


def variation(working: Working, columns: Columns, surface: Floats, pooled_noise: float) -> Floats:
    """Scatters for how the columns' coefficients differ among sites, beyond the `surface`."""
    people, part = working.people, working.people.searched
    multiplier = people.multiplier * working.precision
    outcome = _beyond(working, surface) * working.precision
    level = float(multiplier @ outcome / (multiplier @ multiplier))
    inflation = _inflation(working)
    residual = (outcome - level * multiplier) * np.sqrt(inflation)
    design, span = columns.on(people.searched_heights()), orthonormal(multiplier[part, None])
    design *= multiplier[part, None]
    lengths = np.square(design).sum(axis=0)
    design -= span @ (span.T @ design)
    design[:, np.square(design).sum(axis=0) < 1e-8 * lengths] = 0
    scatters = scatter(design, residual[part], working.noise / 2)
    # The first column is the intercept, whose coefficient is the site's average effect.
    noise = float(np.average(residual**2, weights=multiplier**2)) * inflation
    noise = max(_steadied(noise, working, pooled_noise), working.noise / 2, 1e-30)
    information = np.sum(multiplier**2) / noise
    information *= max(1 - 2 / working.freedom, 0.25)  # as the square of a t statistic runs large
    scatters[:, 0] = level_scatter(level, information)
    scatters[:4] /= working.design_effect ** np.array([[1], [1], [1], [2]])
    return scatters * (working.noise > 0)


def _inflation(working: Working) -> float:
    """Residuals are too small by this factor, and adjusting for them costs as much again."""
    freedom = max(len(working.outcome) - 2, 1)
    return freedom / min(working.freedom + len(working.terms(True)), freedom)


def _steadied(noise: float, working: Working, pooled_noise: float) -> float:
    borrowed = BORROWED_FREEDOM if pooled_noise else 0
    return (working.freedom * noise + borrowed * pooled_noise) / (working.freedom + borrowed)


def _scale(working: Working, pooled_noise: float) -> Floats:
    noise = _steadied(working.noise, working, pooled_noise) * working.design_effect
    return working.precision / np.sqrt(noise or np.inf)


def integrated(products: Floats, count: int) -> Floats:
    """The later columns' cross-products, where the first have standard normal coefficients."""
    along = whitener(products[:count, :count] + np.eye(count)).T @ products[:count, count:]
    return products[count:, count:] - along.T @ along


def _absorb(
    working: Working,
    parts: Callable[[slice, Heights], list[Floats]],
    outcome: Floats,
    scale: Floats,
    free: int,
    shrunken: int,
) -> Moments:
    """The regression on the last columns of `parts`, with the earlier ones integrated out.

    First come `free` columns, then `shrunken` ones whose coefficients are standard normal.
    """

    def block(rows: slice, heights: Heights) -> Floats:
        matrix = np.column_stack([*parts(rows, heights), outcome[rows]])
        matrix *= scale[rows, None]
        return matrix

    products = working.people.products(block)
    whitened = whitener(products[:free, :free]).T @ products[:free, free:]
    left = integrated(products[free:, free:] - whitened.T @ whitened, shrunken)
    # A column that the site's own adjustment wiped out holds only rounding error.
    live = np.diag(left) > 1e-12 * np.diag(products)[free + shrunken :]
    return Moments.of(left * live * live[:, None], len(outcome) - len(whitened))
