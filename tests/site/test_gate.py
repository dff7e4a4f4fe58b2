"""A coordinator that departs from the plan is refused, and the refusal is logged."""

from datetime import UTC, datetime, timedelta

import numpy as np
import pytest

from consortium import Consortium, as_call
from simulated import COVARIATES, plan, trial
from trialweave_protocol import envelopes
from trialweave_protocol.axes import Axis
from trialweave_protocol.bases import Basis, Ramp
from trialweave_protocol.errors import Code, InputError
from trialweave_protocol.keys import PrivateKeys
from trialweave_protocol.masks import total
from trialweave_protocol.messages import Call
from trialweave_protocol.operations.contrasts import Comparison, SumContrast
from trialweave_protocol.operations.learn import Borrow, FitEffect
from trialweave_protocol.operations.regress import Regress, Score
from trialweave_protocol.operations.summarise import Evaluate, Summarise
from trialweave_protocol.operations.surfaces import Question, ReportSurface
from trialweave_protocol.operations.weigh import ArmModels, FitArms, SumArms, Weigh
from trialweave_protocol.regressors import Regressors
from trialweave_site.release.approval import approve, revoke
from trialweave_site.release.review import decide

BY_AGE = {"method": "two-stage", "moderators": "age"}
MOVED = {"method": "transport", "target": "b", "nuisance": "parametric", "covariates": "age"}
FRAMES = {"a": trial(200, 1), "b": trial(150, 2), "tiny": trial(4, 3), "wee": trial(6, 4)}


@pytest.fixture
def sites(tmp_path):
    return Consortium(tmp_path, FRAMES)


@pytest.fixture
def approved(sites):
    sites.approve(plan(by_age=BY_AGE))
    return sites


def regress(sites, robust=True, **changes):
    return Regress(rows=sites.rows("by_age").model_copy(update=changes), robust=robust)


def score(sites, *members):
    return Score(rows=sites.rows("by_age"), **sites.pool(*members))


def test_an_approved_request_is_answered_and_logged(approved):
    assert approved.answer("a", regress(approved)).participants.n == 200
    assert [entry.event for entry in approved.log("a")] == ["created", "approved", "released"]


def test_an_unapproved_plan(sites):
    sites.adopt(plan(by_age=BY_AGE))
    sites.assert_refused("a", sites.ask("a", regress(sites)), Code.NOT_APPROVED)
    sites.assert_refused("a", sites.ask("a"), Code.NOT_APPROVED)


def test_an_expired_plan(sites):
    sites.approve(plan(by_age=BY_AGE), days=-1)
    sites.assert_refused("a", sites.ask("a", regress(sites)), Code.NOT_APPROVED)


def test_a_revoked_plan_gets_not_even_its_stored_answers(approved):
    approved.answer("a", regress(approved))
    revoke(approved.sites["a"].ledger, approved.contract.digest(), "a test")
    approved.assert_refused("a", approved.ask("a", regress(approved)), Code.NOT_APPROVED)


def test_data_that_changed_after_approval(approved):
    approved.restart("a", FRAMES["a"].iloc[1:])
    approved.assert_refused("a", approved.ask("a", regress(approved)), Code.NOT_APPROVED)


def test_another_variable(approved):
    request = regress(approved, covariates=approved.plan.covariates)
    approved.assert_refused("a", approved.ask("a", request), Code.NOT_PERMITTED)


def test_another_cohort(approved):
    request = regress(approved, cohort={"sex": ("F",)})
    approved.assert_refused("a", approved.ask("a", request), Code.NOT_PERMITTED)


def test_a_model_where_a_regression_was_approved(approved):
    request = FitEffect(rows=approved.rows("by_age"), learner="linear")
    approved.assert_refused("a", approved.ask("a", request), Code.NOT_PERMITTED)


def test_an_unknown_operation(approved):
    call = Call(label="", operation="os.system", request="{}")
    approved.assert_refused("a", approved.ask("a", call), Code.NOT_PERMITTED)


def test_too_many_calls_even_after_a_restart(approved):
    approved.answer("a", regress(approved))
    approved.restart("a")
    second = approved.ask("a", regress(approved, robust=False))
    approved.assert_refused("a", second, Code.NOT_PERMITTED)


def test_a_repeat_gets_the_stored_answer(approved):
    first = approved.ask("a", regress(approved))
    approved.restart("a")
    assert approved.ask("a", regress(approved)) == first
    assert [entry.event for entry in approved.log("a")].count("released") == 1


