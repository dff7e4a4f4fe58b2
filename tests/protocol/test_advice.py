"""A way of handling missing values that is refused comes with others that are accepted."""

import re
from itertools import product
from typing import get_args

import pytest

import simulated
from trialweave import InputError
from trialweave.running import read_plan
from trialweave_protocol.missing import MissingCovariates, MissingOutcomes

EVENT = {"event": 1, "no_event": 0}
OUTCOMES = {
    "continuous": {"column": "y"},
    "binary": {"column": "y", **EVENT},
    "ordinal": {"column": "y", "levels": [0, 1, 2]},
    "count": {"column": "y"},
    "survival": {"column": "y", "status": "s", **EVENT},
    "repeated": {"columns": {"first": "y1", "last": "y2"}},
}
METHODS = [
    *({"method": name} for name in ("subgroups", "cate", "rule")),
    *(
        {"method": name, **more}
        for name in ("two-stage", "one-stage", "network")
        for more in ({}, {"cluster": "ward"}, {"variance": "model"})
    ),
    *({"method": "transport", "target": "t", "weights": each} for each in ("entropy", "logistic")),
    {"method": "fusion", "observational": "t"},
]
HANDLINGS = {
    "missing_outcomes": get_args(MissingOutcomes),
    "missing_covariates": get_args(MissingCovariates),
}


def refusal(options, kind):
    timed = kind == "survival" and options["method"] in ("cate", "rule", "transport", "fusion")
    plan = simulated.plan(only=options | ({"horizon": 1} if timed else {}))
    try:
        read_plan(plan | {"outcome": {"type": kind, "better": "lower", **OUTCOMES[kind]}})
    except InputError as error:
        return str(error)
    return ""


@pytest.mark.parametrize("kind", OUTCOMES)
def test_whatever_a_refusal_advises_is_accepted(kind):
    advised = 0
    for options, (key, values) in product(METHODS, HANDLINGS.items()):
        assert not refusal(options, kind)
        for value in values:
            message = refusal(options | {key: value}, kind)
            if "`adjust`" in message:
                assert not refusal(options | {"adjust": "age"}, kind), (options, message)
            for cure in {*re.findall(r"[\w-]+", message.partition(" use ")[2])} & {*values}:
                assert not refusal(options | {key: cure}, kind), (options, message)
                advised += 1
    assert advised > 10


@pytest.mark.parametrize("kind", OUTCOMES)
def test_transport_weights_any_outcome(kind):
    assert not refusal({"method": "transport", "target": "t", "missing_outcomes": "weight"}, kind)
