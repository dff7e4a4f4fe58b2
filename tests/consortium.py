"""Real gates, and a coordinator that a test drives by hand, so that it can depart from the plan."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta

import numpy as np

from trialweave.running import read_plan
from trialweave_protocol.envelopes import read, seal, unseal
from trialweave_protocol.keys import Manifest, PrivateKeys
from trialweave_protocol.messages import Call, Query, Reply, Trial
from trialweave_site.cohort.dataset import Dataset
from trialweave_site.release.approval import approve
from trialweave_site.release.gate import Gate
from trialweave_site.site import Site, ledger_in
from trialweave_tables import read_table


def dataset(frame):
    return Dataset(read_table(frame, name="rows"))


class Consortium:
    def __init__(self, folder, frames, **settings):
        self.keys, self.sites = PrivateKeys.generate(), {}
        for name, frame in frames.items():
            keys = PrivateKeys.generate()
            (folder / name).mkdir(parents=True)
            ledger = ledger_in(folder / name, keys, durable=False)
            ledger.create()
            self.sites[name] = Site(name, dataset(frame), keys, ledger, name.encode(), **settings)
        public = {name: site.keys.public for name, site in self.sites.items()}
        self.manifest = Manifest(format=1, coordinator=self.keys.public, sites=public)
        self.gates = {name: Gate(site, self.manifest) for name, site in self.sites.items()}

    def adopt(self, plan):
        self.plan = read_plan(plan)
        self.contract = self.plan.contract()
        return self

    def approve(self, plan, days=1):
        """Returns each site's view of the plan."""
        self.adopt(plan)
        expires = datetime.now(UTC) + timedelta(days=days)
        return {
            n: approve(site, self.contract, "a test", expires) for n, site in self.sites.items()
        }

    def restart(self, name, frame=None, **settings):
        if frame is not None:
            settings["dataset"] = dataset(frame)
        self.sites[name] = replace(self.sites[name], **settings)
        self.gates[name] = Gate(self.sites[name], self.manifest)

    def rows(self, analysis):
        return self.plan.analyses[analysis].rows(self.plan)

    def envelope(self, site, *calls, keys=None):
        query = Query(contract=self.contract.digest(), calls=tuple(map(as_call, calls)))
        return seal(query, keys or self.keys, self.manifest.sites[site])

    def post(self, site, envelope):
        sealed = self.gates[site].handle(envelope)
        return unseal(Reply, sealed, self.manifest.sites[site], self.keys)

    def ask(self, site, *calls):
        """The site's statement, or its reply if it refused the whole query."""
        reply = self.post(site, self.envelope(site, *calls))
        return reply if reply.refusal else reply.statements[0]

    def answer(self, site, request):
        statement = self.ask(site, request)
        assert statement.refusal is None, self.log(site)[-1]
        return read(request.answer, statement.answer)

    def pool(self, *members):
        """The fields of a masked request. The last member is the anchor."""
        roster = tuple(Trial(site=name) for name in members)
        return {"roster": roster, "anchor": self.ask(members[-1])}

    def log(self, site):
        with self.sites[site].ledger.transaction() as book:
            return book.verify()

    def assert_refused(self, site, outcome, code):
        """Refused with this code and nothing else, and the refusal is in the site's log."""
        assert outcome.refusal == code
        assert not getattr(outcome, "answer", "")
        assert not getattr(outcome, "statements", ())
        entry = self.log(site)[-1]
        assert (entry.event, entry.detail.partition(":")[0]) == ("refused", code)


def as_call(request):
    if isinstance(request, Call):
        return request
    return Call(label="", operation=request.operation, request=request.to_bytes().decode())


def numbers_in(value):
    """Every number in parsed JSON."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return np.concatenate([[], *map(numbers_in, value)])
    return [value] if isinstance(value, int | float) and not isinstance(value, bool) else []
