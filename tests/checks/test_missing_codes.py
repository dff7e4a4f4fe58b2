import numpy as np
import pytest

from trialweave_site.checks.values import missing_code

AGES = np.random.default_rng(0).normal(40, 6, 300).round()


@pytest.mark.parametrize(
    "run", [[-1], [-1, -2], [-1, -2, -3, -4, -5], [-99, -98, -97], [96, 97, 98], [996, 997, 999]]
)
def test_a_run_of_codes_does_not_hide_its_members(run):
    code, count = missing_code(np.append(AGES, np.resize(run, 30)), 1)
    assert code in run
    assert count == 30 // len(run)


@pytest.mark.parametrize(("low", "high"), [(-1, 21), (-2, 2), (-5, 20), (-9, 9), (-8, 3), (88, 99)])
def test_a_scale_that_passes_through_the_codes_has_none(low, high):
    assert missing_code(np.resize(np.arange(low, high + 1.0), 300), 1)[1] == 0


def test_a_code_beyond_a_signed_scale_is_still_found():
    assert missing_code(np.resize([*range(-3, 8), -99.0], 120), 1) == (-99, 10)


def test_a_run_just_below_a_long_scale_that_starts_at_zero():
    assert missing_code(np.array([*range(500), -1.0, -2, -2]), 1) == (-2, 2)
