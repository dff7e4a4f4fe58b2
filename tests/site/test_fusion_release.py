"""What fusion's answers hide, even from a member that aims its model at someone."""

from dataclasses import replace

import numpy as np
import pytest

from audit.decoding import exact_sum
from audit.recording import asked_again, on_other_rows, recorded_run
from audit.sites import plan, sites
from trialweave_numerics.fusion.sums import answered
from trialweave_protocol.bases import Basis, Combination, Ramp
from trialweave_protocol.operations.contrasts import LONGEST, Regression
from trialweave_protocol.regressors import Regressors
from trialweave_site.operations import observational

SITES = sites([200], target=500)
FUSION = {"only": {"method": "fusion", "observational": "target"}}


@pytest.fixture(scope="module")
def asked():
    every = recorded_run(plan("binary", FUSION), SITES)[1]
    return {(each.site, each.request.operation): each for each in every}


def with_fields(asked, **fields):
    request = asked.request.model_copy(update=fields)
    return replace(asked, admitted=replace(asked.admitted, request=request))


def oldest(cohort):
    """The person, and a term that is 1 for them alone."""
    ages = np.sort(cohort.covariates[:, 0])
    return cohort.covariates[:, 0].argmax(), (Ramp(covariate=0, low=ages[-2], high=ages[-1]),)


def moved_by_one_event(asked, person):
    """Each block of figures, in standard deviations of its noise."""
    cohort, request = asked.cohort, asked.request
    flipped = np.abs(cohort.outcome - (np.arange(len(cohort)) == person))
    moves = exact_sum(asked, replace(cohort, outcome=flipped, memory={})) - exact_sum(asked, cohort)
    return np.split(moves / request.parts(), np.cumsum([len(each) for each in request.layout()]))


@pytest.mark.parametrize("loss", ["residual", "within", "arms"])
def test_columns_that_all_point_at_one_person_show_no_more_of_them(asked, loss):
    honest = asked["s0", "contrast"]
    person, term = oldest(honest.cohort)
    loadings = np.array([[1.0] + [0] * 9, [0] + [1e4] * 9])
    columns = Regressors(basis=Basis(terms=((), term)), loadings=loadings)
    aimed = with_fields(
        honest, regressions=(Regression(loss=loss, columns=columns, reach=(2,) * 10),)
    )
    assert np.linalg.norm(moved_by_one_event(aimed, person)[3]) <= LONGEST * 1.01
    unlimited = with_fields(aimed, scales=aimed.request.scales.model_copy(update={"limit": None}))
    assert np.linalg.norm(moved_by_one_event(unlimited, person)[3]) > 1000


def test_nor_does_an_outcome_model_that_is_the_arm_but_for_one_person(asked):
    honest = asked["s0", "contrast"]
    frame = SITES["s0"].assign(bmi=20.0 + SITES["s0"].arm)
    frame.loc[frame.age.idxmax(), "bmi"] += 0.5
    arm = Combination(terms=((Ramp(covariate=1, low=0, high=100),),), coefficients=(1e4,))
    aimed = with_fields(honest, predictors=(arm, arm))
    aimed = replace(aimed, study=on_other_rows(honest.study, frame, 0))
    assert abs(moved_by_one_event(aimed, oldest(aimed.cohort)[0])[0][1]) < 2


@pytest.mark.parametrize("where", [("s0", "propose-modifiers"), ("target", "fit-observational")])
def test_terms_are_chosen_on_shifted_outcomes(asked, monkeypatch, where):
    search, seen = observational.outcome_terms, []

    def noting(library, covariates, contrast, outcome, *rest):
        seen.append(outcome)
        return search(library, covariates, contrast, outcome, *rest)

    monkeypatch.setattr(observational, "outcome_terms", noting)
    each = asked[where]
    studies = [on_other_rows(each.study, SITES[each.site], secret) for secret in range(5)]
    answers = [asked_again(each, study) for study in studies]
    assert all(np.std(outcome - outcome.round()) > 0.1 for outcome in seen)
    models = [answer.effect if each.site == "s0" else answer.difference for answer in answers]
    assert len({model.basis.terms for model in models}) > 1


def test_a_level_that_few_people_have_is_in_no_model():
    rare = SITES["target"].assign(sex=np.where(np.arange(500) < 3, "M", "F"))
    rare.loc[:2, "y"] = 1
    every = recorded_run(plan("binary", FUSION), SITES | {"target": rare})[1]
    (models,) = (each.answer for each in every if each.request.operation == "fit-observational")
    for model in (models.prognosis, models.propensity, models.difference):
        assert all(term[0].covariate != 2 for term in model.basis.terms if len(term) == 1)


def test_a_regression_allows_for_the_noise_in_its_sums(asked):
    """The noise moves the estimate by as much as its variance was widened."""
    each = asked["s0", "contrast"]
    exact, parts = exact_sum(each, each.cohort), each.request.parts()

    def estimate(values, noise):
        moments = answered(each.request, values, noise, 200).regressions[0].moments
        covariance = np.linalg.inv(moments.gram[1:5, 1:5])
        return covariance @ moments.cross[1:5], np.trace(covariance)

    plain, narrow = estimate(exact, 0 * parts)
    draws = np.random.default_rng(0).normal(size=(200, len(parts)))
    noisy = [estimate(exact + parts * draw, parts) for draw in draws]
    moved = np.mean([np.square(values - plain).sum() for values, _ in noisy])
    assert 0.7 < (np.mean([wide for _, wide in noisy]) - narrow) / moved < 1.6
