"""Bias, precision and coverage of transport under the standard policy, beside pooled rows.

python benchmarks/transport_coverage.py [REPLICATES [DESIGN ...]]

Prints the rows of the table in docs/benchmarks.md. The designs are the project's own.
"""

import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from direct_sites import analysed
from trialweave_numerics.balancing import nearest_weights
from trialweave_numerics.regression import expit, regress, with_intercept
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
    sizes: tuple[int, ...] = (600,)
    n_target: int = 1000
    log_odds: float | None = None  # of a binary outcome, where the covariates are 0
    options: dict[str, Any] = field(default_factory=dict)

    def mean(self, x: Floats, arm: Floats) -> Floats:
        linear = self.baseline(x) + arm * self.effect(x)
        return linear if self.log_odds is None else expit(self.log_odds + linear / 3)

    def truth(self) -> float:
        x = self.target(np.random.default_rng(0), 1_000_000)
        return float(np.mean(self.mean(x, np.ones(len(x))) - self.mean(x, np.zeros(len(x)))))

    def sites(self, random: np.random.Generator) -> dict[str, pd.DataFrame]:
        target = self.target(random, self.n_target)
        names = [f"x{position}" for position in range(target.shape[1])]
        sites = {"target": pd.DataFrame(target, columns=names)}
        # Several trials differ from each other as well as from the target.
        centres = np.linspace(-0.3, 0.3, len(self.sizes)) * (len(self.sizes) > 1)
        for number, (centre, n) in enumerate(zip(centres, self.sizes, strict=True)):
            x, arm = random.normal(centre, 1, (n, len(names))), random.random(n) < 0.5
            mean = self.mean(x, arm.astype(np.float64))
            y = random.normal(mean) if self.log_odds is None else (random.random(n) < mean) * 1
            sites[f"trial{number}"] = pd.DataFrame(x, columns=names).assign(arm=arm * 1, y=y)
        return sites

    def plan(self, covariates: list[str], seed: int) -> dict[str, Any]:
        binary = {"type": "binary", "event": 1, "no_event": 0}
        kind = {"type": "continuous"} if self.log_odds is None else binary
        return {
            "seed": seed,
            "treatment": {"column": "arm", "treated": 1, "control": 0},
            "outcome": {"column": "y", **kind},
            "covariates": {name: {"type": "number"} for name in covariates},
            "analyses": {"only": {"method": "transport", "target": "target", **self.options}},
        }


RUNS_BESIDE_OPEN = 50
PARAMETRIC = {"nuisance": "parametric", "folds": 1}
DESIGNS = {
    "3 of 700": Design(line, shifted(), sizes=(700,) * 3),
    "3 of 700, both wrong": Design(bowl, shifted(0.7), sizes=(700,) * 3),
    "3 of 700, rugged": Design(rugged, skewed, waves, sizes=(700,) * 3),
    "3 of 700, binary": Design(line, shifted(), sizes=(700,) * 3, log_odds=-1),
    "12 of 500, 2% events": Design(line, shifted(), sizes=(500,) * 12, log_odds=-4.3),
    "1 of 1,500 and 30 of 8": Design(line, shifted(), sizes=(8,) * 15 + (1500,) + (8,) * 15),
    "1 of 600, both wrong": Design(bowl, shifted(0.7)),
    "1 of 600, rugged": Design(rugged, skewed, waves),
    "1 of 600, target of 100": Design(bowl, shifted(0.7), n_target=100),
    "1 of 250": Design(line, shifted(), sizes=(250,)),
    "1 of 600, effect wrong, parametric": Design(bowl, shifted(), options=PARAMETRIC),
    "1 of 600, both wrong, learned": Design(bowl, shifted(0.7), options={"weights": "learned"}),
    "2 of 110": Design(line, shifted(), sizes=(110,) * 2),
}


def on_pooled_rows(sites: dict[str, pd.DataFrame], binary: bool) -> tuple[float, float]:
    """Zhang's parametric doubly robust estimate and its standard error, with entropy weights."""
    target, rows = sites["target"].to_numpy(), pd.concat(list(sites.values())[1:])
    x, y, treated = rows[list(sites["target"])].to_numpy(), rows.y.to_numpy(float), rows.arm == 1
    weights = nearest_weights(x - target.mean(axis=0), np.ones(len(x)))
    effects, scores = np.zeros(len(target)), np.zeros(len(x))
    for sign, arm in ((1, treated.to_numpy()), (-1, ~treated.to_numpy())):
        fit = regress(x[arm], y[arm], binary)
        there, here = (with_intercept(each) @ fit for each in (target, x))
        effects += sign * (expit(there) if binary else there)
        scores += sign * weights * arm / arm.mean() * (y - (expit(here) if binary else here))
    return effects.mean() + scores.sum(), np.sqrt(scores @ scores + effects.var() / len(target))


def simulate(design: Design, replicates: int, seed: int) -> pd.DataFrame:
    """A row per replicate."""
    rows = []
    for replicate in range(replicates):
        sites = design.sites(np.random.default_rng([seed, replicate]))
        plan, gap = design.plan(list(sites["target"]), replicate), np.nan
        result = analysed(plan, sites)["only"]
        if replicate < RUNS_BESIDE_OPEN:
            exact = analysed(plan, sites, "open")["only"].estimates["doubly_robust"]
            gap = (result.estimates["doubly_robust"].estimate - exact.estimate) / exact.se
        pooled, pooled_se = on_pooled_rows(sites, design.log_odds is not None)
        rows.append(
            result.estimates["doubly_robust"].model_dump()
            | {key: each.estimate for key, each in result.estimates.items()}
            | {"size": result.effective_size, "pooled": pooled, "pooled_se": pooled_se, "gap": gap}
            | {"disagree": any("estimates disagree" in line for line in result.warnings)}
        )
    return pd.DataFrame(rows)


def main(replicates: str = "300", *chosen: str) -> None:
    print(
        "| Trials | Runs | Effective size | Bias / SD | SD | Mean SE | Coverage, % "
        "| SE / pooled SE | RMSE / pooled RMSE | Disagreement, % | Gap |"
    )
    print("| --- " * 11 + "|")
    for seed, (name, design) in enumerate(DESIGNS.items()):
        if chosen and name not in chosen:
            continue
        start, truth = time.process_time(), design.truth()
        runs = simulate(design, int(replicates), seed)
        errors, covered = runs.estimate - truth, (runs.lower <= truth) & (truth <= runs.upper)
        relative = np.sqrt(np.mean(errors**2) / np.mean((runs.pooled - truth) ** 2))
        print(
            f"| {name} | {len(runs)} | {runs['size'].mean():,.0f} "
            f"| {errors.mean() / errors.std():+.2f} | {errors.std():.3g} | {runs.se.mean():.3g} "
            f"| {100 * covered.mean():.1f} | {(runs.se / runs.pooled_se).mean():.2f} "
            f"| {relative:.2f} | {100 * runs.disagree.mean():.0f} "
            f"| {np.sqrt((runs.gap**2).mean()):.2f} |",
            flush=True,
        )
        print(f"{name}: {time.process_time() - start:.0f} CPU s", file=sys.stderr)


if __name__ == "__main__":
    main(*sys.argv[1:])
