"""A warning says what happened, and any cure that it offers applies."""

import numpy as np
import pytest

from simulated import COVARIATES, analyse, trials

EITHER = pytest.mark.parametrize("method", ["two-stage", "one-stage"])


@EITHER
def test_a_moderator_that_is_constant_in_each_trial_is_sent_to_meta_regression(method):
    sites = {
        name: frame.assign(sex="MF"[index % 2])
        for index, (name, frame) in enumerate(trials([200] * 6).items())
    }
    warnings = analyse(sites, method=method, moderators="sex")["warnings"]
    assert any("varies with sex" in each and "trial_moderators" in each for each in warnings)
    cured = analyse(sites, method="two-stage", trial_moderators="sex")
    assert "treatment:sex[M]" in cured["estimates"]


def test_a_trial_without_interactions_is_not_said_to_lack_a_treatment_effect():
    sites = trials([200] * 3)
    sites["s01"]["sex"] = "F"
    options = {"method": "two-stage", "moderators": "sex"}
    [warning] = [w for w in analyse(sites, policy="open", **options)["warnings"] if "overall" in w]
    assert warning.startswith("In the overall estimate only")
    assert warning.endswith(": s01")
    assert list(analyse(sites, **options)["trials"]["s01"]["estimates"]) == ["overall"]


@EITHER
def test_a_level_that_no_trial_has_is_named_without_doubting_the_others(method):
    stage = COVARIATES | {"stage": {"type": "category", "levels": ["I", "II", "III"]}}
    sites = {n: d.assign(stage=np.resize(["I", "II"], 200)) for n, d in trials([200] * 3).items()}
    warnings = analyse(sites, covariates=stage, method=method, moderators="stage")["warnings"]
    assert any("stage[III]" in each and "adjusted" not in each for each in warnings)
    assert not any("trial_moderators" in each for each in warnings)


def test_too_few_trials_to_compare_casts_no_doubt_on_the_interaction():
    options = {"method": "one-stage", "moderators": "age"}
    assert not analyse(trials([200]), **options)["warnings"]
    [warning] = analyse(trials([200] * 3), **options)["warnings"]
    assert warning.startswith("Interactions are within trials as usual")
