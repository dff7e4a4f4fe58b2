"""Sites keep their ledgers, and ordinary work must go on from one plan to the next."""

import pytest

from consortium import Consortium
from simulated import plan, trials
from trialweave.exchange.in_process import InProcessExchange
from trialweave.rounds.courier import Courier
from trialweave.rounds.journal import open_journal
from trialweave.rounds.runner import Runner


def run(sites, whole, out):
    sites.approve(whole)
    exchange = InProcessExchange({name: gate.handle for name, gate in sites.gates.items()})
    with open_journal(out, create=True) as journal:
        journal.start(sites.plan, sites.manifest)
        return Runner(journal, Courier(exchange, sites.keys, sites.manifest)).run()


def test_later_plans_keep_everyone_and_give_the_same_result(tmp_path):
    sites = Consortium(tmp_path, trials([400, 300, 250, 200, 6, 8]))
    by_age, by_sex = ({"method": "two-stage", "moderators": name} for name in ("age", "sex"))
    others = {"effects": {"method": "cate"}, "moved": {"method": "transport", "target": "s00"}}
    plans = [plan(main=by_age), plan(main=by_sex, **others), plan(main=by_age, other=by_sex)]
    first, *later = (run(sites, each, tmp_path / str(n)) for n, each in enumerate(plans))
    expected = first.analyses["main"]
    assert {"s04", "s05"} == set(expected.sites_pooled)
    for results in later:
        assert not results.failed
        main = results.analyses["main"]
        assert (main.sites_pooled, main.sites_left_out) == (expected.sites_pooled, {})
        assert main.n == expected.n == 1164
        overall = expected.estimates["overall"]
        assert main.estimates["overall"].estimate == pytest.approx(overall.estimate, abs=overall.se)


@pytest.mark.parametrize(("strict", "n"), [("s00", 400), ("s03", 14)])
def test_one_strict_site_does_not_void_the_default_cate(tmp_path, strict, n):
    sites = Consortium(tmp_path, trials([400, 200, 150, min(n, 120)]))
    sites.restart(strict, policy="strict")
    results = run(sites, plan(effects={"method": "cate"}), tmp_path / "out")
    assert not results.failed
    effects = results.analyses["effects"]
    assert (effects.sites_left_out, effects.sites_pooled) == ({}, [strict] * (n < 20))
