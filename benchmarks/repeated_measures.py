"""The mixed model for repeated measures: its speed beside nlme, and its bias and coverage.

    python benchmarks/repeated_measures.py speed
    python benchmarks/repeated_measures.py coverage [--replicates N] [--designs NAME ...]
    python benchmarks/repeated_measures.py reference > tests/analyses/repeated_reference.json

Coverage runs the sites' own operations and noise, under `standard`.
"""

import argparse
import json
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import pandas as pd
from scipy.special import expit

from direct_sites import analysed
from trialweave_numerics.repeated_measures import RepeatedMeasures

EFFECT = 0.5  # at the last visit, where the outcome's standard deviation is about 1.2
TWO_STAGE = {"method": "two-stage", "adjust": "base", "pooling": "common"}
JUMP = {"missing_outcomes": "jump-to-reference"}
# By name: the trials' sizes, and the analysis.
DESIGNS: dict[str, tuple[list[int], dict[str, Any]]] = {
    "four trials": ([80, 120, 160, 240], TWO_STAGE),
    "complete cases": ([80, 120, 160, 240], TWO_STAGE | {"missing_outcomes": "ignore"}),
    "one-stage": (
        [80, 120, 160, 240],
        {"method": "one-stage", "adjust": "base", "effects": "common"},
    ),
    "tiny trials": ([10] * 24, TWO_STAGE),
    "jump to reference": ([320, 360], TWO_STAGE | JUMP),
}
REFERENCES = {
    "plain": "arm",
    "adjusted": "arm + base + sex",
    "moderated": "arm * base",
    "stratified": "arm + stratum",
}


def trial(n: int, seed: Any, visits: int = 4, arms: int = 2) -> pd.DataFrame:
    """Some 30% drop out: on treatment those who do badly, and on control those who do well.

    A further 3% miss the second visit.
    """
    random, time_ = np.random.default_rng(seed), np.arange(1, visits + 1) / visits
    arm, base = np.arange(n) % arms, random.normal(size=n).round(2)
    own = random.normal(0, 0.5, (n, 1)) + random.normal(0, 0.9 / visits**0.5, (n, visits)).cumsum(1)
    own += random.normal(0, 0.3, (n, visits))
    y = (own + 0.5 * base[:, None] + EFFECT * arm[:, None] * time_).round(3)
    stays = np.ones(n, dtype=bool)
    y[random.random(n) < 0.03, 1] = np.nan
    for visit in range(1, visits):
        pull = np.where(arm, -1, 1) * np.nan_to_num(y[:, visit - 1] - EFFECT / 4)
        stays &= random.random(n) > 2 * (1 - 0.7 ** (1 / (visits - 1))) * expit(2 * pull)
        y[~stays, visit] = np.nan

    columns = {"arm": arm, "base": base, "sex": random.choice(["F", "M"], n)}
    columns["stratum"] = random.choice(["a", "b", "c"], n)
    return pd.DataFrame(columns | {f"y{visit + 1}": y[:, visit] for visit in range(visits)})


def plan(seed: int = 1, visits: int = 4, **analyses: Any) -> dict[str, Any]:
    columns = {f"week{visit}": f"y{visit}" for visit in range(1, visits + 1)}
    return {
        "seed": seed,
        "treatment": {"column": "arm", "treated": 1, "control": 0},
        "outcome": {"type": "repeated", "columns": columns},
        "covariates": {
            "base": {"type": "number", "center": 0},
            "sex": {"type": "category", "levels": ["F", "M"]},
        },
        "analyses": analyses,
    }


def by_nlme(rows: pd.DataFrame, terms: str, fits: int = 1) -> tuple[float, dict[str, list[float]]]:
    long = pd.wide_to_long(rows.assign(id=rows.index), "y", "id", "time").dropna()
    with tempfile.TemporaryDirectory() as folder:
        long.to_csv(file := Path(folder, "rows.csv"))
        command = ["Rscript", str(Path(__file__).with_suffix(".R")), str(file), terms, str(fits)]
        seconds, *lines = subprocess.check_output(command, text=True).splitlines()
    return float(seconds), {name: [*map(float, rest)] for name, *rest in map(str.split, lines)}


def speed() -> None:
    rows = trial(2000, 0, visits=5)
    design = np.column_stack([np.ones(len(rows)), rows.arm, rows.base])
    outcomes, ours = rows.filter(regex=r"y\d").to_numpy(), np.inf
    for _ in range(3):
        start = time.process_time()
        fit = RepeatedMeasures(design, outcomes)
        error = np.sqrt(fit.variance(4) * np.linalg.inv(fit.information(4))[1, 1])
        ours = min(ours, time.process_time() - start)
    start = time.process_time()
    analysed(plan(visits=5, only=TWO_STAGE), {"a": rows})
    whole = time.process_time() - start
    theirs, found = by_nlme(rows, "arm + base")
    print(f"trialweave {ours:.4f} s: {fit.coefficients[4, 1]:.5f} (SE {error:.5f})")
    print(f"with the plan, the cohort, noise and pooling {whole:.2f} s")
    print("nlme {:.2f} s: {:.5f} (SE {:.5f})".format(theirs, *found["visit5:arm"]))


# The other visits' totals take time, and are not measured.
@patch("trialweave_numerics.derivations.products._attended", lambda *_: False)
def coverage(names: list[str], replicates: int) -> None:
    print(
        "| Design | Bias, in the outcome's SDs | in the estimate's | SE ÷ SD | Coverage | Noise |"
    )
    for name in names:
        sizes, options = DESIGNS[name]
        truth = EFFECT
        if options.get("missing_outcomes") == JUMP["missing_outcomes"]:
            truth *= trial(1_000_000, 0).query("arm == 1").y4.notna().mean()
        found, gaps = [], []
        for seed in range(replicates):
            sites = {f"s{place:02}": trial(n, [seed, place]) for place, n in enumerate(sizes)}
            found.append(analysed(plan(seed, only=options), sites)["only"].estimates["overall"])
            if seed < 30:
                exact = analysed(plan(seed, only=options), sites, "open")["only"].estimates
                gaps.append((found[-1].estimate - exact["overall"].estimate) / exact["overall"].se)
        errors = np.array([each.estimate for each in found]) - truth
        figures = (
            errors.mean() / 1.2,
            errors.mean() / errors.std(),
            np.mean([each.se for each in found]) / errors.std(),
            np.mean([each.lower < truth < each.upper for each in found]),
            np.sqrt(np.mean(np.square(gaps))),
        )
        print(
            "| {} | {:.3f} | {:.2f} | {:.2f} | {:.1%} | {:.2f} |".format(name, *figures), flush=True
        )


def reference() -> None:
    found = {name: by_nlme(trial(150, 0), terms)[1] for name, terms in REFERENCES.items()}
    found["three arms"] = by_nlme(trial(150, 0, arms=3), "factor(arm) + base")[1]
    kept = {n: {key: v for key, v in each.items() if "arm" in key} for n, each in found.items()}
    print(json.dumps(kept, indent=1))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=["speed", "coverage", "reference"])
    parser.add_argument("--replicates", type=int, default=500)
    parser.add_argument("--designs", nargs="+", choices=list(DESIGNS), default=list(DESIGNS))
    given = parser.parse_args()
    if given.task == "coverage":
        coverage(given.designs, given.replicates)
    else:
        {"speed": speed, "reference": reference}[given.task]()
