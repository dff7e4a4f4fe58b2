"""Cluster trials keep their clusters' standard errors through the gate."""

import numpy as np
import pytest

from analyses.real_trials import assert_matches
from simulated import analyse, trials


@pytest.mark.parametrize(
    "method",
    [{"method": "two-stage", "pooling": "common"}, {"method": "one-stage", "effects": "common"}],
)
def test_blurred_results_allow_for_clusters(method):
    random, sites = np.random.default_rng(0), trials([240] * 3)
    for frame in sites.values():
        frame["ward"] = frame.index % 8 + 8 * frame.arm
        frame["y"] += random.normal(0, 0.7, 16)[frame.ward]
    exact, blurred, naive = (
        analyse(sites, **method, **options)["estimates"]["overall"]
        for options in ({"cluster": "ward", "policy": "open"}, {"cluster": "ward"}, {})
    )
    assert_matches(blurred, exact["estimate"], exact["se"], 0.3)
    assert blurred["se"] > 1.8 * naive["se"]
