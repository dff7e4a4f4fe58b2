"""A site keeps to its steward's decisions, whatever the coordinator asks."""

import trialweave
from consortium import Consortium
from simulated import plan, trials
from trialweave_protocol.errors import Code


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
    outcome = sites.ask("s00", opening(sites))
    sites.assert_refused("s00", outcome, Code.TOO_FEW_SITES)


def opening(sites):
    return next(each for each in sites.contract.permits if each.opens).request()


def test_the_steward_approves_a_regression_and_the_analyst_asks_for_more(tmp_path):
    sites = Consortium(tmp_path, trials([200]))
    sites.adopt(plan(a={"method": "cate"}))
    other = opening(sites)
    sites.approve(plan(a={"method": "two-stage"}))
    assert sites.ask("s00", opening(sites)).answer
    outcome = sites.ask("s00", other.model_copy(update={"rows": sites.rows("a")}))
    sites.assert_refused("s00", outcome, Code.NOT_PERMITTED)
