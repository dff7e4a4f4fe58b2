"""Designs with real covariates, and synthetic arms and outcomes.

    python real_designs.py DESIGN SEED FOLDER

TRIALWEAVE_DATA names the folder that holds the public data sets (docs/benchmarks.md lists them).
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

HIV = "age wtkg hemo homo drugs karnof oprior z30 preanti race gender symptom cd40 cd80"
STROKE = "RDELAY RCONSC SEX AGE RSLEEP RCT RVISINF RSBP RDEF1 RDEF2 RDEF3 RDEF4 RDEF5 STYPE"
PANCREAS = (
    "risk sod pep recpanc psphinc precut difcan pneudil paninj acinar prophystent therastent "
    "pdstent sodsom bsphinc bstent chole train"
)
SURVEY = "age sbp school ht wt71 smokeintensity smokeyrs alcoholfreq alcoholhowmuch cholesterol sex"
HISTORY = (
    "dbp income marital race asthma bronch hbp pepticulcer colitis chroniccough hayfever diabetes "
    "tumor nervousbreak alcoholpy alcoholtype pica headache otherpain weakheart allergies nerves "
    "lackpep hbpmed boweltrouble wtloss infection active exercise birthcontrol pregnancies "
    "hightax82 price71 price82 tax71 tax82 price71_82 tax71_82 qsmk wt82_71 smkintensity82_71"
)
SKIN = "age bmi pasi_w0 bsa weight durnpso"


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


@cache
def nhefs() -> pd.DataFrame:
    path = Path(os.environ["TRIALWEAVE_DATA"]) / "formats" / "nhefs.dta"
    return pd.read_stata(path)[[*SURVEY.split(), *HISTORY.split()]].astype(float).round(3)


def smokers(rng: Generator) -> Design:
    """NHEFS. A step at a heaped value and a smooth curve; the trials' ages differ."""
    shift, rows = rng.normal(0, 0.25, 5), nhefs()[SURVEY.split()]

    def covariates(rng: Generator, n: int, k: int) -> pd.DataFrame:
        weights = np.exp(0.02 * (k - 2) * rows.age)
        return rows.sample(n, replace=True, weights=weights, random_state=rng, ignore_index=True)

    return Design(
        [700, 550, 450, 400, 300],
        covariates,
        lambda x, k: 0.03 * x.wt71 - 0.0015 * (x.age - 45) ** 2 + 0.4 * x.sex + 0.2 * k,
        lambda x, k: shift[k] + 0.8 * (x.smokeintensity >= 20) + 0.5 * np.sin((x.age - 25) / 10),
        normal_noise(1),
    )


def histories(rng: Generator) -> Design:
    """NHEFS, 52 covariates. A dense prognosis; two clear moderators and eight faint ones."""
    rows = nhefs()
    means, sds, shift = rows.mean(), rows.std(), rng.normal(0, 0.2, 4)
    prognosis, slopes = rng.normal(0, 0.12, 52), np.zeros(52)
    slopes[rng.choice(52, 8, replace=False)] = rng.normal(0, 0.08, 8)

    def standard(x: pd.DataFrame) -> pd.DataFrame:
        return ((x - means) / sds).fillna(0).clip(-3, 3)

    return Design(
        [700, 600, 500, 400],
        lambda rng, n, k: drawn(rows, rng, n),
        lambda x, k: standard(x) @ prognosis + 0.02 * x.age,
        lambda x, k: shift[k] + standard(x) @ slopes + 0.7 * x.headache + 0.025 * (x.wt71 - 70),
        normal_noise(1),
    )


