import math

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trialweave_protocol.errors import Refusal
from trialweave_protocol.keys import Manifest, PrivateKeys
from trialweave_protocol.masks import mask, total
from trialweave_protocol.messages import Trial

KEYS = {f"site {number}": PrivateKeys.generate() for number in range(7)}
MANIFEST = Manifest(
    format=1,
    coordinator=PrivateKeys.generate().public,
    sites={name: keys.public for name, keys in KEYS.items()},
)


def shares(values, context="a request", roster=None):
    roster = roster or [Trial(site=name) for name in list(KEYS)[: len(values)]]
    return [
        mask(np.array(own, dtype=float), member, roster, KEYS[member.site], MANIFEST, context)
        for member, own in zip(roster, values, strict=True)
    ]


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(*[st.floats(-1e40, 1e40)] * 3), min_size=2, max_size=7))
def test_the_total_is_the_exact_sum(values):
    exact = [math.fsum(column) for column in zip(*values, strict=True)]
    assert total(shares(values)) == pytest.approx(exact, rel=1e-15, abs=7 * 2.0**-96)


def test_very_different_sizes():
    assert total(shares([[1e7], [-3], [1e-4]])) == pytest.approx([1e7 - 3 + 1e-4], rel=1e-15)


def test_sums_of_squares_in_mixed_currencies(shared_data):
    amounts = ["consumption", "profit", "revenues", "expenditures", "temptation"]
    paths = sorted((shared_data / "microcredit").glob("*.csv"))
    squares = [np.square(pd.read_csv(path)[amounts].astype(float)).sum() for path in paths]
    exact = [math.fsum(column) for column in zip(*squares, strict=True)]
    assert max(exact) > 1e13
    assert total(shares(squares)) == pytest.approx(exact, rel=1e-12)


def test_anything_short_of_all_shares_is_noise():
    some = shares([[1.0] * 50] * 3)
    assert np.median(np.abs(total(some[:2]))) > 1e40
    other_request = shares([[1.0] * 50] * 3, context="another request")
    assert np.median(np.abs(total([*some[:2], other_request[2]]))) > 1e40


def test_trials_of_one_site_mask_each_other():
    roster = [Trial(site="site 0", label=label) for label in "abc"]
    some = shares([[1], [2], [4]], roster=roster)
    assert total(some) == [7]
    assert abs(total(some[:2])[0]) > 1e20


@pytest.mark.parametrize("value", [1e43, math.inf, math.nan])
def test_a_number_that_could_wrap_around_is_refused(value):
    with pytest.raises(Refusal):
        shares([[value], [0]])
