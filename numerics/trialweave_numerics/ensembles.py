"""Blends of site models at the borrowing site: Tan, Chang, Zhou and Tang's (2022), and stacking.

In Tan's ensembles every model is evaluated at the site's rows. Trees grown on (covariates, model)
put models that agree into one leaf, and a model's weight at x is its share of the leaf that holds
(x, own model).

Unlike the original, the trees fit each model's gap from the site's own, stop where the gaps are
within the own model's error, and borrow only as far as the site's outcomes bear out. Nothing then
depends on the outcome's units, and a site that is unlike the rest keeps its own model.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from trialweave_numerics.distillation.factors import ModelLimits, public_factors
from trialweave_numerics.distillation.projection import MOST_ROWS, TOLERANCE, distil
from trialweave_numerics.distillation.regions import regions_of
from trialweave_numerics.learners.pilot import Pilot
from trialweave_numerics.mixtures import least_mixture
from trialweave_numerics.samples import Sample
from trialweave_numerics.trees.forest import Forest
from trialweave_protocol.bases import Basis
from trialweave_protocol.models import PortableModel
from trialweave_protocol.wire import Floats, Integers

TREES = 60
SMALLEST_LEAF = 20
PAIRS_PER_TREE = 2500  # of a row and a model
# Models agree in a node whose gaps vary less than this share of the own model's squared error.
AGREEMENT = 0.7
RESAMPLES = 20


@dataclass(frozen=True)
class Borrowed:
    model: PortableModel
    weights: Floats  # the mean share of the site's own model, then of each other one
    regions: Basis  # disjoint boxes that together hold everyone
    region_weights: Floats  # regions × models


def borrow(
    sample: Sample,
    own: PortableModel,
    others: Sequence[PortableModel],
    kind: Literal["tan-forest", "tan-tree"],
    limits: ModelLimits,
    seed: int,
    held_out: Floats | None = None,
) -> Borrowed:
    """Improve a site's own model with other sites' models, where and as far as they agree.

    Give the learner's `held_out` effects if much of its error may be bias rather than variance.
    """
    if kind not in ("tan-forest", "tan-tree"):
        raise ValueError(f"kind must be 'tan-forest' or 'tan-tree'; got {kind!r}")
    rows, features = sample.some_rows(MOST_ROWS, seed), sample.features()
    own_effect, own_variance = own.effect_and_variance(sample.covariates)
    own_error, gaps = float(own_variance.mean()), _gaps(sample, own, others)
    shares = _leaf_shares(features, gaps, rows, own_error, kind == "tan-tree", seed)
    pilot = Pilot.fitted(features, sample.treatment, sample.outcome, sample.propensity, seed)
    scores, flattery = pilot.scores(own_effect), own_error
    if held_out is not None:
        measured = np.mean((own_effect - held_out) * (scores - held_out))
        flattery = float(np.clip(measured, 0, own_error))
    trust = _trust(shares, gaps, scores - own_effect, flattery)
    shares *= trust
    shares[:, 0] += 1 - trust
    return _blend(sample, own, shares, gaps, limits, seed)


def stack(
    sample: Sample,
    own: PortableModel,
    others: Sequence[PortableModel],
    held_out: Floats,
    limits: ModelLimits,
    seed: int,
) -> Borrowed:
    """The mixture of models with the least R-loss here. `held_out` stands in for the own model.

    Only the others' shapes are borrowed, since a site estimates its own average effect well.
    """
    data = sample.treatment, sample.outcome, sample.propensity
    pilot, gaps = Pilot.fitted(sample.features(), *data, seed), _gaps(sample, own, others)
    gaps -= gaps.mean(axis=0)
    effects = gaps + own.effect(sample.covariates)[:, None]
    effects[:, 0] = held_out
    contrast = pilot.contrast
    errors = contrast[:, None] * effects - pilot.residual[:, None]
    errors -= np.outer(contrast, contrast @ errors) / (contrast @ contrast)
    # The best mixture jumps between near-equal models. Its average over resamples is steadier.
    resamples = np.random.default_rng(seed).exponential(size=(RESAMPLES, len(sample)))
    weights = np.mean([least_mixture(errors.T * each @ errors) for each in resamples], axis=0)
    return _blend(sample, own, np.tile(weights, (len(sample), 1)), gaps, limits, seed)


def _gaps(sample: Sample, own: PortableModel, others: Sequence[PortableModel]) -> Floats:
    """People × models: each one's effect less that of the own model, which comes first."""
    effects = np.column_stack([model.effect(sample.covariates) for model in (own, *others)])
    return effects - effects[:, :1]


def _blend(
    sample: Sample, own: PortableModel, shares: Floats, gaps: Floats, limits: ModelLimits, seed: int
) -> Borrowed:
    rows = sample.some_rows(MOST_ROWS, seed)
    own_effect, own_variance = own.effect_and_variance(sample.covariates)
    weights = shares.mean(axis=0)
    factors = public_factors(sample, limits.smallest_cell)
    regions = regions_of(sample, rows, factors, shares[rows], limits)
    move = (shares * gaps).sum(axis=1)
    small = len(own.basis.terms) <= limits.most_terms
    if np.mean(move**2) <= TOLERANCE * own_variance.mean() and small:
        return Borrowed(own, weights, *regions)  # distilling again would lose more than it gains

    # Borrowing averages sampling error away, but not the smoothing bias that all models share,
    # so even complete borrowing is credited with removing only half of the error.
    kept = 1 - (1 - weights[0]) ** 2 / 2
    error_root = kept**0.5 * own.basis.evaluate(sample.covariates[rows]) @ own.covariance_root
    surface, unexplained = (own_effect + move)[rows], kept * own.approximation_variance
    model = distil(sample, rows, factors, surface, error_root, limits, unexplained)
    return Borrowed(model, weights, *regions)


def _leaf_shares(
    features: Floats, gaps: Floats, rows: Integers, own_error: float, one_tree: bool, seed: int
) -> Floats:
    """People × models: each model's share of the leaves that hold the person and the own model."""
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


def _trust(shares: Floats, gaps: Floats, residual_scores: Floats, flattery: float) -> float:
    """How far, from 0 to 1, to move from the own model to the ensemble, by Stein's risk estimate.

    The own model was fitted to these outcomes, so they flatter it by about its variance. That
    allowance is given in full only where all models agree: where few do, they were picked for
    resembling the own model, errors included.
    """
    move = (shares * gaps).sum(axis=1)
    if not (size := np.mean(move**2)):
        return 1.0
    borrowed = 1 - shares[:, 0].mean()
    agreement = min(borrowed / (1 - 1 / shares.shape[1]), 1)
    allowance = borrowed * agreement**2 * flattery
    return float(np.clip((np.mean(residual_scores * move) + allowance) / size, 0, 1))
