"""A sparse Bayesian smoother of outcome = m(x) + (treatment − propensity)·τ(x) + noise.

Both m and τ are sums of lines, curves and pairwise interactions, each of which may vanish. Smooth
truths cost it far fewer rows than they cost a forest, and its posterior measures any estimate's
error, smoothing bias included.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from trialweave_numerics.learners.expansion import Columns, Expansion, Shape, expansions
from trialweave_numerics.learners.sampler import Prior, sample_posterior
from trialweave_protocol.wire import Floats, Integers

FOLDS = 5
SWEEPS, FOLD_SWEEPS, DRAWS = 400, 60, 200
MOST_PAIRS = 4
MOST_CURVED = 12
SCREENING_ROWS = 20_000
BLOCK = 4096
# The urns' first counts for the ladder's rungs above 0, and per shape the count at 0 for m and for
# τ. Far fewer covariates modify an effect than predict an outcome.
SLAB = np.array([0.3, 0.4, 0.4, 0.25, 0.1, 0.04, 0.02, 0.01])
SPIKES = {Shape.LINE: (1, 3), Shape.CURVE: (3, 6), Shape.PRODUCT: (3, 3), Shape.SURFACE: (3, 3)}


@dataclass(frozen=True)
class Surface:
    """Which groups m, or τ, may use, besides a constant and every line."""

    curved: Sequence[int]
    pairs: Mapping[tuple[int, int], float]  # each with a factor for its prior odds

    def groups(self, columns: Sequence[Columns], n: int) -> Iterator[tuple[Shape, Floats, float]]:
        yield Shape.CONSTANT, np.ones((n, 1)), 1.0
        for index, part in enumerate(columns):
            for shape, block in part.groups()[: None if index in self.curved else 1]:
                yield shape, block, 1.0
        for (first, second), odds in self.pairs.items():
            for shape, block in columns[first].interactions(columns[second]):
                yield shape, block, odds

    def design(self, columns: Sequence[Columns], n: int) -> Floats:
        return np.hstack([block for _, block, _ in self.groups(columns, n)])


@dataclass(frozen=True)
class Smoother:
    expansions: Sequence[Expansion]
    surface: Surface
    coefficients: Floats
    draws: Floats  # columns × draws
    held_out_outcome: Floats  # m at the training rows, each from the other folds
    held_out_effect: Floats

    @classmethod
    def fitted(cls, features: Floats, contrast: Floats, outcome: Floats, seed: int | None) -> Self:
        """`contrast` is treatment less propensity."""
        rng = np.random.default_rng(seed)
        n, centre, scale = len(outcome), outcome.mean(), outcome.std()
        spread = np.sqrt(np.mean(contrast**2))
        y, z = (outcome - centre) / (scale or 1.0), contrast / spread
        parts = expansions(features)
        order = rng.permutation(n)
        some = order[:SCREENING_ROWS]
        surfaces = _screen([part.at(features[some]) for part in parts], z[some], y[some])
        prior = _prior(surfaces, [part.at(features[:1]) for part in parts])

        def designs(rows: Integers) -> Iterator[tuple[Integers, Floats, Floats]]:
            for block in np.array_split(rows, 1 + len(rows) // BLOCK):
                chosen = features[block]
                columns = [part.at(chosen) for part in parts]
                main, effect = (surface.design(columns, len(block)) for surface in surfaces)
                yield block, main, effect

        # Dealing each arm out in turn gives every fold its share of both.
        order = order[np.argsort(contrast[order] > 0, kind="stable")]
        folds = [order[fold::FOLDS] for fold in range(FOLDS)]
        grams = np.zeros((FOLDS, prior.bounds[-1] + 1, prior.bounds[-1] + 1))
        for gram, rows in zip(grams, folds, strict=True):
            for block, main, effect in designs(rows):
                joint = np.column_stack([main, z[block, None] * effect, y[block]])
                gram += joint.T @ joint
        whole = grams.sum(axis=0)
        held_out = np.empty((2, n))
        for gram, rows in zip(grams, folds, strict=True):
            mean, _ = sample_posterior(whole - gram, n - len(rows), prior, FOLD_SWEEPS, rng)
            for block, main, effect in designs(rows):
                first = main.shape[1]
                held_out[:, block] = main @ mean[:first], effect @ mean[first:]
        mean, draws = sample_posterior(whole, n, prior, SWEEPS, rng)
        unit = scale / spread
        return cls(
            parts,
            surfaces[1],
            unit * mean[first:],
            unit * draws[:: SWEEPS // DRAWS, first:].T,
            centre + scale * held_out[0],
            unit * held_out[1],
        )

    def effect(self, features: Floats) -> Floats:
        return np.concatenate([design @ self.coefficients for design in self._designs(features)])

    def error_root(self, features: Floats, estimate: Floats) -> Floats:
        """R, rows × draws, such that RR′ is the posterior mean square of an estimate's errors."""
        draws = np.vstack([design @ self.draws for design in self._designs(features)])
        return (draws - estimate[:, None]) / np.sqrt(draws.shape[1])

    def _designs(self, features: Floats) -> Iterator[Floats]:
        for block in np.array_split(features, 1 + len(features) // BLOCK):
            yield self.surface.design([part.at(block) for part in self.expansions], len(block))


def _screen(columns: Sequence[Columns], z: Floats, y: Floats) -> tuple[Surface, Surface]:
    """For m and for τ, the curves and pairs that score best against a linear model's residuals."""
    n, count = len(y), len(columns)
    lines = np.hstack([np.ones((n, 1)), *(part.line for part in columns)])
    linear = np.hstack([lines, z[:, None] * lines])
    ridge = linear.T @ linear + np.eye(linear.shape[1])
    slopes = np.linalg.solve(ridge, linear.T @ y)
    residual = y - linear @ slopes
    waves = np.zeros((n, count, 2))
    for index, part in enumerate(columns):
        leading = part.waves[:, :2]
        waves[:, index, : leading.shape[1]] = leading / leading.std(axis=0).clip(min=1e-3)
    flat = waves.reshape(n, 2 * count)
    first, second = np.triu_indices(count, 1)

    def best(signal: Floats, line_slopes: Floats) -> Surface:
        # Each statistic is roughly chi-squared, and half of it a log likelihood ratio.
        noise = signal @ signal or 1.0
        products = np.square((flat * signal[:, None]).T @ flat) / noise
        pairs = products.reshape(count, 2, count, 2).sum(axis=(1, 3))[first, second]
        curves = np.square(signal @ flat).reshape(count, 2).sum(axis=1)
        singles = (curves + np.square(n * line_slopes)) / noise
        bendable = [index for index in np.argsort(-singles) if columns[index].bends.shape[1]]
        # Features that matter alone are the likeliest to interact. All pairs share a fixed total
        # of odds, so that being the luckiest of many is not enough.
        activity = 0.1 + 0.9 / (1 + np.exp(4 - singles / 2))
        odds = activity[first] * activity[second]
        odds *= min(1, MOST_PAIRS / (odds.sum() or 1.0))
        chosen = np.argsort(-pairs / 2 - np.log(odds))[:MOST_PAIRS]
        return Surface(bendable[:MOST_CURVED], {(first[i], second[i]): odds[i] for i in chosen})

    return best(residual, slopes[1 : count + 1]), best(z * residual, slopes[count + 2 :])


def _prior(surfaces: Sequence[Surface], columns: Sequence[Columns]) -> Prior:
    widths, families, odds = [0], [], []
    for index, surface in enumerate(surfaces):
        for shape, block, group_odds in surface.groups(columns, 1):
            widths.append(block.shape[1])
            families.append(index * len(Shape) + shape)
            odds.append(group_odds)
    urns = np.zeros((len(surfaces), len(Shape), 1 + len(SLAB)))
    urns[:, Shape.CONSTANT, -1] = 1
    for shape, spikes in SPIKES.items():
        urns[:, shape, 0], urns[:, shape, 1:] = spikes, SLAB
    return Prior(np.cumsum(widths), np.array(families), np.array(odds), np.vstack(list(urns)))
