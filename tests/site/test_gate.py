"""A coordinator that departs from the plan is refused, and the refusal is logged."""

from datetime import UTC, datetime, timedelta

import numpy as np
import pytest

from consortium import Consortium
from simulated import plan, trial
from toy_operations import ToyFigures, ToyScores, ToyTotal, contract
from trialweave.analyses.steps import Failure
from trialweave_numerics.derivations import derive
from trialweave_protocol import envelopes
from trialweave_protocol.envelopes import seal, unseal
from trialweave_protocol.errors import Code, InputError
from trialweave_protocol.keys import PrivateKeys
from trialweave_protocol.masks import total
from trialweave_protocol.messages import Call, Query, statements_in
from trialweave_protocol.roster import Roster
from trialweave_site.release.approval import approve, revoke
from trialweave_site.release.review import decide

PLAN = plan(only={"method": "two-stage", "adjust": ["age", "sex"]})
FRAMES = {"a": trial(200, 1), "b": trial(150, 2), "tiny": trial(4, 3), "wee": trial(6, 4)}


@pytest.fixture
def sites(tmp_path, toys):
    return Consortium(tmp_path, FRAMES)


@pytest.fixture
def approved(sites):
    sites.approve(contract(PLAN))
    return sites


@pytest.fixture
def opened(approved):
    """With the standings and the first answers in hand."""
    approved.carry_out(approved.enrol().ask(ToyFigures))
    return approved


def figures(sites, **changes):
    return ToyFigures(rows=sites.rows("toy").model_copy(update=changes))


def totals(sites):
    return derive(sites.federation, sites.federation.permit(ToyTotal))


def scores(sites, **changes):
    fields = {"ages": (50, 70), "length": 2, "share": 0.5, "masked": True} | changes
    return ToyScores(rows=sites.rows("toy"), **fields)


def spent(sites, site):
    with sites.sites[site].ledger.transaction() as transaction:
        return transaction.mu_spent().get("", 0)


def test_an_approved_request_is_answered_and_logged(approved):
    assert approved.answer("a", figures(approved)).age.means[0] == pytest.approx(60, abs=2)
    assert [entry.event for entry in approved.log("a")] == ["created", "approved", "released"]


def test_what_follows_from_the_plan_comes_with_the_standing(approved):
    for site, operations in {"a": ["standing", "toy-figures"], "tiny": ["standing"]}.items():
        reply = approved.post(site, approved.envelope(site))
        assert [each.operation for each in reply.statements] == operations


def test_an_unapproved_plan(sites):
    sites.adopt(contract(PLAN))
    sites.assert_refused("a", sites.ask("a", figures(sites)), Code.NOT_APPROVED)
    sites.assert_refused("a", sites.ask("a"), Code.NOT_APPROVED)


def test_an_expired_plan(sites):
    sites.approve(contract(PLAN), days=-1)
    sites.assert_refused("a", sites.ask("a", figures(sites)), Code.EXPIRED)


def test_a_revoked_plan_gets_not_even_its_stored_answers(approved):
    approved.answer("a", figures(approved))
    revoke(approved.sites["a"].ledger, approved.contract.digest(), "a test")
    approved.assert_refused("a", approved.ask("a", figures(approved)), Code.REVOKED)


def test_data_that_changed_after_approval(approved):
    approved.restart("a", FRAMES["a"].iloc[1:])
    approved.assert_refused("a", approved.ask("a", figures(approved)), Code.DATA_CHANGED)


def test_another_variable(approved):
    request = figures(approved, covariates={})
    approved.assert_refused("a", approved.ask("a", request), Code.NOT_PERMITTED)


def test_another_cohort(approved):
    request = figures(approved, cohort={"sex": ("F",)})
    approved.assert_refused("a", approved.ask("a", request), Code.NOT_PERMITTED)


def test_rows_in_another_order_are_the_same_data(approved):
    first = approved.ask("a", figures(approved))
    approved.restart("a", FRAMES["a"].iloc[::-1])
    assert approved.ask("a", figures(approved)) == first


