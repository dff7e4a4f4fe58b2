"""Synthetic trials for treatment rules. `HELD_OUT` was fixed before the method was written.

A higher measurement is better, and an event is bad. `benefit` is each person's true one.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit, logit

Function = Callable[[pd.DataFrame], Any]
STAGES = ["I", "II", "III", "IV"]
NUMBERS = ["age", "marker", "score", "weight", "pressure"]


def _usual(d: pd.DataFrame) -> Any:
    return (d.age - 62) / 25 + 0.3 * d.score + 0.3 * (d.stage == "IV")


@dataclass(frozen=True)
class Design:
    benefit: Function
    sizes: tuple[int, ...] = (500,) * 6
    binary: bool = False
    skewed: bool = False
    chance: float = 0.5
    threshold: float = 0.0
    share: float | None = None

    def people(self, rng: np.random.Generator, count: int) -> pd.DataFrame:
        z = rng.standard_normal((count, 6)) + 0.45 * rng.standard_normal((count, 1))
        return pd.DataFrame(
            {
                "age": (62 + 11 * z[:, 0]).round(),
                "marker": np.exp(1 + 0.7 * z[:, 1]).round(2),
                "score": z[:, 2],
                "weight": (78 + 13 * z[:, 3]).round(1),
                "pressure": (135 + 16 * z[:, 4]).round(),
                "stage": np.array(STAGES)[np.searchsorted([-0.8, 0, 0.9], z[:, 5])],
                "sex": rng.choice(["F", "M"], count),
            }
        )

    def trials(self, rng: np.random.Generator) -> dict[str, pd.DataFrame]:
        frames = {}
        for place, size in enumerate(self.sizes):
            d = self.people(rng, size)
            w = 1 * (rng.permutation(size) < round(self.chance * size))
            usual, gain = _usual(d) + rng.normal(0, 0.3), w * self.benefit(d)
            if self.binary:
                y = 1 * (rng.random(size) < 0.25 + 0.4 * expit(logit(0.4) + usual) - gain)
            else:
                noise = (rng.gamma(2, size=size) - 2) / 2**0.5
                y = usual + gain + (noise if self.skewed else rng.standard_normal(size))
            frames[f"t{place}"] = d.assign(w=w, y=y)
        return frames

    def plan(self, seed: int) -> dict[str, Any]:
        outcome: dict[str, Any] = {"type": "continuous", "better": "higher"}
        if self.binary:
            outcome = {"type": "binary", "event": 1, "no_event": 0, "better": "lower"}
        options = {"method": "rule", "threshold": self.threshold}
        return {
            "seed": seed,
            "treatment": {"column": "w", "treated": 1, "control": 0},
            "outcome": {"column": "y", **outcome},
            "covariates": {name: {"type": "number"} for name in NUMBERS}
            | {"stage": {"type": "category", "levels": STAGES}}
            | {"sex": {"type": "category", "levels": ["F", "M"]}},
            "analyses": {"rule": options | ({"share": self.share} if self.share else {})},
        }


def _either(inside: Any, good: float, bad: float) -> Any:
    return np.where(inside, good, bad)


DEVELOPMENT = {
    "step": Design(lambda d: _either(d.score > 0.23, 0.4, -0.3)),
    "box": Design(lambda d: _either((d.age < 67) & (d.sex == "F"), 0.6, -0.3), (3000,)),
    "slope": Design(lambda d: 0.1 + 0.025 * (d.weight - 78), (20,) * 150),
    "events": Design(lambda d: _either(d.age > 58, 0.15, -0.12), binary=True),
    "scarce": Design(lambda d: 0.4 + 0.3 * d.score, share=0.4),
    "constant": Design(lambda d: np.full(len(d), 0.02)),
}

HELD_OUT = {
    "older": Design(lambda d: _either(d.age >= 67, 0.5, -0.3)),
    "stage, one trial": Design(lambda d: _either(d.stage.isin(STAGES[2:]), 0.35, -0.35), (3000,)),
    "two conditions": Design(
        lambda d: _either((d.marker > 2.2) & (d.pressure < 144), 0.6, -0.4), (1200, 900, 600, 300)
    ),
    "either, skewed": Design(
        lambda d: _either((d.weight > 88) | (d.stage == "I"), 0.5, -0.4), skewed=True
    ),
    "slope, 2:1": Design(lambda d: 0.02 * (d.pressure - 131), (750,) * 4, chance=2 / 3),
    "tiny trials": Design(lambda d: _either(d.score < -0.15, 0.45, -0.35), (12,) * 250),
    "events": Design(lambda d: _either(d.marker > 3.1, 0.18, -0.12), binary=True),
    "threshold": Design(lambda d: _either(d.weight < 74, 0.9, 0.1), threshold=0.45),
    "share": Design(lambda d: 0.5 + 0.03 * (d.age - 62), share=0.3),
    "no effect": Design(lambda d: np.zeros(len(d))),
    "constant, one trial": Design(lambda d: np.full(len(d), 0.25), (3000,)),
    "constant at the threshold": Design(
        lambda d: np.full(len(d), 0.06), binary=True, threshold=0.06
    ),
}
