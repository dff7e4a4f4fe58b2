"""No two answers are about people who differ by 1 to k−1."""

from collections import Counter

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import trialweave
from consortium import Consortium
from simulated import plan, trial, trials
from trialweave_site.release.row_sets import merge_small_groups

K = 5
OVERALL = {"method": "two-stage"}


@settings(derandomize=True, deadline=None, max_examples=200)
@given(
    st.integers(0, 10**6), st.integers(1, 120), st.lists(st.floats(0, 1), min_size=1, max_size=5)
)
def test_people_who_share_their_row_sets_number_k_an_arm(seed, n, losses):
    random = np.random.default_rng(seed)
    before = random.random((n, len(losses))) > np.power(losses, 3)
    arms = random.integers(2, size=n)
    after = merge_small_groups(before, arms, K)
    assert not (after & ~before).any()
    for arm in (0, 1):
        groups = Counter(map(tuple, after[(arms == arm) & after.any(axis=1)]))
        assert set(groups) <= {(True,) * len(losses)} or min(groups.values()) >= K


def test_nobody_is_dropped_where_sets_already_differ_enough():
    membership = np.ones((60, 2), dtype=bool)
    membership[:10, 1] = False
    assert (merge_small_groups(membership, np.arange(60) % 2, K) == membership).all()


def test_a_difference_of_three_answers_counts_too():
    everyone, first, second = np.ones(61, dtype=bool), np.arange(61) < 30, np.arange(61) > 30
    after = merge_small_groups(np.column_stack([everyone, first, second]), np.zeros(61, int), K)
    assert list(after.sum(axis=0)) == [60, 30, 30]


def test_two_outcomes_whose_missing_rows_differ_by_one_or_two():
    sites = trials([300, 250, 200, 400])
    for number, frame in enumerate(sites.values()):
        frame["z"] = (frame.y + frame.age / 10).mask(frame.index < 1 + number % 2)
    other = OVERALL | {"outcome": {"column": "z", "type": "continuous"}, "pooling": "common"}
    both = plan(y=OVERALL | {"pooling": "common"}, z=other)
    guarded, plain = (trialweave.run(both, local=sites, policy=p).analyses for p in (None, "open"))
    assert guarded["y"].n == guarded["z"].n == plain["z"].n == 1144
    for name in "yz":
        ours, theirs = (each[name].estimates["overall"] for each in (guarded, plain))
        assert abs(ours.estimate - theirs.estimate) < 0.2 * theirs.se


def people_in(studies, sites, analysis="overall"):
    return studies["a"].cohort("", sites.rows(analysis).digest())


def differences_by_arm(first, second):
    """Between two cohorts' (arm, outcome) pairs, as an observer of their sums would see it."""
    pairs = [set(zip(each.treatment, each.outcome, strict=True)) for each in (first, second)]
    return Counter(arm for arm, _ in pairs[0] ^ pairs[1])


FRAME = trial(300, 1)
OLDEST = FRAME.age.max()
EDITS = {
    "a filter that leaves out one person": (FRAME, {"cohort": {"age": {"max": OLDEST - 0.01}}}),
    "a row removed": (FRAME.iloc[1:], {}),
    "a row added": (pd.concat([FRAME, trial(1, 9)]), {}),
    "a value corrected": (FRAME.assign(y=FRAME.y.where(FRAME.index != 7, 0.123)), {}),
    "rows reordered, less one": (FRAME.iloc[::-1].iloc[1:], {}),
    "many of one arm and one of the other": (
        FRAME.drop([*FRAME.index[FRAME.arm == 0][:20], FRAME.index[FRAME.arm == 1][0]]),
        {},
    ),
    "a column renamed": (
        FRAME.iloc[1:].rename(columns={"y": "z"}),
        {"outcome": {"column": "z", "type": "continuous"}},
    ),
}


@pytest.mark.parametrize("edit", EDITS)
def test_a_later_plan_that_comes_close_sets_people_aside(tmp_path, edit):
    sites = Consortium(tmp_path, {"a": FRAME})
    first = people_in(sites.approve(plan(overall=OVERALL)), sites)
    frame, options = EDITS[edit]
    sites.restart("a", frame)
    studies = sites.approve(plan(title="Later", overall=OVERALL | options))
    differences = differences_by_arm(first, people_in(studies, sites))
    assert min(differences[0], differences[1]) >= K
    assert 2 * K <= studies["a"].set_aside < 4 * K
    assert "set aside" in sites.log("a")[-1].detail


@pytest.mark.parametrize("options", [{"moderators": "age"}, {"cohort": {"sex": "F"}}])
def test_a_later_plan_on_the_same_or_quite_other_people_loses_nobody(tmp_path, options):
    sites = Consortium(tmp_path, {"a": FRAME})
    sites.approve(plan(overall=OVERALL))
    sites.restart("a", FRAME.iloc[::-1])
    assert sites.approve(plan(overall=OVERALL | options))["a"].set_aside == 0
