"""How the default scores and weights its candidates."""

from dataclasses import replace
from typing import get_args

import numpy as np
import pytest
from scipy.special import softmax

import trialweave
from fusion_designs import DESIGNS, fusion, wu_yang
from trialweave.analyses.fusion import auto
from trialweave_protocol.plan.fusion import Estimator

LINEAR = DESIGNS["linear"]
PUBLISHED = [name for name in get_args(Estimator) if name != "auto"]


def pair(kind, seed=0, registry=3000, design=LINEAR):
    random = np.random.default_rng(seed)
    return {"trial": design.sample(300, random), "registry": design.sample(registry, random, kind)}


def with_candidates(design, sites, policy=None, **analyses):
    """The results, and each of the default's candidates at the trial's people."""
    effects, weighted = {}, auto._weighted
    covariates = sites["trial"].filter(like="x").to_numpy()

    def noting(scored, compared):
        terms = compared.frame.basis.evaluate(covariates)
        effects.update({name: terms @ each.coefficients for name, each in scored.items()})
        return weighted(scored, compared)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(auto, "_weighted", noting)
        plan = design.plan(f=fusion(), **analyses)
        return trialweave.run(plan, local=sites, policy=policy), effects


def on_quadratic(policy, names=()):
    """Wu and Yang's design, whose bias is x, with the named estimators by themselves too."""
    random = np.random.default_rng(2)
    sites = {"trial": wu_yang(1500, random, True), "registry": wu_yang(6000, random, False)}
    others = {name: fusion(name) for name in names}
    return sites["trial"], *with_candidates(replace(LINEAR, width=1), sites, policy, **others)


@pytest.fixture(scope="module")
def quadratic():
    return on_quadratic("standard")


@pytest.fixture(scope="module")
def without_noise():
    return on_quadratic("open", PUBLISHED)


def test_the_default_is_the_weighted_average_of_all_its_candidates(quadratic):
    trial, results, effects = quadratic
    candidates = results.analyses["f"].candidates
    assert set(candidates) == {*PUBLISHED, "trials-alone", "bayesian"}
    assert sum(each.weight for each in candidates.values()) == pytest.approx(1)
    mixed = sum(each.weight * effects[name] for name, each in candidates.items())
    assert results.predict(trial, "f").cate.to_numpy() == pytest.approx(mixed)


def test_weights_fall_exponentially_with_held_out_loss(quadratic):
    result = quadratic[1].analyses["f"]
    losses = np.array([each.held_out_loss for each in result.candidates.values()])
    prior = [9 if name == "bayesian" else 1 for name in result.candidates]
    weights = [each.weight for each in result.candidates.values()]
    scale = -np.polyfit(losses, np.log(weights) - np.log(prior), 1)[0]
    assert weights == pytest.approx(softmax(np.log(prior) - scale * losses))
    # The trial's error variance is 1.25, so that of its average effect is 5/1500.
    assert scale == pytest.approx(1500 / 5 / 8, rel=0.1)


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_candidate_is_close_to_the_estimator_by_itself(without_noise, name):
    trial, results, effects = without_noise
    gap = effects[name] - results.predict(trial, name).cate
    # The effect's variance is 1.4. A candidate smooths the steps between strata.
    assert np.mean(gap**2) < (0.1 if name in ("shrinkage", "propensity-strata") else 0.01)


def test_estimators_whose_assumptions_fail_get_no_weight(quadratic):
    candidates = quadratic[1].analyses["f"].candidates
    # Both take the bias to be constant at most, and `kallus` rightly takes it to be linear.
    assert candidates["confounding-function"].weight < 0.001
    assert candidates["propensity-strata"].weight < 0.001
    assert candidates["kallus"].weight > 0.02


def test_held_out_loss_estimates_each_candidates_error():
    estimated, real = [], []
    for seed in range(6):
        sites = pair("non-linear" if seed % 2 else "constant", seed, 1500)
        results, effects = with_candidates(LINEAR, sites)
        truth = LINEAR.truth(sites["trial"].filter(like="x").to_numpy())
        errors = {name: np.mean((each - truth) ** 2) for name, each in effects.items()}
        for name, each in results.analyses["f"].candidates.items():
            estimated.append(each.held_out_loss)
            real.append(errors[name] - errors["trials-alone"])
    assert np.corrcoef(real, estimated)[0, 1] > 0.85
    assert 0.7 < np.polyfit(real, estimated, 1)[0] < 1.15


def test_kallus_reads_no_rounding_error_where_trials_of_one_level_differ():
    design, random = DESIGNS["clinic"], np.random.default_rng(1)
    sites = {"registry": design.sample(3000, random, "none")}
    for name, shift in (("low", -2), ("middle", 0), ("high", 2)):
        trial = design.sample(900, random).query("x3 == 'b'")
        sites[name] = trial.assign(y=trial.y + shift * trial.arm)
    found = trialweave.run(design.plan(f=fusion("kallus")), local=sites).predict(sites["registry"])
    assert found.cate.abs().max() < 6
    # A level that no trial has gets one person's worth of information.
    assert found.se.max() < 20


@pytest.mark.parametrize("lacking", ["a level", "two levels", "a second measurement"])
def test_what_the_trial_cannot_see_is_not_taken_from_rounding_error(lacking):
    design, random = DESIGNS["clinic"], np.random.default_rng(1)
    sites = {"trial": design.sample(900, random), "registry": design.sample(3000, random, "none")}
    if lacking == "a second measurement":
        sites = {name: frame.assign(x5=frame.x0) for name, frame in sites.items()}
    else:
        sites["trial"] = sites["trial"].query("x3 != 'a'" if lacking == "a level" else "x3 == 'b'")
    names = ["auto", "elastic", "kallus", "r-learner", "confounding-function"]
    results = trialweave.run(design.plan(**{name: fusion(name) for name in names}), local=sites)
    registry = sites["registry"]
    truth = design.truth(
        registry.filter(like="x").assign(x3=registry.x3.map("abc".index)).to_numpy()
    )
    for name in names:
        found = results.predict(registry, name)
        # The effect's variance is 0.55.
        assert np.mean((found.cate - truth) ** 2) < 0.7, name
        assert not found.se.max() > 20, name


def test_a_registry_too_small_for_a_network_keeps_the_candidates_that_it_has_room_for():
    plan = LINEAR.plan(f=fusion(), cornet=fusion("cornet"))
    results = trialweave.run(plan, local=pair("none", registry=90))
    candidates = set(results.analyses["f"].candidates)
    assert {"bayesian", "shrinkage", "kallus"} <= candidates
    assert "cornet" not in candidates
    assert "too few people for a network" in results.failed["cornet"].error


def test_clusters_rule_out_the_estimators_that_take_people_to_be_independent():
    sites = pair("none", registry=600)
    sites["trial"]["ward"] = np.arange(300) // 6 * 2 + sites["trial"].arm
    result = trialweave.run(LINEAR.plan(f=fusion(cluster="ward")), local=sites).analyses["f"]
    assert set(PUBLISHED) - set(result.candidates) == {"cornet", "propensity-strata"}
