"""The default policy must not get in the way of ordinary analyses."""

import pytest

from ordinary_work import CASES, costs


@pytest.mark.parametrize("case", CASES, ids=lambda case: next(iter(case.analyses)))
def test_rows_are_kept_and_estimates_hardly_move(shared_data, case):
    found = list(costs(case, shared_data, "standard"))
    assert len(found) == len(case.analyses)
    for cost in found:
        assert cost.kept >= 0.98
        assert cost.gap <= 0.2
