"""Real gates, and a coordinator that a test drives by hand, so that it can depart from the plan."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta

import numpy as np

from trialweave.analyses.federation import Federation
from trialweave.running import read_plan
from trialweave_protocol.envelopes import read, seal, unseal
from trialweave_protocol.keys import Manifest, PrivateKeys
from trialweave_protocol.messages import Call, Query, Reply, enclosed
from trialweave_protocol.permits import Contract
from trialweave_protocol.roster import Roster
from trialweave_site.cohort.dataset import Dataset
from trialweave_site.release.approval import approve
from trialweave_site.release.gate import Gate
from trialweave_site.site import Site, ledger_in
from trialweave_tables import read_table


def dataset(frame):
    return Dataset(read_table(frame, name="rows"))


class Consortium:
    def __init__(self, folder, frames, secret="", **settings):
        self.keys, self.sites = PrivateKeys.generate(), {}
        for name, frame in frames.items():
            keys = PrivateKeys.generate()
            (folder / name).mkdir(parents=True)
            ledger = ledger_in(folder / name, keys, durable=False)
            ledger.create()
            seed = f"{secret} {name}".encode()
            self.sites[name] = Site(name, dataset(frame), keys, ledger, seed, **settings)
        public = {name: site.keys.public for name, site in self.sites.items()}
        self.manifest = Manifest(format=1, coordinator=self.keys.public, sites=public)
        self.gates = {name: Gate(site, self.manifest) for name, site in self.sites.items()}

    def adopt(self, plan):
        """A plan, or a contract made by hand."""
        self.plan = None if isinstance(plan, Contract) else read_plan(plan)
        self.contract = self.plan.contract() if self.plan else plan
        self.standings = []
        return self

    def approve(self, plan, days=1):
        """Returns each site's view of the plan."""
        self.adopt(plan)
        expires = datetime.now(UTC) + timedelta(days=days)
        return {
            n: approve(site, self.contract, "a test", expires, detailed=True)
            for n, site in self.sites.items()
        }

    def restart(self, name, frame=None, **settings):
        if frame is not None:
            settings["dataset"] = dataset(frame)
        self.sites[name] = replace(self.sites[name], **settings)
        self.gates[name] = Gate(self.sites[name], self.manifest)

    def rows(self, analysis):
        return self.contract.permits_in(analysis)[0].rows

    def enrol(self, analysis="toy"):
        """Take every site's standings, and return the trials as the analysis sees them."""
        replies = [self.post(site, self.envelope(site)) for site in self.sites]
        self.standings = [
            each for reply in replies for each in reply.statements if not each.request
        ]
        self.federation = Federation(Roster(self.contract, self.standings), analysis)
        return self.federation

    def carry_out(self, steps):
        """What an analysis's steps return when every site is asked honestly."""
        try:
            asks = next(steps)
            while True:
                asks = steps.send([self.ask(each.trial.site, each.request) for each in asks])
        except StopIteration as stop:
            return stop.value

    def call(self, request, **changes):
        if isinstance(request, Call):
            return request
        permit = next((p for p in self.contract.permits if p.operation == request.operation), None)
        analysis = self.federation.analysis if self.standings else self.contract.permits[0].analysis
        epoch = self.federation.roster.epoch(analysis) if self.standings else ""
        fields = {"label": "", "operation": request.operation, "analysis": analysis}
        fields |= {"epoch": "" if permit and permit.opens else epoch}
        return Call(request=request.to_bytes().decode(), **fields | changes)

    def envelope(self, site, *requests, keys=None, evidence=None):
        shown = enclosed(evidence or [])
        if evidence is None and self.standings:
            for permit in self.federation.permits:
                shown |= self.federation.evidence(permit)
        calls = (self.call(each).model_copy(update={"evidence": (*shown,)}) for each in requests)
        [name] = standings = enclosed(self.standings)
        query = Query(
            contract=self.contract.digest(),
            calls=tuple(calls),
            standings=name,
            enclosures=standings | shown,
        )
        return seal(query, keys or self.keys, self.manifest.sites[site])

    def post(self, site, envelope):
        sealed = self.gates[site].handle(envelope)
        return unseal(Reply, sealed, self.manifest.sites[site], self.keys)

    def ask(self, site, *requests, evidence=None):
        """The site's statement, or its reply if it refused the whole query."""
        reply = self.post(site, self.envelope(site, *requests, evidence=evidence))
        return reply if reply.refusal else reply.statements[0]

    def answer(self, site, request):
        statement = self.ask(site, request)
        assert statement.refusal is None, self.log(site)[-1]
        return read(request.answer, statement.answer)

    def log(self, site):
        with self.sites[site].ledger.transaction() as transaction:
            return transaction.verify()

    def assert_refused(self, site, outcome, code):
        """Refused with this code and nothing else, and the refusal is in the site's log."""
        assert outcome.refusal == code
        assert not getattr(outcome, "answer", "")
        assert not getattr(outcome, "statements", ())
        entry = self.log(site)[-1]
        assert (entry.event, entry.detail.partition(":")[0]) == ("refused", code)


def numbers_in(value):
    """Every number in parsed JSON."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return np.concatenate([[], *map(numbers_in, value)])
    return [value] if isinstance(value, int | float) and not isinstance(value, bool) else []
