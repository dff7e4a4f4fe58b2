"""A sparse Bayesian smoother of outcome = m(x) + (treatment − propensity)·τ(x) + noise.

Both m and τ are sums of lines, curves and pairwise interactions, each of which may vanish. Smooth
truths cost it far fewer rows than they cost a forest, and its posterior measures any estimate's
error, smoothing bias included.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from trialweave_numerics.learners.expansion import Columns, Expansion, Group, Shape, expansions
from trialweave_numerics.learners.sampler import Prior, sample_posterior
from trialweave_protocol.wire import Floats, Integers

FOLDS = 5
SWEEPS, FOLD_SWEEPS, DRAWS = 400, 60, 200
MOST_PAIRS = 4
MOST_CURVED = 12
SCREENING_ROWS = 20_000
BLOCK = 4096
# The urns' first counts for the ladder's rungs above 0, and per shape the count at 0.
SLAB = np.array([0.3, 0.4, 0.4, 0.25, 0.1, 0.04, 0.02, 0.01])
SPIKE = {Shape.LINE: 1.5, Shape.CURVE: 3.0, Shape.PRODUCT: 6.0, Shape.SURFACE: 6.0}


@dataclass(frozen=True)
class Surface:
    """Which groups m, or τ, may use, besides a constant and every line."""

    curved: Sequence[int]
    pairs: Sequence[tuple[int, int]]

    def groups(self, columns: Sequence[Columns], n: int) -> list[Group]:
        groups = [(Shape.CONSTANT, np.ones((n, 1)))]
        for index, part in enumerate(columns):
            groups += part.groups()[: None if index in self.curved else 1]
        for first, second in self.pairs:
            groups += columns[first].interactions(columns[second])
        return groups

    def design(self, columns: Sequence[Columns], n: int) -> Floats:
        return np.hstack([block for _, block in self.groups(columns, n)])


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
        products = np.square((flat * signal[:, None]).T @ flat)
        pairs = products.reshape(count, 2, count, 2).sum(axis=(1, 3))[first, second]
        curves = np.square(signal @ flat).reshape(count, 2).sum(axis=1) + (n * line_slopes) ** 2
        bendable = [index for index in np.argsort(-curves) if columns[index].bends.shape[1]]
        chosen = np.argsort(-pairs)[:MOST_PAIRS]
        return Surface(bendable[:MOST_CURVED], [(first[pair], second[pair]) for pair in chosen])

    return best(residual, slopes[1 : count + 1]), best(z * residual, slopes[count + 2 :])


def _prior(surfaces: Sequence[Surface], columns: Sequence[Columns]) -> Prior:
    widths, families = [0], []
    for index, surface in enumerate(surfaces):
        for shape, block in surface.groups(columns, 1):
            widths.append(block.shape[1])
            families.append(index * len(Shape) + shape)
    urns = np.zeros((len(Shape), 1 + len(SLAB)))
    urns[Shape.CONSTANT, -1] = 1
    # The pairs kept are the luckiest of all pairs, and must overcome odds to match.
    luck = max(len(columns) * (len(columns) - 1) / 2 / MOST_PAIRS, 1)
    for shape, spike in SPIKE.items():
        urns[shape] = spike * (luck if shape >= Shape.PRODUCT else 1), *SLAB
    return Prior(np.cumsum(widths), np.array(families), np.tile(urns, (len(surfaces), 1)))
