"""Pooling, mixed models and the small trials' pool, on made-up arrays."""

import numpy as np
import pytest

from trialweave_numerics.likelihoods import Outcomes, expand
from trialweave_numerics.local_fits import fit_alone
from trialweave_numerics.meta_analysis import pool
from trialweave_numerics.mixed_models import Block, fit_mixed
from trialweave_numerics.regression import NotEstimable


def blocks_of(estimates, variances):
    one = np.eye(1)
    pairs = zip(estimates, variances, strict=True)
    return [Block.of_estimates(np.array([y]), v * one, one, one, one) for y, v in pairs]


@pytest.mark.parametrize("count", [2, 3, 12])
@pytest.mark.parametrize("spread", [0, 0.3, 1000])
@pytest.mark.parametrize("unit", [1e-6, 1e6])
def test_two_routes_to_reml_agree_where_variances_are_a_million_fold_apart(count, spread, unit):
    random = np.random.default_rng(count)
    variances = np.geomspace(1e-3, 1e3, count)
    estimates = unit * random.normal(5, np.sqrt(variances + spread**2))
    direct = pool(estimates, variances * unit**2, "reml")
    mixed = fit_mixed(blocks_of(estimates, variances * unit**2))
    assert mixed.coefficients[0] == pytest.approx(direct.estimate, abs=1e-4 * direct.variance**0.5)
    assert mixed.covariance[0, 0] == pytest.approx(direct.variance, rel=1e-4)


def test_a_trials_effect_is_shrunk_by_its_precision():
    estimates, variances = np.array([0.0, 1, 2, 5]), np.array([0.1, 1, 0.5, 2])
    blocks = blocks_of(estimates, variances)
    fit = fit_mixed(blocks)
    tau2, mean, own = fit.between.item(), fit.coefficients.item(), fit.own(blocks[3])
    kept = tau2 / (tau2 + 2)
    assert own.coefficients.item() == pytest.approx(mean + kept * (5 - mean))
    assert own.covariance.item() == pytest.approx(
        2 * kept + (1 - kept) ** 2 * fit.covariance.item()
    )


def test_firths_penalty_adds_a_half_to_each_cell_of_a_table():
    arm, event = np.repeat([1.0, 0], [20, 30])[:, None], np.arange(50) >= 44
    outcomes = Outcomes("logistic", event * 1.0, event)
    with pytest.raises(NotEstimable):
        fit_alone(arm, outcomes)
    estimate = fit_alone(arm, outcomes, penalised=True).at.coefficients[0]
    assert estimate == pytest.approx(np.log((0.5 / 20.5) / (6.5 / 24.5)), abs=1e-6)


def test_firths_penalty_makes_a_monotone_cox_likelihood_peak():
    arm, event = np.repeat([1.0, 0], 20)[:, None], np.arange(40) >= 35
    outcomes = Outcomes("cox", 40.0 - np.arange(40), event)
    estimate = fit_alone(arm, outcomes, penalised=True).at.coefficients

    def penalised(point):
        at = expand(arm, outcomes, point)
        return at.value + np.log(at.information.item()) / 2

    assert penalised(estimate) > max(penalised(estimate + 1e-3), penalised(estimate - 1e-3))
