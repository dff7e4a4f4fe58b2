"""The people who lack an outcome, as an operation sees them, and the plan's options for them."""

import numpy as np
import pytest

from simulated import plan, trial
from trialweave.running import read_plan
from trialweave_protocol.errors import InputError
from trialweave_protocol.policies import POLICIES
from trialweave_site.cohort.dataset import Dataset
from trialweave_site.release.study import Study
from trialweave_site.site import Site


def cohort_of(frame, **options):
    contract = read_plan(plan(only={"method": "cate", **options})).contract()
    rows = contract.permits[0].rows
    site = Site("a", Dataset.bare(frame, [rows], "a"), None, None, b"secret")
    return Study(site, contract, POLICIES["standard"]).trials[""][rows.digest()].cohort


@pytest.fixture(scope="module")
def frame():
    frame = trial(80, 1).assign(centre=np.arange(80) // 10)
    frame.loc[:14, "y"] = np.nan
    frame.loc[12:17, "age"] = np.nan
    return frame


def test_those_without_an_outcome_are_kept_beside_the_cohort(frame):
    cohort = cohort_of(frame)
    assert sorted(cohort.unobserved.people) == list(range(15))
    everyone = cohort.randomised()
    assert everyone.observed.tolist() == [True] * 65 + [False] * 15
    np.testing.assert_array_equal(everyone.covariates[:, 0], frame.age[everyone.people])
    assert len(set(everyone.chance)) == 1
    assert len(cohort_of(frame, missing_covariates="drop").unobserved) == 12
    assert cohort.take(slice(10)).unobserved is None


def test_they_change_nobody_elses_lot_or_cluster(frame):
    kept = cohort_of(frame, cluster="centre")
    ignored = cohort_of(frame, cluster="centre", missing_outcomes="ignore")
    assert ignored.unobserved is None
    for name in ("people", "lot", "cluster"):
        np.testing.assert_array_equal(getattr(kept, name), getattr(ignored, name))
    everyone = kept.randomised()
    assert len(set(zip(everyone.cluster, frame.centre[everyone.people], strict=True))) == 8
    assert set(everyone.cluster) == set(range(8))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (
            {"method": "fusion", "observational": "a", "missing_outcomes": "jump-to-reference"},
            "use",
        ),
        ({"method": "network", "missing_outcomes": "jump-to-reference"}, "not for network"),
        ({"method": "aggregate", "table": "t.csv", "missing_covariates": "drop"}, "no people"),
        ({"method": "two-stage", "missing_outcomes": "imputed"}, "impute"),
    ],
)
def test_a_handling_that_makes_no_sense_is_refused(options, words):
    with pytest.raises(InputError, match=words):
        read_plan(plan(only=options))
