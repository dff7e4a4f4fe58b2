"""Bias, precision and coverage of transport, through the real gate under the standard policy.

python benchmarks/transport_coverage.py [REPLICATES [DESIGN ...]]

Prints the rows of the table in docs/transport.md. The designs are the project's own.
"""

import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

import trialweave
from trialweave_protocol.wire import Floats

Surface = Callable[[Floats], Floats]
Draw = Callable[[np.random.Generator, int], Floats]


def shifted(spread: float = 1) -> Draw:
    """The log density ratio to the trials is linear only where the spread is 1."""
    return lambda random, n: random.normal([0.5, 0.5, 0], [spread, 1, 1], (n, 3))


def skewed(random: np.random.Generator, n: int) -> Floats:
    """Six covariates: two correlated, one skewed, and three that differ from the trials' little."""
    x = random.normal(size=(n, 6))
    x[:, 1] = 0.3 + 0.5 * x[:, 0] + 0.75 * x[:, 1]
    x[:, 2] = 0.4 * random.gamma(4, size=n) - 1.3
    x[:, 3] += 0.2
    return x


def line(x: Floats) -> Floats:
    return 1 + x[:, 0] + x[:, 1]


def bowl(x: Floats) -> Floats:
    return 1 + x[:, 0] ** 2 + x[:, 1]


def rugged(x: Floats) -> Floats:
    return x[:, 0] * x[:, 1] + 1.5 * (x[:, 2] > 0.3) + np.abs(x[:, 3])


def plane(x: Floats) -> Floats:
    return x[:, :3].sum(axis=1)


def waves(x: Floats) -> Floats:
    return np.sin(2 * x[:, 0]) + x[:, 1] * x[:, 4] + x[:, 5]


@dataclass(frozen=True)
class Design:
    effect: Surface
    target: Draw
    baseline: Surface = plane
    trials: int = 1
    n: int = 600
    n_target: int = 1000
    binary: bool = False
    parametric: bool = False  # whether the parametric estimator is run as well

    def mean(self, x: Floats, arm: Floats) -> Floats:
        linear = self.baseline(x) + arm * self.effect(x)
        return 1 / (1 + np.exp(1 - linear / 2)) if self.binary else linear

    def truth(self) -> float:
        x = self.target(np.random.default_rng(0), 2_000_000)
        return float(np.mean(self.mean(x, np.ones(len(x))) - self.mean(x, np.zeros(len(x)))))

    def sites(self, random: np.random.Generator) -> dict[str, pd.DataFrame]:
        target = self.target(random, self.n_target)
        names = [f"x{position}" for position in range(target.shape[1])]
        sites = {"target": pd.DataFrame(target, columns=names)}
        # Several trials differ from each other as well as from the target.
        centres = np.linspace(-0.3, 0.3, self.trials) * (self.trials > 1)
        for number, centre in enumerate(centres):
            x, arm = random.normal(centre, 1, (self.n, len(names))), random.random(self.n) < 0.5
            mean = self.mean(x, arm * 1.0)
            y = (random.random(self.n) < mean) * 1 if self.binary else random.normal(mean)
            sites[f"trial{number}"] = pd.DataFrame(x, columns=names).assign(arm=arm * 1, y=y)
        return sites

    def plan(self, covariates: list[str], seed: int) -> dict[str, Any]:
        binary = {"type": "binary", "event": 1, "no_event": 0}
        default = {"method": "transport", "target": "target"}
        parametric = {"parametric": default | {"nuisance": "parametric", "folds": 1}}
        return {
            "seed": seed,
            "treatment": {"column": "arm", "treated": 1, "control": 0},
            "outcome": {"column": "y", **(binary if self.binary else {"type": "continuous"})},
            "covariates": {name: {"type": "number"} for name in covariates},
            "analyses": {"default": default, **(parametric if self.parametric else {})},
        }


DESIGNS = {
    "both right": Design(line, shifted(), parametric=True),
    "effect wrong": Design(bowl, shifted(), parametric=True),
    "ratio wrong": Design(line, shifted(0.7), parametric=True),
    "both wrong": Design(bowl, shifted(0.7), parametric=True),
    "both right, trial of 250": Design(line, shifted(), n=250, parametric=True),
    "both wrong, rugged": Design(rugged, skewed, waves, parametric=True),
    "both wrong, binary": Design(bowl, shifted(0.7), binary=True),
    "both wrong, target of 100": Design(bowl, shifted(0.7), n_target=100),
    "both wrong, target of 50,000": Design(bowl, shifted(0.7), n_target=50_000),
    "both wrong, 3 trials": Design(bowl, shifted(0.7), trials=3, n=400, n_target=300),
    "both wrong, 10 trials": Design(bowl, shifted(0.7), trials=10, n=200),
}


def simulate(design: Design, replicates: int, seed: int) -> pd.DataFrame:
    """A row per replicate, analysis and estimator. A failed analysis has none."""
    frames = []
    for replicate in range(replicates):
        sites = design.sites(np.random.default_rng([seed, replicate]))
        plan = design.plan(list(sites["target"]), replicate)
        frames.append(trialweave.run(plan, local=sites, policy="standard").estimates())
    return pd.concat(frames)


def main(replicates: str = "500", *chosen: str) -> None:
    print("| Design | Estimator | Runs | Bias / SD | SD | Mean SE | RMSE | Coverage, % |")
    print("| --- | --- | --- | --- | --- | --- | --- | --- |")
    for seed, (name, design) in enumerate(DESIGNS.items()):
        if chosen and name not in chosen:
            continue
        start, truth = time.process_time(), design.truth()
        runs = simulate(design, int(replicates), seed)
        for (analysis, term), rows in runs.groupby(["analysis", "term"], sort=False):
            if term == "doubly_robust" or (analysis == "parametric" and term != "unadjusted"):
                errors = rows.estimate - truth
                covered = (rows.lower <= truth) & (truth <= rows.upper)
                label = "default" if analysis == "default" else f"{analysis} {term}"
                print(
                    f"| {name} | {label.replace('_', ' ')} | {len(rows)} "
                    f"| {errors.mean() / errors.std():+.2f} | {errors.std():.3f} "
                    f"| {rows.se.mean():.3f} | {np.sqrt(np.mean(errors**2)):.3f} "
                    f"| {100 * covered.mean():.1f} |",
                    flush=True,
                )
        print(f"{name}: {time.process_time() - start:.0f} CPU s", file=sys.stderr)


if __name__ == "__main__":
    main(*sys.argv[1:])
