import base64
import math

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trialweave_protocol.errors import Refusal
from trialweave_protocol.keys import Manifest, PrivateKeys
from trialweave_protocol.masks import figures_in, mask, total

KEYS = {f"site {number}": PrivateKeys.generate() for number in range(7)}
MANIFEST = Manifest(
    format=1,
    coordinator=PrivateKeys.generate().public,
    sites={name: keys.public for name, keys in KEYS.items()},
)


def shares(values, context="a request", steps=None):
    roster = list(KEYS)[: len(values)]
    return [
        mask(np.array(own, dtype=float), member, roster, KEYS[member], MANIFEST, context, steps)
        for member, own in zip(roster, values, strict=True)
    ]


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(*[st.floats(-1e40, 1e40)] * 3), min_size=2, max_size=7))
def test_the_total_is_the_exact_sum(values):
    exact = [math.fsum(column) for column in zip(*values, strict=True)]
    assert total(shares(values)) == pytest.approx(exact, rel=1e-15, abs=7 * 2.0**-96)


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(*[st.integers(-(2**49), 2**49)] * 3), min_size=1, max_size=7))
def test_noisy_figures_add_up_exactly_in_their_own_steps(wholes):
    steps = 2.0 ** np.array([-300, 0, 200])
    assert list(total(shares(wholes * steps, steps=steps))) == list(np.sum(wholes, axis=0) * steps)


def test_a_noisy_figure_takes_eight_bytes_and_no_size_is_refused():
    steps = np.ones(3000)
    wide = shares([[1e300, -math.inf, math.nan] * 1000, [0] * 3000], steps=steps)
    assert len(wide[0]) < 11 * len(steps)
    assert list(total(wide)[:3]) == [2**52, -(2**52), 0]


def test_very_different_sizes():
    assert total(shares([[1e7], [-3], [1e-4]])) == pytest.approx([1e7 - 3 + 1e-4], rel=1e-15)


def test_sums_of_squares_in_mixed_currencies(shared_data):
    amounts = ["consumption", "profit", "revenues", "expenditures", "temptation"]
    paths = sorted((shared_data / "microcredit").glob("*.csv"))
    squares = [np.square(pd.read_csv(path)[amounts].astype(float)).sum() for path in paths]
    exact = [math.fsum(column) for column in zip(*squares, strict=True)]
    assert max(exact) > 1e13
    assert total(shares(squares)) == pytest.approx(exact, rel=1e-12)


@pytest.mark.parametrize("steps", [None, np.ones(50)])
def test_masks_that_do_not_cancel_are_caught_and_never_decoded(steps):
    some = shares([[1.0] * 50] * 3, steps=steps)
    other_request = shares([[1.0] * 50] * 3, "another request", steps)
    for wrong in (some[:1], some[:2], [*some[:2], other_request[2]]):
        with pytest.raises(ValueError, match="do not cancel"):
            total(wrong)


@pytest.mark.parametrize("width", range(1, 8))
def test_a_share_tells_how_many_figures_it_holds(width):
    for steps in (None, np.ones(width)):
        assert figures_in(shares([[1.0] * width] * 2, steps=steps)[0]) == width + 1


def test_a_share_by_itself_is_uniform():
    [share, _] = shares([[1.0] * 500] * 2)
    counts = np.bincount(np.frombuffer(base64.b64decode(share), np.uint8), minlength=256)
    assert counts.max() < 2 * counts.mean()


@pytest.mark.parametrize("value", [1e43, math.inf, math.nan])
def test_a_number_that_could_wrap_around_is_refused(value):
    with pytest.raises(Refusal):
        shares([[value], [0]])
