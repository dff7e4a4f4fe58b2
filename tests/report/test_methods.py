"""The methods paragraph says what ran, and nothing that did not."""

import numpy as np
import pandas as pd
import pytest

import simulated
import trialweave
from report.examples import parts_of
from trialweave.report.methods import account_of
from trialweave.report.paper import methods_paragraph

_TIMES = {"column": "time", "type": "survival", "status": "y", "event": 1, "no_event": 0}
_TABLE = {"means": {"age": 62}, "n": 500}
# The options, the words that they call for, and words that they must not bring.
CASES = [
    ({"method": "two-stage"}, ["logistic", "HC3", "restricted maximum", "Hartung"], ["adjusted"]),
    (
        {"method": "two-stage", "pooling": "dl", "interval": "wald", "penalty": "firth"},
        ["DerSimonian", "Wald intervals", "Firth", "model-based"],
        ["Hartung", "HC3"],
    ),
    (
        {"method": "two-stage", "pooling": "common", "outcome": _TIMES, "ties": "breslow"},
        ["Cox regression (Breslow", "Lin–Wei", "common effect", "the time was time"],
        ["random"],
    ),
    (
        {"method": "two-stage", "moderators": "age", "splines": {"age": [50, 60, 70]}},
        ["knots at 50, 60 and 70", "multivariate", "interaction of treatment with age"],
        [],
    ),
    (
        {"method": "two-stage", "outcome": _TIMES, "measure": "hazard-ratio", "horizon": 0.5},
        ["Cox regression", "censored at time 0.5"],
        ["pseudo-values"],
    ),
    ({"method": "two-stage", "sites": "s00", "cohort": {"sex": "F"}}, ["sex was F"], ["pooled"]),
    (
        {"method": "one-stage", "moderators": "age"},
        ["a separate intercept", "centred within trials", "quasi-likelihood", "t intervals"],
        ["robust"],
    ),
    (
        {"method": "one-stage", "effects": "common", "measure": "risk-difference"},
        ["risk difference was estimated by linear", "common to all", "robust"],
        ["random"],
    ),
    (
        {"method": "cate", "aggregation": "none", "learner": "linear", "diagnostics": False},
        ["least squares", "kept its own model"],
        ["hierarchical", "score test", "quarters"],
    ),
    (
        {"method": "transport", "target": "s02", "pooling": "reml"},
        ["super learner", "5 folds", "entropy", "non-linear", "random effects"],
        ["logistic regression of being", "one effect"],
    ),
    (
        {"method": "transport", "target": _TABLE, "nuisance": "parametric", "folds": 1},
        ["published table", "linear regression for each arm", "not cross-fitted"],
        ["super learner", "non-linear"],
    ),
    (
        {"method": "transport", "target": "s02", "outcome": _TIMES, "horizon": 0.5},
        ["survival difference", "doubly robust pseudo-outcomes"],
        ["restricted mean"],
    ),
]


@pytest.fixture(scope="module")
def results():
    random = np.random.default_rng(0)
    sites = simulated.trials([400] * 3, binary=True)
    sites = {name: each.assign(time=random.exponential(size=400)) for name, each in sites.items()}
    analyses = {str(index): options for index, (options, _, _) in enumerate(CASES)}
    return trialweave.run(simulated.plan(binary=True, **analyses), local=sites, policy="open")


@pytest.mark.parametrize("index", range(len(CASES)))
def test_the_paragraph_follows_the_options(results, index):
    _, present, absent = CASES[index]
    paragraph = methods_paragraph(account_of(str(index), results), results.policies, "1.0")
    assert [words for words in present + absent if words in paragraph] == present


def test_published_people_are_not_at_the_sites_and_departures_are_told():
    sites = simulated.trials([300, 300, 12], binary=True)
    table = pd.DataFrame(
        {"study": ["P", "Q"], "events_treated": [0, 9], "events_control": [4, 12]}
    ).assign(n_treated=50, n_control=50)
    options = {"method": "two-stage", "adjust": "sex", "table": table}
    results = trialweave.run(simulated.plan(binary=True, only=options), local=sites)
    account = account_of("only", results)
    assert (
        account.description
        == "two-stage meta-analysis, 612 people at 3 sites and 2 published trials"
    )
    paragraph = methods_paragraph(account, results.policies, "1.0")
    for words in "in 612 people at 3", "In 1 trial with an empty", "carried noise for privacy":
        assert words in paragraph
    assert "covered 3 data sets" in parts_of(results, "Integrity")[0].caption
    assert "were analysed" not in parts_of(results, "Baseline")[0].caption