def test_a_replayed_envelope(approved):
    envelope = approved.envelope("a", regress(approved))
    assert approved.post("a", envelope).statements[0].answer
    approved.restart("a")
    approved.assert_refused("a", approved.post("a", envelope), Code.REPLAYED)


@pytest.mark.parametrize("position", [0, 20, 100, -1])
def test_an_altered_envelope(approved, position):
    envelope = bytearray(approved.envelope("a", regress(approved)))
    envelope[position] ^= 1
    approved.assert_refused("a", approved.post("a", bytes(envelope)), Code.BAD_MESSAGE)


def test_an_envelope_for_another_site(approved):
    envelope = approved.envelope("b", regress(approved))
    approved.assert_refused("a", approved.post("a", envelope), Code.BAD_MESSAGE)


def test_an_envelope_signed_with_another_key(approved):
    impostor = PrivateKeys.generate()
    impostor.__dict__["public"] = approved.keys.public  # it claims to be the coordinator
    envelope = approved.envelope("a", regress(approved), keys=impostor)
    approved.assert_refused("a", approved.post("a", envelope), Code.BAD_MESSAGE)
    assert "signature" in approved.log("a")[-1].detail


def test_an_oversized_request(approved, monkeypatch):
    envelope = approved.envelope("a", Call(label="", operation="regress", request=" " * 5000))
    monkeypatch.setattr(envelopes, "MOST_BYTES", 4000)
    approved.assert_refused("a", approved.post("a", envelope), Code.BAD_MESSAGE)
    assert "larger" in approved.log("a")[-1].detail


@pytest.mark.parametrize("number", ["NaN", "Infinity", "1e999", "null", "[" * 999 + "]" * 999])
def test_a_request_that_is_not_finite(sites, number):
    sites.approve(plan(moved=MOVED))
    call = as_call(Weigh(rows=sites.rows("moved"), folds=1, target_means=[0.125]))
    call = Call(label="", operation="weigh", request=call.request.replace("0.125", number))
    sites.assert_refused("a", sites.ask("a", call), Code.BAD_MESSAGE)


def test_weights_that_single_one_person_out(sites):
    sites.approve(plan(moved=MOVED))
    just_below_the_oldest = (FRAMES["a"].age.max() - 0.5 - 60) / 10
    request = Weigh(rows=sites.rows("moved"), folds=1, target_means=[just_below_the_oldest])
    sites.assert_refused("a", sites.ask("a", request), Code.TOO_SMALL)


def test_coefficients_that_single_one_person_out(sites):
    """Even when a trial has signed them, so that only the target's own check stands in the way."""
    sites.approve(plan(moved=MOVED))
    honest = sites.ask("a", FitArms(rows=sites.rows("moved"), folds=1))
    cut = (np.sort(FRAMES["b"].age)[-2:].mean() - 60) / 10
    spike = ArmModels(logistic=True, treated=[-1e4 * cut, 1e4], control=[-50, 0])
    forged = honest.model_copy(update={"answer": spike.to_bytes().decode()})
    target = sites.plan.analyses["moved"].target_rows(sites.plan)
    sites.assert_refused(
        "b", sites.ask("b", Evaluate(rows=target, models=(forged,))), Code.BAD_MESSAGE
    )
    signed = forged.signed_by(sites.sites["a"].keys)
    sites.assert_refused(
        "b", sites.ask("b", Evaluate(rows=target, models=(signed,))), Code.TOO_SMALL
    )


def test_a_basis_that_singles_one_person_out(sites):
    """The term is refused and the rest is answered, as an honest basis can have such a term too."""
    sites.approve(plan(effects={"method": "cate", "covariates": "age"}))
    oldest, someone = FRAMES["a"].age.max(), np.sort(FRAMES["a"].age.unique())[80]

    def older(age):
        return Ramp(covariate=0, low=age, high=age)

    window = (older(someone - 0.01), older(someone).model_copy(update={"falling": True}))
    basis = Basis(terms=((), (older(60),), window, (older(oldest - 0.01),)))
    request = ReportSurface(
        rows=sites.rows("effects"),
        axes=(Axis(quantiles=(30, 50, 60, 70, 90)),),
        question=Question(target="prognosis", basis=basis),
    )
    design = sites.answer("a", request)
    # A mix of the first two columns stands in for the window, and clamping hides the oldest.
    assert design.root[:2, :2].any()
    assert not design.root[2:].any()
    entry = sites.log("a")[-2]
    assert (entry.event, entry.detail.split()[0]) == ("refused in part", "1")


