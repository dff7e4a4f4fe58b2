"""A federation set up with the commands that its operator and stewards would type."""

import re
import shutil
from collections import Counter
from itertools import count

from threadpoolctl import threadpool_limits

from commandline import PLAN, trialweave, trialweave_site
from deployment.services import Service, free_port
from simulated import trial
from trialweave import Results
from trialweave.deployment.folder import read_coordinator
from trialweave.exchange.in_process import InProcessExchange
from trialweave.rounds.courier import Courier
from trialweave.rounds.journal import open_journal
from trialweave.rounds.runner import Runner
from trialweave.running import read_plan
from trialweave_site.serve.agent import Agent
from trialweave_site.site import ledger_in
from trialweave_tables.keyfiles import read_keys

# The smallest cannot answer alone, so that every plan has masked sums.
SIZES = {"leeds": 400, "oslo": 300, "St Mary's": 8}
BINARY = PLAN.replace('type = "continuous"', 'type = "binary"\nevent = 1\nno_event = 0')
# A one-stage logistic model takes several rounds.
BINARY += '[analyses.iterated]\nmethod = "one-stage"\neffects = "common"\nmoderators = ["age"]\n'
DETAILED = "--more-than-one-figure-per-five-people"
LEARNER = '[analyses.who]\nmethod = "cate"\n'


def succeed(ran):
    assert ran.status == 0, ran.err + ran.out
    return ran.out


class Institutions:
    def __init__(self, root, by_mail=(), sizes=SIZES, binary=True, host="127.0.0.1"):
        """With no sizes, nothing is set up yet."""
        self.root, self.folder, self.port = root, root / "the federation", free_port()
        self.address, self.mailbox = f"{host}:{self.port}", root / "mailbox"
        self.sites, self._numbers, self._binary = {}, count(1), binary and bool(sizes)
        self.fingerprint = ""
        if sizes is None:
            return
        self.operate("init", "--address", self.address)
        for name, size in sizes.items():
            self.found(name, size, *["--mailbox"] * (name in by_mail))
        self.join(*self.sites)

    def operate(self, command, *arguments):
        out = succeed(trialweave("federation", command, self.folder, *arguments))
        if printed := re.search(r"^Fingerprint: (\S+)", out, re.MULTILINE):
            self.fingerprint = printed[1]
        return out

    def steward(self, name, *arguments):
        return trialweave_site(*arguments, "--site", self.sites[name])

    def found(self, name, size, *options):
        folder = self.sites[name] = self.root / name
        folder.mkdir()
        trial(size, len(self.sites), binary=self._binary).to_csv(folder / "rows.csv", index=False)
        succeed(self.steward(name, "init", "--data", folder / "rows.csv"))
        self.edit(name, "budget = 1000", "budget = 100000")
        self.edit(name, "privacy_budget = 3", "privacy_budget = 100")
        self.operate("add", folder / "enrolment.json", *options)

    def edit(self, name, old, new):
        path = self.sites[name] / "site.toml"
        assert old in path.read_text()
        path.write_text(path.read_text().replace(old, new))

    def join(self, *names):
        for name in names:
            manifest = self.folder / "manifest.json"
            succeed(self.steward(name, "join", manifest, "--fingerprint", self.fingerprint))

    def plan(self, text=BINARY, unapproved=()):
        """A plan that no site has answered before."""
        number = next(self._numbers)
        path = self.root / f"plan {number}.toml"
        # Under a new title alone, it would be answered from the ledger.
        text = text.replace("scale = 10", f"scale = {10 + number}")
        path.write_text(text.replace("Synthetic", path.stem))
        for name in self.sites.keys() - set(unapproved):
            succeed(self.steward(name, "approve", path, DETAILED))
        return path

    def run_arguments(self, plan):
        return ["run", plan, "--out", plan.with_suffix(""), "--federation", self.folder]

    def run(self, plan, *options):
        return trialweave(*self.run_arguments(plan), "--mailbox", self.mailbox, *options)

    def start_link(self):
        return Service("trialweave", "federation", "serve", self.folder)

    def start_agent(self, name, *options, **environment):
        folder = self.sites[name]
        return Service("trialweave-site", "serve", "--site", folder, *options, **environment)

    def in_process(self, plan):
        """The results and releases of twins of the sites as they are now, with no network."""
        twins = {
            name: shutil.copytree(folder, self.root / f"twins of {plan.stem}" / name)
            for name, folder in self.sites.items()
        }
        exchange = InProcessExchange({n: Agent(twin, twin).handle for n, twin in twins.items()})
        charter, keys = read_coordinator(self.folder)
        out = self.root / f"twins of {plan.stem}"
        with open_journal(out, create=True) as journal, threadpool_limits(1):
            journal.start(read_plan(plan), charter.members)
            results = Runner(journal, Courier(exchange, keys, charter.members)).run()
        assert not results.failed
        assert results.rounds > 1
        return results.to_dict(), _releases(twins, plan)

    def outcome(self, plan):
        """The same, from the sites themselves."""
        return Results.load(plan.with_suffix("")).to_dict(), _releases(self.sites, plan)


def _releases(folders, plan):
    code, releases = read_plan(plan).contract().digest(), Counter()
    for name, folder in folders.items():
        with ledger_in(folder, read_keys(folder)).transaction() as transaction:
            entries = [each for each in transaction.verify() if each.contract == code]
        releases.update((name, each.operation) for each in entries if each.event == "released")
    return releases
