"""Bias and coverage under `standard` with 30% of values missing at random, on synthetic trials.

    python benchmarks/missing_data.py [DESIGN ...] [--runs N] [--first SEED]

The effect varies with x, and z, which is correlated with x, foretells the outcome and what is
missing. Trials share one effect and are pooled as if they did, since the allowance for
heterogeneity would hide intervals that are too narrow.
"""

import argparse
import zlib
from collections import defaultdict
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit

from direct_sites import analysed

EFFECT, INTERACTION = 0.5, 0.3
TWO = {"method": "two-stage", "pooling": "common"}
ONE = {"method": "one-stage", "effects": "common"}
NETWORK = {"method": "network", "pooling": "common"}
TRANSPORT = {"method": "transport", "target": "target"}
# Of transport's designs: the interaction, the target's size, and its means of z and of x.
STRONG, TARGET, TARGET_Z, TARGET_X = 1.0, 200, 0.5, 0.4
ADJUSTED, BY_X = {"adjust": ["x", "z"]}, {"moderators": "x"}
WEIGHT, IMPUTE = {"missing_outcomes": "weight"}, {"missing_outcomes": "impute"}
JUMP, FILL = {"missing_outcomes": "jump-to-reference"}, {"missing_covariates": "impute"}


class Design(NamedTuple):
    lacking: str  # some of: outcomes, x, x-by-outcome, x-absent
    analyses: dict[str, dict[str, object]]
    binary: bool = False  # the effect is then the same for everyone, in log odds
    sizes: tuple[int, ...] = (100, 150, 200)


DESIGNS = {
    "ignored": Design("outcomes", {"completers, not valid": TWO | BY_X}),
    "weighted": Design("outcomes", {"one-stage, weight": ONE | BY_X | WEIGHT}),
    "imputed": Design("outcomes", {"one-stage, impute": ONE | BY_X | IMPUTE}),
    "covariates": Design("x", {"two-stage, keep": TWO | BY_X | {"adjust": "z"}}),
    "both": Design("outcomes x-by-outcome", {"two-stage, impute": TWO | BY_X | IMPUTE | FILL}),
    "kept": Design("outcomes x", {"network, keep and weight": NETWORK | BY_X | WEIGHT}),
    "absent": Design("x-absent", {"one-stage, keep": ONE | BY_X | {"adjust": "z"}}),
    "events": Design("outcomes", {"two-stage, weight": TWO | ADJUSTED | WEIGHT}, binary=True),
    "events-imputed": Design(
        "outcomes x", {"two-stage, impute": TWO | ADJUSTED | IMPUTE | FILL}, True, (200, 400)
    ),
    "events-absent": Design("x-absent", {"two-stage, impute": TWO | ADJUSTED | FILL}, binary=True),
    "transport": Design("outcomes x", {"transport": TRANSPORT}),
    "transport-absent": Design("x-absent", {"transport": TRANSPORT}),
    "tiny": Design(
        "outcomes x",
        {"impute": ONE | ADJUSTED | IMPUTE | FILL, "jump": ONE | ADJUSTED | JUMP},
        sizes=(10,) * 24,
    ),
}


def is_tiny(design: Design) -> bool:
    return max(design.sizes) < 20


def trials(design: Design, seed: int, stream: list[int]) -> dict[str, pd.DataFrame]:
    random, frames = np.random.default_rng([seed, *(stream or design.lacking.encode())]), {}
    lacking, small = design.lacking.split(), is_tiny(design)
    carried = "transport" in design.analyses
    for number, n in enumerate([*design.sizes, *[TARGET] * carried]):
        target = number == len(design.sizes)
        arm, z = random.permutation(n) % 2, random.normal(size=n)
        x = 0.4 * z + np.sqrt(0.84) * random.normal(size=n) + TARGET_X * target
        z += TARGET_Z * target
        slope = STRONG if carried else INTERACTION * (not (design.binary or small))
        effect = EFFECT + slope * x
        y = random.normal(0, 0.3) + 0.8 * x + 0.6 * z + arm * effect
        y = 1.0 * (y + random.logistic(size=n) > 0) if design.binary else y + random.normal(size=n)
        odds = {
            "x": -0.95 + 0.8 * z,
            "x-by-outcome": -1.05 + 0.6 * y,
            "x-absent": np.full(n, 99 if number % 3 == 0 and not target else -99),
            "outcomes": -0.95 + np.where(arm, 0.8, -0.4) * z * (not small),
        }
        gone = {name: random.random(n) < expit(odds[name]) for name in lacking}
        frame = pd.DataFrame({"arm": arm, "y": y, "x": x, "z": z})
        frame.loc[gone.pop("outcomes", np.zeros(n, dtype=bool)), "y"] = np.nan
        for blank in gone.values():
            # Where both are missing, x cannot depend on an outcome that was never seen.
            frame.loc[blank & (frame.y.notna() | ("x-by-outcome" not in lacking)), "x"] = np.nan
        frames["target" if target else f"s{number:02}"] = frame
    return frames


def errors(design: Design, seeds: range, *stream: int) -> dict[tuple[str, str], np.ndarray]:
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
        for name, result in analysed(plan, trials(design, seed, [*stream])).items():
            jumps = design.analyses[name].items() >= JUMP.items()
            for key, each in result.estimates.items():
                if key not in ("treatment", "unadjusted", "imputation", "weighting"):
                    truth = EFFECT + STRONG * TARGET_X * (key == "doubly_robust")
                    truth = INTERACTION if key.endswith(":x") else truth
                    truth *= 1 - jumps * expit(-0.95)
                    covered = each.lower < truth < each.upper
                    found[name, key].append((each.estimate - truth, each.se, covered))
    return {key: np.array(each).T for key, each in found.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("designs", nargs="*", default=list(DESIGNS))
    parser.add_argument("--runs", type=int, default=800)
    parser.add_argument("--first", type=int, default=10_000, help="the first seed")
    given = parser.parse_args()
    seeds = range(given.first, given.first + given.runs)
    print("| Design | Analysis | Estimate | Runs | Bias, SDs | SE ÷ SD | Coverage |")
    print("| --- " * 7 + "|")
    for label in given.designs:
        # No two designs share their people, so that their rows are separate evidence.
        found = errors(DESIGNS[label], seeds, zlib.crc32(repr(DESIGNS[label]).encode()))
        for (name, key), (error, se, covered) in found.items():
            sd, rms = error.std(ddof=1), np.sqrt(np.mean(se**2))
            figures = f"{error.mean() / sd:.2f} | {rms / sd:.2f} | {covered.mean():.1%}"
            print(f"| {label} | {name} | {key} | {len(error)} | {figures} |", flush=True)
