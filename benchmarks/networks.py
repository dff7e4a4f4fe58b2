"""Networks: speed beside netmeta, coverage, and how far `standard` is from `open`.

python benchmarks/networks.py speed [RSCRIPT]
python benchmarks/networks.py coverage [RUNS]
python benchmarks/networks.py gate FOLDER_OF_REAL_TRIALS [SEEDS]
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit

import trialweave
from trialweave.analyses.network.pooling import Pooled
from trialweave_numerics.effect_sizes import arms_from_counts
from trialweave_numerics.networks import Contrasts, pieces
from trialweave_protocol.plan.network import Network


def synthetic(trials, arms, tau, random):
    """A fifth of the trials have three arms. Arm a's true log odds ratio is a/20."""
    for study in range(trials):
        own = random.choice(arms, 2 + (random.random() < 0.2), replace=False)
        odds = random.normal(-0.8, 0.4) + own / 20 + random.normal(0, tau / 2**0.5, len(own))
        sizes = np.full(len(own), random.integers(50, 300))
        yield study, [f"T{arm:02}" for arm in own], random.binomial(sizes, expit(odds)), sizes


def speed(rscript="Rscript"):
    rows = [
        (study, *arm)
        for study, *columns in synthetic(200, 20, 0.2, np.random.default_rng(0))
        for arm in zip(*columns, strict=True)
    ]
    with tempfile.TemporaryDirectory() as folder:
        path, seconds = Path(folder, "arms.csv"), []
        pd.DataFrame(rows, columns=["study", "arm", "events", "n"]).to_csv(path, index=False)
        for _ in range(4):
            start = time.process_time()
            results = trialweave.run({"analyses": {"a": {"method": "network", "table": path}}})
            seconds.append(time.process_time() - start)
        print(
            f"trialweave: {seconds[0]:.2f} s at first, then {np.median(seconds[1:]):.2f} s;",
            end=" ",
        )
        print(f"tau2 {results.analyses['a'].tau2:.6f}", flush=True)
        script = Path(__file__).with_suffix(".R")
        fit, whole, tau2 = map(float, subprocess.check_output([rscript, script, path]).split())
    print(f"netmeta: {fit:.2f} s, or {whole:.2f} s with splits, ranks and league; tau2 {tau2:.6f}")


def coverage(runs=500):
    random, options = np.random.default_rng(1), Network(method="network")
    for trials, count, tau in (10, 4, 0), (10, 4, 0.3), (30, 6, 0), (30, 6, 0.3):
        arms, covered, alarms = [f"T{arm:02}" for arm in range(count)], [], []
        while len(covered) < int(runs):
            own = [
                Contrasts.of_arms(names, *arms_from_counts(events, sizes, "log-odds-ratio"))
                for _, names, events, sizes in synthetic(trials, count, tau, random)
            ]
            if pieces(each.arms for each in own) == [set(arms)]:
                pooled = Pooled(own, arms, options)
                estimates = enumerate(pooled.against_reference().values(), 1)
                covered.append([each.lower < arm / 20 < each.upper for arm, each in estimates])
                alarms += [
                    test.p < 0.05 for test in filter(None, [pooled.tests()["inconsistency"]])
                ]
        print(f"{trials} trials, tau {tau}: coverage {np.mean(covered):.1%},", end=" ")
        print(f"false inconsistency {np.mean(alarms):.1%}", flush=True)


def real_plans(folder):
    def plan(column, codes, outcome, **options):
        treatment = {"column": column, "arms": {str(code): code for code in codes}}
        analyses = {"a": {"method": "network", **options}}
        return {"treatment": treatment, "outcome": outcome, "analyses": analyses}

    coded = {"event": 1, "no_event": 0}
    death = {"column": "death_days", "type": "survival", "status": "died", **coded}
    yield "colon", "colon", plan("rx", ["Obs", "Lev", "Lev+5FU"], death)
    yield "actg175", "actg175", plan("arms", range(4), death | {"column": "days", "status": "cens"})
    by_age = plan("arms", range(4), {"column": "cd420", "type": "continuous"}, moderators="age")
    yield "actg175 by age", "actg175", by_age | {"covariates": {"age": {"type": "number"}}}
    for name in "pasi75", "pasi90":
        columns = {"study": "studyc", "arm": "trtc", "events": f"{name}_r", "n": f"{name}_n"}
        table = {"table": folder / "psoriasis" / "published" / "arms.csv", "columns": columns}
        codes, outcome = ["PBO", "ETN", "IXE_Q2W", "IXE_Q4W", "UST"], {"column": name, **coded}
        yield name, "psoriasis", plan("trtc", codes, outcome | {"type": "binary"}, **table)
    by_weight = plan(
        "trtc", codes, {"column": "pasi75", "type": "binary", **coded}, moderators="weight"
    )
    yield (
        "pasi75 by weight",
        "psoriasis",
        by_weight | {"covariates": {"weight": {"type": "number"}}},
    )


def gate(folder, seeds=20):
    for name, study, plan in real_plans(Path(folder)):
        sites = {path.stem: pd.read_csv(path) for path in Path(folder, study).glob("*.csv")}

        def figures(policy, seed, plan=plan, sites=sites):
            results = trialweave.run(plan | {"seed": seed}, local=sites, policy=policy, key="bench")
            return results.estimates()[["estimate", "se"]].to_numpy().T

        values, errors = figures("open", 0)
        blurred = np.array([figures("standard", seed) for seed in range(int(seeds))])
        gaps = np.sqrt(np.mean(np.square((blurred[:, 0] - values) / errors), axis=0))
        wider = np.mean(blurred[:, 1] / errors, axis=0)
        print(f"{name}: gap {gaps.min():.2f} to {gaps.max():.2f} SE,", end=" ")
        print(f"SEs × {wider.min():.2f} to {wider.max():.2f}", flush=True)


if __name__ == "__main__":
    {"speed": speed, "coverage": coverage, "gate": gate}[sys.argv[1]](*sys.argv[2:])