def test_a_setting_that_the_plan_did_not_make(approved):
    request = figures(approved).model_copy(update={"doubled": True})
    approved.assert_refused("a", approved.ask("a", request), Code.NOT_PERMITTED)


def test_an_unknown_operation(approved):
    call = Call(label="", operation="os.system", request="{}")
    approved.assert_refused("a", approved.ask("a", call), Code.NOT_PERMITTED)


def test_each_call_is_answered_once_even_after_a_restart(opened):
    opened.answer("a", scores(opened, share=0.1))
    opened.restart("a")
    for request in (scores(opened, share=0.2), scores(opened, share=0.1, step=3)):
        opened.assert_refused("a", opened.ask("a", request), Code.NOT_PERMITTED)


def test_a_repeat_gets_the_stored_answer(approved):
    first = approved.ask("a", figures(approved))
    approved.restart("a")
    assert approved.ask("a", figures(approved)) == first
    assert [entry.event for entry in approved.log("a")].count("released") == 1


def test_a_replayed_envelope(approved):
    envelope = approved.envelope("a", figures(approved))
    assert approved.post("a", envelope).statements[0].answer
    approved.restart("a")
    approved.assert_refused("a", approved.post("a", envelope), Code.REPLAYED)


@pytest.mark.parametrize("position", [0, 20, 100, -1])
def test_an_altered_envelope(approved, position):
    envelope = bytearray(approved.envelope("a", figures(approved)))
    envelope[position] ^= 1
    approved.assert_refused("a", approved.post("a", bytes(envelope)), Code.BAD_MESSAGE)


def test_an_envelope_for_another_site(approved):
    envelope = approved.envelope("b", figures(approved))
    approved.assert_refused("a", approved.post("a", envelope), Code.BAD_MESSAGE)


def test_an_envelope_signed_with_another_key(approved):
    impostor = PrivateKeys.generate()
    impostor.__dict__["public"] = approved.keys.public  # it claims to be the coordinator
    envelope = approved.envelope("a", figures(approved), keys=impostor)
    approved.assert_refused("a", approved.post("a", envelope), Code.BAD_MESSAGE)
    assert "signature" in approved.log("a")[-1].detail


def test_an_oversized_request(approved, monkeypatch):
    envelope = approved.envelope("a", Call(label="", operation="regress", request=" " * 5000))
    monkeypatch.setattr(envelopes, "MOST_BYTES", 4000)
    approved.assert_refused("a", approved.post("a", envelope), Code.BAD_MESSAGE)
    assert "larger" in approved.log("a")[-1].detail


@pytest.mark.parametrize("number", ["NaN", "Infinity", "1e999", "null", "[" * 999 + "]" * 999])
def test_a_request_that_is_not_finite(opened, number):
    call = opened.call(scores(opened, ages=(0.125,)))
    call = call.model_copy(update={"request": call.request.replace("0.125", number)})
    opened.assert_refused("a", opened.ask("a", call), Code.BAD_MESSAGE)


@pytest.mark.parametrize("witness", ["a", "b"])
def test_a_fixed_request_must_follow_from_the_signed_answers(opened, witness):
    request = totals(opened)
    nudged = request.model_copy(update={"centre": request.centre + 0.001})
    opened.assert_refused(witness, opened.ask(witness, nudged), Code.NOT_PERMITTED)
    assert opened.answer(witness, request).masked


def test_evidence_can_be_neither_forged_nor_picked(opened):
    request = totals(opened)
    [enclosure] = opened.federation.evidence(opened.federation.permit(ToyTotal)).values()
    first, second = statements_in(enclosure)
    forged = second.model_copy(update={"answer": first.answer})
    opened.assert_refused("a", opened.ask("a", request, evidence=[first, forged]), Code.BAD_MESSAGE)
    provoked = opened.ask("b", figures(opened, covariates={}))
    for evidence in ([first], [first, provoked]):
        outcome = opened.ask("a", request, evidence=evidence)
        opened.assert_refused("a", outcome, Code.NOT_PERMITTED)