def plaques(rng: Generator) -> Design:
    """Psoriasis trials' simulated rows. A large odds ratio that falls with weight."""
    level, shift = rng.normal(-1.5, 0.3, 4), rng.normal(0, 0.25, 4)

    def risk(x: pd.DataFrame, k: int, arm: int) -> pd.Series:
        weight, years = x.weight.fillna(90), x.durnpso.fillna(18)
        benefit = 2 + shift[k] - 0.03 * (weight - 90) - 0.7 * (years > 25)
        return logistic(level[k] + 0.05 * (x.pasi_w0.fillna(20) - 20) + arm * benefit)

    return of_risks([800, 700, 600, 300], from_one("psoriasis/[IU]*.csv", SKIN), risk)


def pancreas(rng: Generator) -> Design:
    """indo_rct, mostly rare flags. One event in six, and a benefit in two groups."""
    level = rng.normal(-1.5, 0.3, 4)

    def risk(x: pd.DataFrame, k: int, arm: int) -> pd.Series:
        prognosis = level[k] + 0.5 * (x.risk - 2.4) + 0.6 * (x.pep == "v1_yes")
        benefit = -1.1 * (x.difcan == "v1_yes") - 0.8 * (x.age < 40)
        return logistic(prognosis + arm * benefit)

    return of_risks([900, 700, 500, 300], from_one("indo_rct/*.csv", f"age {PANCREAS}"), risk)


def receptors(rng: Generator) -> Design:
    """GBSG. A skewed outcome whose spread grows with its mean, and an effect on the log scale."""
    shift = rng.normal(0, 0.08, 5)

    def mean(x: pd.DataFrame, k: int, arm: int) -> pd.Series:
        benefit = shift[k] + 0.12 * np.log1p(x.pgr) - 0.1
        return np.exp(0.6 - 0.3 * np.log(x.nodes) - 0.006 * x["size"] + arm * benefit)

    return Design(
        [650, 550, 450, 400, 350],
        from_one("breast/gbsg.csv", "age meno size grade nodes pgr er"),
        lambda x, k: (mean(x, k, 1) + mean(x, k, 0)) / 2,
        lambda x, k: mean(x, k, 1) - mean(x, k, 0),
        lambda rng, n: rng.gamma(2.5, 0.4, n) - 1,
        outcome=lambda x, mean, noise, rng: mean + mean * noise,
    )


def wages(rng: Generator) -> Design:
    """The Current Population Survey. A stepped effect, log-normal noise, a third treated."""
    shift = rng.normal(0, 0.2, 6)
    return Design(
        [600, 500, 400, 400, 300, 200],
        from_one("nsw/target/cps.csv", "age educ black hisp marr nodegree re74 re75"),
        lambda x, k: np.sqrt(x.re74 / 5000) + x.re75 / 15000 + 0.3 * x.marr,
        lambda x, k: shift[k] + 1.0 * (x.re74 == 0) + 0.7 * (x.educ > 12) * (x.age < 40),
        lambda rng, n: rng.lognormal(0, 0.7, n) - np.exp(0.245),
        treated_share=1 / 3,
    )


def inert(rng: Generator) -> Design:
    """IST. A binary outcome with a strong prognosis, and no effect at all."""
    level = rng.normal(0.3, 0.4, 5)

    def risk(x: pd.DataFrame, k: int, arm: int) -> pd.Series:
        return logistic(level[k] + 0.05 * (x.AGE - 72) + 1.4 * (x.RCONSC != "vF"))

    return of_risks([700, 600, 400, 300, 200], from_one("ist/UK.csv", STROKE), risk)


def steady(rng: Generator) -> Design:
    """ACTG 175. One constant effect, under a curved prognosis."""
    return Design(
        [600, 500, 400, 300, 300],
        from_one("actg175/*.csv", HIV),
        lambda x, k: np.sqrt(x.cd40) / 3 - 0.4 * (x.preanti > 0) - 0.3 * x.symptom + 0.2 * k,
        lambda x, k: 0.45 + 0 * x.age,
        normal_noise(1),
    )


