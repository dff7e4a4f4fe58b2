"""Held-out designs: real trials' covariates, with synthetic arms and outcomes.

    python real_designs.py DESIGN SEED FOLDER

People are drawn from public data sets, so the covariates have their ties, spikes, skew and
correlation. TRIALWEAVE_DATA names the folder that holds them (docs/hierarchical.md lists them).
None of these designs guided the learner.
"""

import os
import sys
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.random import Generator

from designs import Design, logistic, normal_noise, write
from further_designs import named

HIV = "age wtkg hemo homo drugs karnof oprior z30 preanti race gender symptom cd40 cd80"
STROKE = "RDELAY RCONSC SEX AGE RSLEEP RCT RVISINF RSBP RDEF1 RDEF2 RDEF3 RDEF4 RDEF5 STYPE"
PANCREAS = (
    "risk sod pep recpanc psphinc precut difcan pneudil paninj acinar prophystent therastent "
    "pdstent sodsom bsphinc bstent chole train"
)
BREAST = "year age meno size grade nodes pgr er"


@cache
def people(pattern: str, columns: str) -> pd.DataFrame:
    files = sorted(Path(os.environ["TRIALWEAVE_DATA"]).glob(pattern))
    rows = pd.concat([pd.read_csv(path) for path in files])[columns.split()]
    # So that no reader takes a level for a number or a truth value.
    text = rows.select_dtypes(exclude="number").columns
    rows = rows.dropna(subset=text)
    return rows.assign(**{c: "v" + rows[c].str.replace(r"\W", "_", regex=True) for c in text})


def drawn(rows: pd.DataFrame, rng: Generator, n: int) -> pd.DataFrame:
    return rows.iloc[rng.integers(len(rows), size=n)].reset_index(drop=True)


def from_one(pattern: str, columns: str):
    return lambda rng, n, site: drawn(people(pattern, columns), rng, n)


def of_risks(sizes: Sequence[int], covariates, risk) -> Design:
    return Design(
        sizes,
        covariates,
        lambda x, k: (risk(x, k, 1) + risk(x, k, 0)) / 2,
        lambda x, k: risk(x, k, 1) - risk(x, k, 0),
        None,
    )


def hiv(rng: Generator) -> Design:
    """ACTG 175. Those never treated before, a spike at zero, gain most."""
    shift = rng.normal(0, 0.2, 5)
    return Design(
        [700, 600, 500, 400, 300],
        from_one("actg175/*.csv", HIV),
        lambda x, k: 0.006 * x.cd40 - 0.4 * x.symptom + 0.03 * x.karnof - np.log(x.cd80) / 2,
        lambda x, k: shift[k] + 0.9 * (x.preanti == 0) + np.tanh((350 - x.cd40) / 150) * 0.6,
        normal_noise(1),
    )


def stroke(rng: Generator) -> Design:
    """IST, six countries' own patients. Early treatment helps the alert; a binary outcome."""
    countries, level = ["UK", "ITAL", "SWIT", "POLA", "NETH", "SWED"], rng.normal(0, 0.3, 6)

    def risk(x: pd.DataFrame, k: int, arm: int) -> pd.Series:
        alert = x.RCONSC == "vF"
        prognosis = level[k] + 0.05 * (x.AGE - 70) - 1.2 * alert + 0.9 * (x.STYPE == "vTACS") + 0.8
        return logistic(prognosis + arm * (0.1 - 1.3 * alert * np.exp(-x.RDELAY / 20)))

    def covariates(rng: Generator, n: int, k: int) -> pd.DataFrame:
        rows = drawn(people(f"ist/{countries[k]}.csv", STROKE), rng, n)
        return rows.assign(STYPE=rows.STYPE.replace("vOTH", "vPOCS"))

    return of_risks([1400, 900, 600, 400, 400, 300], covariates, risk)


def earnings(rng: Generator) -> Design:
    """The Current Population Survey: zeros, a top code, and skewed noise; 2:1 allocation."""
    gain = rng.normal(1, 0.2, 4)
    return Design(
        [900, 700, 500, 400],
        from_one("nsw/target/cps.csv", "age educ black hisp marr nodegree re74 re75"),
        lambda x, k: (0.5 * x.re75 + 0.25 * x.re74) / 6000 + 0.05 * x.educ + 0.3 * k,
        lambda x, k: gain[k] * (1.2 * np.exp(-x.re75 / 6000) + 0.6 * (x.age < 30) * x.nodegree),
        lambda rng, n: rng.gamma(2, 0.7, n) - 1.4,
        treated_share=2 / 3,
    )


