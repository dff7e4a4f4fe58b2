"""The convex combination of the candidates that predicts held-out outcomes best."""

from itertools import combinations
from typing import NamedTuple

import numpy as np

from trialweave_numerics.arm_models import training_sets
from trialweave_numerics.super_learner.candidates import Library
from trialweave_protocol.wire import Flags, Floats, Integers

MOST_TRAINED = 20_000  # rows. With more, a candidate would remove hardly any more noise


class Stack(NamedTuple):
    predictions: Floats  # rows × arms, each by its own fold's super learner
    shares: Floats  # of the candidates, averaged over the folds


def stack(library: Library, names: tuple[str, ...], fold: Integers, cross_fitted: bool) -> Stack:
    """`fold` is for cross-validation and, if `cross_fitted`, for the models that come of it too."""
    trainings = training_sets(fold)
    predictions = np.empty((len(fold), 2, len(names)))
    for each, training in enumerate(trainings):
        predictions[fold == each] = _predicted(library, names, training, fold == each)
    held_out = predictions[np.arange(len(fold)), np.where(library.treated, 0, 1)]
    errors = held_out - library.outcome[:, None]
    if not cross_fitted:
        trainings = [np.ones(len(fold), dtype=bool)]
        predictions, fold = _predicted(library, names, trainings[0], trainings[0]), 0 * fold
    # A fold's own errors have no say in the mixture that predicts it.
    shares = np.array([best_mixture(errors[rows].T @ errors[rows]) for rows in trainings])
    return Stack(np.einsum("rac,rc->ra", predictions, shares[fold]), shares.mean(axis=0))


def _predicted(library: Library, names: tuple[str, ...], training: Flags, wanted: Flags) -> Floats:
    """For the `wanted` rows. Of very many training rows, an evenly spaced part is used."""
    if training.sum() <= MOST_TRAINED:
        return library.predict(names, training)[wanted]
    places, training = np.flatnonzero(training), np.zeros_like(training)
    training[places[np.arange(MOST_TRAINED) * len(places) // MOST_TRAINED]] = True
    rows = training | wanted
    return library.among(rows).predict(names, training[rows])[wanted[rows]]


def best_mixture(products: Floats) -> Floats:
    """The shares, from 0 to 1, that minimise shares'·products·shares. Every support is tried."""
    count = len(products)
    scaled = products / (np.trace(products) or 1.0) + 1e-10 * np.eye(count)
    mixtures = []
    for size in range(1, count + 1):
        for support in map(list, combinations(range(count), size)):
            shares = np.zeros(count)
            shares[support] = np.linalg.solve(scaled[support][:, support], np.ones(size))
            if shares.min() >= 0:
                mixtures.append(shares / shares.sum())
    return min(mixtures, key=lambda shares: shares @ scaled @ shares)
