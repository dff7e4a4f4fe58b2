"""The `cate` aggregations and diagnostics, through the whole product under the standard policy.

    python benchmarks/cate_aggregations.py tan|brantner|diagnostics [--seeds N] [--learner NAME]

Errors are mean squared errors against the true effect, on fresh rows from each site.
"""

import argparse
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.random import Generator

import trialweave
from designs import (
    DESIGNS,
    Design,
    linear_prognosis,
    logistic,
    normal_covariates,
    normal_noise,
    trial_rows,
)
from enclave import enclave

PROFILES = 500
FIRST_SEED = 7000
KEY = "benchmark"
BRANTNER: dict[str, Callable[[Generator], Design]] = {
    "piecewise (1, 0.5)": DESIGNS["piecewise-quiet"],
    "non-linear (1, 0.5)": DESIGNS["nonlinear-quiet"],
    "piecewise, noise 1": DESIGNS["piecewise-noisy"],
    "shapes, noise 1": DESIGNS["shapes"],
}
POOLING = ("trial-indicator", "complete-pooling")
OF_LOCAL_MODELS = (
    "ensemble-forest",
    "none",
    "ensemble-lasso",
    "ensemble-tree",
    "tan-forest",
    "stacking",
    "minimax-regret",
)


def simulate(design: Design, rng: Generator) -> tuple[dict[str, pd.DataFrame], pd.DataFrame]:
    """Each site's rows, and fresh profiles from all of them with their true effects."""
    sites, fresh = {}, []
    for place in range(len(design.sizes)):
        name, profiles = f"s{place:02}", design.covariates(rng, PROFILES, place)
        sites[name] = trial_rows(design, rng, place)
        fresh.append(profiles.assign(site=name, truth=design.effect(profiles, place)))
    return sites, pd.concat(fresh, ignore_index=True)


def plan_of(design: Design, profiles: pd.DataFrame, analyses: dict[str, Any]) -> dict[str, Any]:
    binary = {"type": "binary", "event": 1, "no_event": 0}
    return {
        "treatment": {"column": "arm", "treated": 1, "control": 0, "probability": 0.5},
        "outcome": {"column": "y", **({"type": "continuous"} if design.noise else binary)},
        "covariates": {name: {"type": "number"} for name in profiles if name.startswith("x")},
        "analyses": {name: {"method": "cate", **options} for name, options in analyses.items()},
    }


def scores(
    design: Design, local: Any, profiles: pd.DataFrame, analyses: dict[str, Any]
) -> dict[str, tuple[float, float]]:
    """Each analysis's error, and the coverage of its 95% intervals."""
    plain = {name: options | {"diagnostics": False} for name, options in analyses.items()}
    results, found = trialweave.run(plan_of(design, profiles, plain), local=local, key=KEY), {}
    for name in analyses:
        p = results.predict(profiles, analysis=name)
        found[name] = np.mean((p.cate - p.truth) ** 2), p.truth.between(p.lower, p.upper).mean()
    return found


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    print(f"| {' | '.join(headings)} |\n| --- {'| ---: ' * (len(headings) - 1)}|")
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)


def tan_design(rng: Generator, scale: float, groups: str, noise: float) -> Design:
    """Tan et al. 2022. Sites lie in two groups, or on a continuum."""
    drift = scale * (np.arange(20) % 2 if groups == "two groups" else rng.uniform(size=20))
    return Design(
        [500] * 20,
        normal_covariates(5, correlation=0),
        lambda x, k: linear_prognosis(x) + drift[k] * (x.x1 - 3),
        lambda x, k: x.x1.clip(lower=0) + drift[k] * (x.x1 - 3),
        normal_noise(noise),
    )


def tan(seeds: range, learner: str) -> None:
    """Every other site is a borrower in turn, as the first is in the paper."""
    borrowers = [f"s{place:02}" for place in range(0, 20, 2)]
    analyses: dict[str, Any] = {"none": {"aggregation": "none", "learner": learner}}
    for name in ("tan-forest", "tan-tree", "stacking"):
        analyses[name] = {"aggregation": name, "learner": learner, "borrowers": borrowers}

    def row(scale: float, groups: str, noise: float) -> list[str]:
        found = []
        for rng in map(np.random.default_rng, seeds):
            design = tan_design(rng, scale, groups, noise)
            sites, profiles = simulate(design, rng)
            scored = profiles[profiles.site.isin(borrowers)]
            found.append([error for error, _ in scores(design, sites, scored, analyses).values()])
        own, *borrowed = np.mean(found, axis=0)
        ratios = [f"{error / own:.2f}" for error in borrowed]
        return [groups, f"{scale:g}", f"{noise:g}", f"{own:.4f}", *ratios]

    cells = [(0, "alike", 1), (0.6, "two groups", 1), (2, "continuum", 1), (2, "continuum", 0.1)]
    table(
        ["Sites", "c", "Noise SD", "Own error", *list(analyses)[1:]],
        (row(*cell) for cell in cells),
    )


