"""Arithmetic that has gone wrong in comparable tools."""

import numpy as np
import pandas as pd
import pytest
from threadpoolctl import threadpool_limits

import trialweave
from consortium import numbers_in
from simulated import analyse, plan, trial, trials
from trialweave.exchange.in_process import InProcessExchange
from trialweave_protocol.keys import Manifest, PrivateKeys
from trialweave_protocol.masks import mask, total

EITHER = pytest.mark.parametrize("method", ["two-stage", "one-stage"])


def test_a_secure_sum_mixes_very_different_sizes():
    keys = {name: PrivateKeys.generate() for name in "abc"}
    public = {name: each.public for name, each in keys.items()}
    manifest = Manifest(format=1, coordinator=PrivateKeys.generate().public, sites=public)
    roster = list(keys)
    # In the second place the large ones cancel, which plain floating point would get wrong.
    values = np.array([[1e7, 1e7], [-3, 1e-4], [1e-4, -1e7]])
    shares = [
        mask(own, member, roster, keys[member], manifest, "a sum")
        for own, member in zip(values, roster, strict=True)
    ]
    assert total(shares) == pytest.approx([9_999_997.0001, 1e-4], rel=1e-15, abs=0)


def test_the_thread_count_the_order_of_replies_or_the_transport_changes(monkeypatch):
    sites = trials([200, 150, 8])
    whole = plan(a={"method": "two-stage", "moderators": "age"}, b={"method": "one-stage"})
    expected = trialweave.run(whole, local=sites).to_dict()
    over_flower = trialweave.run(whole, local=sites, over="flower").to_dict()
    assert numbers_in(over_flower) == pytest.approx(numbers_in(expected), rel=1e-9, abs=1e-12)

    deliver = InProcessExchange.deliver
    for threads in 1, 3:

        def backwards(exchange, messages, threads=threads):
            return sorted(deliver(InProcessExchange(exchange.handlers, threads), messages))[::-1]

        monkeypatch.setattr(InProcessExchange, "deliver", backwards)
        with threadpool_limits(threads):
            assert trialweave.run(whole, local=sites).to_dict() == expected


@EITHER
@pytest.mark.parametrize("count", [1, 2, 3])
def test_there_are_only_one_two_or_three_trials(method, count):
    whole = plan(only={"method": method, "moderators": "age"})
    results = trialweave.run(whole, local=trials([200] * count))
    assert results.rounds == 1
    overall = results.analyses["only"].estimates["overall"]
    assert (overall.prediction is not None, overall.common is not None) == (count > 2, count > 1)
    assert overall.df == (count - 1 or 197)
    assert results.predict(pd.DataFrame({"age": [60]})).lower.notna().all() == (count > 2)


@EITHER
def test_heterogeneity_is_zero(method):
    frame = trial(200, 1)
    sites = {f"s{shift}": frame.assign(y=frame.y + shift / 10) for shift in range(4)}
    overall = analyse(sites, method=method, policy="open")["estimates"]["overall"]
    assert overall["tau2"] == pytest.approx(0, abs=1e-8)
    assert overall["estimate"] == pytest.approx(frame.groupby("arm").y.mean().diff().iloc[1])
    assert overall["se"] > 0.05


@EITHER
def test_variances_are_a_million_fold_apart(method):
    sites = trials([200] * 4)
    noisy = sites["s00"]
    noisy["y"] += np.random.default_rng(0).normal(0, 1200, 200)
    assert "scales_differ" in analyse(sites, method=method)["error"]
    outcome = {"column": "y", "type": "continuous", "scales_differ": True}
    overall = analyse(sites, method=method, outcome=outcome)["estimates"]["overall"]
    assert overall["lower"] < 0.5 < overall["upper"]
    if method == "two-stage":
        assert overall["se"] < 0.2
