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
from trialweave_site.release.cells import cell_counts
from trialweave_site.release.overlaps import NO_ARM, Overlaps

K = 5
OVERALL = {"method": "two-stage"}


def merged(membership, arms, populations=None, cells=()):
    overlaps = Overlaps(arms, populations or [""] * membership.shape[1], cells, K)
    return overlaps.merged(membership, np.random.default_rng(0))


@settings(derandomize=True, deadline=None, max_examples=300)
@given(
    st.integers(0, 10**6),
    st.integers(1, 150),
    st.lists(st.tuples(st.floats(0, 1), st.booleans()), min_size=1, max_size=5),
)
def test_every_group_that_a_difference_isolates_could_be_shown(seed, n, sets):
    random, (losses, populations) = np.random.default_rng(seed), zip(*sets, strict=True)
    before = random.random((n, len(sets))) > np.power(losses, 3)
    arms, events = random.integers(2, size=n), random.random(n) < 0.3
    after = merged(before, arms, populations, [(frozenset(range(len(sets))), events)])
    assert not (after & ~before).any()
    for arm in (0, 1):
        people = (arms == arm) & after.any(axis=1)
        for pattern in np.unique(after[people], axis=0):
            group = people & (after == pattern).all(axis=1)
            if people.sum() < K:
                assert len(set(zip(populations, pattern, strict=True))) == len(set(populations))
                continue
            assert group.sum() >= K
            is_a_whole_set = (group[people] == after[people].T).all(axis=1).any()
            if events[people].sum() >= K and not is_a_whole_set:
                assert not 0 < events[group].sum() < K


def test_nobody_is_dropped_where_sets_already_differ_enough():
    membership = np.ones((60, 2), dtype=bool)
    membership[:10, 1] = False
    assert (merged(membership, np.arange(60) % 2) == membership).all()


def test_a_target_does_not_differ_from_its_own_trial_by_one_person():
    membership, arms = np.ones((41, 2), dtype=bool), np.append(np.arange(40) % 2, NO_ARM)
    membership[-1, 0] = False
    assert list(merged(membership, arms, ["a cohort", "everyone"]).sum(axis=0)) == [40, 40]


def test_a_difference_of_three_answers_counts_too():
    everyone, first, second = np.ones(61, dtype=bool), np.arange(61) < 30, np.arange(61) > 30
    after = merged(np.column_stack([everyone, first, second]), np.zeros(61, int), [0, 1, 2])
    assert after[:, 0].sum() - after[:, 1:].sum() == K


@pytest.mark.parametrize("sizes", [[300] + [16] * 6, [300] + [8] * 6])
def test_subgroups_take_nobody_from_the_main_analysis(sizes):
    by_sex = {sex: OVERALL | {"cohort": {"sex": sex}} for sex in "FM"}
    results = trialweave.run(plan(main=OVERALL, **by_sex), local=trials(sizes)).analyses
    assert results["main"].n > sum(sizes) - 4 * K  # the anchor holds a few back
    assert not results["main"].sites_left_out


def test_the_people_outside_a_subgroup_show_no_small_count_of_events(tmp_path):
    frame = trial(400, 3, binary=True)
    frame.loc[frame.age > 70, "y"] = 1
    frame.loc[frame.age[frame.arm == 1].idxmax(), "y"] = 0
    sites = Consortium(tmp_path, {"a": frame})
    younger = OVERALL | {"cohort": {"age": {"max": 70}}}
    studies = sites.approve(plan(binary=True, overall=OVERALL, younger=younger))
    everyone, some = (people_in(studies, sites, name) for name in ("overall", "younger"))
    assert len(everyone) == 400
    tables = [cell_counts(each.treated, each.event) for each in (everyone, some)]
    assert not any(0 < count < K for count in tables[0] - tables[1])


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