def test_an_enclosure_must_be_the_one_that_the_query_names(opened):
    site = opened.sites["a"].keys
    query = unseal(Query, opened.envelope("a", totals(opened)), opened.keys.public, site)
    for name, text in query.enclosures.items():
        changed = {"enclosures": query.enclosures | {name: bytes(text) + b" "}}
        envelope = seal(query.model_copy(update=changed), opened.keys, site.public)
        opened.assert_refused("a", opened.post("a", envelope), Code.BAD_MESSAGE)


def test_a_long_envelope_is_answered_once_and_only_if_whole(opened):
    call = opened.call(totals(opened))
    envelope = opened.envelope("a", call.model_copy(update={"request": call.request + " " * 10**5}))
    damaged = envelope[:-99] + bytes([envelope[-99] ^ 1]) + envelope[-98:]
    opened.assert_refused("a", opened.post("a", damaged), Code.BAD_MESSAGE)
    assert opened.post("a", envelope).statements[0].answer
    opened.assert_refused("a", opened.post("a", envelope), Code.REPLAYED)


def test_a_tiny_trial_answers_only_inside_a_sum(opened):
    for request in (figures(opened), scores(opened, masked=False)):
        opened.assert_refused("tiny", opened.ask("tiny", request), Code.TOO_SMALL)
    request = totals(opened)
    shares = [opened.answer(name, request).masked for name in FRAMES]
    exact = sum((each.y - request.centre).groupby(each.arm).sum() for each in FRAMES.values())
    assert 0 < np.abs(total(shares) - exact).max() < 4
    with pytest.raises(ValueError, match="do not cancel"):
        total(shares[1:])


def test_tiny_trials_alone_are_too_few_for_a_sum(tmp_path, toys):
    sites = Consortium(tmp_path, {"tiny": FRAMES["tiny"], "wee": trial(4, 5)})
    sites.approve(contract(PLAN))
    with pytest.raises(Failure, match="too few people"):
        sites.carry_out(sites.enrol().steer(scores(sites)))


@pytest.mark.parametrize("site", ["tiny", "b"])
def test_a_smaller_roster(opened, site):
    opened.standings = [each for each in opened.standings if each.trial.site != "wee"]
    opened.federation.roster = Roster(opened.contract, opened.standings)
    opened.assert_refused(site, opened.ask(site, scores(opened)), Code.NOT_PERMITTED)


def test_a_held_standing_is_no_ground_to_leave_a_site_out(approved):
    approved.restart("wee", review=True)
    approved.enrol()
    approved.assert_refused("a", approved.ask("a", scores(approved)), Code.NOT_PERMITTED)


def test_a_site_can_keep_a_small_trial_out_of_a_small_sum(sites):
    sites.restart("tiny", smallest_pool=5)
    sites.approve(contract(PLAN))
    federation = sites.enrol()
    assert list(federation.roster.answering(federation.permit(ToyTotal))) == ["a", "b", "wee"]


def test_an_analysis_cannot_steer_past_its_allowance(opened):
    opened.answer("a", scores(opened, share=0.6))
    opened.answer("a", scores(opened, share=0.4, masked=False))
    assert spent(opened, "a") == pytest.approx(1)
    outcome = opened.ask("a", scores(opened, share=0.01, step=1))
    opened.assert_refused("a", outcome, Code.NOT_PERMITTED)


def test_a_repeat_under_another_title_is_the_same_and_free(opened):
    first = opened.answer("a", scores(opened, masked=False))
    opened.approve(contract(PLAN | {"title": "Again"}, ["renamed"]))
    opened.enrol("renamed")
    again = ToyScores(rows=opened.rows("renamed"), ages=(50, 70), length=2, share=0.5)
    assert opened.answer("a", again) == first
    assert spent(opened, "a") == pytest.approx(0.5**0.5)


