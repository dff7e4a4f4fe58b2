"""Whatever is lost, the site has a way back, and nothing that it spent is forgotten."""

import io
import shutil
import zipfile
from pathlib import Path

import pytest

from commandline import PLAN, trialweave_site
from deployment.institutions import SIZES, Institutions, succeed
from deployment.test_mailbox import finish
from simulated import trial
from trialweave import Results
from trialweave_site.plans import read_contract
from trialweave_site.release.ledger import Charge
from trialweave_site.site import ledger_of

STEERED = PLAN + '[analyses.who]\nmethod = "cate"\n'
AGREED = "--more-than-one-figure-per-five-people"


@pytest.fixture(autouse=True)
def site(tmp_path, monkeypatch):
    (tmp_path / "leeds").mkdir()
    monkeypatch.chdir(tmp_path / "leeds")
    trial(200, 1).to_csv("../rows.csv", index=False)
    Path("../first.toml").write_text(STEERED)
    Path("../second.toml").write_text(STEERED.replace("center = 60", "center = 50"))
    succeed(trialweave_site("init", "--data", "../rows.csv"))
    approve_and_spend("../first.toml")
    succeed(trialweave_site("backup", "../backup.zip"))


def approve_and_spend(plan):
    succeed(trialweave_site("approve", plan, AGREED))
    code = read_contract(Path(plan)).digest()
    with ledger_of(Path()).transaction() as transaction:
        transaction.store_charge(Charge(code, "who", "", "an epoch", f"a draw of {code}", 1.0, 1.0))
        transaction.audit.append("released", contract=code)


def spent():
    """μ², answers, and figures per person."""
    with ledger_of(Path()).transaction() as transaction:
        transaction.verify()
        told = {each.asked: each.figures_per_person for each in transaction.disclosures()}
        return (
            round(transaction.mu_spent()[""] ** 2, 9),
            transaction.budget_taken(),
            sum(told.values()),
        )


def lose(*names):
    for name in names:
        Path(name).unlink()


def files():
    return {path: path.read_bytes() for path in Path().iterdir()}


def test_a_backup_is_private_and_overwrites_nothing():
    assert Path("../backup.zip").stat().st_mode & 0o077 == 0
    assert "exists" in trialweave_site("backup", "../backup.zip").err


@pytest.mark.parametrize("lost", [["ledger.sqlite"], ["keys.json", "ledger.sqlite", "site.toml"]])
def test_a_backup_that_missed_nothing_restores_everything(lost):
    before = spent()
    lose(*lost)
    assert "No record was lost" in succeed(trialweave_site("restore", "../backup.zip"))
    assert spent() == before
    assert "days left" in succeed(trialweave_site("approvals"))


@pytest.mark.parametrize("lost", [[], ["keys.json"]])
def test_an_old_backup_never_replaces_a_newer_ledger(lost):
    approve_and_spend("../second.toml")
    before = spent()
    lose(*lost)
    succeed(trialweave_site("restore", "../backup.zip"))
    assert spent() == before


@pytest.mark.parametrize("whole_folder", [False, True])
def test_what_left_after_the_backup_is_counted_at_its_most(whole_folder):
    approve_and_spend("../second.toml")
    before = spent()
    lose(*(files() if whole_folder else ["ledger.sqlite"]))
    left = files()
    asked = trialweave_site("restore", "../backup.zip")
    assert (asked.status, "--approved PLAN" in asked.err, files()) == (2, True, left)
    named = "--approved", "../second.toml", "--no-other-plans"
    succeed(trialweave_site("restore", "../backup.zip", *named))
    # What the backup records, and three draws of each plan.
    assert spent() == (1 + 3 + 3, 3 * before[1], pytest.approx(before[2]))
    assert "days left" not in succeed(trialweave_site("approvals"))
    assert "restored" in succeed(trialweave_site("log"))
    assert "Nothing was changed" in succeed(trialweave_site("restore", "../backup.zip"))