def tumours(rng: Generator) -> Design:
    """The Rotterdam registry. The odds ratio follows a skewed receptor level; a binary outcome."""
    level, shift = rng.normal(-1, 0.3, 5), rng.normal(0, 0.15, 5)

    def risk(x: pd.DataFrame, k: int, arm: int) -> pd.Series:
        prognosis = level[k] + 0.7 * np.log1p(x.nodes) + 0.4 * (x.grade - 2.7)
        return logistic(prognosis + arm * (shift[k] + 0.4 - 0.28 * np.log1p(x.er)))

    return of_risks([800, 700, 600, 500, 400], from_one("breast/rotterdam.csv", BREAST), risk)


def wide_real(rng: Generator) -> Design:
    """Four data sets side by side: 54 covariates, many of them rare, and a dense prognosis."""
    parts = {
        "actg175/*.csv": HIV,
        "ist/[A-Z]*.csv": STROKE,
        "indo_rct/*.csv": PANCREAS,
        "breast/rotterdam.csv": BREAST,
    }
    shift = rng.normal(0, 0.2, 5)

    def covariates(rng: Generator, n: int, site: int) -> pd.DataFrame:
        frames = [drawn(people(*part), rng, n) for part in parts.items()]
        frames[1] = frames[1].assign(STYPE=frames[1].STYPE.replace("vOTH", "vPOCS"))
        frames[3] = frames[3].rename(columns={"age": "onset"})
        frames[1] = frames[1].rename(columns={"AGE": "years"})
        return pd.concat(frames, axis=1)

    def prognosis(x: pd.DataFrame, k: int) -> pd.Series:
        numbers = 0.003 * x.cd40 + 0.02 * x.years - 0.01 * x.wtkg + 0.3 * x.risk + 0.005 * x.RSBP
        flags = (x.RDEF2 == "vY") * 0.4 + (x.pep == "v1_yes") * 0.3 + 0.3 * x.meno - 0.2 * x.homo
        return numbers + flags + 0.4 * np.log1p(x.nodes) + 0.2 * k

    return Design(
        [500] * 5,
        covariates,
        prognosis,
        lambda x, k: (
            shift[k] + 0.2 * np.log1p(x.pgr) + 0.7 * (x.years > 75) - 0.6 * (x.recpanc == "v1_yes")
        ),
        normal_noise(1),
    )


def pupils(rng: Generator) -> Design:
    """STAR: 25 schools of 50 to 140, with mostly categorical covariates."""
    level, shift = rng.normal(0, 0.5, 25), rng.normal(0, 0.25, 25)
    return Design(
        rng.integers(50, 141, 25).tolist(),
        from_one("star/*.csv", "schoolk gender lunchk experiencek readk tethnicityk"),
        lambda x, k: level[k] + 0.02 * (x.readk.fillna(430) - 435) - 0.4 * (x.lunchk == "vfree"),
        lambda x, k: (
            shift[k]
            + 0.6 * (x.lunchk == "vfree")
            + 0.08 * (8 - x.experiencek.fillna(9)).clip(lower=0)
        ),
        normal_noise(0.8),
    )


def colon(rng: Generator) -> Design:
    """The colon trial. A strong interaction, a slope that differs by trial, and long tails."""
    slope, shift = rng.normal(0.02, 0.015, 6), rng.normal(0, 0.3, 6)
    return Design(
        [400] * 6,
        from_one("colon/*.csv", "sex age obstruct adhere nodes differ extent surg"),
        lambda x, k: 0.5 * x.extent + np.sqrt(x.nodes.fillna(3)) + 0.001 * (x.age - 60) ** 2,
        lambda x, k: shift[k] + slope[k] * (x.age - 60) + 1.2 * x.sex * (x.nodes.fillna(0) > 2),
        lambda rng, n: 0.6 * rng.standard_t(4, n),
    )


REAL = named(hiv, stroke, earnings, tumours, wide_real, pupils, colon)

if __name__ == "__main__":
    write(REAL[sys.argv[1]], int(sys.argv[2]), Path(sys.argv[3]))
