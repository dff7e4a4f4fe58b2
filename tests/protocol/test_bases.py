import numpy as np
import pytest

from trialweave_protocol.bases import Basis, Curve, Levels, Ramp


@pytest.mark.parametrize("count", [2, 3, 20])
def test_a_curve_is_the_line_through_its_knots(count):
    random = np.random.default_rng(count)
    knots, heights = np.sort(random.normal(size=count)), random.uniform(-1, 1, count)
    curve = Curve(covariate=0, knots=tuple(knots), heights=tuple(heights))
    values = np.append(random.normal(0, 2, 200), np.nan)
    expected = np.nan_to_num(np.interp(values, knots, heights))
    assert curve.evaluate(values) == pytest.approx(expected, abs=1e-14)
    assert curve.evaluate(knots).tolist() == heights.tolist()


def test_terms_are_products_of_factors_that_may_recur():
    covariates = np.array([[0.5, 0], [3, 1], [np.nan, 2], [-1, np.nan]])
    rising, level = Ramp(covariate=0, low=0, high=2), Levels(covariate=1, levels=(0, 1))
    falling = Ramp(covariate=0, low=0, high=2, falling=True, missing=0.5)
    blank = Levels(covariate=1, levels=(2,), blank=True)
    terms = (), (rising,), (rising, level), (falling, blank), (rising, rising), (level,)
    assert Basis(terms=terms).evaluate(covariates).T.tolist() == [
        [1, 1, 1, 1],
        [0.25, 1, 0, 0],
        [0.25, 1, 0, 0],
        [0, 0, 0.5, 1],
        [0.0625, 1, 0, 0],
        [1, 1, 0, 0],
    ]
