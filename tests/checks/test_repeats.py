"""People who are alike by chance are no copies, however strongly their columns go together."""

import numpy as np
import pandas as pd
import pytest

from simulated import plan, trial
from trialweave.running import read_plan
from trialweave_site.cohort.dataset import Dataset
from trialweave_tables import read_table


def repeats(frame):
    parsed = read_plan(plan(binary=True, a={"method": "two-stage"}))
    dataset = Dataset(read_table(frame))
    return dataset.cohort(parsed.analyses["a"].rows(parsed), "").repeats[0]


@pytest.mark.parametrize(("n", "thresholds"), [(30, 1), (80, 1), (900, 1), (300, 3), (900, 3)])
def test_a_very_large_effect_makes_no_duplicates(n, thresholds):
    random = np.random.default_rng(n)
    for _ in range(10):
        arm = random.integers(0, 2, n)
        response = random.normal(3.5 * arm - 1.75)
        cut = {name: 1 * (response > at) for at, name in enumerate(["y", "y2", "y3"][:thresholds])}
        frame = pd.DataFrame({"arm": arm, **cut})
        assert repeats(frame) == 0
    frame["weight"] = random.normal(80, 15, n)
    beyond_chance = repeats(pd.concat([frame, frame[: n // 3]]).sample(frac=1, random_state=0))
    assert max(n // 3 - 12 - n // 30, 1) <= beyond_chance <= n // 3


@pytest.mark.parametrize("visits", [2, 3])
def test_a_row_for_each_visit_is_noticed_with_no_id_and_one_coarse_covariate(visits):
    people = trial(300, 0).round({"age": 0})
    noise = np.random.default_rng(0).normal(size=300 * visits)
    long = pd.concat([people] * visits).assign(y=lambda rows: rows.y + noise)
    parsed = read_plan(plan(a={"method": "two-stage", "moderators": "age"}))
    for frame, expected in (people, 0), (long, 300 * (visits - 1)):
        dataset = Dataset(read_table(frame))
        cohort = dataset.cohort(parsed.analyses["a"].rows(parsed), "")
        assert cohort.repeats[0] == expected
