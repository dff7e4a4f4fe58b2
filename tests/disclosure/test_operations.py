"""The audit of each operation by itself. A new one is enrolled without anyone listing it here."""

import json
from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest
from dp_accounting import GaussianDpEvent
from dp_accounting.pld import PLDAccountant
from pydantic import ValidationError

import toy_operations
from audit.decoding import exact_sum
from audit.recording import Asked, asked_again, on_other_rows
from audit.sites import graded, plan
from audit_plans import ANALYSES, AT_TINY_TRIALS
from trialweave.running import read_plan
from trialweave_protocol.errors import Code
from trialweave_protocol.noise import noise_per_site, own_noise
from trialweave_protocol.operations import requests
from trialweave_protocol.operations.base import (
    FixedRequest,
    SteeredRequest,
    TotalRequest,
)
from trialweave_site.release.admission import Admitted
from trialweave_site.unreleased import Contributions

each_analysis = pytest.mark.parametrize("name", ANALYSES)


def at_first_site(asked, kind):
    """One request of each permit, at the first site that answers it."""
    first, fewest = {}, min(max(len(each.cohort or ()) for each in asked), 21)
    for each in asked:
        if isinstance(each.request, kind) and each.cohort and len(each.cohort) >= fewest:
            first[each.admitted.permit.key, each.site == "target"] = each
    return list(first.values())


def test_every_operation_is_fixed_or_steered_and_in_some_audited_plan():
    permitted = {
        permit.operation
        for outcome, options in ANALYSES.values()
        for permit in read_plan(plan(outcome, {"only": options})).contract().permits_in("only")
    }
    assert permitted == requests().keys()
    assert all(issubclass(kind, FixedRequest | SteeredRequest) for kind in requests().values())


@pytest.mark.parametrize("name", AT_TINY_TRIALS)
def test_what_is_only_asked_of_tiny_trials_is_audited_too(audited, name):
    asked = {each.request.operation for each in at_first_site(audited(name), TotalRequest)}
    assert asked >= {"gauge", "regression-scores"}


def cancelling(fields):
    """Huge multiples of the same terms that add up to nothing, so that only rounding is left."""
    terms, width = fields["terms"][-8:], len(fields["loadings"][0])
    sizes = np.outer([1 / 3, 1 / 7, -10 / 21], 1e17 * np.arange(1, len(terms) + 1)).ravel()
    return {
        "terms": terms * 3,
        "loadings": np.outer(sizes, np.ones(width)).tolist(),
        "shared": {key: list(enumerate(sizes.tolist())) for key in ("prognosis", "log_spread")},
        "own": {},
    }


def hostile(request, random):
    """The request with its numbers nudged, blown up or turned round, where it still parses."""

    def twisted(value, size):
        if isinstance(value, dict):
            return {
                key: each if key in ("rows", "share") else twisted(each, size)
                for key, each in value.items()
            }
        if isinstance(value, list):
            return [twisted(each, size) for each in value]
        return value * size if isinstance(value, float) and random.random() < 0.5 else value

    yield request
    fields = json.loads(request.to_bytes())
    if "loadings" in fields:
        yield type(request).model_validate(fields | cancelling(fields))
    for length in (1e-6, 1e6):
        yield request.model_copy(update={"length": request.length * length})
    for key in fields.keys() - {"rows", "share", "length"}:
        for size in (1.01, -1e3, 1e150):
            try:
                yield type(request).model_validate(fields | {key: twisted(fields[key], size)})
            except ValidationError:
                continue


def with_an_outlandish_person(cohort):
    covariates, outcome = cohort.covariates.copy(), cohort.outcome.copy()
    numbers = np.equal(cohort.rows.levels, 0)
    covariates[0, numbers], covariates[1] = 1e200, np.nan
    outcome[0] = outcome[0] if cohort.rows.kind.is_yes_or_no else 1e200
    return replace(cohort, covariates=covariates, outcome=outcome, memory={})


def assert_bounded(asked, random):
    """Each person adds their own vector, no longer than C, and changes nobody else's."""
    cohort = with_an_outlandish_person(asked.cohort)
    people, length = np.arange(len(cohort)), asked.request.length
    try:
        whole = exact_sum(asked, cohort)
    except (ArithmeticError, LookupError, ValueError):
        # A request that makes no sense may fail, so long as it fails whoever is there.
        with pytest.raises((ArithmeticError, LookupError, ValueError)):
            exact_sum(asked, cohort.take(people == 5))
        return
    assert np.isfinite(whole).all()
    for person in (0, 1, random.integers(len(cohort))):
        moved = whole - exact_sum(asked, cohort.take(people != person))
        assert np.linalg.norm(moved) <= length * (1 + 1e-6)
        if not cohort.rows.cluster:
            alone = exact_sum(asked, cohort.take(people == person))
            assert np.linalg.norm(moved - alone) <= length * 1e-6