def test_a_model_goes_only_to_its_recipients(sites):
    effects = {"method": "cate", "aggregation": "tan-forest", "learner": "linear"}
    private = effects | {"sites": "a", "cohort": {"sex": "F"}}
    sites.approve(plan(private=private, effects=effects))
    model = sites.ask("a", FitEffect(rows=sites.rows("private"), learner="linear"))
    assert model.answer
    request = Borrow(
        rows=sites.rows("effects"), learner="linear", ensemble="tan-tree", models=(model,)
    )
    sites.assert_refused("b", sites.ask("b", request), Code.NOT_PERMITTED)


def test_a_tiny_trial_answers_only_inside_a_sum(approved):
    approved.assert_refused("tiny", approved.ask("tiny", regress(approved)), Code.TOO_SMALL)
    request = score(approved, "tiny", "wee", "b")
    shares = [approved.answer(name, request).masked for name in ("tiny", "wee", "b")]
    assert total(shares)[0] == 160
    assert np.abs(total(shares[:2])).min() > 1e20


@pytest.mark.parametrize("site", ["tiny", "b"])
def test_a_smaller_roster(approved, site):
    approved.answer(site, score(approved, "tiny", "wee", "b"))
    # A second plan has calls to spare, so only the ledger stands in the way.
    approved.approve(plan(title="Again", by_age=BY_AGE))
    approved.assert_refused(site, approved.ask(site, score(approved, "tiny", "b")), Code.CONFLICT)


def test_a_roster_without_a_fit_anchor(approved):
    outcome = approved.ask("tiny", score(approved, "tiny", "wee"))
    approved.assert_refused("tiny", outcome, Code.NOT_PERMITTED)
    absent = score(approved, "tiny", "wee", "b")
    absent = absent.model_copy(update={"roster": absent.roster[:2]})
    approved.assert_refused("tiny", approved.ask("tiny", absent), Code.NOT_PERMITTED)


def test_a_sum_of_arms_does_not_tell_a_tiny_members_arm_sizes(sites):
    sites.approve(plan(moved=MOVED))
    request = SumArms(rows=sites.rows("moved"), **sites.pool("tiny", "a"))
    counts = total([sites.answer(name, request).masked for name in ("tiny", "a")])[:2]
    anchor = sites.approve(plan(moved=MOVED))["a"].anchor_cohort("", request.rows.digest())
    assert counts.sum() == len(anchor)


def test_a_site_that_demands_three_refuses_a_pool_of_two(approved):
    approved.restart("tiny", smallest_pool=3)
    outcome = approved.ask("tiny", score(approved, "tiny", "b"))
    approved.assert_refused("tiny", outcome, Code.NOT_PERMITTED)


def test_a_member_that_adds_zeros_does_not_count_toward_a_pool_of_three(sites):
    sites.restart("tiny", smallest_pool=3)
    sites.approve(plan(by_age=BY_AGE | {"sites": ["tiny", "b"]}))
    outcome = sites.ask("tiny", score(sites, "tiny", "wee", "b"))
    sites.assert_refused("tiny", outcome, Code.NOT_PERMITTED)


@pytest.mark.parametrize(
    ("named", "refusal"), [(["tiny", "b"], Code.TOO_SMALL), (["tiny", "wee", "b"], None)]
)
def test_nor_toward_the_three_that_a_wide_sum_needs(sites, named, refusal):
    sites.approve(plan(fused={"method": "fusion", "observational": "a", "sites": named}))
    steps = [(Ramp(covariate=0, low=age, high=age + 1),) for age in range(50, 70)]
    columns = Regressors(basis=Basis(terms=((), *steps)), loadings=np.eye(21))
    rows = sites.rows("fused")
    request = SumContrast(
        rows=rows,
        axes=tuple(Axis(levels=n) if n else Axis(quantiles=(30, 60, 90)) for n in rows.levels),
        comparison=Comparison(loss="residual", columns=columns),
        **sites.pool("tiny", "wee", "b"),
    )
    assert sites.ask("b", request).refusal == refusal


