"""A consortium's working life, with the commands that its members would type."""

import io
import json
import re
import shlex
from collections import Counter
from contextlib import ExitStack, chdir
from datetime import UTC, datetime
from itertools import count
from pathlib import Path
from unittest.mock import patch

import pandas as pd
import pytest

from commandline import PLAN, trialweave, trialweave_site
from deployment.institutions import Institutions, succeed
from deployment.services import Service
from simulated import trial
from trialweave_site.plans import read_contract
from trialweave_site.release.approval import approve
from trialweave_site.site import Site, ledger_of

GUIDE = Path(__file__).parents[2] / "docs" / "operator.md"
# Cork is too small to answer alone, so the first analysis has masked sums.
SIZES = {"leeds": 200, "oslo": 160, "york": 120, "cork": 8}
NORTH = '[analyses.north]\nmethod = "two-stage"\nmoderators = ["sex"]\nsites = ["leeds", "oslo"]\n'
BY_SEX = '[analyses.by_sex]\nmethod = "two-stage"\nmoderators = ["sex"]\n'


def typing(text):
    return patch("sys.stdin", io.StringIO(text))


class Consortium:
    def __init__(self, federation, stack):
        self.federation, self.stack, self.agents = federation, stack, {}
        self._runs, self.folder = count(1), federation.folder

    def start(self, service):
        self.stack.callback(service.kill)
        return service

    def attach(self, name):
        if self.agents:
            self.agents[name] = self.start(self.federation.start_agent(name))
            self.agents[name].await_log("Attached")

    def begin(self, text, folder=None):
        """A plan, in a new output folder."""
        self.path = self.federation.root / f"run {next(self._runs)}.toml"
        self.path.write_text(text)
        self.folder = folder or self.federation.folder
        for file in self.federation.mailbox.glob("*"):
            file.unlink()
        return self.carry_on()

    def carry_on(self):
        """As far as the run goes with no steward deciding anything. Returns who is awaited."""
        federation, out = self.federation, self.path.with_suffix("")
        options = "--out", out, "--federation", self.folder, "--mailbox", federation.mailbox
        for _ in range(10):
            ran, self.waits = trialweave("run", self.path, *options), {}
            assert ran.status in (0, 3), ran.err
            for names, why in re.findall(r"^Waiting for (.*?): (.*)", ran.err, re.MULTILINE):
                self.waits |= dict.fromkeys(names.split(", "), why)
            fresh = [name for name, why in self.waits.items() if why.startswith("take")]
            if not fresh:
                return self.waits.keys()
            for request in federation.mailbox.glob("*.request"):
                name = json.loads(request.read_text())["site"]
                succeed(federation.steward(name, "answer", request, "--yes", "--say-why"))
        pytest.fail(f"The run goes nowhere: {self.waits}")

    def act(self, names, *command):
        """One action from each of these stewards. Returns the last one's screen."""
        for name in list(names):
            with typing(f"{self.federation.fingerprint}\n" if command[0] == "join" else "y\n"):
                screen = succeed(self.federation.steward(name, *command))
        for request in self.federation.mailbox.glob("*.request"):
            name = json.loads(request.read_text())["site"]
            succeed(self.federation.steward(name, "answer", request, "--yes", "--say-why"))
        return screen

    def awaits(self, names, words):
        assert self.waits.keys() == set(names), self.waits
        assert all(words in why for why in self.waits.values()), self.waits

    def results(self):
        return json.loads((self.path.with_suffix("") / "results.json").read_text())["analyses"]

    def finish(self):
        assert not self.carry_on(), self.waits
        assert all(not each.get("sites_left_out") for each in self.results().values())
        return self.results()

    def spent(self):
        """At each site: answers released, other than overviews, and what counts against budgets."""
        spent = {}
        for name, folder in self.federation.sites.items():
            with ledger_of(folder).transaction() as transaction:
                released = Counter(
                    e.operation for e in transaction.verify() if e.event == "released"
                )
                del released["standing"]
                spent[name] = released, transaction.budget_taken(), transaction.mu_spent()
        return spent

    def entries(self, name):
        with ledger_of(self.federation.sites[name]).transaction() as transaction:
            return transaction.verify()

    def rewrite(self, name, change):
        path = self.federation.sites[name] / "rows.csv"
        change(pd.read_csv(path)).to_csv(path, index=False)


