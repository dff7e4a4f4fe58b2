"""A flow chart has every arm, and its numbers are the files' own."""

import re

import numpy as np
import pandas as pd
import pytest

import simulated
import trialweave
from report.examples import parts_of


def network(count, policy, **sections):
    """Each trial lacks an arm or has hardly anyone in it, and a tenth have no outcome."""
    arms, sites = [f"dose {place}" for place in range(count)], {}
    for place in range(3):
        random, frame = np.random.default_rng(place), simulated.trial(600, place)
        frame["arm"] = random.choice([a for a in arms if count == 2 or a != arms[place]], 600)
        frame["early"] = frame.y + random.normal(size=600)
        frame.loc[random.random(600) < 0.1, "y"] = np.nan
        sites[f"s{place}"] = frame
    sites["s0"].loc[:2, ["arm", "y"]] = arms[0], 1.0
    plan = simulated.plan(only={"method": "network"})
    plan["treatment"] = {"column": "arm", "arms": {arm: arm for arm in arms}}
    return trialweave.run(plan | sections, local=sites, policy=policy), pd.concat(sites.values())


def numbers(lines):
    found = (re.match(r"≈?([\d,]+) (.*)", line) for line in lines)
    return {each[2]: int(each[1].replace(",", "")) for each in found if each}


@pytest.mark.parametrize("policy", ["open", "standard"])
@pytest.mark.parametrize("count", [2, 3, 5])
def test_a_networks_arms_add_up(count, policy):
    results, people = network(count, policy)
    chart, noise = parts_of(results, "Participant flow")[0].content, 6 * (policy != "open")
    boxes = {box.title.lower(): numbers(box.details) for box in chart.arms}
    assert list(boxes) == sorted(set(people.arm))
    for arm, box in boxes.items():
        own, aside = (
            people[people.arm == arm],
            "of those were in trials that had too few in this arm",
        )
        assert box["randomised"] == pytest.approx(len(own), abs=noise)
        assert box["randomised"] - box["lacked the outcome"] == own.y.count()
        assert box["analysed"] + box.get(aside, 0) == own.y.count()
        assert box["analysed"] == results.analyses["only"].arms[arm].n
    whole = numbers([chart.analysed.title, *chart.analysed.details])
    totals = [sum(box[step] for box in boxes.values()) for step in ("randomised", "analysed")]
    assert list(whole.values()) == totals


@pytest.mark.parametrize("policy", ["open", "standard"])
def test_a_networks_dropouts_are_analysed_in_their_arms(policy):
    outcome = {"type": "repeated", "columns": {"first": "early", "last": "y"}}
    results, _ = network(3, policy, outcome=outcome)
    chart = parts_of(results, "Participant flow")[0].content
    analysed = [numbers(box.details)["analysed"] for box in chart.arms]
    assert analysed == [arm.n for arm in results.analyses["only"].arms.values()]
    assert sum(analysed) == results.analyses["only"].n
