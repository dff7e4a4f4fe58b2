"""Gibbs sampling for a linear model whose groups of coefficients may vanish.

Given the noise SD σ, group g's coefficients are independent N(0, σ²s_g²), with s_g on a fixed
ladder that starts at 0. Groups of one family share their chances of each rung through a Pólya urn,
so the prior adapts to sparse and to dense truths.
"""

import math
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.random import Generator

from trialweave_numerics.compilation import kernel
from trialweave_protocol.wire import Floats, Integers

LADDER = np.array([0, 0.03, 0.07, 0.15, 0.35, 0.8, 2, 6, 30])
WARM_UP = 30


@dataclass(frozen=True)
class Prior:
    bounds: Integers  # group g is columns bounds[g] to bounds[g + 1]
    families: Integers  # per group
    odds: Floats  # per group, a factor for its odds against vanishing
    urns: Floats  # families × rungs: the counts that each urn starts with


def sample_posterior(
    gram: Floats, n: int, prior: Prior, sweeps: int, rng: Generator
) -> tuple[Floats, Floats]:
    """The posterior mean and draws (sweeps × columns), from the cross-products of (design, y)."""
    # Within a group, rotating to uncorrelated columns leaves the prior alone and makes the
    # group's marginal likelihood a product.
    gram = gram.copy()
    rotations = []
    for start, end in pairwise(prior.bounds):
        if end - start > 1:
            group = slice(start, end)
            rotation = np.linalg.eigh(gram[group, group])[1]
            gram[group] = rotation.T @ gram[group]
            gram[:, group] = gram[:, group] @ rotation
            rotations.append((group, rotation))
    width, total = len(gram) - 1, WARM_UP + sweeps
    information = np.outer(LADDER**2, gram.diagonal()[:-1].clip(min=0))
    shrinkage = LADDER[:, None] ** 2 / (1 + information)
    penalties = np.add.reduceat(np.log1p(information), prior.bounds[:-1], axis=1)
    penalties[1:] -= 2 * np.log(prior.odds)
    results = np.zeros((total + 1, width))
    urns = prior.urns.copy()
    np.add.at(urns[:, 0], prior.families, 1)
    _sweep(
        gram, float(n), prior.bounds, prior.families, urns, shrinkage, penalties,
        rng.random((total, len(prior.families))), rng.standard_normal((total, width + 1)),
        gram[-1].copy(), np.zeros(width), np.zeros(len(LADDER)),
        np.zeros(len(prior.families), np.intp), results,
    )  # fmt: skip
    results = results[WARM_UP:]
    for group, rotation in rotations:
        results[:, group] = results[:, group] @ rotation.T
    return results[-1] / sweeps, results[:-1]


@kernel
def _sweep(
    gram: Floats,
    n: float,
    bounds: Integers,
    families: Integers,
    urns: Floats,
    shrinkage: Floats,
    penalties: Floats,
    uniforms: Floats,
    normals: Floats,
    scores: Floats,
    coefficients: Floats,
    chances: Floats,
    rungs: Integers,
    results: Floats,
) -> None:
    """Fill `results` with a draw per sweep and, last, the sum of the conditional means.

    `scores` holds the cross-products of (design, y) with the current residual.
    """
    width = len(coefficients)
    noise = gram[width, width] / n
    floor = 1e-8 * noise + 1e-30
    for sweep in range(len(uniforms)):
        noise = max(noise, floor)
        energy, freedom = 0.0, n
        for group in range(len(families)):
            start, end, urn = bounds[group], bounds[group + 1], urns[families[group]]
            urn[rungs[group]] -= 1
            top = -1e300
            for rung in range(len(chances)):
                fit = 0.0
                for j in range(start, end):
                    fit += shrinkage[rung, j] * (scores[j] + gram[j, j] * coefficients[j]) ** 2
                chances[rung] = (fit / noise - penalties[rung, group]) / 2
                top = max(top, chances[rung])
            total = 0.0
            for rung in range(len(chances)):
                chances[rung] = max(urn[rung], 0.0) * math.exp(max(chances[rung] - top, -500.0))
                total += chances[rung]
            chosen, rest = 0, uniforms[sweep, group] * total - chances[0]
            while rest > 0 and chosen < len(chances) - 1:
                chosen += 1
                rest -= chances[chosen]
            rungs[group] = chosen
            urn[chosen] += 1
            for j in range(start, end):
                score = scores[j] + gram[j, j] * coefficients[j]
                if sweep >= WARM_UP:
                    for rung in range(len(chances)):
                        results[-1, j] += chances[rung] / total * shrinkage[rung, j] * score
                share = shrinkage[chosen, j]
                draw = share * score + math.sqrt(share * noise) * normals[sweep, j]
                change = draw - coefficients[j]
                if change != 0:
                    for other in range(width + 1):
                        scores[other] -= change * gram[j, other]
                coefficients[j] = results[sweep, j] = draw
                if chosen:
                    energy += (draw / LADDER[chosen]) ** 2
                    freedom += 1
        energy += scores[width]
        for j in range(width):
            energy -= coefficients[j] * scores[j]
        # Wilson and Hilferty's cube of a normal draw stands in for a chi-squared one.
        spread = 2 / (9 * freedom)
        cube_root = max(1 - spread + normals[sweep, width] * math.sqrt(spread), 0.1)
        noise = energy / (freedom * cube_root * cube_root * cube_root)
