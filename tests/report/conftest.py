import pytest

import simulated
import trialweave


@pytest.fixture(scope="package")
def run():
    """A real run with a binary outcome: one site is too small to stand alone, one has one arm."""
    sites = simulated.trials([700, 600, 500, 400, 14], binary=True, slope=0.9)
    sites["one_arm"] = simulated.trial(100, 9, binary=True).assign(arm=1)
    plan = simulated.plan(
        binary=True,
        by_age={"method": "two-stage", "moderators": ["age"]},
        there={"method": "transport", "target": "s01"},
    )
    return trialweave.run(plan, local=sites)
