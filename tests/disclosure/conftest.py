import pytest

from audit.recording import recorded_run
from audit.sites import plan, sites
from audit_plans import ANALYSES, AT_TINY_TRIALS

SITES, TINY_SITES = sites([120, 90, 60, 6]), sites([8] * 5, target=8)


def sites_of(name):
    return TINY_SITES if name in AT_TINY_TRIALS else SITES


@pytest.fixture(scope="session")
def audited():
    """What each analysis of `audit_plans` asks, run when first needed."""
    runs = {}

    def asked(name):
        if name not in runs:
            outcome, options = ANALYSES[name]
            runs[name] = recorded_run(plan(outcome, {"only": options}), sites_of(name))[1]
        return runs[name]

    asked.sites = sites_of
    return asked
