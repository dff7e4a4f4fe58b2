"""Default intervals in a short simulation. benchmarks/meta_coverage.py is the long one."""

import runpy
from pathlib import Path

import pytest

BENCHMARK = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "meta_coverage.py"))


@pytest.mark.parametrize("method", ["two-stage", "one-stage"])
def test_default_intervals_cover_with_three_differing_trials_where_walds_do_not(method):
    default, wald = (
        BENCHMARK["coverage"](
            BENCHMARK["plan_for"]("continuous", method=method, **options), 3, 0.4, 120
        )
        for options in ({}, {"interval": "wald"})
    )
    # With 120 runs the standard error is two points.
    assert default["overall"] > 0.91 > wald["overall"]