def index(rng: Generator) -> Design:
    """ACTG 175. A dense effect: a bend in a score of all fourteen covariates."""
    rows, gain = people("actg175/*.csv", HIV), rng.normal(1, 0.15, 5)
    slopes = rng.normal(0, 0.16, 14) / rows.std()
    return Design(
        [500] * 5,
        from_one("actg175/*.csv", HIV),
        lambda x, k: 0.004 * x.cd40 + 0.02 * x.age - 0.3 * x.z30,
        lambda x, k: gain[k] * np.logaddexp(0, 2 * ((x - rows.mean()) @ slopes)) * 0.7,
        normal_noise(1),
    )


def countries(rng: Generator) -> Design:
    """IST, each country's own patients. Slopes differ, and the last gains only when drowsy."""
    names, slope = ["ITAL", "SWIT", "POLA", "NETH", "SWED", "ARGE"], rng.normal(0.03, 0.012, 6)
    columns, shift = "RDELAY RCONSC SEX AGE RSLEEP RCT RSBP", rng.normal(0.5, 0.3, 6)
    return Design(
        [600, 500, 400, 400, 300, 300],
        lambda rng, n, k: drawn(people(f"ist/{names[k]}.csv", columns), rng, n),
        lambda x, k: -0.03 * x.AGE + 0.9 * (x.RCONSC == "vF") - ((x.RSBP - 155) / 50) ** 2,
        lambda x, k: (
            1.0 * (x.RCONSC != "vF")
            if k == 5
            else shift[k] + slope[k] * (24 - x.RDELAY) + 0.6 * (x.RSBP < 150)
        ),
        lambda rng, n: 0.8 * rng.standard_t(6, n),
    )


def tumours(rng: Generator) -> Design:
    """The Rotterdam registry. Relapse is prevented where a receptor is present."""
    level, shift = rng.normal(-0.6, 0.3, 5), rng.normal(0, 0.15, 5)

    def risk(x: pd.DataFrame, k: int, arm: int) -> pd.Series:
        prognosis = level[k] + 0.7 * np.log1p(x.nodes) + 0.4 * (x.grade - 2.7)
        return logistic(prognosis + arm * (shift[k] - 1.1 * logistic(2 * np.log((x.er + 1) / 20))))

    columns = "year age meno size grade nodes pgr er chemo"
    return of_risks([900, 700, 500, 400, 300], from_one("breast/rotterdam.csv", columns), risk)


def bowels(rng: Generator) -> Design:
    """The colon trial. One odds ratio for everyone, under a strong prognosis."""
    level = rng.normal(-0.9, 0.3, 4)

    def risk(x: pd.DataFrame, k: int, arm: int) -> pd.Series:
        prognosis = 0.18 * x.nodes.fillna(3).clip(upper=12) + 0.7 * (x.extent - 3) + 0.4 * x.surg
        return logistic(level[k] + prognosis - 0.6 * arm)

    columns = "sex age obstruct perfor adhere nodes differ extent surg"
    return of_risks([800, 700, 500, 400], from_one("colon/*.csv", columns), risk)


def clots(rng: Generator) -> Design:
    """IST in Italy. Benefit fades with delay, and turns to harm in the very old."""
    level, shift = rng.normal(0, 0.3, 6), rng.normal(0, 0.2, 6)

    def risk(x: pd.DataFrame, k: int, arm: int) -> pd.Series:
        prognosis = level[k] + 0.045 * (x.AGE - 72) + 1.1 * (x.STYPE == "vTACS")
        benefit = shift[k] - 1.4 * np.exp(-x.RDELAY / 16) + 0.07 * (x.AGE - 75).clip(lower=0)
        return logistic(prognosis + arm * benefit)

    return of_risks([800, 600, 500, 400, 400, 300], from_one("ist/ITAL.csv", STROKE), risk)


