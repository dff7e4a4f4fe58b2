"""Published tables give what metafor gives."""

import numpy as np
import pandas as pd
import pytest

import trialweave
from analyses.real_trials import JOINT, assert_joint, assert_matches, references

POOLINGS = {"REML": "reml", "DL": "dl", "FE": "common"}
BCG = {
    "study": "trial",
    "events_treated": "tpos",
    "non_events_treated": "tneg",
    "events_control": "cpos",
    "non_events_control": "cneg",
}
NORMAND = {
    f"{role}_{arm}": f"{short}{number}i"
    for role, short in {"mean": "m", "sd": "sd", "n": "n"}.items()
    for arm, number in {"treated": 1, "control": 2}.items()
}
GIVEN = {"estimate": "yi", "variance": "vi"}


def aggregate(table, columns, covariates=None, **options):
    options = {"method": "aggregate", "table": table, "columns": columns, **options}
    results = trialweave.run({"covariates": covariates or {}, "analyses": {"only": options}})
    assert results.rounds == 0
    return results.to_dict()["analyses"]["only"]


@pytest.fixture
def folder(shared_data):
    return shared_data / "aggregate"


@pytest.mark.parametrize(
    ("name", "entry", "columns", "measure"),
    [
        ("bcg", "log_risk_ratio", BCG, "log-risk-ratio"),
        ("bcg", "log_odds_ratio", BCG, None),
        ("normand1999", "mean_difference", NORMAND, None),
        ("normand1999", "hedges_g", NORMAND, "standardised-mean-difference"),
        ("raudenbush1985", "overall", GIVEN, None),
    ],
)
def test_effect_sizes_and_their_pooling(folder, name, entry, columns, measure):
    expected = references(folder)[name][entry]
    for label, pooling in POOLINGS.items():
        options = {"measure": measure, "pooling": pooling, "interval": "wald"}
        ours = aggregate(folder / f"{name}.csv", columns, **options)
        for trial, *effect in zip(
            ours["trials"].values(), expected["yi"], expected["vi"], strict=True
        ):
            assert_matches(trial["estimates"]["overall"], effect[0], np.sqrt(effect[1]), 1e-10)
        pooled, estimate = expected["pooled"][label], ours["estimates"]["overall"]
        assert_matches(estimate, pooled["estimate"], pooled["se"], 1e-8)
        assert [estimate["tau2"], 100 * estimate["i2"], estimate["q"], estimate["q_p"]] == (
            pytest.approx([pooled[each] for each in ("tau2", "I2", "Q", "Q_p")])
        )
        if "tau2_ci" in pooled:
            assert list(estimate["tau2_interval"].values()) == pytest.approx(pooled["tau2_ci"])


@pytest.mark.parametrize(
    ("name", "entry", "columns", "moderators"),
    [
        ("bcg", "log_risk_ratio_on_latitude", BCG, ["ablat"]),
        ("bcg", "log_risk_ratio_on_latitude_and_year", BCG, ["ablat", "year"]),
        ("raudenbush1985", "on_weeks_capped_at_3", GIVEN, ["weeks"]),
    ],
)
@pytest.mark.parametrize("label", [*POOLINGS, "REML_knha"])
def test_meta_regression(folder, name, entry, columns, moderators, label):
    table, every = pd.read_csv(folder / f"{name}.csv"), references(folder)[name][entry]
    if "weeks" in table:
        table["weeks"] = table.weeks.clip(upper=3)
    ours = aggregate(
        table,
        columns,
        {each: {"type": "number", "center": 0} for each in moderators},
        measure="log-risk-ratio",
        moderators=moderators,
        pooling=POOLINGS.get(label, "reml"),
        interval="hksj" if "knha" in label else "wald",
    )
    expected, keys = every[label], ["treatment", *(f"treatment:{each}" for each in moderators)]
    shrunk = expected["se"]["(Intercept)"] < every["REML"]["se"]["(Intercept)"] and "knha" in label
    errors = every["REML" if shrunk else label]["se"]
    for key, term in zip(keys, expected["coef"], strict=True):
        assert_matches(ours["estimates"][key], expected["coef"][term], errors[term], 1e-6)
    summary = ours["meta_regression"]
    assert summary["tau2"] == pytest.approx(expected["tau2"], rel=1e-5, abs=1e-12)
    assert 100 * summary["i2"] == pytest.approx(expected["I2"], abs=1e-4)
    assert 100 * summary.get("r2", 0) == pytest.approx(expected.get("R2", 0), abs=1e-4)
    assert ours["heterogeneity"]["statistic"] == pytest.approx(expected["QE"])
    if not shrunk:
        test = ours["tests"]["(all)" if len(moderators) > 1 else moderators[0]]
        assert test["p"] == pytest.approx(expected["QM_p"], rel=1e-4)


@pytest.mark.parametrize("label", JOINT)
@pytest.mark.parametrize("entry", ["bivariate", "bivariate_on_year"])
def test_two_outcomes_are_pooled_jointly(folder, entry, label):
    columns = GIVEN | {"study": "trial", "term": "outcome", "covariances": ["v1i", "v2i"]}
    ours = aggregate(
        folder / "berkey1998.csv",
        columns,
        {"year": {"type": "number", "center": 1983}},
        joint=True,
        interval="wald",
        moderators=["year"] * ("year" in entry),
        **JOINT[label],
    )
    keys = {"PD": "PD", "AL": "AL"}
    if "year" in entry:
        keys = {each: f"{each}:intercept" for each in keys} | {
            f"{each}:(year - 1983)": f"{each}:year" for each in keys
        }
    assert_joint(ours, references(folder)["berkey1998"][entry][label], keys)
