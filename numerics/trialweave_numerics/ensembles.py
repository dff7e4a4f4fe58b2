"""Tan, Chang, Zhou and Tang's (2022) tree ensembles of site models, at the borrowing site.

Every model is evaluated at the site's rows. Trees grown on (covariates, model) put models that
agree into one leaf, and a model's weight at x is its share of the leaf that holds (x, own model).
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from trialweave_numerics.distillation.factors import ModelLimits, public_factors
from trialweave_numerics.distillation.projection import distil
from trialweave_numerics.distillation.regions import regions_of
from trialweave_numerics.learners.pilot import Pilot
from trialweave_numerics.samples import Sample
from trialweave_numerics.trees.forest import Forest
from trialweave_protocol.bases import Basis
from trialweave_protocol.models import PortableModel
from trialweave_protocol.wire import Floats

MOST_ROWS = 2000
MOST_PILOT_ROWS = 20_000
TREES = 60
PAIRS_PER_TREE = 2500  # of a row and a model
AGREEMENT = 1.0
LEAF = 20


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
    rows = sample.some_rows(MOST_ROWS, seed)
    covariates, features = sample.covariates[rows], sample.features()
    effects = np.column_stack([model.effect(covariates) for model in (own, *others)])
    own_error = float(own.effect_and_variance(covariates)[1].mean())
    gaps = effects - effects[:, :1]
    shares = _leaf_shares(features[rows], gaps, own_error, kind, seed)

    pilot = Pilot.fitted(features, sample.treatment, sample.outcome, sample.propensity, seed)
    move = (shares * gaps).sum(axis=1)
    borrowed = 1 - shares[:, 0].mean()
    scores = pilot.scores(own.effect(sample.covariates))[rows] - effects[:, 0]
    size = np.mean(move**2)
    trust = np.clip((borrowed * own_error + np.mean(scores * move)) / (size or 1.0), 0, 1)
    shares *= trust
    shares[:, 0] += 1 - trust

    factors = public_factors(sample, limits.smallest_cell)
    error_root = own.basis.evaluate(covariates) @ own.covariance_root
    surface = (shares * effects).sum(axis=1)
    model = distil(sample, rows, factors, surface, error_root, limits, own.approximation_variance)
    return Borrowed(model, shares.mean(axis=0), *regions_of(sample, rows, factors, shares, limits))


def _leaf_shares(features: Floats, gaps: Floats, own_error: float, kind: str, seed: int) -> Floats:
    """Rows × models: each model's share of the leaves that hold the row with the own model."""
    n, n_models = gaps.shape
    codes = np.column_stack([gaps.mean(axis=0), np.square(gaps).mean(axis=0)])
    pairs = np.hstack([np.repeat(features, n_models, axis=0), np.tile(codes, (n, 1))])
    single = kind == "tan-tree"
    forest = Forest.grown(
        pairs,
        gaps.ravel(),
        np.tile(np.eye(n_models, dtype=np.float32), (n, 1)),
        n_trees=1 if single else TREES,
        smallest_leaf=LEAF,
        honest=False,
        fraction=1.0 if single else min(0.5, PAIRS_PER_TREE / len(pairs)),
        least_variance=AGREEMENT * own_error,
        seed=seed,
    )
    sums = forest.sums(pairs[::n_models])
    sums[:, 0] += 1e-9
    return sums / sums.sum(axis=1, keepdims=True)
