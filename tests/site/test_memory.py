"""A site holds no more than one copy of its people's covariates for a plan."""

import gc
import weakref

import pytest

from consortium import Consortium
from simulated import plan, trial
from trialweave_site.cohort import dataset

TWO_STAGE = {"method": "two-stage", "moderators": ["age", "sex"]}


@pytest.mark.parametrize(("gaps", "copies"), [(0, 1), (20, 2)])
def test_analyses_of_the_same_people_share_their_covariates(tmp_path, gaps, copies):
    rows = trial(200, 0)
    rows["age"] = rows.age.mask(rows.index < gaps)
    whole = plan(a=TWO_STAGE | {"missing_covariates": "drop"}, b={"method": "cate"})
    populations = Consortium(tmp_path, {"a": rows}).approve(whole)["a"].trials[""].values()
    assert len(populations) > 1
    assert len({id(each.cohort.covariates) for each in populations}) == copies


def test_the_order_of_a_regression_s_terms_costs_no_copy(tmp_path):
    whole = plan(a=TWO_STAGE | {"moderators": ["sex"], "adjust": ["age"]}, b={"method": "cate"})
    study = Consortium(tmp_path, {"a": trial(200, 0)}).approve(whole)["a"]
    assert len({id(each.cohort.covariates) for each in study.trials[""].values()}) == 1


def test_a_target_keeps_no_rows_but_its_cohorts(tmp_path, monkeypatch):
    read, made = dataset.covariate_matrix, []

    def noting(*arguments):
        made.append(weakref.ref(matrix := read(*arguments)))
        return matrix

    monkeypatch.setattr(dataset, "covariate_matrix", noting)
    sites = {"a": trial(100, 0), "clinic": trial(100, 1)[["age", "sex"]]}
    whole = plan(a=TWO_STAGE, b={"method": "transport", "target": "clinic"})
    studies = Consortium(tmp_path, sites).approve(whole)
    gc.collect()
    assert studies["clinic"].absent[""]
    held = {id(each.cohort.covariates) for s in studies.values() for each in s.trials[""].values()}
    assert made
    assert all(each() is None or id(each()) in held for each in made)
