"""A mean and a variance over two clusters give each one's mean, and a cluster may be one person."""

import numpy as np
import pytest

from consortium import Consortium
from simulated import plan, trial
from trialweave_protocol.errors import Code
from trialweave_protocol.operations.weigh import Weigh


def in_wards(rows, wards):
    """The first treated person is a ward alone."""
    ward = np.arange(len(rows)) % wards + wards * rows.arm
    return rows.assign(ward=ward.mask(rows.index == rows.arm.idxmax(), -1))


@pytest.mark.parametrize(("wards", "refused"), [(1, True), (2, True), (8, False)])
def test_transport_needs_enough_clusters(tmp_path, wards, refused):
    rows = in_wards(trial(300, 1), wards)
    rows.loc[rows.arm == 0, "ward"] = 100 + np.arange(150) % 10
    sites = Consortium(tmp_path, {"a": rows, "b": trial(200, 2)})
    sites.approve(plan(moved={"method": "transport", "target": "b", "cluster": "ward"}))
    request = Weigh(rows=sites.rows("moved"), folds=1, target_means=(0, 0.5), target_size=200)
    assert sites.ask("a", request).refusal == (Code.TOO_SMALL if refused else None)
