"""The regressions whose cross-products a site releases, with its own peculiarities absorbed.

Each function returns rows scaled to unit noise. Only sums over those rows ever leave the site.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, zip_longest

import numpy as np

from trialweave_numerics.hierarchical.screening import (
    Withhold,
    evidence,
    scatter,
    screen,
    screened_products,
)
from trialweave_numerics.hierarchical.search import orthonormal
from trialweave_numerics.hierarchical.working import Working
from trialweave_protocol.bases import Term
from trialweave_protocol.wire import Floats

BORROWED_FREEDOM = 10  # how many rows' worth of the pooled noise steadies a site's own


@dataclass(frozen=True)
class Regression:
    design: Floats
    outcome: Floats
    freedom: float


@dataclass(frozen=True)
class Moments:
    """What the coordinator knows of a regression, from one site or summed over several."""

    gram: Floats
    cross: Floats
    total: float
    freedom: float


def screens(working: Working, withhold: Withhold) -> Floats:
    """Scatters of every screened term, for the prognosis and then for the effect."""
    rows, heights = working.searched, working.search.heights
    contrast, vocabulary = working.contrast[rows], working.vocabulary
    parts = (working.prognosis[rows], contrast * working.effect[rows])
    noise = working.outcome[rows] - parts[0] - parts[1]
    found = []
    for modifies, multiplier in enumerate((np.ones(len(rows)), contrast)):
        signal = noise + parts[modifies]
        # Products are judged beyond the terms of one covariate, which they would otherwise echo.
        singles = [term for term in working.terms(bool(modifies)) if len(term) == 1]
        stages = ((vocabulary.singles, []), (screened_products(vocabulary), singles))
        blocks = []
        for terms, given in stages:
            span = orthonormal(multiplier[:, None] * heights.design([(), *given]))
            residual = signal - span @ (span.T @ signal)
            blocks.append(screen(heights, terms, multiplier, residual, withhold))
        found.append(np.hstack(blocks))
    return np.array(found)


def screened_evidence(working: Working, withhold: Withhold) -> list[Floats]:
    return [evidence(each) for each in screens(working, withhold)]


def supported(working: Working, terms: Sequence[Term], withhold: Withhold) -> tuple[Floats, Floats]:
    """The terms' design with withheld columns made constant, and what that took from each."""
    design = working.design(terms)
    withheld = withhold(design)
    taken = np.zeros_like(design[:, : design.shape[1] * bool(withheld.any())])
    if withheld.any():
        usual = np.round(np.median(design[:, withheld], axis=0))
        taken[:, withheld] = design[:, withheld] - usual
        design[:, withheld] = usual
    return design, taken[:, withheld] if withheld.any() else taken


def prognosis_regression(
    working: Working, terms: Sequence[Term], pooled_noise: float, withhold: Withhold
) -> Regression:
    design, taken = supported(working, terms, withhold)
    outcome = working.outcome - working.contrast * working.effect
    shrunken = taken * np.sqrt(0.25 * outcome.var())
    return _absorb(working, design, outcome, np.ones((len(outcome), 1)), shrunken, pooled_noise)


def effect_regression(
    working: Working, design: Floats, absorbed: Floats, pooled_noise: float
) -> Regression:
    """`absorbed` holds effect columns whose coefficients here are standard normal."""
    contrast = working.contrast[:, None]
    shrunken = np.hstack([working.lines * np.sqrt(working.noise), contrast * absorbed])
    design *= contrast
    return _absorb(working, design, working.outcome, working.adjusters, shrunken, pooled_noise)


def surface_regression(
    working: Working,
    terms: Sequence[Term],
    varying: Sequence[Term],
    spreads: Floats,
    pooled_noise: float,
    withhold: Withhold,
) -> Regression:
    """For the shared effect, where the `varying` terms' coefficients differ among sites."""
    design, taken = supported(working, terms, withhold)
    deviations = supported(working, varying, withhold)[0]
    deviations[:, 1:] -= deviations[:, 1:].mean(axis=0)
    # A withheld term still acts on its few people, so it gets a coefficient of the site's own.
    plausible = np.sqrt(0.1 * working.noise + 0.5 * working.effect.var())
    absorbed = np.hstack([deviations * spreads, taken * plausible])
    return effect_regression(working, design, absorbed, pooled_noise)


def variation(
    working: Working, terms: Sequence[Term], surface: Floats, withhold: Withhold
) -> Floats:
    """Scatters for how the terms' coefficients differ among sites, beyond the shared `surface`."""
    multiplier = (working.contrast * working.precision)[:, None]
    design = multiplier * supported(working, terms, withhold)[0]
    outcome = (working.outcome - working.prognosis) * working.precision
    span = orthonormal(np.hstack([multiplier, multiplier * surface[:, None]]))
    residual = outcome - span @ (span.T @ outcome)
    lengths = np.square(design).sum(axis=0)
    design -= span @ (span.T @ design)
    design[:, np.square(design).sum(axis=0) < 1e-8 * lengths] = 0
    scatters = scatter(design, residual)
    # The first term is the intercept, whose coefficient is the site's average effect.
    level = multiplier[:, 0] @ outcome / np.sum(multiplier**2)
    information = np.sum(multiplier**2) / max(float(np.mean(residual**2)), 1e-100)
    scatters[:, 0] = level * information, information, level**2 * information, information**2, 1
    return scatters * (np.mean(residual**2) > 0)


def own_terms(working: Working, shared: Floats, most: int) -> list[Term]:
    """Terms for what the `shared` columns miss of this site's effect, and their near variants."""
    rows = working.searched
    fixed = np.hstack([working.adjusters, working.contrast[:, None] * shared])[rows]
    start = [choice for choice in working.chosen if choice.modifies]
    found = [c.term for c in working.search.run(working.outcome[rows], fixed, (True,), start)]
    variants = [
        working.vocabulary.variants(term, place) for term in found for place in range(len(term))
    ]
    return interleave([found, *variants], most, first=found)


def interleave(
    lists: Sequence[Sequence[Term]], most: int, first: Sequence[Term] = ()
) -> list[Term]:
    """`first`, then the lists' terms by turns, without repeats."""
    turns = (term for turn in zip_longest(*lists) for term in turn if term is not None)
    return list(dict.fromkeys(chain(first, turns)))[: max(most, 0)]


def _absorb(
    working: Working,
    design: Floats,
    outcome: Floats,
    free: Floats,
    shrunken: Floats,
    pooled_noise: float,
) -> Regression:
    """Project out `free` and integrate out `shrunken`, whose coefficients are standard normal."""
    borrowed = BORROWED_FREEDOM if pooled_noise else 0
    noise = (working.freedom * working.noise + borrowed * pooled_noise) / (
        working.freedom + borrowed
    )
    scale = (working.precision / np.sqrt(noise or np.inf))[:, None]
    span = orthonormal(free * scale)
    design *= scale
    outcome, shrunken = outcome * scale[:, 0], shrunken * scale
    for block in (design, outcome, shrunken):
        block -= span @ (span.T @ block)
    # Multiply by (I + SS')^(-1/2), through the eigenvectors of the narrow S'S.
    values, vectors = np.linalg.eigh(shrunken.T @ shrunken)
    growth = np.sqrt(1 + np.maximum(values, 0))
    directions = shrunken @ vectors / np.sqrt(growth * (growth + 1))
    for block in (design, outcome):
        block -= directions @ (directions.T @ block)
    return Regression(design, outcome, len(outcome) - span.shape[1])
