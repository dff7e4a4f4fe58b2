"""The release rules spare work on many rows and columns, but decide as their plain forms do."""

from itertools import combinations

import numpy as np
import pytest

from trialweave_protocol.variables import Rows
from trialweave_site.cohort.cohort import Cohort
from trialweave_site.release.bases import high_leverages, leverage, thin_terms
from trialweave_site.release.policy import tightest
from trialweave_site.release.rarities import without_rarities
from trialweave_site.release.steering import singles_out
from trialweave_site.release.terms import withheld_terms

POLICY = tightest("standard")
SEEDS = range(10)


def cohort_of(covariates, random, levels=0):
    n, width = covariates.shape
    kind = {"type": "category", "levels": list(range(levels))} if levels else {"type": "number"}
    rows = Rows.model_validate(
        {
            "treatment": {"column": "arm", "treated": 1, "control": 0},
            "outcome": {"column": "y", "type": "continuous"},
            "covariates": {f"x{place}": kind for place in range(width)},
            "moderators": ["x0"],
        }
    )
    people, arms = np.arange(n), random.integers(2, size=n) * 1.0
    return Cohort(rows, people, arms, random.normal(size=n), covariates, people < 0, people)


def with_outliers(random):
    """Columns whose last row is from a little to very far out."""
    columns = random.normal(size=(301, 40))
    columns[-1] = np.geomspace(10, 120, 40)
    return columns


@pytest.mark.parametrize("seed", SEEDS)
def test_thin_terms_are_those_with_a_small_count(seed):
    random = np.random.default_rng(seed)
    design, treated = (random.random((203, 60)) < np.linspace(0, 0.1, 60)), random.random(203) < 0.5
    counts = np.array([design[treated].sum(axis=0), design[~treated].sum(axis=0)])
    expected = ((counts > 0) & (counts < 5)).any(axis=0)
    assert 0 < expected.sum() < 60
    for heights in (design * 1.0, 1.0 - design):
        assert thin_terms(heights, treated, POLICY).tolist() == expected.tolist()


@pytest.mark.parametrize("seed", SEEDS)
def test_whoever_dominates_a_column_is_found(seed):
    random = np.random.default_rng(seed)
    columns = with_outliers(random)
    squares = np.square(columns - np.median(columns, axis=0))
    expected = squares[-1] > 0.8 * squares.sum(axis=0)
    assert 0 < expected.sum() < 40
    assert singles_out(columns, POLICY).tolist() == expected.tolist()
    cohort = cohort_of(columns.copy(), random)
    tamed = without_rarities(cohort, POLICY).covariates
    assert (tamed != columns).any(axis=0).tolist() == expected.tolist()
    assert np.array_equal(cohort.covariates, columns)
    for design in np.hsplit(columns, 20):
        every, high = leverage(design), high_leverages(design, 0.8)
        assert high[high >= 0.8] == pytest.approx(every[every >= 0.8])


@pytest.mark.parametrize("seed", SEEDS)
def test_an_anchors_kept_levels_make_no_small_cell_with_each_other(seed):
    random = np.random.default_rng(seed)
    cohort = cohort_of(random.choice(3, (503, 12), p=[0.6, 0.27, 0.13]) * 1.0, random, levels=3)
    withheld = withheld_terms(cohort, POLICY, anchoring=True).main
    assert 0 < len(withheld) < 20
    kept = np.reshape(~np.isin(cohort.rows.terms, withheld), (12, 2))
    groups = [
        np.where(np.append(False, own)[values], values, 0)
        for values, own in zip(cohort.covariates.T.astype(int), kept, strict=True)
    ]
    groups[0] = 2 * groups[0] + cohort.treated  # the moderator's tables are by arm
    for first, second in combinations(groups, 2):
        assert np.unique([first, second], axis=1, return_counts=True)[1].min() >= 5