def test_an_old_ledger_copied_back_by_hand_stops_the_site():
    old = Path("ledger.sqlite").read_bytes()
    approve_and_spend("../second.toml")
    Path("ledger.sqlite").write_bytes(old)
    assert "an old copy" in trialweave_site("approve", "../second.toml").err
    succeed(trialweave_site("restore", "--approved", "../second.toml", "--no-other-plans"))
    assert spent()[0] == 7
    assert [path.read_bytes() for path in Path().glob("before-*")] == [old]


def test_lost_keys_with_no_backup():
    before, enrolment = spent(), Path("enrolment.json").read_bytes()
    lose("keys.json")
    for command in ("init", "serve", "log"):
        assert "trialweave-site restore" in trialweave_site(command).err
    assert "--no-other-plans" in trialweave_site("restore").err
    assert "new keys" in succeed(trialweave_site("restore", "--no-other-plans"))
    assert spent()[::2] == before[::2]
    succeed(trialweave_site("enrol"))
    assert Path("enrolment.json").read_bytes() != enrolment
    succeed(trialweave_site("approve", "../first.toml", AGREED))


@pytest.mark.parametrize("lost", [["ledger.sqlite"], ["ledger.sqlite", "keys.json"]])
def test_a_lost_ledger_with_no_backup(lost):
    lose(*lost)
    for command in ("init", "log"):
        assert "trialweave-site restore" in trialweave_site(command).err
    assert "--approved PLAN" in trialweave_site("restore").err
    succeed(trialweave_site("restore", "--approved", "../first.toml", "--no-other-plans"))
    assert spent()[0] == 3


def test_keys_that_were_replaced_do_not_come_back():
    stolen = Path("keys.json").read_bytes()
    succeed(trialweave_site("rotate", "--yes"))
    lose("keys.json")
    assert "new keys" in succeed(trialweave_site("restore", "../backup.zip"))
    assert (Path("keys.json").read_bytes() != stolen, spent()[0]) == (True, 1)


def test_a_wrong_or_damaged_backup_changes_nothing():
    succeed(trialweave_site("init", "--site", "../oslo"))
    succeed(trialweave_site("backup", "../oslo.zip", "--site", "../oslo"))
    shutil.copy("../rows.csv", "../rows.zip")
    Path("../short.zip").write_bytes(Path("../backup.zip").read_bytes()[:-200])
    for name, old, new in [("altered", b"Synthetic", b"Sinthetic"), ("later", b"1\n", b"2\n")]:
        source = zipfile.ZipFile(io.BytesIO(Path("../backup.zip").read_bytes()))
        with zipfile.ZipFile(f"../{name}.zip", "w") as changed:
            for member in source.namelist():
                changed.writestr(member, source.read(member).replace(old, new))
    lose("ledger.sqlite")
    before = files()
    for name, words in [
        ("oslo", "other keys"),
        ("rows", "not a site's backup"),
        ("short", "damaged"),
        ("altered", "damaged"),
        ("later", "later version"),
    ]:
        ran = trialweave_site("restore", f"../{name}.zip", "--no-other-plans")
        assert (ran.status, words in ran.err, files()) == (2, True, before), ran.err


@pytest.mark.parametrize("way", [("restore", "--no-other-plans"), ("rotate", "--yes")])
def test_with_new_keys_the_written_steps_end_in_the_same_estimate(tmp_path, way):
    def overall():
        finish(federation, plan)
        result = Results.load(plan.with_suffix("")).to_dict()["analyses"]["by_age"]
        shutil.rmtree(plan.with_suffix(""))
        return result["estimates"]["overall"]

    (tmp_path / "all").mkdir()
    federation = Institutions(tmp_path / "all", by_mail=SIZES)
    plan, oslo = federation.plan(PLAN), federation.sites["oslo"]
    before = overall()
    lose(*[oslo / "keys.json"] * ("restore" in way))
    succeed(federation.steward("oslo", *way))
    succeed(federation.steward("oslo", "enrol"))
    federation.operate("add", oslo / "oslo.enrolment.json", "--replace")
    federation.join(*SIZES)
    succeed(federation.steward("oslo", "approve", plan))
    assert overall()["estimate"] == pytest.approx(before["estimate"], abs=before["se"])
