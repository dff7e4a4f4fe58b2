"""One-stage models beside lme4: speed of the linear one, and the logistic one's gap from glmer.

    python benchmarks/meta_lme4.py DATA [RSCRIPT]

DATA holds the folders star, ist, indo_rct and microcredit, each with a CSV file per site.
"""

import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

import trialweave
from meta_coverage import Shortcut
from trialweave.running import read_plan
from trialweave_numerics.derivations.products import models
from trialweave_numerics.mixed_models import fit_mixed
from trialweave_protocol.operations.regress import Regress
from trialweave_site.cohort.dataset import Dataset
from trialweave_tables import read_table

DATA, RSCRIPT = Path(sys.argv[1]), (sys.argv[2:] or ["Rscript"])[0]
SLOPES = "(1 | site) + (0 + x | site) + (0 + W | site) + (0 + Wx | site)"


def pooled(study):
    files = sorted((DATA / study).glob("*.csv"))
    return pd.concat([pd.read_csv(file).assign(site=file.stem) for file in files])


def coded(rows, **columns):
    return rows.assign(**{"x": 0} | columns)[["site", "x", *columns.keys() - {"x"}]]


def lme4(rows, formula, family):
    with TemporaryDirectory() as folder:
        rows.to_csv(path := Path(folder, "rows.csv"), index=False)
        command = [RSCRIPT, Path(__file__).with_suffix(".R"), path, formula, family]
        return [float(word) for word in subprocess.check_output(command).split()]


def plan_of(outcome, **options):
    return {
        "treatment": {"column": "W", "treated": 1, "control": 0},
        "outcome": {"column": "y", **outcome},
        "covariates": {name: {"type": "number", "center": 0} for name in ("x", "female")},
        "analyses": {"only": {"method": "one-stage", "centering": "none", **options}},
    }


def speed():
    star = pooled("star").query("stark != 'regular+aide'").dropna(subset=["mathk", "lunchk"])
    flags = {
        "W": star.stark == "small",
        "x": star.lunchk == "free",
        "female": star.gender == "female",
    }
    people = coded(star, y=star.mathk, **{name: flag * 1 for name, flag in flags.items()})
    formulas = {
        "y ~ W + (1 | site) + (0 + W | site)": {},
        f"y ~ W * x + female + {SLOPES}": {"moderators": "x", "adjust": "female"},
    }
    for formula, terms in formulas.items():
        plan = read_plan(plan_of({"type": "continuous"}, intercept="random", **terms))
        rows = plan.analyses["only"].rows(plan)
        cohorts = {s: Dataset(read_table(f)).cohort(rows, "") for s, f in people.groupby("site")}
        federation = Shortcut(plan, cohorts, np.random.default_rng(0), "open")
        list(federation.ask(Regress))
        blocks = list(models(federation)["moderated" if terms else "overall"].blocks.values())
        seconds = []
        for _ in range(11):
            start = time.process_time()
            fit_mixed([replace(block) for block in blocks])
            seconds.append(time.process_time() - start)
        ours, [theirs] = median(seconds), lme4(people, formula, "gaussian")
        print(f"{formula}: {1000 * ours:.0f} ms, lmer {1000 * theirs:.0f} ms, {theirs / ours:.1f}x")


def rare_events():
    """Twenty trials of 100, with 10% of events and a treatment effect whose deviation is 0.5."""
    random = np.random.default_rng(1)
    site, arm = np.repeat(np.arange(20), 100), np.arange(2000) % 2
    odds = random.normal(-2.2, 0.4, 20)[site] + arm * random.normal(0.3, 0.5, 20)[site]
    return pd.DataFrame({"site": site, "W": arm, "x": 0, "y": (random.logistic(odds) > 0) * 1})


def gaps():
    ist, indo = pooled("ist").query("1 <= OCCODE <= 4"), pooled("indo_rct")
    credit = pooled("microcredit").dropna(subset=["revenues", "treatment"])
    studies = {
        "ist": coded(ist, y=(ist.OCCODE <= 2) * 1, W=(ist.RXASP == "Y") * 1),
        "indo_rct": coded(indo, y=(indo.outcome == "1_yes") * 1, W=(indo.rx != "0_placebo") * 1),
        "microcredit": coded(credit, y=(credit.revenues > 0) * 1, W=credit.treatment),
        "rare events": rare_events(),
    }
    formulas = {"by-site": "factor(site)", "random": "(1 | site)"}
    print("study, intercept: estimate, SE and tau, ours and then glmer's; the gap in SEs; rounds")
    for study, people in studies.items():
        sites = {str(site): frame for site, frame in people.groupby("site")}
        for intercept, formula in formulas.items():
            plan = plan_of({"type": "binary", "event": 1, "no_event": 0}, intercept=intercept)
            results = trialweave.run(plan, local=sites, policy="open")
            found = results.analyses["only"].estimates["overall"]
            theirs = lme4(people, f"y ~ W + {formula} + (0 + W | site)", "binomial")
            figures = np.round([[found.estimate, found.se, found.tau2**0.5], theirs], 4).tolist()
            gap = (found.estimate - theirs[0]) / theirs[1]
            print(f"{study}, {intercept}: {figures}; {gap:+.3f}; {results.rounds}", flush=True)


if __name__ == "__main__":
    speed()
    gaps()
