"""A site keeps to its steward's decisions, whatever the coordinator asks."""

import trialweave
from consortium import Consortium
from simulated import plan, trials
from trialweave_protocol.errors import Code
from trialweave_protocol.operations.learn import FitEffect
from trialweave_protocol.operations.regress import Regress
from trialweave_protocol.operations.summarise import Summarise


def test_a_plan_has_two_sites_and_one_sites_policy_demands_three(tmp_path):
    frames, whole = trials([200] * 3), plan(a={"method": "two-stage"})
    frames["s00"].to_csv(tmp_path / "rows.csv", index=False)
    settings = 'name = "s00"\nfewest_sites = 3\n[data]\nfile = "rows.csv"\n'
    (tmp_path / "site.toml").write_text(settings + "[variables]\narm = {}\ny = {}\n")
    two = trialweave.run(whole, local={"s00": tmp_path, "s01": frames["s01"]}).analyses["a"]
    assert (two.sites_used, two.sites_left_out) == (["s01"], {"s00": Code.TOO_FEW_SITES.meaning})
    assert trialweave.run(whole, local=frames | {"s00": tmp_path}).analyses["a"].n == 600

    # A coordinator that asks all the same gets nothing.
    sites = Consortium(tmp_path / "by hand", trials([200] * 2), fewest_sites=3)
    sites.approve(whole)
    outcome = sites.ask("s00", Regress(rows=sites.rows("a"), robust=True))
    sites.assert_refused("s00", outcome, Code.TOO_FEW_SITES)


def test_the_steward_approves_summaries_and_the_analyst_asks_for_a_model(tmp_path):
    sites = Consortium(tmp_path, trials([200]))
    sites.approve(plan(a={"method": "transport", "target": {"means": {"age": 62}, "n": 500}}))
    rows = sites.rows("a")
    assert sites.answer("s00", Summarise(rows=rows)).participants.n == 200
    outcome = sites.ask("s00", FitEffect(rows=rows, learner="linear"))
    sites.assert_refused("s00", outcome, Code.NOT_PERMITTED)
