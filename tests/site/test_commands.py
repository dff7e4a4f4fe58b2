"""The steward's day: set up, check, approve, review, revoke, and read the log."""

import io
import re
import sqlite3
import stat
from contextlib import closing
from pathlib import Path

import pytest

from commandline import PLAN, trialweave_site
from simulated import trial
from trialweave.running import read_plan
from trialweave_protocol.envelopes import seal, unseal
from trialweave_protocol.errors import Code
from trialweave_protocol.keys import Manifest, PrivateKeys
from trialweave_protocol.messages import Query, Reply
from trialweave_site.release.gate import Gate
from trialweave_site.site import Site


@pytest.fixture(autouse=True)
def site(tmp_path, monkeypatch):
    folder = tmp_path / "leeds general"
    folder.mkdir()
    monkeypatch.chdir(folder)
    trial(200, 1).to_csv("rows.csv", index=False)
    Path("plan.toml").write_text(PLAN)
    assert trialweave_site("init", "--data", "rows.csv").status == 0


def edit(path, old, new):
    text = Path(path).read_text()
    assert old in text
    Path(path).write_text(text.replace(old, new))


def enrol():
    """The refusal, if any, that a coordinator gets when it asks how the site stands."""
    site, coordinator = Site.open(Path(), Path()), PrivateKeys.generate()
    manifest = Manifest(
        format=1, coordinator=coordinator.public, sites={site.name: site.keys.public}
    )
    plan = read_plan("plan.toml")
    query = Query(contract=plan.contract().digest(), plan=plan.to_bytes().decode())
    sealed = Gate(site, manifest).handle(seal(query, coordinator, site.keys.public))
    reply = unseal(Reply, sealed, site.keys.public, coordinator)
    return reply.refusal or reply.statements[0].refusal


def test_keys_and_ledger_are_their_owners_alone_and_never_overwritten():
    for name in ("keys.json", "ledger.sqlite"):
        assert stat.S_IMODE(Path(name).stat().st_mode) == 0o600
    keys = Path("keys.json").read_bytes()
    assert trialweave_site("init").status == 2
    assert Path("keys.json").read_bytes() == keys
    Path("keys.json").chmod(0o644)
    assert "chmod 600" in trialweave_site("log").err


def test_check_says_what_would_leave_and_spends_nothing():
    ran = trialweave_site("check", "plan.toml")
    assert ran.status == 0
    for phrase in ("to the coordinator", "reads arm, y, age, sex", "answers alone", "200 people"):
        assert phrase in ran.out
    assert enrol() == Code.NOT_APPROVED


def test_check_works_before_init():
    Path("keys.json").unlink()
    Path("ledger.sqlite").unlink()
    assert "answers alone" in trialweave_site("check", "plan.toml").out
    assert not Path("keys.json").exists()


def test_check_says_that_a_tiny_trial_answers_only_in_sums():
    trial(200, 1).head(6).to_csv("rows.csv", index=False)
    assert "masked sum" in trialweave_site("check", "plan.toml").out


def test_check_does_not_invite_an_approval_that_the_budget_refuses():
    edit("site.toml", "budget = 1000", "budget = 1")
    shown = trialweave_site("check", "plan.toml").out
    assert ("raise `budget`" in shown, "If you agree" in shown) == (True, False)


def test_figures_add_up_over_plans_until_the_steward_must_agree_in_so_many_words():
    def approve_from(age, *flags):
        Path("plan.toml").write_text(f"{PLAN}\n[cohort]\nage = {{ min = {age} }}\n")
        return trialweave_site("approve", "plan.toml", *flags)

    runs = [approve_from(age) for age in range(12)]
    totals = [int(re.search(r"and (\d+) with earlier", r.out + r.err)[1]) for r in runs]
    assert totals[0] < totals[1] < totals[-1]
    assert (runs[0].status, runs[-1].status) == (0, 2)
    assert all(total <= 20 for total, ran in zip(totals, runs, strict=True) if ran.status == 0)
    assert approve_from(11, "--more-than-one-figure-per-five-people").status == 0
    assert "agreeing to more than one figure" in trialweave_site("log").out


def test_near_twins_are_shown_whether_a_filter_or_a_correction_makes_them():
    assert "differs by" not in trialweave_site("approve", "plan.toml").out
    frame = trial(200, 1)
    Path("young.toml").write_text(f"{PLAN}\n[cohort]\nage = {{ max = {frame.age.max() - 0.01} }}\n")
    assert "differs by 1 person" in trialweave_site("check", "young.toml").out
    frame.assign(y=frame.y.mask(frame.index < 2, 0)).to_csv("rows.csv", index=False)
    assert enrol() == Code.DATA_CHANGED
    assert "differs by 2 people" in trialweave_site("approve", "plan.toml").out
    assert enrol() is None


