"""Ordinal and count outcomes on real trials: speed beside R, and the cost of the noise.

    python benchmarks/whole_numbers.py speed FOLDER
    python benchmarks/whole_numbers.py noise FOLDER [SEEDS]

FOLDER holds ist/ and rhdnase/. Speed needs R with MASS, and is the CPU time of a fit with its
covariance, from columns in memory.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

from direct_sites import analysed
from trialweave_numerics.likelihoods import Outcomes
from trialweave_numerics.local_fits import own_effects

IN_R = """
suppressMessages(library(MASS))
a <- commandArgs(TRUE); d <- read.csv(a[1]); runs <- as.integer(a[3])
fit <- function() vcov(if (a[2] == "ordinal") polr(factor(y) ~ arm + x, d, Hess = TRUE)
                       else glm.nb(y ~ arm + x + offset(log(days)), d))
invisible(fit()); cat(sum(system.time(for (i in 1:runs) fit())[1:2]) / runs)
"""
OUTCOMES = {"ordinal": {"levels": [0, 1, 2, 3]}, "count": {"exposure": "days"}}


def real(folder):
    files = sorted(Path(folder, "ist").glob("*.csv"))
    ist = pd.concat([pd.read_csv(each).assign(site=each.stem) for each in files])
    ist = ist[ist.OCCODE.between(1, 4)].eval("y = OCCODE - 1\nx = AGE\ndays = 1")
    ist["arm"] = 1 * (ist.RXASP == "Y")
    lungs = pd.read_csv(Path(folder, "rhdnase", "rhdnase.csv"))
    lungs = lungs.eval("y = episodes\nx = fev\narm = trt").assign(
        site=lambda d: d.inst.map("c{}".format)
    )
    columns = ["site", "arm", "x", "y", "days"]
    return {"ordinal": ist[columns], "count": lungs[columns]}


def speed(folder):
    print("| Outcome | People | trialweave, ms | R, ms |\n" + "| --- " * 4 + "|")
    for kind, everyone in real(folder).items():
        family = "proportional-odds" if kind == "ordinal" else "negative-binomial"
        for people, runs in (647, 20), (19_285, 3):
            rows = everyone.sample(people, replace=people > len(everyone), random_state=0)
            design, y = rows[["arm", "x"]].to_numpy(float), rows.y.to_numpy(float)
            outcomes = Outcomes(family, y, y > 0, exposure=rows.days.to_numpy(float))
            start = time.process_time()
            for _ in range(runs):
                own_effects(design, outcomes, robust=False, penalised=False)
            ours = (time.process_time() - start) / runs
            with tempfile.TemporaryDirectory() as scratch:
                rows.to_csv(data := Path(scratch, "rows.csv"))
                (script := Path(scratch, "fit.R")).write_text(IN_R)
                theirs = float(subprocess.check_output(["Rscript", script, data, kind, str(runs)]))
            print(f"| {kind} | {people:,} | {1000 * ours:.1f} | {1000 * theirs:.1f} |", flush=True)


def noise(folder, seeds=20):
    print("| Outcome | Trials | Method | Gap, in SEs | SE over open's |\n" + "| --- " * 5 + "|")
    for kind, rows in real(folder).items():
        for sites, methods in [
            ({"all": rows}, ["two-stage"]),
            (dict(list(rows.groupby("site"))), ["two-stage", "one-stage"]),
        ]:
            plan = {
                "treatment": {"column": "arm", "treated": 1, "control": 0},
                "outcome": {"column": "y", "type": kind, **OUTCOMES[kind]},
                "covariates": {"x": {"type": "number"}},
                "analyses": {
                    m: {"method": m, "adjust": ["x"] * (kind == "count")} for m in methods
                },
            }
            exact = analysed(plan, sites, "open")
            runs = [analysed(plan | {"seed": seed}, sites) for seed in range(int(seeds))]
            for method in methods:
                truth = exact[method].estimates["overall"]
                found = [run[method].estimates["overall"] for run in runs]
                gap = (
                    np.sqrt(np.mean([(e.estimate - truth.estimate) ** 2 for e in found])) / truth.se
                )
                ratios = np.array([each.se for each in found]) / truth.se
                spread = f"{ratios.mean():.2f} ({ratios.min():.2f} to {ratios.max():.2f})"
                print(f"| {kind} | {len(sites)} | {method} | {gap:.2f} | {spread} |", flush=True)


if __name__ == "__main__":
    {"speed": speed, "noise": noise}[sys.argv[1]](*sys.argv[2:])
