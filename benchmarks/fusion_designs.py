"""Synthetic pairs of a trial and a registry. `wu_yang` gives a published design.

Each of the project's own designs has covariates, an untreated outcome and an effect. A kind of
confounding is laid over it: none that is hidden, a constant bias, or a strong non-linear one.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import expit

KINDS = ("none", "constant", "non-linear")
Function = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Design:
    baseline: Function
    effect: Function
    bias: Function  # of the non-linear kind
    constant: float = 1.0  # the bias of the constant kind
    width: int = 5
    noise: float = 1.0
    binary: bool = False  # then the functions are in log odds
    hidden: bool = False  # the bias is made by a hidden variable, not added to the treated
    shift: float = 0.0  # of the trial's first two covariates
    correlation: float = 0.0
    allocation: float = 0.5
    messy: bool = False  # a skewed, a categorical and an incomplete covariate

    def covariates(self, n, random, trial):
        shared = np.sqrt(self.correlation) * random.normal(size=(n, 1))
        x = shared + np.sqrt(1 - self.correlation) * random.normal(size=(n, self.width))
        x[:, :2] += self.shift * trial
        if self.messy:
            x[:, 2] = np.exp(x[:, 2] / 1.5) - 1
            x[:, 3] = np.digitize(x[:, 3], [-0.3, 0.8])
        return x

    def truth(self, x):
        if not self.binary:
            return self.effect(x) + np.zeros(len(x))
        return expit(self.baseline(x) + self.effect(x)) - expit(self.baseline(x))

    def frame(self, x, random):
        frame = pd.DataFrame(x, columns=[f"x{j}" for j in range(self.width)])
        if self.messy:
            frame["x3"] = np.array(["a", "b", "c"])[x[:, 3].astype(int)]
            frame.loc[random.random(len(x)) < 0.15, "x4"] = np.nan
        return frame

    def sample(self, n, random, kind=None, size=1.0):
        """A trial, or with a kind of confounding, a registry whose bias is multiplied by `size`."""
        x, unmeasured = self.covariates(n, random, kind is None), random.normal(size=n)
        bias = size * {"constant": self.constant, "non-linear": self.bias(x)}.get(kind, 0)
        log_odds = 0.6 * x[:, 0] - 0.4 * x[:, -2] - 0.3 + 1.5 * unmeasured * self.hidden
        arm = random.random(n) < (expit(log_odds) if kind else self.allocation)
        # The hidden variable's mean differs by about 1.07 between the registry's arms.
        linear = self.baseline(x) + arm * self.effect(x)
        linear = linear + bias * (unmeasured / 1.07 if self.hidden else arm)
        if self.binary:
            outcome = (random.random(n) < expit(linear)).astype(int)
        else:
            outcome = linear + self.noise * random.normal(size=n)
        return self.frame(x, random).assign(arm=arm.astype(int), y=outcome)

    def plan(self, **analyses):
        covariates = {f"x{j}": {"type": "number"} for j in range(self.width)}
        if self.messy:
            covariates["x3"] = {"type": "category", "levels": ["a", "b", "c"]}
        events = {"type": "binary", "event": 1, "no_event": 0}
        return {
            "treatment": {"column": "arm", "treated": 1, "control": 0},
            "outcome": {"column": "y", **(events if self.binary else {"type": "continuous"})},
            "covariates": covariates,
            "analyses": analyses,
        }


def fusion(estimator="auto", **options):
    return {"method": "fusion", "observational": "registry", "estimator": estimator, **options}


def wu_yang(n, random, trial):
    """Wu and Yang's design. The effect is 1 + 2x + 0.75x², and the registry's bias is x."""
    arm = random.permutation(n) % 2
    x = random.uniform(-1, 1, n) if trial else random.normal(size=n)
    link = 0 if trial else arm - 0.5
    hidden = link * x + np.sqrt(1 - link**2) * random.normal(size=n)
    y = 1 + x + 0.5 * x**2 + arm * (1 + 2 * x + 0.75 * x**2) + hidden + 0.5 * random.normal(size=n)
    return pd.DataFrame({"x0": x, "arm": arm, "y": y})


DEVELOPMENT = {
    "linear": Design(
        lambda x: x[:, 0] + 0.5 * x[:, 1] - 0.5 * x[:, 2],
        lambda x: 1 + x[:, 0] - 0.5 * x[:, 1],
        lambda x: 1.5 * np.sin(2 * x[:, 0]) + x[:, 1] ** 2,
    ),
    "curved": Design(
        lambda x: np.sin(2 * x[:, 0]) + x[:, 1] * x[:, 2] + np.abs(x[:, 3]),
        lambda x: 0.5 + np.maximum(x[:, 0], 0) + 0.6 * np.cos(1.5 * x[:, 1]),
        lambda x: 1 + x[:, 0] * x[:, 2] + np.sign(x[:, 1]),
        hidden=True,
        correlation=0.2,
    ),
    "weak": Design(
        lambda x: 0.5 * x[:, 0] + 0.3 * x[:, 2],
        lambda x: 0.4 + 0.3 * x[:, 0],
        lambda x: np.abs(x[:, 0]) + 0.7 * np.sin(2 * x[:, 1]),
        constant=0.5,
        width=4,
        shift=0.4,
    ),
    "wide": Design(
        lambda x: x[:, :10] @ np.linspace(0.8, 0.1, 10),
        lambda x: 0.5 + x[:, :5] @ np.array([0.6, -0.5, 0.4, 0.3, -0.2]),
        lambda x: 2 * (x[:, 0] > 0.3) * x[:, 5] + x[:, 2] ** 2,
        width=30,
        hidden=True,
    ),
    "clinic": Design(
        lambda x: x[:, 0] + np.log1p(x[:, 2] + 1) + 0.5 * (x[:, 3] == 1) + 0.3 * x[:, 4],
        lambda x: 0.3 + 0.8 * (x[:, 3] == 2) + 0.8 * np.tanh(x[:, 0]) + 0.4 * x[:, 0] * x[:, 1],
        lambda x: 2 * np.exp(-(x[:, 0] ** 2)) - 1.5 * (x[:, 3] == 0) * (x[:, 1] > 0),
        constant=-0.8,
        width=6,
        allocation=2 / 3,
        shift=-0.5,
        messy=True,
    ),
    "binary": Design(
        lambda x: -0.6 + 0.7 * x[:, 0] + 0.4 * x[:, 2],
        lambda x: 0.4 + 0.8 * x[:, 1] - 0.4 * x[:, 0],
        lambda x: 2 * np.sin(2 * x[:, 0]) + x[:, 2] ** 2,
        binary=True,
    ),
    "flat": Design(
        lambda x: x[:, 0] + np.sin(x[:, 1]),
        lambda x: 0.7,
        lambda x: 1.5 * np.tanh(2 * x[:, 0]) + x[:, 1] * x[:, 2],
    ),
    "narrow": Design(
        lambda x: x[:, 0] + x[:, 1],
        lambda x: 1 + x[:, 0] + x[:, 1],
        lambda x: 2 * np.sin(1.5 * x[:, 0]) + x[:, 1] ** 2,
        width=2,
        hidden=True,
    ),
    "cancelling": Design(
        lambda x: x[:, 1] + x[:, 2] ** 2 / 2,
        lambda x: 0.8 * x[:, 0] + (x[:, 1] > 0),
        lambda x: 2 * np.cos(x[:, 3]) - 0.8 * x[:, 0] - (x[:, 1] > 0),
    ),
    "steps": Design(
        lambda x: x[:, 0] ** 2 / 2 + x[:, 1] - x[:, 4],
        lambda x: 1.2 * (x[:, 0] > 0) - 0.8 * (x[:, 2] > 0.5) * (x[:, 1] < 0.3),
        lambda x: 2 * np.cos(x[:, 0] + x[:, 1]) + np.abs(x[:, 3]),
        width=8,
        hidden=True,
    ),
    "quadratic": Design(
        lambda x: 1 + x[:, 0] + 0.5 * x[:, 0] ** 2 + x[:, 1],
        lambda x: 1 + x[:, 0] + 0.5 * x[:, 1] ** 2,
        lambda x: x[:, 0] ** 2 - 2 * np.sin(x[:, 1]),
        constant=1.5,
        width=3,
        noise=2.0,
        correlation=0.4,
    ),
    "sigmoid": Design(
        lambda x: x[:, :4].sum(axis=1) / 2,
        lambda x: 2 * expit(3 * x[:, 0]) * expit(3 * x[:, 1]) + 0.3 * x[:, 2],
        lambda x: 1.5 * np.maximum(x[:, 0], x[:, 3]) ** 2 - 0.5,
        constant=-0.7,
        width=10,
        shift=0.5,
        allocation=0.35,
    ),
    "events": Design(
        lambda x: -1 + 0.5 * x[:, 0] - 0.5 * x[:, 1] + 0.4 * (x[:, 3] == 2),
        lambda x: 1.2 * np.tanh(x[:, 0]) + 0.7 * (x[:, 3] == 1),
        lambda x: 3 * np.abs(x[:, 1]) - 1,
        constant=1.3,
        binary=True,
        hidden=True,
        messy=True,
    ),
}
# Scored once, after everything else was settled.
HELD_OUT = {
    "threshold": Design(
        lambda x: x[:, 0] - 0.7 * np.abs(x[:, 1]) + 0.5 * x[:, 5],
        lambda x: 0.2 + 1.1 * (x[:, 1] > -0.3) + 0.5 * np.minimum(x[:, 4], 0.5),
        lambda x: 1.6 * np.sin(1.7 * x[:, 2]) + x[:, 1] * np.abs(x[:, 0]) + 0.5,
        width=7,
        correlation=0.3,
        hidden=True,
    ),
    "product": Design(
        lambda x: np.tanh(x[:, 0]) + 0.6 * x[:, 1] + 0.4 * x[:, 7] ** 2,
        lambda x: -0.5 + 0.7 * x[:, 0] * x[:, 3] + 0.6 * x[:, 2],
        lambda x: 2 * (np.abs(x[:, 2]) > 0.8) - np.maximum(x[:, 5], 0) ** 1.5,
        constant=-1.2,
        width=12,
        noise=1.4,
        shift=0.3,
    ),
    "skewed": Design(
        lambda x: 0.8 * x[:, 2] + 0.6 * (x[:, 3] == 0) - x[:, 1],
        lambda x: 1 - 0.9 * np.log1p(x[:, 2] + 1) + 0.7 * (x[:, 3] == 1) + 0.4 * x[:, 1],
        lambda x: 1.8 * np.cos(1.5 * x[:, 1]) + 1.2 * (x[:, 3] == 2) * x[:, 0],
        constant=0.9,
        width=6,
        allocation=0.6,
        messy=True,
    ),
    "deaths": Design(
        lambda x: -0.9 + 0.8 * x[:, 1] + 0.4 * np.abs(x[:, 3]),
        lambda x: -0.5 - 0.9 * x[:, 0] + 0.9 * (x[:, 2] > 0.2),
        lambda x: 2.2 * np.cos(1.4 * x[:, 3]) - 1.2 * x[:, 1] * (x[:, 0] > 0),
        constant=1.1,
        width=6,
        binary=True,
        correlation=0.2,
    ),
}
DESIGNS = DEVELOPMENT | HELD_OUT
