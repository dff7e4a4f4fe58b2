"""What the CATE analyses share: public axes, the average effect, and steered scores."""

import numpy as np
import pandas as pd
import pytest

from consortium import Consortium
from simulated import plan, trials
from trialweave.analyses.cate.small_trials import overall_effect
from trialweave.analyses.cate.survey import take_survey
from trialweave.running import read_plan
from trialweave_numerics.terms.axes import typical_values
from trialweave_protocol.bases import Basis
from trialweave_protocol.operations.average import SumAverage
from trialweave_protocol.operations.describe import Describe
from trialweave_protocol.operations.scores import Fitted, Scores
from trialweave_protocol.permits import Contract, Permit, Sites, with_recipients


def surveyed(folder, frames, policy="standard", **options):
    parsed = read_plan(plan(only={"method": "cate"}, **options))
    where = {"analysis": "only", "rows": parsed.analyses["only"].rows(parsed), "sites": Sites()}
    permits = [
        Permit.of(Describe, **where),
        Permit.of(SumAverage, masked=True, **where),
        Permit.of(Scores, masked=True, **where),
    ]
    fields = {"title": "", "plan_hash": parsed.digest(), "policy": policy}
    sites = Consortium(folder, frames, policy=policy)
    sites.approve(Contract(format=2, permits=tuple(with_recipients(permits)), **fields))
    return sites, sites.carry_out(take_survey(sites.enrol("only")))


def test_no_knot_parts_the_people_at_a_ceiling_that_is_not_round(tmp_path):
    rng, n = np.random.default_rng(1), 2400
    income = rng.normal(17_000, 12_000, n).clip(0, 25_564.67)
    rows = pd.DataFrame({"income": income, "arm": np.arange(n) // 4 % 2, "y": rng.normal(size=n)})
    frames = {f"s{k}": rows[k::4] for k in range(4)}
    [axis] = surveyed(tmp_path, frames, covariates={"income": {"type": "number"}})[1].axes
    typical = typical_values(axis, 2000)
    gaps = [np.mean(income <= knot) - np.mean(typical <= knot) for knot in axis.quantiles]
    assert np.abs(gaps).max() < 0.05


def test_axes_keep_spikes_ties_and_skew(tmp_path):
    rng, n = np.random.default_rng(0), 2400
    numbers = {
        "pack": np.where(rng.random(n) < 0.35, 0, rng.exponential(7, n)),
        "score": rng.choice([70, 80, 90, 100], n, p=[0.05, 0.1, 0.3, 0.55]),
        "flag": rng.random(n) < 0.2,
        "cost": rng.lognormal(5, 2, n),
        "ph": rng.normal(7.4, 0.05, n),
        "age": np.where(rng.random(n) < 0.2, np.nan, rng.normal(60, 10, n).round()),
    }
    rows = (
        pd.DataFrame(numbers).astype(float).assign(arm=np.arange(n) // 4 % 2, y=rng.normal(size=n))
    )
    frames = {f"s{k}": rows[k::4] for k in range(4)}
    covariates = {name: {"type": "number"} for name in numbers}
    axes = dict(
        zip(numbers, surveyed(tmp_path, frames, covariates=covariates)[1].axes, strict=True)
    )
    for name, axis in axes.items():
        known, typical = rows[name].dropna().to_numpy(), typical_values(axis, 2000)
        gaps = [np.mean(known <= knot) - np.mean(typical <= knot) for knot in axis.quantiles]
        assert np.abs(gaps).max() < 0.05, name
        assert axis.blank_share == pytest.approx(rows[name].isna().mean(), abs=0.005)
    assert np.mean(typical_values(axes["pack"]) == 0) == pytest.approx(0.35, abs=0.04)
    assert set(axes["flag"].quantiles) == {0, 1}
    assert set(axes["cost"].quantiles).isdisjoint(rows.cost)


def test_the_average_effect_counts_the_smallest_trials(tmp_path):
    frames = trials([200, 6, 4, 8], slope=0)
    for frame in list(frames.values())[1:]:
        frame["y"] += 10 * frame.arm
    sites, _ = surveyed(tmp_path, frames)
    found = sites.carry_out(overall_effect(sites.federation))
    assert found.lower < 0.5 + 10 * 18 / 218 < found.upper
    assert found.lower > 0.5


def test_scores_under_open_are_the_exact_sums(tmp_path):
    frames = trials([60, 40])
    sites, survey = surveyed(tmp_path, frames, "open")
    terms = ((), *survey.library.lines)
    request = Scores(
        rows=survey.rows,
        masked=True,
        length=1,
        share=1,
        terms=terms,
        loadings=np.eye(3),
        contrasted=True,
        reach=10,
        clip=100,
        shared=Fitted(prognosis=((0, 0.5),)),
    )
    rows = pd.concat(frames.values())
    design = Basis(terms=terms).evaluate(np.column_stack([rows.age, rows.sex == "M"]))
    found = sites.carry_out(sites.federation.steer(request))
    assert found.values == pytest.approx(((2 * rows.arm - 1) * (rows.y - 0.5)) @ design, abs=1e-4)
