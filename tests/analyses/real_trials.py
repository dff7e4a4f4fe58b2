"""The real trials, with the variables that R's reference results were computed on."""

import json
from dataclasses import dataclass
from functools import cache

import numpy as np
import pandas as pd
import pytest

import trialweave

DOLLARS = {
    "angelucci": 0.205298596646542,
    "attanasio": 0.000909256228405164,
    "augsberg": 0.0429955768214354,
    "banerjee": 0.0433362703871499,
    "crepon": 0.108275328692962,
}
OUTCOMES = {
    "gaussian": {"type": "continuous"},
    "binomial": {"type": "binary", "event": 1, "no_event": 0},
    "cox": {"type": "survival", "status": "event", "event": 1, "no_event": 0},
}
JOINT = {
    "FE": {"pooling": "common"},
    "REML_unstructured": {"between": "unstructured"},
    "REML_diagonal": {"between": "diagonal"},
}


def flag(column, *values):
    return column.isin(values).astype(float).where(column.notna())


def poor_outcome(d):
    return flag(d.OCCODE.where(d.OCCODE.isin([1, 2, 3, 4])), 1, 2)


def by_age(d):
    return {"W": flag(d.RXASP, "Y"), "x": (d.AGE - 70) / 10, "male": flag(d.SEX, "M")}


def pancreatitis(d):
    return {"y": flag(d.outcome, "1_yes"), "W": flag(d.rx, "1_indomethacin")}


def birth_date(d):
    return d.birth.str[:4].astype(float) + (d.birth.str[6].astype(float) - 1) / 4 - 1980


VARIABLES = {
    "ist/dead_or_dependent_by_age": lambda d: {"y": poor_outcome(d), **by_age(d)},
    "ist/death14_by_atrial_fibrillation": lambda d: {
        "y": d.ID14.where(d.SET14D == 1),
        "W": flag(d.RXASP, "Y"),
        "x": flag(d.RATRIAL, "Y"),
    },
    "ist/survival_by_age": lambda d: {"y": d.TD, "event": d.DIED, **by_age(d)},
    "star/math_by_free_lunch": lambda d: {
        "y": d.mathk.where(d.stark != "regular+aide"),
        "W": flag(d.stark, "small"),
        "x": flag(d.lunchk, "free"),
        "female": flag(d.gender, "female"),
    },
    "star/reading_by_birth_date": lambda d: {
        "y": d.readk,
        "W": flag(d.stark, "small"),
        "x": birth_date(d),
    },
    "indo_rct/pancreatitis_by_risk": lambda d: {
        **pancreatitis(d),
        "x": d.risk - 2,
        "age10": (d.age - 45) / 10,
    },
    "indo_rct/pancreatitis_by_gender": lambda d: {**pancreatitis(d), "x": flag(d.gender, "2_male")},
    "microcredit/consumption_usd": lambda d: {
        "y": d.consumption * d.file.map(DOLLARS),
        "W": d.treatment,
    },
    "microcredit/any_revenue": lambda d: {
        "y": (d.revenues > 0).astype(float).where(d.revenues.notna()),
        "W": d.treatment,
    },
}


@cache
def pooled_rows(folder):
    files = sorted(folder.glob("*.csv"))
    return pd.concat([pd.read_csv(f).assign(file=f.stem) for f in files], ignore_index=True)


@cache
def references(folder):
    return json.loads((folder / "reference.json").read_text())["analyses"]


@dataclass
class Case:
    rows: pd.DataFrame
    reference: dict

    @classmethod
    def read(cls, shared_data, name):
        study, analysis = name.split("/")
        raw = pooled_rows(shared_data / study)
        rows = pd.DataFrame(VARIABLES[name](raw)).assign(file=raw.file).dropna()
        return cls(rows, references(shared_data / study)[analysis])

    @property
    def covariates(self):
        return [name for name in self.rows if name not in ("y", "event", "W", "file")]

    @property
    def models(self):
        """The options that give each of the reference's models."""
        moderated = {"moderators": ["x"], "adjust": self.covariates[1:]}
        return {"treatment_only": {}} | ({"interaction": moderated} if self.covariates else {})

    def run(self, analyses, policy="open", *, together=False):
        """Each analysis's results. `together` takes all rows as one trial."""
        plan = {
            "treatment": {"column": "W", "treated": 1, "control": 0},
            "outcome": {"column": "y", **OUTCOMES[self.reference["family"]]},
            "covariates": {name: {"type": "number", "center": 0} for name in self.covariates},
            "analyses": analyses,
        }
        sites = {"all": self.rows} if together else dict(list(self.rows.groupby("file")))
        return trialweave.run(plan, local=sites, policy=policy).to_dict()


def key_of(term):
    """From R's name for a coefficient."""
    return term.replace("W", "treatment")


def assert_matches(estimate, value, se, tolerance=1e-5):
    found = [estimate["estimate"], estimate["se"]]
    np.testing.assert_allclose(found, [value, se], rtol=0, atol=tolerance * se)


def assert_joint(ours, expected, keys):
    """Against metafor's rma.mv, whose optimiser only approaches a boundary."""
    for term, key in keys.items():
        assert_matches(ours["estimates"][key], expected["coef"][term], expected["se"][term], 1e-4)
    if "Q" in expected:
        assert ours["heterogeneity"]["statistic"] == pytest.approx(expected["Q"], rel=1e-6)
    else:
        slack = 1e-3 * max(expected["se"].values()) ** 2
        between = np.array(ours["between"]["values"])
        assert between == pytest.approx(np.array(expected["between_cov"]), abs=slack)