def brantner(seeds: range, learner: str) -> None:
    across: dict[str, Any] = {n: {"aggregation": n, "learner": learner} for n in OF_LOCAL_MODELS}
    across["meta-analysis"] = {"aggregation": "meta-analysis"}
    across |= {f"{name}, across sites": {"aggregation": name} for name in POOLING}
    within = {f"{n}, one site": {"aggregation": n, "learner": learner} for n in POOLING}
    found = defaultdict(list)
    for build in BRANTNER.values():
        for rng in map(np.random.default_rng, seeds):
            design = build(rng)
            sites, profiles = simulate(design, rng)
            with tempfile.TemporaryDirectory() as folder:
                exact = scores(design, enclave(Path(folder), sites), profiles, within)
            for name, score in (exact | scores(design, sites, profiles, across)).items():
                found[name].append(score)
    means = {n: np.reshape(each, (len(BRANTNER), -1, 2)).mean(axis=1) for n, each in found.items()}
    table(
        ["Aggregation", *BRANTNER, "Coverage"],
        (
            [name, *(f"{error:.3f}" for error in each[:, 0]), f"{each[:, 1].mean():.0%}"]
            for name, each in means.items()
        ),
    )


def linear_design(rng: Generator, trials: int, slope: float, binary: bool) -> Design:
    """The effect is linear in x1, and the trials' averages differ. The last trial stays unseen."""
    unit = 0.1 if binary else 1
    level = unit * rng.normal(0.3, 0.2, trials + 1)
    return Design(
        [400] * trials,
        normal_covariates(4),
        lambda x, k: 0.2 + 0.5 * logistic(2 * x.x2) if binary else x.x2 + np.sin(2 * x.x3),
        lambda x, k: level[k] + unit * slope * x.x1,
        None if binary else normal_noise(1),
    )


def checks(rng: Generator, trials: int, slope: float, binary: bool) -> dict[str, Any]:
    design = linear_design(rng, trials, slope, binary)
    sites, profiles = simulate(design, rng)
    # The quickest aggregation. Only the curve depends on it.
    plan = plan_of(design, profiles, {"effects": {"aggregation": "meta-analysis"}})
    results = trialweave.run(plan, local=sites, key=KEY)
    result = results.to_dict()["analyses"]["effects"]
    found, unit = result["diagnostics"], 0.1 if binary else 1

    def covers(interval: dict[str, Any], truth: Any) -> float:
        return float(np.mean((interval["lower"] <= truth) & (truth <= np.array(interval["upper"]))))

    curve = found["curves"]["x1"]
    centre = pd.DataFrame({"x1": [0.0]})
    levels = [design.effect(centre, place)[0] for place in range(trials + 1)]
    average = 0.3 * unit if trials > 1 else levels[0]
    return {
        "Test rejects": result["heterogeneity"]["p"] < 0.05,
        "Quarters differ": found["by_predicted_effect"]["difference"]["p"] < 0.05,
        "Projection covers": covers(found["projection"]["x1"], np.array(slope * unit)),
        "Curve covers": covers(curve, average + slope * unit * np.array(curve["at"])),
        "New setting covers": covers(found["new_setting"], levels[-1]) if trials > 2 else np.nan,
    }


def diagnostics(seeds: range, _: str) -> None:
    def row(trials: int, slope: float, binary: bool) -> list[str]:
        found = [checks(np.random.default_rng(seed), trials, slope, binary) for seed in seeds]
        shares = [f"{share:.1%}".replace("nan%", "") for share in pd.DataFrame(found).mean()]
        return ["binary" if binary else "continuous", str(trials), f"{slope:g}", *shares]

    headings = list(checks(np.random.default_rng(0), 1, 0, False))
    cells = [(5, 0, False), (5, 0, True), (1, 0, False), (5, 0.25, False)]
    table(["Outcome", "Trials", "Slope", *headings], (row(*cell) for cell in cells))


def main() -> None:
    studies = {"tan": (tan, 3), "brantner": (brantner, 3), "diagnostics": (diagnostics, 100)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("study", choices=studies)
    parser.add_argument("--seeds", type=int)
    parser.add_argument("--learner", default="auto")
    options = parser.parse_args()
    study, seeds = studies[options.study]
    study(range(FIRST_SEED, FIRST_SEED + (options.seeds or seeds)), options.learner)


if __name__ == "__main__":
    main()
