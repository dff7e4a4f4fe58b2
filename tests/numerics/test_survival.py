import numpy as np
import pytest

from trialweave_numerics.likelihoods import Outcomes, expand
from trialweave_numerics.survival import kaplan_meier, pseudo_values, restricted_mean
from trialweave_protocol.outcomes.curves import incidence


def tied_times(seed, n=25):
    random = np.random.default_rng(seed)
    return random.integers(0, 9, n).astype(float), random.random(n) < 0.7


def test_a_curve_worked_by_hand():
    time, event = np.array([1.0, 2, 2, 4, 5]), np.array([1, 1, 0, 1, 0], dtype=bool)
    assert kaplan_meier(time, event)[1] == pytest.approx([0.8, 0.6, 0.3, 0.3])
    assert restricted_mean(time, event, 4.5) == pytest.approx(1 + 0.8 + 2 * 0.6 + 0.5 * 0.3)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("horizon", [0.5, 5, 12])
def test_pseudo_values_are_the_jackknifes(seed, horizon):
    time, event = tied_times(seed)
    without = [restricted_mean(np.delete(time, i), np.delete(event, i), horizon) for i in range(25)]
    expected = 25 * restricted_mean(time, event, horizon) - 24 * np.array(without)
    assert pseudo_values(time, event, horizon) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("family", "efron"), [("cox", True), ("cox", False), ("logistic", True), ("poisson", True)]
)
def test_score_and_information_are_the_likelihoods_derivatives(family, efron):
    time, event = tied_times(1)
    outcomes = Outcomes(family, time if family == "cox" else event * 1.0, event, efron=efron)
    design, point = np.random.default_rng(2).normal(size=(25, 2)), np.array([0.4, -0.7])
    here = expand(design, outcomes, point)
    for column, nudge in enumerate(1e-5 * np.eye(2)):
        above, below = (expand(design, outcomes, point + sign * nudge) for sign in (1, -1))
        assert here.score[column] == pytest.approx((above.value - below.value) / 2e-5)
        assert here.information[column] == pytest.approx((below.score - above.score) / 2e-5)


@pytest.mark.parametrize("seed", range(4))
def test_influence_on_incidence_is_the_derivative_in_a_persons_weight(seed):
    time, ended = tied_times(seed)
    event, at = ended & (np.arange(25) % 3 > 0), np.array([0, 2.5, 5, 8, 12])
    weights = np.random.default_rng(seed).uniform(0.5, 2, 25)
    values, influence = incidence(time, event, ended & ~event, at, weights)
    nudged = [
        incidence(time, event, ended & ~event, at, weights * w)[0] for w in 1 + np.eye(25) / 1e6
    ]
    assert influence == pytest.approx((nudged - values) * 1e6, abs=1e-6)