def test_an_anchor_with_a_looser_policy(sites):
    sites.restart("tiny", policy="strict")
    sites.approve(plan(by_age=BY_AGE))
    sites.assert_refused("tiny", sites.ask("tiny", score(sites, "tiny", "b")), Code.NOT_PERMITTED)


def test_one_statistic_never_leaves_both_masked_and_clear(approved):
    approved.answer("b", score(approved, "tiny", "b"))
    approved.assert_refused("b", approved.ask("b", regress(approved)), Code.CONFLICT)
    approved.answer("a", regress(approved))
    approved.assert_refused("a", approved.ask("a", score(approved, "wee", "a")), Code.CONFLICT)


@pytest.mark.parametrize("order", ["one plan", "sum first", "approvals first"])
def test_an_anchors_other_answers_do_not_give_its_share(sites, order):
    """Its exact size, taken from the pool's, would otherwise leave the tiny trial's 4."""
    moved = MOVED | {"target": "a"}

    def pooled_size():
        sites.adopt(first)
        request = score(sites, "tiny", "b")
        return total([sites.answer(name, request).masked for name in ("tiny", "b")])[0]

    first = plan(by_age=BY_AGE, moved=moved) if order == "one plan" else plan(by_age=BY_AGE)
    sites.approve(first)
    pooled = pooled_size() if order == "sum first" else None
    if order != "one plan":
        sites.approve(plan(moved=moved))
    alone = sites.answer("b", Summarise(rows=sites.rows("moved"))).participants.n
    assert abs((pooled or pooled_size()) - alone - 4) >= 10


def test_a_plan_tightens_the_policy_but_never_loosens_it(sites):
    assert sites.approve(plan(by_age=BY_AGE) | {"policy": "open"})["a"].policy.name == "standard"
    assert sites.approve(plan(by_age=BY_AGE) | {"policy": "strict"})["a"].policy.name == "strict"


def test_a_fault_leaves_as_a_code_alone(approved, monkeypatch):
    def fail(request, context):
        raise ValueError("patient 17 is 103 years old")

    monkeypatch.setattr("trialweave_site.operations.regress.regress", fail)
    statement = approved.ask("a", regress(approved))
    approved.assert_refused("a", statement, Code.SITE_FAULT)
    assert b"patient" not in statement.to_bytes()
    assert "patient 17" in approved.log("a")[-1].detail


def test_revoking_a_plan_covers_its_approvals_under_other_permits(approved):
    site, earlier = approved.sites["a"], approved.contract
    later = earlier.model_copy(update={"checks": ()})
    approve(site, later, "a test", datetime.now(UTC) + timedelta(days=1))
    revoke(site.ledger, later, "a test")
    approved.assert_refused("a", approved.ask("a"), Code.NOT_APPROVED)


def test_the_budget_is_reserved_at_approval(tmp_path):
    sites = Consortium(tmp_path, {"a": FRAMES["a"]}, budget=6)
    sites.approve(plan(by_age=BY_AGE))
    first = sites.contract.digest()
    second = plan(covariates=COVARIATES, by_sex={"method": "two-stage", "moderators": "sex"})
    with pytest.raises(InputError, match="budget"):
        sites.approve(second)
    sites.assert_refused("a", sites.ask("a"), Code.NOT_APPROVED)
    revoke(sites.sites["a"].ledger, first, "a test")
    sites.approve(second)
    assert sites.ask("a").answer


def test_review_holds_every_answer_until_the_steward_decides(approved):
    approved.restart("a", review=True)
    ledger = approved.sites["a"].ledger
    held = approved.ask("a", regress(approved))
    assert (held.refusal, held.answer) == (Code.HELD, "")
    decide(ledger, ["all"], [], "a test")
    assert approved.answer("a", regress(approved)).participants.n == 200
    assert approved.ask("a").refusal == Code.HELD
    decide(ledger, [], ["all"], "a test")
    assert approved.ask("a").refusal == Code.DECLINED


def test_an_anchor_holds_other_people_back_from_another_analysis(sites):
    """Or two sums with different rosters would differ by just the trial that one lacks."""
    study = sites.approve(plan(by_age=BY_AGE, effects={"method": "cate"}))["b"]
    first, second = (
        set(study.anchor_cohort("", sites.rows(name).digest()).people)
        for name in ("by_age", "effects")
    )
    assert min(len(first - second), len(second - first)) >= 5
