import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trialweave_numerics.grids import MOST_POINTS, public_grid, robust_spread

SHAPES = {
    "normal": lambda rng, n: rng.normal(size=n),
    "skewed": lambda rng, n: rng.lognormal(0, 2, n),
    "heavy": lambda rng, n: rng.standard_cauchy(n),
    "counts": lambda rng, n: 1.0 * rng.poisson(1, n),
    "mostly zero": lambda rng, n: rng.exponential(size=n) * (rng.random(n) < 0.08),
}


@settings(max_examples=150, deadline=None, derandomize=True)
@given(
    shape=st.sampled_from(list(SHAPES)),
    n=st.integers(0, 3000),
    scale=st.floats(1e-6, 1e6),
    shift=st.floats(-100, 100),
    cell=st.sampled_from([1, 5, 11]),
)
def test_points_are_round_and_have_people_beyond_them(shape, n, scale, shift, cell):
    values = scale * (shift + SHAPES[shape](np.random.default_rng(n), n))
    grid = public_grid(np.append(values, [np.nan] * 20), cell)
    steps = np.outer([1, 2, 5], 10.0 ** np.arange(-12, 14)).ravel()
    steps = steps[steps >= robust_spread(values) / 20]
    assert len(grid) <= MOST_POINTS
    assert (np.diff(grid) > 0).all()
    for point in grid:
        assert min((values < point).sum(), (values > point).sum()) >= cell
        assert np.isclose(np.round(point / steps) * steps, point, rtol=1e-12, atol=0).any()


@pytest.mark.parametrize("shape", ["normal", "skewed", "heavy"])
def test_a_measurement_gets_points_near_its_middle_and_in_its_tails(shape):
    values = SHAPES[shape](np.random.default_rng(4), 2000)
    below = (values[:, None] < public_grid(values, 5)).mean(axis=0)
    assert len(below) >= 10
    assert np.abs(below - 0.5).min() < 0.1
    assert below[-1] > 0.98


@pytest.mark.parametrize(
    ("values", "expected"),
    [([0, 1] * 10, [0.5]), ([3] * 20, []), ([np.nan] * 20, []), ([0] * 30 + [1] * 4, [])],
)
def test_few_values_get_few_points(values, expected):
    assert public_grid(np.array(values, dtype=float), 5).tolist() == expected
