import numpy as np
import pytest

from trialweave_numerics.reml import Criterion


@pytest.mark.parametrize("entries", [np.eye(3, dtype=bool), np.tri(3, dtype=bool)])
@pytest.mark.parametrize("contrasts", [[20] * 5, [0] * 5, [0, 20, 20, 0, 20]])
def test_derivatives_are_the_criterions_differences(entries, contrasts):
    random = np.random.default_rng(3)
    columns = random.normal(size=(5, 20, 3 + 4 + 1))
    criterion = Criterion(columns.mT @ columns, np.array(contrasts, dtype=float), entries)
    parameters = random.normal(0, 0.5, entries.sum() + 1)
    steps = 1e-5 * np.eye(len(parameters))
    pairs = [(criterion(parameters + step), criterion(parameters - step)) for step in steps]
    slopes = [(up.criterion - down.criterion) / 2e-5 for up, down in pairs]
    bends = np.array([(up.gradient - down.gradient) / 2e-5 for up, down in pairs])
    at = criterion(parameters)
    assert at.gradient == pytest.approx(slopes, abs=1e-6)
    assert criterion.curvature(at) == pytest.approx(bends, abs=1e-4)