def first_report_over_flower(tmp_path, stack):
    """The steps of the operator's guide, as they stand there."""
    section = GUIDE.read_text().partition("## From nothing to a report")[2].partition("\n## ")[0]
    steps = re.findall(r"^\| \d \| ([\w ]+) \| `(.*?)`", section, re.MULTILINE)
    federation = Institutions(tmp_path, sizes=None)
    federation.folder = tmp_path / "fed"
    year, commands = Consortium(federation, stack), 0
    year.path = tmp_path / "plan.toml"
    year.path.write_text(PLAN + NORTH)
    for name, size in SIZES.items():
        federation.sites[name] = tmp_path / name
        federation.sites[name].mkdir()
        trial(size, size).to_csv(tmp_path / name / "rows.csv", index=False)
    for who, line in steps:
        line = re.sub(r"\S+:9443", federation.address, line).replace("FILE", "rows.csv")
        line = line.replace("*.enrolment.json", " ".join(f"{n}/{n}.enrolment.json" for n in SIZES))
        line = line.replace("manifest.json", "../fed/manifest.json").replace("results", "plan")
        program, *arguments = shlex.split(line)
        for name in SIZES if who == "Each steward" else [""]:
            commands += 1
            with chdir(tmp_path / name):
                if "serve" in arguments or "run" in arguments:
                    typed = f"{federation.fingerprint}\n"
                    last = year.start(Service(program, *arguments, typed=typed))
                    year.agents |= {name: last} if name else {}
                    continue
                if "approve" in arguments:
                    last.await_log("Waiting for cork, leeds, oslo, york")
                with typing("y\n"):
                    ran = (trialweave_site if name else trialweave)(*arguments)
                if printed := re.search(r"^Fingerprint: (\S+)", succeed(ran), re.MULTILINE):
                    federation.fingerprint = printed[1]
    assert last.wait(600) == 0, last.log
    assert (tmp_path / "plan" / "report.html").exists()
    assert commands <= 15
    assert f"{commands} commands" in section
    return year


def first_report_by_mailbox(tmp_path, stack):
    year = Consortium(Institutions(tmp_path, by_mail=SIZES, sizes=SIZES, binary=False), stack)
    year.begin(PLAN + NORTH)
    year.awaits(SIZES, "no current approval")
    year.act(SIZES, "approve")
    return year


@pytest.mark.parametrize("first_report", [first_report_by_mailbox, first_report_over_flower])
def test_a_year(first_report, tmp_path):
    with ExitStack() as stack:
        year = first_report(tmp_path, stack)
        results = year.finish()
        assert results["by_age"]["n"] == sum(SIZES.values())
        assert results["by_age"]["sites_pooled"] == ["cork"]
        text = a_new_title_and_an_amendment(year, results)
        files_are_sorted_and_corrected(year, text)
        a_site_joins_and_one_leaves(year, text)
        keys_are_lost(year, text)
        an_analyst_comes_and_goes(year, text)
        a_plan_is_revoked(year, text)


def a_new_title_and_an_amendment(year, results):
    spent, text = year.spent(), PLAN.replace("Synthetic", "A better title") + NORTH
    assert not year.begin(text)
    assert (year.finish(), year.spent()) == (results, spent)

    # Two sites are named, so the others hear nothing of it.
    logs = [year.entries(name) for name in ("york", "cork")]
    assert not year.begin(PLAN.partition("[analyses")[0] + NORTH)
    assert year.finish() == {"north": results["north"]}
    assert [year.entries(name) for name in ("york", "cork")] == logs

    text += BY_SEX + 'sites = ["oslo", "york"]\n'
    year.begin(text)
    year.awaits(["oslo", "york"], "no current approval")
    assert "by_sex" in (screen := year.act(["oslo", "york"], "approve"))
    assert "It comes from the operator" in screen
    amended = year.finish()
    assert {name: amended[name] for name in results} == results
    assert all(year.spent()[name] == spent[name] for name in ("leeds", "cork"))
    return text


def files_are_sorted_and_corrected(year, text):
    results, spent = year.results(), year.spent()
    year.rewrite("leeds", lambda rows: rows.sort_values("age"))
    assert not year.begin(text)
    assert (year.finish(), year.spent()) == (results, spent)

    year.rewrite("york", lambda rows: rows.assign(y=rows["y"] + (rows.index == 3)))
    year.begin(text)
    year.awaits(["york"], "data or policy changed")
    # What does not need York is finished, and can be reported meanwhile.
    ran = trialweave("report", year.path.with_suffix(""))
    assert (ran.status, "york: the site's data or policy changed" in ran.err) == (3, True)
    assert year.results()["north"] == results["north"]
    assert "waits for york" in year.results()["by_age"]["error"]
    year.act(["york"], "approve")
    corrected = year.finish()
    assert corrected["north"] == results["north"]
    assert corrected["by_age"]["estimates"] != results["by_age"]["estimates"]
    assert corrected["by_age"]["n"] == sum(SIZES.values())
    assert all(year.spent()[name][1] == spent[name][1] for name in SIZES)


def a_site_joins_and_one_leaves(year, text):
    federation, results = year.federation, year.results()
    federation.found("bern", 100, *["--mailbox"] * (not year.agents))
    federation.join("bern")
    year.attach("bern")
    year.begin(text)
    assert "no current approval" in year.waits.pop("bern")
    year.awaits(SIZES, "has not joined the federation's current manifest")
    assert "does not have that" in federation.steward("oslo", "join", "--fingerprint", "0").err
    assert "The site bern joins." in year.act(SIZES, "join")
    year.act(["bern"], "approve")
    joined = year.finish()
    assert joined["by_age"]["n"] == sum(SIZES.values()) + 100
    assert (joined["north"], joined["by_sex"]) == (results["north"], results["by_sex"])

    spent = year.spent()
    federation.operate("remove", "bern")
    del federation.sites["bern"], spent["bern"]
    year.begin(text)
    year.awaits(SIZES, "has not joined the federation's current manifest")
    assert "The site bern leaves." in year.act(SIZES, "join")
    # The sites and their data are as they were, and so is every answer.
    assert (year.finish(), year.spent()) == (results, spent)