def pressures(rng: Generator) -> Design:
    """NHEFS, 52 covariates. A bend and a product, with blanks in both."""
    rows, shift = nhefs(), rng.normal(0.3, 0.15, 5)
    slopes = rng.normal(0, 0.2, 52) * (rng.random(52) < 0.3) / rows.std()
    return Design(
        [700, 600, 500, 400, 300],
        lambda rng, n, k: drawn(rows, rng, n),
        lambda x, k: ((x - rows.mean()).fillna(0) * slopes).clip(-1, 1).sum(axis=1) + 0.1 * k,
        lambda x, k: (
            shift[k]
            + 0.03 * (x.sbp.fillna(128) - 125).clip(0, 50)
            - 0.7 * x.sex * (x.cholesterol > 220)
        ),
        normal_noise(1),
    )


def pupils(rng: Generator) -> Design:
    """STAR. Mostly categories; the effect is small, and falls with a teacher's experience."""
    shift = rng.normal(0.2, 0.1, 8)
    columns = "schoolk gender ethnicity lunchk degreek ladderk experiencek readk"
    return Design(
        [450, 400, 350, 300, 300, 250, 200, 150],
        from_one("star/*.csv", columns),
        lambda x, k: 0.02 * (x.readk.fillna(435) - 435) - 0.3 * (x.lunchk == "vfree"),
        lambda x, k: (
            shift[k] + 0.3 * (x.schoolk == "vinner_city") - 0.025 * (x.experiencek.fillna(9) - 9)
        ),
        normal_noise(0.8),
    )


def earnings(rng: Generator) -> Design:
    """The NSW experiment. A skewed outcome, and a gain whose size differs by trial."""
    gain = rng.normal(1, 0.35, 6)
    return Design(
        [600, 500, 400, 400, 300, 300],
        from_one("nsw/nsw.csv", "age educ black hisp marr nodegree re74 re75"),
        lambda x, k: 0.12 * np.log1p(x.re75) + 0.1 * x.educ + 0.15 * k,
        lambda x, k: gain[k] * (0.9 * np.exp(-x.re75 / 2000) + 0.12 * (x.educ - 10)),
        lambda rng, n: rng.gamma(2, 0.7, n) - 1.4,
        treated_share=0.4,
    )


def cells(rng: Generator) -> Design:
    """ACTG 175. A tree of modest splits, with two thirds treated."""
    shift = rng.normal(0, 0.2, 4)
    return Design(
        [800, 700, 600, 400],
        from_one("actg175/*.csv", HIV),
        lambda x, k: 1.5 * np.log1p(x.cd40 / 100) - 0.3 * np.log(x.cd80) + 0.02 * x.karnof,
        lambda x, k: (
            shift[k] + np.where(x.preanti > 0, 0.5 * (x.cd40 > 350), 0.6 + 0.5 * (x.age < 35))
        ),
        normal_noise(1),
        treated_share=2 / 3,
    )


def lesions(rng: Generator) -> Design:
    """Psoriasis trials' simulated rows. Every covariate adds a little to the effect."""
    rows, shift = people("psoriasis/[IU]*.csv", SKIN), rng.normal(0.6, 0.1, 5)
    slopes = rng.normal(0, 0.13, 6) / rows.std()
    return Design(
        [600, 550, 500, 450, 400],
        from_one("psoriasis/[IU]*.csv", SKIN),
        lambda x, k: np.sqrt(x.pasi_w0.fillna(20)) - 0.01 * x.weight.fillna(90),
        lambda x, k: shift[k] + (x - rows.mean()).fillna(0) @ slopes,
        lambda rng, n: 0.85 * rng.standard_t(8, n),
    )


_BUILDS = (
    *(smokers, histories, plaques, pancreas, receptors, wages, inert, steady, index, countries),
    *(tumours, bowels, clots, pressures, pupils, earnings, cells, lesions),
)
REAL = {build.__name__: build for build in _BUILDS}

if __name__ == "__main__":
    write(REAL[sys.argv[1]], int(sys.argv[2]), Path(sys.argv[3]))
