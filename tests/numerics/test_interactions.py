import numpy as np
import pytest

from trialweave_numerics.interactions import Adjustment
from trialweave_protocol.outcomes.continuous import person_part


@pytest.mark.parametrize("cluster", [np.arange(60), np.arange(60) // 4])
def test_columns_added_to_an_adjustment_give_the_fit_to_them_all(cluster):
    free, more, shrunk, columns = np.random.default_rng(0).normal(size=(4, 60, 3))
    outcome = columns[:, 0] + more[:, 0] + shrunk[:, 1] ** 2
    added = Adjustment.of(free, shrunk, cluster).beside(*more.T)
    whole = Adjustment.of(np.hstack([free, more]), shrunk, cluster)
    design = np.column_stack([np.ones(60), free, more, shrunk - shrunk.mean(axis=0)])
    ridge = np.diag(np.append(np.zeros(7), 3 * shrunk.var(axis=0)))
    hat = design @ np.linalg.solve(design.T @ design + ridge, design.T)
    assert added.left(outcome) == pytest.approx(outcome - hat @ outcome, abs=1e-7)
    assert added.spent == pytest.approx(np.trace(hat))
    found = [each.scores(columns.copy(), outcome) for each in (added, whole)]
    for own, wanted in zip(*found, strict=True):
        assert own == pytest.approx(wanted)
    assert found[0].information == pytest.approx(columns.T @ (columns - hat @ columns))


@pytest.mark.parametrize("zeros", [0, 0.5, 0.9, 0.99])
@pytest.mark.parametrize("n", [200, 201])
def test_a_persons_part_is_two_deviations_or_a_typical_step_off_a_heap(zeros, n):
    random = np.random.default_rng(n)
    values = random.lognormal(3, 0.2, n) * (np.arange(n) >= zeros * n)
    distances = np.abs(values - np.median(values))
    assert person_part(values) == max(2 * values.std(), np.median(distances[distances > 0]))
