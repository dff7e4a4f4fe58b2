"""Times to an event in many small centres, which all share one follow-up. Synthetic data."""

import numpy as np
import pandas as pd
import pytest

from direct_sites import analysed
from simulated import plan

TIMED = {"column": "time", "type": "survival", "status": "died", "event": 1, "no_event": 0}
HAZARDS = np.array([0.3, 0.18])


def centres(count, size, seed, ends=((0, 5), (0, 5))):
    """Each arm's follow-up is uniform between its `ends`."""
    random, arm = np.random.default_rng(seed), np.arange(count * size) % 2
    death, last = random.exponential(1 / HAZARDS[arm]), random.uniform(*np.array(ends)[arm].T)
    rows = pd.DataFrame({"arm": arm, "time": np.minimum(death, last), "died": 1 * (death < last)})
    rows["x"] = random.normal(size=len(rows))
    return {f"c{n}": rows[n * size :][:size] for n in range(count)}


def result(sites, policy="standard", **options):
    whole = plan(covariates={"x": {"type": "number"}}, only={"method": "two-stage"} | options)
    return analysed(whole | {"outcome": TIMED}, sites, policy)["only"]


def test_a_hazard_ratio_does_not_start_from_the_one_centre_with_events_enough():
    """That centre's ratio is the wrong way round, and one step from it overshoots."""
    sites = {
        name: rows
        for name, rows in centres(70, 12, 1, ends=((1, 5), (1, 5))).items()
        if rows.groupby("arm").died.sum().min() < 4
    }
    sites["odd"] = centres(1, 12, 0)["c0"].eval("died = 1").eval("time = x + 4 - 1.3 * arm")
    random, common = (
        result(sites, "open", times=[], **options).estimates["overall"]
        for options in ({}, {"method": "one-stage", "effects": "common"})
    )
    assert random.estimate == pytest.approx(common.estimate, abs=common.se / 2)
