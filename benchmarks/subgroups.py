"""The subgroup forest plot under `standard`: its gap from `open`, coverage and false alarms.

    python benchmarks/subgroups.py [--runs 100] [--only TYPE ...] [--real FOLDER_OF_REAL_TRIALS]

The synthetic trials have the same effect at every level, and differ in their mix of people.
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit

from direct_sites import analysed

EFFECT = 0.4
EVENT = {"event": 1, "no_event": 0}
OUTCOMES: dict[str, dict[str, Any]] = {
    "binary": EVENT,
    "continuous": {},
    "survival": EVENT | {"status": "event"},
    "ordinal": {"levels": [0, 1, 2, 3]},
    "count": {},
}
# The type of outcome, and the number and size of the trials.
DESIGNS = [
    ("binary", 1, 500),
    ("binary", 4, 300),
    ("binary", 25, 16),
    ("continuous", 3, 200),
    ("continuous", 25, 12),
    ("survival", 3, 200),
    ("ordinal", 3, 200),
    ("count", 3, 200),
]


def category(*levels: Any) -> dict[str, Any]:
    return {"type": "category", "levels": list(levels)}


def trial(rng: np.random.Generator, kind: str, n: int) -> pd.DataFrame:
    men, w = rng.random(n) < rng.uniform(0.3, 0.7), rng.permutation(n) % 2
    linear = rng.normal(0, 0.3) + 0.4 * men + EFFECT * w - 0.4
    y = {
        "binary": 1 * (rng.random(n) < expit(linear)),
        "continuous": linear + rng.normal(0, 1 + men / 2),
        "survival": np.minimum(time := rng.exponential(np.exp(-linear)), 1.5),
        "ordinal": np.searchsorted([-1, 0, 1], linear + rng.logistic(size=n)),
        "count": rng.poisson(np.exp(linear) * rng.gamma(2, size=n)),
    }[kind]
    columns = {"sex": np.where(men, "M", "F"), "age": rng.normal(62, 10, n).round()}
    return pd.DataFrame(columns | {"w": w, "y": y, "event": 1 * (time < 1.5)})


def compared(blurred: Any, exact: Any) -> list[tuple[float, float]]:
    """Each level's gap in standard errors, and the ratio of its standard errors."""
    pairs = [(blurred.estimates.get(k), exact.estimates.get(k)) for k in exact.levels]
    return [((b.estimate - e.estimate) / e.se, b.se / e.se) for b, e in pairs if b and e]


def nearness(pairs: list[tuple[float, float]]) -> str:
    gap, ratio = np.sqrt(np.mean(np.square(np.array(pairs) - [0, 1]), axis=0))
    return f"{gap:.2f} | {ratio:.1%}"


def synthetic(kind: str, trials: int, size: int, runs: int) -> str:
    pairs, covered, alarms = [], [], []
    for seed in range(runs):
        rng = np.random.default_rng(seed)
        frames = {f"t{n}": trial(rng, kind, size) for n in range(trials)}
        plan = {
            "seed": seed,
            "treatment": {"column": "w", "treated": 1, "control": 0},
            "outcome": {"column": "y", "type": kind, **OUTCOMES[kind]},
            "covariates": {"sex": category("F", "M"), "age": {"type": "number"}},
            "analyses": {"a": {"method": "subgroups", "cuts": {"age": [58, 67]}}},
        }
        result = analysed(plan, frames)["a"]
        # Ratios are not collapsible, so only the levels of sex have exactly this effect.
        levels = filter(None, map(result.estimates.get, ["sex[F]", "sex[M]"]))
        covered += [each.lower <= EFFECT <= each.upper for each in levels]
        alarms += [each.p < 0.05 for each in result.tests.values()]
        if seed % 5 == 0:
            pairs += compared(result, analysed(plan, frames, "open")["a"])
    return f"{nearness(pairs)} | {np.mean(covered):.1%} | {np.mean(alarms):.1%}"


def real(folder: Path, runs: int) -> None:
    ist = {
        "treatment": {"column": "RXASP", "treated": "Y", "control": "N"},
        "outcome": {"column": "OCCODE", "type": "binary", "event": [1, 2], "no_event": [3, 4]}
        | {"missing": [0, 8, 9]},
        "covariates": {"SEX": category("F", "M"), "RATRIAL": category("N", "Y")}
        | {"AGE": {"type": "number"}},
        "analyses": {"a": {"method": "subgroups", "cuts": {"AGE": [65, 80]}}},
    }
    colon = {
        "treatment": {"column": "rx", "treated": "Lev+5FU", "control": "Obs", "ignore": "Lev"},
        "outcome": {"column": "death_days", "type": "survival", "status": "died", **EVENT},
        "covariates": {"sex": category(0, 1), "node4": category(0, 1), "age": {"type": "number"}},
        "analyses": {"a": {"method": "subgroups", "cuts": {"age": 60}}},
    }
    for name, plan in {"ist": ist, "colon": colon}.items():
        frames = {path.stem: pd.read_csv(path) for path in sorted((folder / name).glob("*.csv"))}
        exact = analysed(plan, frames, "open")["a"]
        blurred = (analysed(plan | {"seed": seed}, frames)["a"] for seed in range(runs))
        print(name, nearness([p for each in blurred for p in compared(each, exact)]), sep=" | ")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=100)
    parser.add_argument("--real", type=Path)
    parser.add_argument("--only", nargs="+", default=list(OUTCOMES), choices=OUTCOMES)
    given = parser.parse_args()
    print("Trials | Gap, SEs | Error of the SE | Coverage | False alarms")
    if given.real:
        real(given.real, given.runs)
    for kind, trials, size in (
        each for each in DESIGNS if each[0] in given.only and not given.real
    ):
        row = synthetic(kind, trials, size, given.runs)
        print(f"{kind}, {trials} × {size} | {row}", flush=True)


if __name__ == "__main__":
    main()
