"""Statistics made too coarse to show one person, by rounding or by secret noise.

Seventeen digits of a sum of known functions of a few counts give those counts away. Noise of a
quarter of one person's part moves an estimate by about 0.25/√n of its standard error.
"""

import numpy as np

from trialweave_numerics.likelihoods import square_root
from trialweave_protocol.models import PortableModel
from trialweave_protocol.wire import Floats
from trialweave_site.release.cells import few_valued, small_pairs
from trialweave_site.release.policy import Policy

_COARSENESS = 0.25  # of one person's part
_HIDDEN_PEOPLE = 1.5
_BLUR = 0.03  # of a model's standard errors


def coarse_values(
    values: Floats, covariance: Floats, people: int, random: np.random.Generator
) -> Floats:
    """Of estimates or means with this sampling covariance."""
    root = square_root(covariance)
    return values + random.normal(0, _COARSENESS / np.sqrt(people), len(root)) @ root


def coarse_products(products: Floats, units: int, random: np.random.Generator) -> Floats:
    """Of a sum of outer products over `units` people or clusters, or of its inverse.

    The noise is on the whitened scale, so it suits any scaling and keeps exact zeros.
    """
    root = square_root(products)
    noise = np.triu(random.normal(0, _COARSENESS / units, (len(root), len(root))))
    return root.T @ (np.eye(len(root)) + noise + np.triu(noise, 1).T) @ root


def hiding_noise(
    person: float, random: np.random.Generator, people: float = _HIDDEN_PEOPLE
) -> float:
    """For a sum that may rest on one person, whose part in it is about `person`."""
    return random.normal(0, people * person)


def coarse_model(
    model: PortableModel, policy: Policy, random: np.random.Generator
) -> PortableModel:
    """A model's covariance is the inverse of its basis statistics, so it is coarsened as well.

    Rounding would spoil the variances of a collinear basis. Secret noise on the whitened scale
    moves every variance by a few per cent, which is more than one person does.
    """
    if not policy.guarded:
        return model
    root = _triangle(model.covariance_root.T).T
    width = root.shape[1]
    noise = random.normal(0, _BLUR / np.sqrt(max(width / 10, 1)), (width, width))
    root = _triangle((root @ (np.eye(width) + noise)).T).T
    return model.model_copy(update={"covariance_root": root})


def coarse_root(design: Floats, policy: Policy) -> Floats:
    """An upper triangle R with R'R near design'design, too coarse to show any one person.

    Columns should be scaled so that one person's entry is about 1.
    """
    root = _triangle(design)
    return np.round(root / _COARSENESS) * _COARSENESS + 0.0 if policy.guarded else root


def coarse_means(columns: Floats, weights: Floats, policy: Policy) -> Floats:
    """Rounded by a few people's worth. The step is a power of two, so 0 and 1 stay as they are."""
    means = weights @ columns
    if not policy.guarded:
        return means
    two_valued = zip(columns.T, few_valued(columns, 2), strict=True)
    person = np.array([np.ptp(values) if two else values.std() for values, two in two_valued])
    steps = 2 ** np.floor(np.log2(np.maximum(policy.smallest_cell * person / len(columns), 1e-12)))
    return np.round(means / steps) * steps + 0.0


def coarse_spread(
    columns: Floats, policy: Policy, random: np.random.Generator
) -> tuple[Floats, Floats]:
    """Standard deviations, and a root R of the standardised cross-products R'R that is not wide."""
    highest, lowest = columns.max(axis=0), columns.min(axis=0)
    varies = highest - lowest > 1e-13 * np.maximum(highest, -lowest)
    standardised = columns - columns.mean(axis=0)
    squares = np.einsum("ij,ij->j", standardised, standardised)
    deviations = np.where(varies, np.sqrt(squares / (len(columns) - 1)), 0)
    standardised /= np.where(varies, deviations, np.inf)
    # A cross-product of two indicators is their table, so a table with a small cell is scrambled.
    for column in np.flatnonzero(np.tril(small_pairs(columns, policy)).any(axis=1)):
        standardised[:, column] = random.permutation(standardised[:, column])
    # The strongest directions are kept, which for like models is nearly everything.
    sizes, directions = np.linalg.eigh(standardised.T @ standardised)
    root = (directions * np.sqrt(sizes.clip(min=0))).T[::-1]
    return deviations, coarse_root(root[: max(policy.most_columns(len(columns)), 1)], policy)


def rounded_spreads(deviations: Floats, policy: Policy) -> Floats:
    """To steps of 2%, since a feature's exact spread would be one more exact moment."""
    if not policy.guarded:
        return deviations
    steps = np.round(50 * np.log(np.where(deviations > 0, deviations, 1)))
    return np.where(deviations > 0, np.exp(steps / 50), 0)


def _triangle(matrix: Floats) -> Floats:
    root = np.asarray(np.linalg.qr(matrix, mode="r"))
    # The signs that QR happens to choose depend on the first rows' values.
    return root * np.where(np.diag(root) < 0, -1, 1)[:, None]
