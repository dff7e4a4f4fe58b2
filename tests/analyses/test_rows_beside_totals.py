"""Trials' blurred rows are averaged with the masked total only as far as their noise deserves."""

import numpy as np

from direct_sites import analysed
from simulated import plan, trials


def test_a_strong_predictor_does_not_let_the_rows_noise_into_an_interaction():
    """A row's noise follows the outcome's deviation, which here is five times the residual's."""
    sites = {name: each.assign(y=each.y + each.age / 2) for name, each in trials([150] * 3).items()}
    whole = plan(only={"method": "one-stage", "effects": "common", "moderators": "age"})

    def interaction(policy, seed=0):
        return analysed(whole | {"seed": seed}, sites, policy)["only"].estimates["treatment:age"]

    exact = interaction("open")
    gaps = [(interaction("standard", s).estimate - exact.estimate) / exact.se for s in range(8)]
    # The total by itself is off by about 0.3, since the rows overstate the scale of its noise.
    assert np.sqrt(np.mean(np.square(gaps))) < 0.6