def test_a_plan_may_use_only_the_listed_variables():
    edit("site.toml", "sex = {}\n", "")
    out = trialweave_site("check", "plan.toml").out
    assert "takes part without sex" in out
    edit("site.toml", "y = {}\n", "")
    out = trialweave_site("check", "plan.toml").out
    assert "left out" in out
    assert "not under [variables]" in out


def test_approve_and_revoke():
    approved = trialweave_site("approve", "plan.toml", "--by", "the steward").out
    assert enrol() is None
    code = re.search(r"Approval code: (\w{12})", approved)[1]
    assert trialweave_site("revoke", code).status == 0
    assert enrol() == Code.REVOKED
    log = trialweave_site("log").out
    assert re.search(r"approved.*by the steward(?s:.*)released(?s:.*)revoked(?s:.*)refused", log)
    assert "intact" in log
    trialweave_site("approve", "plan.toml")
    assert enrol() is None


def test_comments_do_not_change_a_plan_but_options_do():
    trialweave_site("approve", "plan.toml")
    edit("plan.toml", "[outcome]", "\n# the primary one\n[outcome]")
    assert enrol() is None
    edit("plan.toml", '["age", "sex"]', '["age"]')
    assert enrol() == Code.NOT_APPROVED


def test_review_shows_the_answer_before_it_leaves():
    edit("site.toml", "review = false", "review = true")
    trialweave_site("approve", "plan.toml")
    assert enrol() == Code.HELD
    shown = trialweave_site("review").out
    assert re.search(r"arm = 0 +arm = 1\nPeople \(exact\) +100 +100", shown)
    assert "{" not in shown
    code = shown.split()[0]
    trialweave_site("review", "--refuse", code)
    assert enrol() == Code.DECLINED
    assert trialweave_site("review", "--release", code).status == 2
    assert code in trialweave_site("review").out
    assert trialweave_site("review", "--undo", code).status == 0
    assert enrol() == Code.HELD
    assert trialweave_site("review", "--release", "nonsense").status == 2
    assert trialweave_site("review", "--release", shown.split()[0]).status == 0
    assert enrol() is None
    trialweave_site("review", "--release", "all")
    assert "No answer is held" in trialweave_site("review").out


def test_a_plan_that_came_with_a_request_is_shown_before_it_is_approved(monkeypatch):
    assert "No plans await" in trialweave_site("approve").err
    assert enrol() == Code.NOT_APPROVED
    code = re.search(
        r"- (\w{12})  “Synthetic”, from the operator", trialweave_site("approvals").out
    )[1]
    assert "by_age reads" in trialweave_site("check", code).out
    monkeypatch.setattr("sys.stdin", io.StringIO("n\ny\n"))
    declined = trialweave_site("approve")
    assert ("by_age reads" in declined.out, enrol()) == (True, Code.NOT_APPROVED)
    assert (trialweave_site("approve", "--days", 30).status, enrol()) == (0, None)
    listed = trialweave_site("approvals").out
    assert re.search(rf"Synthetic +{code} +approved, 30 days left", listed)
    assert re.search(r"Answers +[1-9]\d* +[1-9]\d* +1,000", listed)
    assert "finds 1." in trialweave_site("log", "--search", "PROPOSED synthetic").out


def test_of_an_amendment_only_the_new_analysis_is_described():
    trialweave_site("approve", "plan.toml")
    Path("plan.toml").write_text(PLAN + '[analyses.plain]\nmethod = "two-stage"\n')
    shown = trialweave_site("check", "plan.toml").out
    assert "approved by_age already" in shown
    assert ("plain reads" in shown, "by_age reads" in shown) == (True, False)


def test_log_reports_tampering():
    trialweave_site("approve", "plan.toml")
    with closing(sqlite3.connect("ledger.sqlite")) as database, database:
        database.execute("UPDATE audit SET entry = replace(entry, 'Synthetic', 'Other')")
    ran = trialweave_site("log")
    assert ran.status == 2
    assert "tampered" in ran.err
    assert "tampered" in trialweave_site("approve", "plan.toml").err


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('policy = "standard"', 'policy = "open"', "'open' is not offered"),
        ("review =", "reveiw =", "did you mean 'review'"),
        ('"rows.csv"', '"gone.csv"', "gone.csv"),
        ('# id = "USUBJID"', 'id = "arm"', "duplicate"),
        ("age = {}", 'age = { column = "AEG" }', "no column 'AEG'"),
    ],
)
def test_mistakes_in_the_settings(old, new, message):
    edit("site.toml", old, new)
    ran = trialweave_site("check", "plan.toml")
    assert ran.status == 2
    assert message in ran.err


def test_a_unit_must_be_confirmed():
    edit("plan.toml", "center = 60", 'unit = "years", center = 60')
    assert 'unit = "years"' in trialweave_site("approve", "plan.toml").err
    edit("site.toml", "age = {}", 'age = { unit = "years" }')
    assert trialweave_site("approve", "plan.toml").status == 0
