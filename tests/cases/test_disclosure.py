"""Situations in which comparable tools have let something out."""

import logging

import pytest

import trialweave
from commandline import PLAN, trialweave_site
from deployment.institutions import Institutions
from simulated import plan, trials

MARKER = "Qx7-private-note"


def test_a_variable_has_98_and_100_in_its_levels_and_2_missing():
    """Nobody is dropped to hide the 2, and the two analyses' sizes do not give them away."""
    sites = trials([200, 300])
    sites["s00"]["sex"] = ["F"] * 98 + ["M"] * 100 + [None] * 2
    whole = plan(
        overall={"method": "two-stage"}, by_sex={"method": "two-stage", "moderators": "sex"}
    )
    seen = set()
    for seed in range(6):
        analyses = trialweave.run(whole | {"seed": seed}, local=sites).analyses
        assert analyses["overall"].n == 500
        own = analyses["by_sex"].trials["s00"]
        seen.add((own.n, own.lost_treated, own.lost_control))
    assert len(seen) > 3


def test_a_numeric_column_holds_a_stray_piece_of_text(tmp_path):
    """It stops the run with a message for whoever holds the file, and reaches no journal."""
    sites = trials([100, 100])
    sites["s01"]["age"] = sites["s01"].age.astype(object).mask(sites["s01"].index == 3, MARKER)
    with pytest.raises(trialweave.InputError, match=MARKER):
        trialweave.run(plan(a={"method": "two-stage", "adjust": "age"}), local=sites, out=tmp_path)
    assert not any(MARKER.encode() in path.read_bytes() for path in tmp_path.rglob("*.*"))


def test_stray_text_enters_a_deployed_sites_file_after_approval(tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    federation = Institutions(tmp_path, by_mail=["leeds"], sizes={"leeds": 100})
    approved, rows = federation.plan(PLAN), federation.sites["leeds"] / "rows.csv"
    rows.write_text(f"{rows.read_text()}1,1,{MARKER},F\n")
    federation.run(approved)
    [request] = federation.mailbox.glob("*.request")
    trialweave_site("answer", request, "--yes", "--site", federation.sites["leeds"])
    ran = federation.run(approved)
    assert ran.status == 3
    assert "leeds" in ran.err
    outside = [*federation.mailbox.iterdir(), *approved.with_suffix("").rglob("*.*")]
    assert not any(MARKER.encode() in path.read_bytes() for path in outside)
    assert MARKER not in ran.out + ran.err + caplog.text
