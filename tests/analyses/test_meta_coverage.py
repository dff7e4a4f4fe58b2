"""Default intervals in short simulations. benchmarks/meta_coverage.py is the long one."""

import numpy as np
import pytest

from meta_coverage import DESIGNS, Design, errors


@pytest.mark.parametrize("method", ["two-stage", "one-stage"])
def test_default_intervals_cover_with_three_differing_trials_where_walds_do_not(method):
    design = Design("continuous", ((3, 100, 400),), 0.3, 0.4)
    error, se, covers = errors(design, 100, method=method)["overall"]
    # With 100 runs the standard error is two points.
    assert covers.mean() > 0.9 > np.mean(np.abs(error) < 1.96 * se)


@pytest.mark.parametrize("name", ["rare", "fives-events"])
def test_scores_leave_no_gross_bias_where_trials_own_estimates_would(name):
    """Thirty runs show a bias of half a standard error."""
    error, se, covers = errors(DESIGNS[name], 30, method="two-stage")["overall"]
    assert abs(error.mean()) < 0.5 * se.mean()
    assert covers.sum() >= 26
