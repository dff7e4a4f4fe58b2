"""A site holds no more than one copy of its people's covariates for a plan."""

import gc
import weakref

import pytest

import trialweave
from consortium import Consortium, numbers_in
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


def test_designs_in_32_bits_give_the_same_results(monkeypatch):
    sites = {"a": trial(400, 0), "b": trial(300, 2), "clinic": trial(300, 1)[["age", "sex"]]}
    whole = plan(a={"method": "cate"}, b={"method": "transport", "target": "clinic"})
    wide = trialweave.run(whole, local=sites, policy="open").to_dict()["analyses"]
    monkeypatch.setattr("trialweave_numerics.tall_matrices._MOST_WIDE_CELLS", 0)
    narrow = trialweave.run(whole, local=sites, policy="open").to_dict()["analyses"]
    for name, part in ("a", "estimates"), ("a", "diagnostics"), ("b", "estimates"):
        wanted = numbers_in(wide[name][part])
        assert numbers_in(narrow[name][part]) == pytest.approx(wanted, rel=1e-4, abs=1e-6)


def test_what_another_analysis_left_in_memory_changes_no_digit():
    sites = {"a": trial(400, 0), "b": trial(300, 2), "clinic": trial(300, 1)[["age", "sex"]]}
    transport = {"method": "transport", "target": "clinic"}
    wanted = {"x": TWO_STAGE, "y": {"method": "cate"}, "z": transport}
    others = {
        "a": TWO_STAGE | {"moderators": ["sex"], "adjust": ["age"]},
        "b": {"method": "cate", "aggregation": "none"},
        "c": transport | {"weights": "learned"},
    }
    alone, after = (
        trialweave.run(plan(**each), local=sites).to_dict()["analyses"]
        for each in (wanted, others | wanted)
    )
    assert {name: after[name] for name in wanted} == alone
