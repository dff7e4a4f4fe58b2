import pytest

from audit.recording import recorded_run
from audit.sites import plan, sites
from audit_plans import ANALYSES, AT_TINY_TRIALS, WITH_GAPS, WITHOUT_BMI

SITES, TINY_SITES = sites([120, 90, 60, 6]), sites([8] * 5, target=8)


def with_gaps(frame):
    lost, unknown = frame.index % 4 == 1, frame.index % 8 < 2
    leaves = (frame.y == 0) & (frame.bmi > 29)
    frame = frame.assign(days=frame.days.mask(leaves, 1 + frame.index % 200))
    outcomes = {name: frame[name].mask(lost) for name in ("y", "score", "days")}
    return frame.assign(**outcomes, age=frame.age.mask(unknown))


def sites_of(name):
    if name in WITH_GAPS:
        return {site: with_gaps(frame) for site, frame in SITES.items()}
    if name in WITHOUT_BMI:
        return SITES | {"s1": SITES["s1"].drop(columns="bmi")}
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
