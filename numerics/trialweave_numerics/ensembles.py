"""Blends of site models at the borrowing site: Tan, Chang, Zhou and Tang's (2022), and stacking.

In Tan's ensembles every model is evaluated at the site's rows. Trees grown on (covariates, model)
put models that agree into one leaf, and a model's weight at x is its share of the leaf that holds
(x, own model).

Unlike the original, the trees fit each model's gap from the site's own, stop where the gaps are
within the own model's error, and borrow only as far as the site's outcomes bear out. Nothing then
depends on the outcome's units, and a site that is unlike the rest keeps its own model.
"""

from dataclasses import dataclass

import numpy as np

from trialweave_numerics.learners.pilot import Pilot
from trialweave_numerics.mixtures import least_mixture
from trialweave_numerics.trees.forest import Forest
from trialweave_protocol.wire import Floats, Integers

TREES = 60
SMALLEST_LEAF = 20
PAIRS_PER_TREE = 2500  # of a row and a model
# Models agree in a node whose gaps vary less than this share of the own model's squared error.
AGREEMENT = 0.7
RESAMPLES = 20


@dataclass(frozen=True)
class Lending:
    """The released models at a borrower's rows. None of this reads the borrower's outcomes."""

    own: Floats  # the effect by the borrower's own model
    own_error: float  # its mean squared error
    gaps: Floats  # people × models: each one's effect less that; the own model comes first


def stacking_weights(lending: Lending, pilot: Pilot, held_out: Floats, seed: int) -> Floats:
    """The mixture of models with the least R-loss here. `held_out` stands in for the own model.

    Only the others' shapes are borrowed, since a site estimates its own average effect well.
    """
    effects = lending.gaps + lending.own[:, None]
    effects[:, 0] = held_out
    contrast = pilot.contrast
    errors = contrast[:, None] * effects - pilot.residual[:, None]
    errors -= np.outer(contrast, contrast @ errors) / (contrast @ contrast)
    # The best mixture jumps between near-equal models. Its average over resamples is steadier.
    resamples = np.random.default_rng(seed).exponential(size=(RESAMPLES, len(contrast)))
    return np.mean([least_mixture(errors.T * each @ errors) for each in resamples], axis=0)


def as_shares(weights: Floats) -> Floats:
    """The nearest shares to blurred ones: those within the noise of nothing become nothing."""
    ordered = np.sort(weights)[::-1]
    levels = (np.cumsum(ordered) - 1) / np.arange(1, len(weights) + 1)
    return (weights - levels.max()).clip(min=0)


def leaf_shares(
    lending: Lending, features: Floats, rows: Integers, one_tree: bool, seed: int
) -> Floats:
    """People × models: each model's share of the leaves that hold the person and the own model."""
    gaps, own_error = lending.gaps, lending.own_error
    n_models = gaps.shape[1]
    # The mean gap is Tan's site code. The mean square sets apart a like average of unlike shape.
    codes = np.column_stack([gaps.mean(axis=0), np.square(gaps).mean(axis=0)])
    pairs = np.hstack([np.repeat(features[rows], n_models, axis=0), np.tile(codes, (len(rows), 1))])
    forest = Forest.grown(
        pairs,
        gaps[rows].ravel(),
        np.tile(np.eye(n_models, dtype=np.float32), (len(rows), 1)),
        n_trees=1 if one_tree else TREES,
        smallest_leaf=SMALLEST_LEAF,
        honest=False,
        fraction=1.0 if one_tree else min(0.5, PAIRS_PER_TREE / len(pairs)),
        least_variance=AGREEMENT * own_error,
        seed=seed,
    )
    sums = forest.sums(np.hstack([features, np.tile(codes[0], (len(features), 1))]))
    return sums / sums.sum(axis=1, keepdims=True)


def trust(lending: Lending, shares: Floats, pilot: Pilot, held_out: Floats | None) -> float:
    """How far to move from the own model to the ensemble, by Stein's estimate of the risk.

    The own model was fitted to these outcomes, so they flatter it by about its variance. That
    allowance is given in full only where all models agree: where few do, they were picked for
    resembling the own model, errors included. Give the learner's `held_out` effects if much of its
    error may be bias rather than variance.
    """
    scores, flattery = pilot.scores(lending.own), lending.own_error
    if held_out is not None:
        measured = np.mean((lending.own - held_out) * (scores - held_out))
        flattery = float(np.clip(measured, 0, flattery))
    move = (shares * lending.gaps).sum(axis=1)
    borrowed = 1 - shares[:, 0].mean()
    agreement = min(borrowed / (1 - 1 / shares.shape[1]), 1)
    allowance = borrowed * agreement**2 * flattery
    return float((np.mean((scores - lending.own) * move) + allowance) / move_size(lending, move))


def move_size(lending: Lending, move: Floats) -> float:
    """Its mean square, kept clear of zero."""
    return float(np.mean(move**2)) + 1e-3 * lending.own_error