def keys_are_lost(year, text):
    federation, results = year.federation, year.results()
    if year.agents:
        year.agents["cork"].kill()
    (federation.sites["cork"] / "keys.json").unlink()
    for command in (["restore", "--no-other-plans"], ["enrol"]):
        succeed(federation.steward("cork", *command))
    federation.operate("add", federation.sites["cork"] / "enrolment.json", "--replace")
    federation.join("cork")
    year.attach("cork")
    year.begin(text)
    assert "no current approval" in year.waits.pop("cork")
    year.awaits(["leeds", "oslo", "york"], "current manifest")
    assert "The site cork has new keys." in year.act(year.waits, "join")
    year.act(["cork"], "approve")
    # These are the fourth sums under Leeds's approval. Oslo and York renewed theirs by amendment.
    year.carry_on()
    year.awaits(["leeds"], "more often than one approval covers")
    year.act(year.waits, "approve")
    after = year.finish()
    assert (after["north"], after["by_sex"]) == (results["north"], results["by_sex"])
    assert after["by_age"]["n"] == sum(SIZES.values())
    was, now = (each["by_age"]["estimates"]["overall"] for each in (results, after))
    # Masks that did not cancel would be off by orders of magnitude more.
    assert now["estimate"] == pytest.approx(was["estimate"], abs=was["upper"] - was["estimate"])


def an_analyst_comes_and_goes(year, text):
    federation, results, spent = year.federation, year.results(), year.spent()
    ada = federation.root / "ada"
    federation.operate("add-analyst", "Ada", "--out", ada)
    if year.agents:
        assert federation.operate("send").count("it has the manifest") == len(SIZES)
    else:
        assert not year.begin(text)
    assert "The analyst Ada joins." in year.act(SIZES, "join")
    assert not year.begin(text, ada)
    assert (year.finish(), year.spent()) == (results, spent)
    assert year.entries("leeds")[-1].analyst == "Ada"
    assert "sent as recorded" in federation.steward("leeds", "log", "--search", "Ada").out
    year.begin(text + '[analyses.more]\nmethod = "two-stage"\nsites = ["oslo"]\n', ada)
    year.awaits(["oslo"], "no current approval")
    assert "“A better title”, from Ada" in federation.steward("oslo", "approvals").out
    assert "is an analyst's" in trialweave("federation", "remove", ada, "oslo").err

    federation.operate("remove-analyst", "Ada")
    if year.agents:
        options = "--out", federation.root / "refused", "--federation", ada
        assert "revoked" in trialweave("run", year.path, *options).err
    else:
        kept = next(federation.mailbox.glob("oslo*.request")).rename(federation.root / "a.request")
        # The next request from anyone else tells the site, and its steward need do nothing.
        assert not year.begin(text)
        assert "current analyst" in federation.steward("oslo", "answer", kept, "--yes").err


def a_plan_is_revoked(year, text):
    """Leeds approved only the first plan, and once more when that approval was used up."""
    approved = [each.contract for each in year.entries("leeds") if each.event == "approved"]
    assert not year.begin(text.replace("A better title", "Carried over"))
    for code in approved:
        succeed(year.federation.steward("leeds", "revoke", code))
    year.begin(text.replace("A better title", "Carried over"))
    year.awaits(["leeds"], "has revoked the plan")
    year.begin(text.replace("A better title", "In disguise"))
    year.awaits(["leeds"], "no current approval")
    succeed(year.federation.steward("leeds", "revoke", year.path))
    year.begin(text.replace("A better title", "In disguise"))
    year.awaits(["leeds"], "has revoked the plan")
    assert "await you" not in year.federation.steward("leeds", "approvals").out


def test_a_wait_for_an_expired_approval_or_a_spent_budget_says_so(tmp_path):
    sizes = {"leeds": 100, "oslo": 100}
    year = Consortium(Institutions(tmp_path, by_mail=sizes, sizes=sizes, binary=False), None)
    year.federation.edit("oslo", "budget = 100000", "budget = 1")
    year.begin(PLAN)
    folder = year.federation.sites["leeds"]
    approve(Site.open(folder, folder), read_contract(year.path), "Ann", datetime.now(UTC))
    year.begin(PLAN)
    assert "has expired; its steward must approve" in year.waits["leeds"]
    assert "budget does not cover this; its steward must raise it" in year.waits["oslo"]
    year.federation.edit("oslo", "budget = 1 ", "budget = 1000 ")
    year.act(sizes, "approve")
    assert year.finish()["by_age"]["n"] == 200
