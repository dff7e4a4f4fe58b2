"""A ridge regression of outcome = m(x) + contrast·τ(x) in which each group of columns may vanish.

Every group has its own prior variance, found by MacKay's fixed point for the marginal likelihood.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from trialweave_numerics.learners.expansion import expansions
from trialweave_protocol.wire import Flags, Floats, Integers

MOST_CURVES = 5
MOST_PRODUCTS = 6
MOST_SURFACES = 2
_SWEEPS = 12
# Added to a curved group's degrees of freedom. One column then needs two standard errors to stay.
_SPARSITY = 0.5


class Group(NamedTuple):
    columns: Floats
    sparsity: float = _SPARSITY


class Dictionary:
    """The columns on offer. They follow the rows' ranks, so they never leave a site."""

    def __init__(self, columns: Floats) -> None:
        parts = expansions(columns)
        varying = columns[:, [part.feature for part in parts]]
        self.lines = (varying - varying.mean(axis=0)) / varying.std(axis=0)
        self._parts = [part.at(columns) for part in parts]

    def linear(self) -> list[Group]:
        return [Group(line[:, None], sparsity=0) for line in self.lines.T]

    def curved(self, signal: Floats) -> Iterator[Group]:
        """The curves and interactions that go best with `signal`, which is 0 in held-out rows."""
        lines, parts = self.lines, self._parts
        bendable = [index for index, part in enumerate(parts) if part.bends.shape[1]]
        bendable.sort(key=lambda index: -np.square(signal @ parts[index].waves).sum())
        for index in bendable[:MOST_CURVES]:
            yield Group((lines[:, [index]] ** 2 - 1) / 2)
            yield Group(parts[index].bends)
            yield Group(parts[index].waves[:, :8])
        first, second = np.triu_indices(len(parts), 1)
        scores = np.abs((lines.T * signal) @ lines)[first, second]
        for rank, pair in enumerate(np.argsort(-scores)[:MOST_PRODUCTS]):
            one, other = first[pair], second[pair]
            yield Group(lines[:, [one]] * lines[:, [other]])
            if rank < MOST_SURFACES:
                waves = parts[one].waves[:, :3, None] * parts[other].waves[:, None, :3]
                yield Group(waves.reshape(len(signal), -1))


def fit_surfaces(
    main: list[Group], effect: list[Group], treated: Flags, outcome: Floats, training: Flags
) -> Floats:
    """Every row's predictions under treatment and control, from the training rows."""
    share = treated[training].mean()
    centre, scale = outcome[training].mean(), outcome[training].std() or 1.0
    constant = Group(np.ones((len(outcome), 1)), sparsity=0)
    groups = [constant, *main, constant, *effect]
    owner = np.repeat(np.arange(len(groups)), [group.columns.shape[1] for group in groups])
    columns, of_effect = np.hstack([group.columns for group in groups]), owner > len(main)
    design = columns[training]
    design[:, of_effect] *= (treated[training] - share)[:, None]
    coefficients = scale * _posterior_mean(
        design,
        (outcome[training] - centre) / scale,
        owner,
        np.array([group.sparsity for group in groups]),
        np.array([group is constant for group in groups]),
    )
    baseline, difference = (columns @ (coefficients * part) for part in (~of_effect, of_effect))
    return centre + baseline[:, None] + np.outer(difference, [1 - share, -share])


def _posterior_mean(
    design: Floats, response: Floats, owner: Integers, sparsity: Floats, flat: Flags
) -> Floats:
    gram, cross, n = design.T @ design, response @ design, len(response)
    variances, noise = np.where(flat, 1e4, 0.1), 0.5
    for _ in range(_SWEEPS):
        live = np.flatnonzero(variances[owner] > 1e-3 * noise / n)
        ridge, block = noise / variances[owner[live]], gram[live][:, live]
        inverse = np.linalg.inv(block + np.diag(ridge))
        mean = inverse @ cross[live]
        freedom = np.bincount(owner[live], 1 - ridge * inverse.diagonal(), len(flat))
        squares = np.bincount(owner[live], mean**2, len(flat))
        variances = np.where(flat, variances, squares / (freedom + sparsity + 1e-9))
        unexplained = response @ response - 2 * mean @ cross[live] + mean @ block @ mean
        noise = max(unexplained / max(n - freedom.sum(), 1), 1e-6)
    coefficients = np.zeros(len(owner))
    coefficients[live] = mean
    return coefficients
