"""A network with one hidden layer that both arms share, and a linear head for each."""

from collections.abc import Iterator

import numpy as np
from scipy.optimize import minimize

from trialweave_numerics.regression import with_intercept
from trialweave_protocol.wire import Floats

MOST_STEPS = 300
_DECAY = 1.0  # in people, on standardised inputs and outcome


def fit_network(
    design: Floats, treatment: Floats, outcome: Floats, units: int, rng: np.random.Generator
) -> tuple[Floats, Floats]:
    """The loadings and the heads, by penalised least squares. The first column is the intercept."""
    spreads = np.where(np.ptp(design, axis=0) > 0, design.std(axis=0), np.inf)
    standardise = np.diag(np.append(1, 1 / spreads[1:]))
    standardise[0, 1:] = -design[:, 1:].mean(axis=0) * np.diag(standardise)[1:]
    inputs, centre, scale = design @ standardise, outcome.mean(), outcome.std() or 1.0
    target, arms = (outcome - centre) / scale, np.column_stack([1 - treatment, treatment])
    first = inputs.shape[1] * units

    def unpack(weights: Floats) -> tuple[Floats, Floats]:
        return weights[:first].reshape(-1, units), weights[first:].reshape(2, -1)

    def loss(weights: Floats) -> tuple[float, Floats]:
        loadings, heads = unpack(weights)
        hidden, own = with_intercept(np.tanh(inputs @ loadings)), arms @ heads
        errors = np.einsum("ij,ij->i", hidden, own) - target
        back = errors[:, None] * own[:, 1:] * (1 - hidden[:, 1:] ** 2)
        slopes = np.append(inputs.T @ back, (arms * errors[:, None]).T @ hidden)
        total = errors @ errors + _DECAY * weights @ weights
        return total / (2 * len(errors)), (slopes + _DECAY * weights) / len(errors)

    start = rng.normal(0, 0.5 / np.sqrt(inputs.shape[1]), first + 2 * (units + 1))
    found = minimize(loss, start, jac=True, method="L-BFGS-B", options={"maxiter": MOST_STEPS})
    loadings, heads = unpack(found.x)
    heads = heads * scale + centre * (np.arange(units + 1) == 0)
    return standardise @ loadings, heads


def influences(
    design: Floats, treatment: Floats, outcome: Floats, loadings: Floats, heads: Floats
) -> Iterator[Floats]:
    """How a person's outcome moves each unit's loadings, and then the heads, given the rest."""
    hidden, arms = np.tanh(design @ loadings), np.column_stack([1 - treatment, treatment])
    penalty = _DECAY * (outcome.var() or 1.0) * (design.var(axis=0) + 0.01)
    for slope in ((arms @ heads[:, 1:]) * (1 - hidden**2)).T:
        yield _influence(design * slope[:, None], penalty)
    by_arm = (arms[:, :, None] * with_intercept(hidden)[:, None]).reshape(len(design), -1)
    yield _influence(by_arm, np.full(heads.size, _DECAY))


def _influence(slopes: Floats, penalty: Floats) -> Floats:
    return np.asarray(slopes @ np.linalg.inv(slopes.T @ slopes + np.diag(penalty)))
