"""The default policy must not get in the way of ordinary analyses."""

import pytest

import trialweave
from ordinary_work import CASES, costs, plan_of, sites_of


@pytest.mark.parametrize(
    ("name", "value", "se", "slack"),
    [("colorectal", -0.1057, 0.0344, 0.2), ("psoriasis", 5.216, 0.311, 1)],
)
def test_every_trial_counts_and_the_estimate_is_near_rs(shared_data, name, value, se, slack):
    """R's stratified fits. Psoriasis has only 11 events on placebo, so one event is 0.3 SE."""
    sites = sites_of(CASES[name], shared_data)
    result = trialweave.run(plan_of(CASES[name], "common"), local=sites).analyses["only"]
    arm = CASES[name].treatment[0]
    assert set(result.trials) == {site for site in sites if sites[site][arm].nunique() == 2}
    assert result.estimates["overall"].estimate == pytest.approx(value, abs=slack * se)


def test_an_interaction_with_a_long_tailed_number_keeps_the_promise(shared_data):
    found = [each for each in costs(CASES["nsw-earnings"], shared_data, 30) if ":" in each.key]
    assert len(found) == 3
    assert all(each.gap < each.limit for each in found)
