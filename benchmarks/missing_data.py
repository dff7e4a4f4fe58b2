"""Bias and coverage under `standard` with 30% of values missing at random, on synthetic trials.

    python benchmarks/missing_data.py RUNS [DESIGN,...]

The effect varies with x, and z, which is correlated with x, foretells the outcome and what is
missing. Trials share one effect and are pooled as if they did, since the allowance for
heterogeneity would hide intervals that are too narrow.
"""

import sys
from collections import defaultdict
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit

from direct_sites import analysed
from trialweave_numerics.regression import regress

EFFECT, INTERACTION = 0.5, 0.3
TWO = {"method": "two-stage", "pooling": "common"}
ONE = {"method": "one-stage", "effects": "common"}
NETWORK = {"method": "network", "pooling": "common"}
ADJUSTED, BY_X = {"adjust": ["x", "z"]}, {"moderators": "x"}
WEIGHT, IMPUTE = {"missing_outcomes": "weight"}, {"missing_outcomes": "impute"}
JUMP, FILL = {"missing_outcomes": "jump-to-reference"}, {"missing_covariates": "impute"}


class Design(NamedTuple):
    lacking: str  # some of: outcomes, x, x-by-outcome, x-absent
    analyses: dict[str, dict[str, object]]
    binary: bool = False  # the effect is then the same for everyone, in log odds
    sizes: tuple[int, ...] = (100, 150, 200)


DESIGNS = {
    "outcomes": Design(
        "outcomes",
        {
            "completers, not valid": TWO | BY_X,
            "two-stage, weight": TWO | BY_X | WEIGHT,
            "one-stage, weight": ONE | BY_X | WEIGHT,
        },
    ),
    "imputed": Design("outcomes", {"one-stage, impute": ONE | BY_X | IMPUTE}),
    "covariates": Design(
        "x", {"two-stage, keep": TWO | BY_X | {"adjust": "z"}, "one-stage, keep": ONE | BY_X}
    ),
    "both": Design("outcomes x-by-outcome", {"two-stage, impute": TWO | BY_X | IMPUTE | FILL}),
    "kept": Design("outcomes x", {"network, keep and weight": NETWORK | BY_X | WEIGHT}),
    "absent": Design(
        "x-absent", {"two-stage, keep": TWO | BY_X, "one-stage, keep": ONE | BY_X | {"adjust": "z"}}
    ),
    "events": Design("outcomes", {"two-stage, weight": TWO | ADJUSTED | WEIGHT}, binary=True),
    "events-imputed": Design(
        "outcomes x", {"two-stage, impute": TWO | ADJUSTED | IMPUTE | FILL}, True, (200, 400)
    ),
    "events-absent": Design(
        "x-absent", {"keep": TWO | ADJUSTED, "impute": TWO | ADJUSTED | FILL}, binary=True
    ),
    "tiny": Design(
        "outcomes x",
        {"impute": ONE | ADJUSTED | IMPUTE | FILL, "jump": ONE | ADJUSTED | JUMP},
        sizes=(10,) * 24,
    ),
}


def is_tiny(design: Design) -> bool:
    return max(design.sizes) < 20


def trials(design: Design, seed: int, whole: bool = False) -> dict[str, pd.DataFrame]:
    random, frames = np.random.default_rng([seed, *design.lacking.encode()]), {}
    lacking, small = design.lacking.split(), is_tiny(design)
    for number, n in enumerate(design.sizes):
        arm, z = random.permutation(n) % 2, random.normal(size=n)
        x = 0.4 * z + np.sqrt(0.84) * random.normal(size=n)
        effect = EFFECT + INTERACTION * x * (not (design.binary or small))
        y = random.normal(0, 0.3) + 0.8 * x + 0.6 * z + arm * effect
        y = 1.0 * (y + random.logistic(size=n) > 0) if design.binary else y + random.normal(size=n)
        odds = {
            "x": -0.95 + 0.8 * z,
            "x-by-outcome": -1.05 + 0.6 * y,
            "x-absent": np.full(n, 99 if number % 3 == 0 else -99),
            "outcomes": -0.95 + np.where(arm, 0.8, -0.4) * z * (not small),
        }
        gone = {name: random.random(n) < expit(odds[name]) * (not whole) for name in lacking}
        frame = pd.DataFrame({"arm": arm, "y": y, "x": x, "z": z})
        frame.loc[gone.pop("outcomes", np.zeros(n, dtype=bool)), "y"] = np.nan
        for blank in gone.values():
            # Where both are missing, x cannot depend on an outcome that was never seen.
            frame.loc[blank & (frame.y.notna() | ("x-by-outcome" not in lacking)), "x"] = np.nan
        frames[f"s{number:02}"] = frame
    return frames


def errors(design: Design, seeds: range) -> dict[tuple[str, str], np.ndarray]:
    """By analysis and estimate, each run's error, standard error and whether it covered."""
    outcome = {"type": "binary", "event": 1, "no_event": 0} if design.binary else {}
    found = defaultdict(list)
    for seed in seeds:
        plan = {
            "seed": seed,
            "treatment": {"column": "arm", "treated": 1, "control": 0},
            "outcome": {"column": "y", "type": "continuous", **outcome},
            "covariates": {name: {"type": "number", "center": 0} for name in "xz"},
            "analyses": design.analyses,
        }
        for name, result in analysed(plan, trials(design, seed)).items():
            jumps = design.analyses[name].items() >= JUMP.items()
            for key, each in result.estimates.items():
                if key.endswith(":x") or key != "treatment":
                    truth = INTERACTION if key.endswith(":x") else EFFECT
                    truth *= 1 - jumps * expit(-0.95)
                    covered = each.lower < truth < each.upper
                    found[name, key].append((each.estimate - truth, each.se, covered))
    return {key: np.array(each).T for key, each in found.items()}


def luck(design: Design, seeds: range) -> dict[bool, float]:
    """The mean error, in SDs, of pooled fits to the same people with nothing missing, by whether it
    is of the interaction. It is what the seeds alone put into a bias."""
    found = []
    for seed in seeds:
        frames = trials(design, seed, whole=True)
        own = np.repeat(np.eye(len(frames)), design.sizes, axis=0)[:, 1:]
        people = pd.concat(frames.values())
        arm, x, z, y = (people[name].to_numpy(float) for name in ("arm", "x", "z", "y"))
        others = [x, own, z] if design.binary or is_tiny(design) else [x, own]
        overall = regress(np.column_stack([arm, *others]), y, design.binary)[1]
        slope = regress(np.column_stack([arm * x, arm, *others]), y, design.binary)[1]
        found.append([overall - EFFECT, slope - INTERACTION])
    return dict(zip((False, True), np.mean(found, axis=0) / np.std(found, axis=0), strict=True))


if __name__ == "__main__":
    runs, names = int(sys.argv[1]), sys.argv[2].split(",") if sys.argv[2:] else DESIGNS
    headings = "Runs | Bias, SDs | With nothing missing | SE ÷ SD | Coverage"
    print(f"| Design | Analysis | Estimate | {headings} |")
    print("| --- " * 8 + "|")
    for label in names:
        by_chance = luck(DESIGNS[label], range(runs))
        for (name, key), (error, se, covered) in errors(DESIGNS[label], range(runs)).items():
            sd, rms = error.std(ddof=1), np.sqrt(np.mean(se**2))
            figures = f"{error.mean() / sd:.2f} | {by_chance[key.endswith(':x')]:.2f}"
            figures += f" | {rms / sd:.2f} | {covered.mean():.1%}"
            print(f"| {label} | {name} | {key} | {len(error)} | {figures} |", flush=True)