@each_analysis
def test_no_person_moves_a_steered_sum_by_more_than_its_length(audited, name):
    random, asked = np.random.default_rng(0), audited(name)
    steered = [each for each in asked if isinstance(each.request, SteeredRequest)]
    for each in (each for each in steered if each.site == "s2"):
        for request in hostile(each.request, random):
            assert_bounded(replace(each, admitted=replace(each.admitted, request=request)), random)
    assert not [
        each.answer for each in asked if getattr(each.answer, "code", "") == Code.SITE_FAULT
    ]


def test_that_audit_catches_a_vector_that_depends_on_other_people(audited, toys, monkeypatch):
    first = audited("two-stage")[0]
    request = toy_operations.ToyScores(rows=first.request.rows, ages=(60,), length=1, share=1)
    asked = Asked(Admitted(request, first.admitted.permit), first.study, None)
    assert_bounded(asked, np.random.default_rng(0))

    def centred(request, cohort):
        older = cohort.covariates[:, :1] > 62
        return Contributions((cohort.outcome - cohort.outcome.mean())[:, None] * older)

    monkeypatch.setattr(toy_operations, "toy_scores", centred)
    with pytest.raises(AssertionError):
        assert_bounded(asked, np.random.default_rng(0))


def epsilon(multipliers):
    accountant = PLDAccountant(value_discretization_interval=1e-2)
    for multiplier in multipliers:
        accountant.compose(GaussianDpEvent(multiplier))
    return accountant.get_epsilon(1e-5)


def test_the_noise_that_is_added_is_worth_no_more_than_mu_by_another_accountant(audited):
    multipliers = defaultdict(list)
    for each in audited("cate"):
        admitted, request = each.admitted, each.request
        if isinstance(request, SteeredRequest):
            deviation = own_noise(request, each.study.policy)[0]
            if request.masked:
                honest = len(admitted.roster.holders(admitted.permit)) - 1
                deviation = (
                    noise_per_site(request, admitted.permit, admitted.roster)[0] * honest**0.5
                )
            multipliers[each.site].append(deviation / request.length)
    assert 0 < epsilon(multipliers["s0"]) <= epsilon([1.0]) * 1.01
    assert epsilon([1.0]) == pytest.approx(4.38, abs=0.02)


def awkward(frame):
    """The same people, with outcomes and covariates on which fits break down."""
    first, none = np.arange(len(frame)) == 0, {"y": 0, "days": 365, "score": 0.0}
    yield frame.assign(**none)
    yield frame.assign(y=1, days=7, score=5.0)
    yield frame.assign(y=frame.arm, days=np.where(frame.arm, 9, 365), score=frame.arm * 1.0)
    yield frame.assign(y=first * 1, days=np.where(first, 9, 365), score=first * 1e6)
    yield frame.assign(y=(frame.age > 62) * 1, days=1000 - 10 * frame.age, score=frame.age)
    yield frame.assign(sex="F", bmi=25.0)
    yield frame.assign(sex=np.where(first, "M", "F"), bmi=np.where(first, 1e4, frame.age))


@each_analysis
def test_outcomes_never_decide_whether_a_fixed_request_is_answered(audited, name):
    studies = {}
    for each in at_first_site(audited(name), FixedRequest):
        if each.site not in studies:
            frame = audited.sites(name)[each.site]
            others = (graded(whole).mask(frame.isna()) for whole in awkward(frame))
            studies[each.site] = [on_other_rows(each.study, o, n) for n, o in enumerate(others)]
        for place, study in enumerate(studies[each.site]):
            if each.request.masked:
                elsewhere = replace(each, study=study)
                assert np.isfinite(exact_sum(elsewhere, elsewhere.cohort)).all(), place
            else:
                answer = asked_again(each, study)
                assert not isinstance(answer, Code), (each.request.operation, place)


@each_analysis
def test_a_fixed_sums_noise_is_about_one_persons_part(audited, name):
    """A typical person moves no figure by much more than its noise."""
    for each in at_first_site(audited(name), TotalRequest):
        cohort, whole = each.cohort, exact_sum(each, each.cohort)
        everyone = cohort.randomised()
        moves = [
            np.abs(
                whole - exact_sum(each, everyone.take(np.arange(len(everyone)) != person).split())
            )
            for person in range(0, len(cohort), max(len(cohort) // 9, 1))
        ]
        parts = np.median(moves, axis=0) / each.request.parts()
        assert parts.max() < 1.5, (each.request.operation, each.request.step, parts.argmax())
