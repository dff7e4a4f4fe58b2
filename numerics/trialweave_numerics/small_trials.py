"""A regression with common slopes over trials too small to fit alone, from one sum of shares.

A linear model's share is its cross-products. Any other likelihood must be expanded near the common
estimate, which no member knows. Expanding at its own estimate biases the pool towards no effect,
so each member expands at several public values of the treatment's coefficient, the first column,
and the sum is interpolated between them.
"""

from dataclasses import replace

import numpy as np

from trialweave_numerics.likelihoods import (
    Expansion,
    Outcomes,
    expand,
    independent_columns,
    maximise,
    pseudo_inverse,
)
from trialweave_numerics.regression import NotEstimable
from trialweave_protocol.regression_models import Family
from trialweave_protocol.wire import Flags, Floats

_NODES = np.array([3.0, 1.8, 0.85, 0.0, -0.85, -1.8, -3.0])
_RIDGE = 3.0  # on a member's own standardised slopes, which serve only as a point to expand about


def node_count(family: Family) -> int:
    return 1 if family == "linear" else len(_NODES)


def conditioned(expansion: Expansion) -> Expansion:
    """Less the bias that an intercept per small trial gives a logistic model.

    This is the modified profile likelihood, which is close to the conditional one.
    """
    if expansion.outcomes.family != "logistic":
        return expansion
    weights, n = expansion.weights, len(expansion.weights)
    fitted = expansion.outcomes.values - expansion.residuals
    residuals = expansion.residuals + weights / weights.sum() * (0.5 - fitted)
    return replace(
        expansion,
        parts=residuals,
        # As in the hypergeometric variance, the intercept costs one person.
        information=expansion.information * n / (n - 1),
    )


def share(design: Floats, outcomes: Outcomes, main: Flags) -> Floats:
    """One member's part of the sum. `main` marks the columns that do not involve treatment."""
    width = design.shape[1]
    # For each node, the cross-products with the working outcome, and the meat padded to match.
    parts = np.zeros((node_count(outcomes.family), 2, width + 1, width + 1))
    if not outcomes.informative or len(design) < 2:
        return parts
    if outcomes.family == "linear":
        parts[0] = _linear_share(design, outcomes, main)
        return parts
    start = np.zeros(width)
    for node, (products, meat) in zip(_NODES, parts, strict=True):
        start = np.append(node, start[1:])
        at = conditioned(maximise(design, outcomes, _RIDGE, start, main))
        products[:], meat[:-1, :-1], start = at.products(), at.meat(None), at.coefficients
    return parts


def _linear_share(design: Floats, outcomes: Outcomes, main: Flags) -> Floats:
    # A member with one cluster an arm would have no residual left if it fitted its own effect.
    free = main | ((np.arange(len(main)) == 0) & (outcomes.cluster is None))
    fit = maximise(design, outcomes, 1.0, free=free)
    block, bread = np.ix_(free, free), np.zeros_like(fit.information)
    bread[block] = pseudo_inverse((fit.information + np.diag(design.var(axis=0)))[block])
    meat = replace(fit, parts=fit.parts / np.sqrt(1 - fit.leverage(bread))).meat(None)
    products = expand(design, outcomes, np.zeros(len(main))).products()
    return np.stack([products, np.pad(meat, (0, 1))])


def solve(
    total: Floats, columns: Flags, family: Family, robust: bool, contrasts: int
) -> tuple[Floats, Floats]:
    """The slopes of these columns, and their covariance. `contrasts` is people less trials."""
    kept = np.append(columns, True)
    total, effect = total[:, :, kept][:, :, :, kept], 0.0
    for _ in range(50):
        products, meat = total[0] if family == "linear" else _interpolated(total, effect)
        if not independent_columns(products[:-1, :-1]).all():
            raise NotEstimable("the design is not of full rank")
        bread = pseudo_inverse(products[:-1, :-1])
        coefficients = bread @ products[:-1, -1]
        before, effect = effect, float(np.clip(coefficients[0], _NODES[-1], _NODES[0]))
        if family == "linear" or abs(effect - before) < 1e-10:
            break
    if robust:
        return coefficients, bread @ meat[:-1, :-1] @ bread
    if family != "linear":
        return coefficients, bread
    unexplained = products[-1, -1] - coefficients @ products[:-1, -1]
    return coefficients, bread * unexplained / (contrasts - len(coefficients))


def _interpolated(total: Floats, effect: float) -> Floats:
    weights = np.linalg.solve(np.vander(_NODES).T, np.vander([effect], len(_NODES))[0])
    between = np.tensordot(weights, total, axes=1)
    # The score is smoother than the working outcome, which holds the node itself.
    between[0, :, -1] += (weights * (effect - _NODES)) @ total[:, 0, :, 0]
    return between
