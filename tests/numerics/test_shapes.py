"""A covariate's catalogue of shapes."""

import numpy as np
import pytest

from trialweave_numerics.terms.shapes import Shapes
from trialweave_protocol.axes import Axis

SKEWED = np.round(np.exp(np.linspace(-2, 4, 61)), 1)
AXES = {
    "skewed": Axis(quantiles=tuple(SKEWED), blanks=True),
    "spike at zero": Axis(quantiles=(0,) * 40 + tuple(SKEWED)),
    "minute": Axis(quantiles=tuple(1e-12 * SKEWED)),
    "yes or no as a number": Axis(quantiles=(0,) * 30 + (1,) * 31),
    "constant": Axis(blanks=True),
    "one level": Axis(levels=1),
    "two levels": Axis(levels=2, blanks=True),
    "five levels": Axis(levels=5),
}


@pytest.mark.parametrize("axis", AXES.values(), ids=list(AXES))
def test_the_whole_catalogue_at_once_is_each_shape_less_its_mean(axis):
    shapes, random = Shapes(0, axis), np.random.default_rng(0)
    values = np.r_[np.arange(axis.levels), np.nan]
    if not axis.levels:
        knots = np.array(axis.quantiles or [3.0])
        values = np.r_[values, knots, np.repeat(knots, 5) * random.normal(1, 0.5), -1e30, 1e30]
    found = shapes.catalogue_at(values)
    assert found.shape == (len(values), len(shapes.catalogue))
    for column, shape in zip(found.T, shapes.catalogue, strict=True):
        heights = shape.evaluate(values)
        np.testing.assert_allclose(column, heights - heights.mean(), atol=1e-5)