def test_a_sum_has_the_noise_of_its_most_careful_member(sites):
    sites.restart("b", policy="strict")
    sites.approve(contract(PLAN))
    summed = sites.carry_out(sites.enrol().steer(scores(sites, share=1)))
    assert summed.noise == pytest.approx(2 / 0.5 * np.sqrt(4 / 3))
    assert spent(sites, "a") == pytest.approx(0.5)


def test_when_one_members_data_change_all_draw_afresh_three_times_at_most(opened):
    sums = [opened.carry_out(opened.federation.steer(scores(opened, ages=(0,) * 200))).values]
    for correction in (1, 2, 3):
        opened.restart("wee", FRAMES["wee"].assign(age=FRAMES["wee"].age + correction))
        expires = datetime.now(UTC) + timedelta(days=1)
        approve(opened.sites["wee"], opened.contract, "a test", expires, detailed=True)
        stale = opened.ask("wee", scores(opened, step=1))
        opened.assert_refused("wee", stale, Code.OTHER_DATA)
        request = scores(opened, ages=(0,) * 200)
        if correction < 3:
            summed = opened.carry_out(opened.enrol().steer(request))
            assert np.std(summed.values - sums[-1]) > 1.2 * summed.noise[0]
            sums.append(summed.values)
    opened.enrol()
    opened.assert_refused("a", opened.ask("a", request), Code.USED_UP)
    assert spent(opened, "a") == pytest.approx(1.5**0.5)


def test_a_plan_tightens_the_policy_but_never_loosens_it(sites):
    assert sites.approve(contract(PLAN | {"policy": "open"}))["a"].policy.name == "standard"
    assert sites.approve(contract(PLAN | {"policy": "strict"}))["a"].policy.name == "strict"


def test_a_fault_leaves_as_a_code_alone(approved, monkeypatch):
    def fail(request, cohort):
        raise ValueError("patient 17 is 103 years old")

    monkeypatch.setattr("toy_operations.toy_figures", fail)
    statement = approved.ask("a", figures(approved))
    approved.assert_refused("a", statement, Code.SITE_FAULT)
    assert b"patient" not in statement.to_bytes()
    assert "patient 17" in approved.log("a")[-1].detail


def test_revoking_a_plan_covers_its_approvals_under_other_permits(approved):
    site, earlier = approved.sites["a"], approved.contract
    later = earlier.model_copy(update={"permits": earlier.permits[:1]})
    approve(site, later, "a test", datetime.now(UTC) + timedelta(days=1), detailed=True)
    revoke(site.ledger, later, "a test")
    approved.assert_refused("a", approved.ask("a"), Code.REVOKED)


@pytest.mark.parametrize("budget", [{"budget": 10}, {"privacy_budget": 1.2}])
def test_budgets_are_reserved_at_approval(tmp_path, toys, budget):
    sites = Consortium(tmp_path, {"a": FRAMES["a"]}, **budget)
    sites.approve(contract(PLAN))
    first, second = sites.contract.digest(), contract(PLAN | {"cohort": {"sex": "F"}})
    with pytest.raises(InputError, match=f"`{next(iter(budget))}`"):
        sites.approve(second)
    sites.assert_refused("a", sites.ask("a"), Code.NOT_APPROVED)
    revoke(sites.sites["a"].ledger, first, "a test")
    sites.approve(second)
    assert sites.ask("a").answer


def test_review_holds_every_answer_until_the_steward_decides(approved):
    approved.restart("a", review=True)
    ledger = approved.sites["a"].ledger
    held = approved.ask("a", figures(approved))
    assert (held.refusal, held.answer) == (Code.HELD, "")
    decide(ledger, ["all"], [], "a test")
    assert approved.answer("a", figures(approved)).men
    assert approved.ask("a").refusal == Code.HELD
    decide(ledger, [], ["all"], "a test")
    assert approved.ask("a").refusal == Code.DECLINED
