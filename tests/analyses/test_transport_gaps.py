"""Transport where sites lack a covariate. The effect is 0.5 + 1 per decade of age beyond 60."""

import numpy as np
import pytest

import missing_data
from analyses.transport_helpers import assert_near, effect, moved
from simulated import COVARIATES, analyse, trial
from trialweave.analyses.steps import Failure

WITH_FRAILTY = COVARIATES | {"frailty": {"type": "number"}}


def people(n, seed, mean_age=60):
    """Frailty foretells age, with a correlation of 0.7."""
    rows = trial(n, seed, slope=1, mean_age=mean_age)
    return rows.assign(frailty=rows.age + np.random.default_rng([seed, 1]).normal(0, 10, n))


def truth(*target):
    return 0.5 + (np.concatenate([each.age for each in target]).mean() - 60) / 10


def test_a_trial_without_a_modifier_is_kept_and_its_other_covariates_speak_for_it():
    sites = {name: people(3000, seed) for seed, name in enumerate("abc")}
    sites |= {"c": sites["c"].drop(columns="age"), "clinic": people(6000, 4).query("frailty > 60")}
    result = analyse(sites, covariates=WITH_FRAILTY, method="transport", target="clinic")
    assert (result["n"], result["sites_left_out"]) == (9000, {})
    assert result["trials"]["c"]["weight"] > 0.2
    assert_near(effect(result), truth(sites["clinic"]), 0.04)
    assert any("the age that the other trials predict" in each for each in result["warnings"])


def test_it_counts_for_little_where_trials_differ_in_what_it_lacks():
    sites = {"a": people(900, 1, 54), "b": people(900, 2, 64), "clinic": people(2000, 4, 61)}
    result = moved(sites | {"c": people(900, 3, 72).assign(age=np.nan)})
    assert 0 < result["trials"]["c"]["weight"] < 0.05
    assert_near(effect(result), truth(sites["clinic"]), 0.1)


def test_tiny_trials_that_lack_a_category_are_not_taken_for_its_first_level():
    sites = {f"s{place:02}": people(10, place) for place in range(30)} | {"a": people(300, 40)}
    sites = {
        name: each.assign(y=each.y + 4 * each.arm * (each.sex == "M"))
        for name, each in sites.items()
    }
    lacking = {name: each.assign(sex=np.nan) for name, each in sites.items() if name != "a"}
    target = {"clinic": people(2000, 50)}
    whole, kept = (effect(moved(sites | each | target)) for each in ({}, lacking))
    assert kept["estimate"] == pytest.approx(whole["estimate"], abs=0.35)


def test_a_site_of_the_target_without_a_modifier_is_kept_too():
    clinic, ward = people(3000, 2), people(6000, 3).query("frailty > 60")
    sites = {"a": people(3000, 1), "clinic": clinic, "ward": ward.drop(columns="age")}
    result = moved(sites, covariates=WITH_FRAILTY, target={"sites": ["clinic", "ward"]})
    assert result["n_target"] == len(clinic) + len(ward)
    # At the clinic's mean age, the ward would take 0.28 from it.
    assert effect(result)["estimate"] == pytest.approx(truth(clinic, ward), abs=0.12)


@pytest.mark.parametrize(
    ("site", "message"), [("a", "No trial has age"), ("clinic", "clinic: age")]
)
def test_a_covariate_that_one_side_wholly_lacks_is_refused(site, message):
    sites = {"a": people(200, 1), "clinic": people(200, 2)}
    with pytest.raises(Failure, match=message + r".*list `covariates` without it"):
        moved(sites | {site: sites[site].assign(age=np.nan)})


def test_a_target_with_gaps_is_as_uncertain_as_its_people_who_have_the_modifier():
    sites, clinic = {"a": people(3000, 1)}, people(240, 2)
    gaps = clinic.assign(age=clinic.age.where(clinic.index < 80))
    kept, few = (
        effect(moved(sites | {"clinic": each}, policy="open")) for each in (gaps, clinic[:80])
    )
    assert kept["se"] == pytest.approx(few["se"], rel=0.05)


def test_a_small_target_with_gaps_does_not_send_the_weights_after_chance():
    """Its features' means are far off by luck. Matching them closely failed it for overlap."""
    design = missing_data.DESIGNS["transport"]
    ((error, se, _),) = missing_data.errors(design, range(20066, 20067), 752886517).values()
    assert abs(error) < 3 * se
