"""Variances on few degrees of freedom."""

import numpy as np
import pytest

from trialweave_numerics.moderated_variances import moderated


def test_variances_that_differ_by_chance_no_longer_inflate_cochrans_q():
    variances = np.random.default_rng(0).chisquare(4, 400) / 4
    assert np.mean(1 / variances) > 1.7
    assert np.mean(1 / moderated(variances, np.full(400, 4.0))) == pytest.approx(1, abs=0.1)


def test_trials_in_other_units_keep_their_own_variances():
    variances = np.array([1, 1.2, 0.9, 1e4, 1e6])
    assert moderated(variances, np.full(5, 200.0)) == pytest.approx(variances, rel=0.1)
