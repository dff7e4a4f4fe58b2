"""The outcome models' means in the target, and the last request of the trials."""

from typing import NamedTuple

import numpy as np

from trialweave_numerics.regression import expit
from trialweave_numerics.transport import regressions, tilting
from trialweave_numerics.transport.heterogeneity import trial_counts
from trialweave_numerics.transport.noisy_products import floored
from trialweave_numerics.transport.setting import Setting, remembered
from trialweave_numerics.transport.uncollected import shared_fields
from trialweave_protocol.operations.weigh import TO_EFFECT, AverageArms, Weigh
from trialweave_protocol.wire import Floats

_TO_ARMS = np.linalg.inv(TO_EFFECT)


class Averaged(NamedTuple):
    """By arm. Covariances are from the target's sampling and noise."""

    means: Floats
    gradients: Floats
    modelled: Floats  # the covariance of the means
    weighted: Floats  # what the target adds to that of the weighted trials' means


@remembered
def slopes(setting: Setting) -> Floats:
    """How each arm's weighted mean moves with the target's means: design × arms.

    For logistic weights it is by the target's score, which the stacked sandwich needs.
    """
    tilted, target = tilting.final(setting), tilting.target_of(setting)
    covariance, means, own = tilted.covariance, target.means.mean(axis=0), _derivatives(setting)
    assert covariance is not None
    found = np.zeros_like(own)
    own[0] = -means[1:] @ own[1:]
    if target.products is not None:
        moved = setting.people[1] * (target.products @ own)[: len(covariance)]
        found[: len(covariance)] = np.linalg.lstsq(covariance, moved, rcond=1e-12)[0]
        return found
    assert tilted.penalties is not None
    used = np.isfinite(tilted.penalties)
    ridged = covariance[used][:, used] + np.diag(tilted.penalties[used])
    found[1:][used] = np.linalg.lstsq(ridged, covariance[used] @ own[1:], rcond=1e-12)[0]
    found[0] = -means[1:] @ found[1:]
    return found


def linear_slopes(setting: Setting) -> Floats:
    """Of each arm's model on the terms alone, which stand in for its features: terms × arms."""
    own, terms = _derivatives(setting)[1:], len(setting.features.scales)
    covariance = tilting.final(setting).covariance
    if setting.recipe.logistic or covariance is None:
        return own[:terms]
    solved = np.linalg.lstsq(covariance[:terms, :terms], covariance[:terms] @ own, rcond=1e-12)
    return np.asarray(solved[0], float)


def _derivatives(setting: Setting) -> Floats:
    """Of the models' means, on average: design × arms."""
    fitted, own = regressions.final(setting), np.zeros((setting.features.width, 2))
    own[list(fitted.models.columns)] = fitted.models.coefficients * fitted.derivative
    return own


def average_request(setting: Setting) -> AverageArms:
    models = regressions.final(setting).models
    linear = tilting.target_of(setting).means.mean(axis=0)[[*models.columns]] @ models.coefficients
    request = setting.permit(AverageArms, True).request(
        **shared_fields(setting, of_target=True),
        models=models,
        centres=expit(linear) if models.logistic else linear,
        slopes=slopes(setting),
        membership=membership(setting) if setting.recipe.logistic else (),
    )
    assert isinstance(request, AverageArms)
    return request


def membership(setting: Setting) -> tuple[float, ...]:
    """The log odds of being in the target."""
    ratio = tilting.final(setting).ratio
    intercept, *others = ratio.coefficients[0, 0].tolist()
    return intercept - ratio.log_sizes, *others


@remembered
def averaged(setting: Setting) -> Averaged:
    if setting.recipe.table:
        return _from_table(setting)
    request = average_request(setting)
    total, noise = map(request.read, setting.total(request, setting.permit(AverageArms, True)))
    people = max(total.people[0], noise.people[0], 1e-3)
    values, products = total.values / people, (total.products + total.products.T) / 2
    centre = np.append(values, products[0, 3:] / max(products[0, 0], people / 2))
    around = np.vstack([-centre, np.eye(4)])
    spread = around.T @ products @ around / people**2 * (1 + 1 / max(setting.people[1] - 1, 1))
    modelled = floored(spread[:2, :2], np.ones(2), 0) + np.diag(noise.values / people) ** 2
    weighted = floored(spread[2:, 2:], np.ones(2), 0)
    means = request.centres + values @ _TO_ARMS
    reach = setting.features.reach[list(request.models.columns)]
    return Averaged(
        means.clip(0, 1) if request.models.logistic else means,
        (total.gradients / people).clip(-1e3 * reach, 1e3 * reach),
        _TO_ARMS.T @ modelled @ _TO_ARMS,
        _TO_ARMS.T @ weighted @ _TO_ARMS,
    )


def _from_table(setting: Setting) -> Averaged:
    """With its own spreads, and the correlations of the weighted trials."""
    models, target = regressions.final(setting).models, tilting.target_of(setting)
    covariance, features = tilting.final(setting).covariance, setting.features
    assert covariance is not None
    stated = np.full(len(covariance), np.nan)
    stated[: len(features.scales)] = setting.comparison.target.deviations / features.scales
    factors = np.nan_to_num(stated / np.sqrt(np.diag(covariance).clip(1e-12)), nan=1)
    covariance = covariance * np.outer(factors, factors) / target.size
    own, means = np.zeros((features.width, 2)), target.means[0, list(models.columns)]
    own[list(models.columns)] = models.coefficients
    modelled, weighted = (each[1:].T @ covariance @ each[1:] for each in (own, slopes(setting)))
    return Averaged(means @ models.coefficients, np.array([means, means]), modelled, weighted)


def weigh_request(setting: Setting) -> Weigh:
    fitted, average = regressions.final(setting), averaged(setting)
    request = setting.permit(Weigh).request(
        **shared_fields(setting, of_target=False),
        counts=trial_counts(setting),
        ratio=tilting.final(setting).ratio,
        models=fitted.models,
        centres=average.means,
        slopes=slopes(setting),
        gradients=average.gradients,
        sensitivity=fitted.sensitivity,
        parts_of_outcome=(setting.outcome[1], fitted.residual_part),
        sizes=setting.large,
        people=setting.people[0],
        several=len(setting.trials) > 1,
    )
    assert isinstance(request, Weigh)
    return request
