"""Tan, Chang, Zhou and Tang's (2022) tree ensembles of site models, at the borrowing site.

Every model is evaluated at the site's rows. Trees grown on (covariates, model) put models that
agree into one leaf, and a model's weight at x is its share of the leaf that holds (x, own model).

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
) -> Borrowed:
    """Improve a site's own model with other sites' models, where and as far as they agree."""
    if kind not in ("tan-forest", "tan-tree"):
        raise ValueError(f"kind must be 'tan-forest' or 'tan-tree'; got {kind!r}")
    rows, features = sample.some_rows(MOST_ROWS, seed), sample.features()
    own_effect, own_variance = own.effect_and_variance(sample.covariates)
    own_error = float(own_variance.mean())
    gaps = np.column_stack([model.effect(sample.covariates) for model in (own, *others)])
    gaps -= own_effect[:, None]

    shares = _leaf_shares(features, gaps, rows, own_error, kind == "tan-tree", seed)
    pilot = Pilot.fitted(features, sample.treatment, sample.outcome, sample.propensity, seed)
    trust = _trust(shares, gaps, pilot.scores(own_effect) - own_effect, own_error)
    shares *= trust
    shares[:, 0] += 1 - trust
    weights = shares.mean(axis=0)
    factors = public_factors(sample, limits.smallest_cell)
    regions = regions_of(sample, rows, factors, shares[rows], limits)
    move = (shares * gaps).sum(axis=1)
    if np.mean(move**2) <= TOLERANCE * own_error and len(own.basis.terms) <= limits.most_terms:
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


def _trust(shares: Floats, gaps: Floats, residual_scores: Floats, own_error: float) -> float:
    """How far, from 0 to 1, to move from the own model to the ensemble, by Stein's risk estimate.

    The own model was fitted to these outcomes, so they flatter it by about its squared error. That
    allowance is given in full only where all models agree: where few do, they were picked for
    resembling the own model, errors included.
    """
    move = (shares * gaps).sum(axis=1)
    if not (size := np.mean(move**2)):
        return 1.0
    borrowed = 1 - shares[:, 0].mean()
    agreement = min(borrowed / (1 - 1 / shares.shape[1]), 1)
    allowance = borrowed * agreement**2 * own_error
    return float(np.clip((np.mean(residual_scores * move) + allowance) / size, 0, 1))
