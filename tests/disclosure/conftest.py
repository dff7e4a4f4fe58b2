import pytest

from audit.recording import recorded_run
from audit.sites import plan, sites
from audit_plans import ANALYSES

SITES = sites([120, 90, 60, 6])


@pytest.fixture(scope="session")
def audited():
    """What each analysis of `audit_plans` asks, run when first needed."""
    runs = {}

    def asked(name):
        if name not in runs:
            outcome, options = ANALYSES[name]
            runs[name] = recorded_run(plan(outcome, {"only": options}), SITES)[1]
        return runs[name]

    asked.sites = SITES
    return asked
