"""Synthetic multi-trial designs with censored times, whose true effects are known.

`HELD_OUT` is for scoring the learner. Only its first seed has had a part in guiding it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.random import Generator

from designs import PROFILES_PER_SITE, logistic, normal_covariates

MEAN, SURVIVAL = "restricted-mean-difference", "survival-difference"
STEPS = 500  # up to the horizon, within which the hazard is taken as constant


@dataclass(frozen=True)
class SurvivalDesign:
    """Callables take the covariates, the site's index and the arm."""

    sizes: Sequence[int]
    covariates: Callable[[Generator, int, int], pd.DataFrame]
    # The log hazard, also of a column of times, as times × people. `x` is a dictionary of arrays.
    log_hazard: Callable[..., np.ndarray]
    censoring: Callable[..., np.ndarray]  # times, also of a generator
    horizon: float
    measure: str = MEAN

    def cumulative_hazard(self, x: pd.DataFrame, site: int, arm) -> np.ndarray:
        step = self.horizon / STEPS
        times = (np.arange(STEPS)[:, None] + 0.5) * step
        logs = self.log_hazard(times, {name: x[name].to_numpy() for name in x}, site, arm)
        return np.cumsum(np.exp(logs + np.zeros((STEPS, len(x)))) * step, axis=0)

    def mean(self, x: pd.DataFrame, site: int, arm: int) -> np.ndarray:
        survival = np.exp(-self.cumulative_hazard(x, site, arm))
        if self.measure == SURVIVAL:
            return survival[-1]
        return (survival.sum(axis=0) + (1 - survival[-1]) / 2) * self.horizon / STEPS

    def trial(self, rng: Generator, site: int) -> pd.DataFrame:
        n = self.sizes[site]
        x, arm = self.covariates(rng, n, site), rng.integers(0, 2, n)
        steps = np.sum(self.cumulative_hazard(x, site, arm) < rng.exponential(size=n), axis=0)
        time = np.where(steps < STEPS, (steps + rng.random(n)) / STEPS, np.inf) * self.horizon
        end = np.minimum(self.censoring(rng, x, site, arm), 1.01 * self.horizon)
        return x.assign(arm=arm, time=np.minimum(time, end).round(5), died=(time <= end) * 1)


def drawn(build, seed: int) -> tuple[dict, dict[str, pd.DataFrame], pd.DataFrame]:
    """A plan, each site's rows, and fresh profiles with the true effect in `truth`."""
    rng = np.random.default_rng(seed)
    design, sites, fresh = build(rng), {}, []
    for site in range(len(design.sizes)):
        sites[name := f"site_{site + 1:02}"] = design.trial(rng, site)
        x = design.covariates(rng, PROFILES_PER_SITE, site)
        fresh.append(x.assign(site=name, truth=design.mean(x, site, 1) - design.mean(x, site, 0)))
    options = {"horizon": design.horizon, "measure": design.measure, "diagnostics": False}
    coded = {"status": "died", "event": 1, "no_event": 0}
    plan = {
        "title": "Synthetic trials",
        "treatment": {"column": "arm", "treated": 1, "control": 0},
        "outcome": {"column": "time", "type": "survival", **coded},
        "covariates": {name: {"type": "number"} for name in x},
        "analyses": {"effects": {"method": "cate", **options}},
    }
    return plan, sites, pd.concat(fresh, ignore_index=True)


def uniform_covariates(count: int):
    names = [f"x{j + 1}" for j in range(count)]
    return lambda rng, n, site: pd.DataFrame(rng.random((n, count)), columns=names)


def with_flags(count: int, flags: int):
    """The last `flags` are 0 or 1."""

    def draw(rng: Generator, n: int, site: int) -> pd.DataFrame:
        x = normal_covariates(count)(rng, n, site)
        x.iloc[:, -flags:] = (x.iloc[:, -flags:] > 0.3) * 1.0
        return x.assign(x1=x.x1 + 0.15 * (site - 2))

    return draw


def at_rate(log_rate, shape: float = 1.0, ends=lambda rng, n, k: np.inf):
    """Weibull times of dropping out, or the end of the study if that comes first."""

    def draw(rng: Generator, x: pd.DataFrame, k: int, arm: np.ndarray) -> np.ndarray:
        times = (rng.exponential(size=len(x)) / np.exp(log_rate(x, k, arm))) ** (1 / shape)
        return np.minimum(times, ends(rng, len(x), k))

    return draw


def plain(rng: Generator) -> SurvivalDesign:
    level = rng.normal(-1.6, 0.2, 5)
    return SurvivalDesign(
        [500] * 5,
        normal_covariates(6),
        lambda t, x, k, a: level[k] + 0.5 * x["x2"] + 0.3 * x["x3"] + a * (-0.3 + 0.4 * x["x1"]),
        at_rate(lambda x, k, a: -2.4 + 0 * a),
        horizon=5,
    )


def frail_leave(rng: Generator) -> SurvivalDesign:
    level = rng.normal(-1.8, 0.2, 4)
    return SurvivalDesign(
        [900, 700, 500, 400],
        with_flags(8, 3),
        lambda t, x, k, a: (
            level[k] + 0.4 * np.log(t) + 0.8 * x["x1"] + 0.5 * x["x7"] - a * 0.8 * x["x8"]
        ),
        at_rate(lambda x, k, a: -2.6 + 0.9 * a * x.x1 + 0.5 * a + 0.4 * x.x2),
        horizon=4,
    )


def waning(rng: Generator) -> SurvivalDesign:
    level = rng.normal(-1, 0.15, 6)
    return SurvivalDesign(
        [400] * 6,
        uniform_covariates(10),
        lambda t, x, k, a: (
            level[k] + 4 * (x["x2"] - 0.5) ** 2 - a * 1.8 * np.exp(-t / 2) * (x["x1"] > 0.4)
        ),
        at_rate(lambda x, k, a: -2.5 + 1.5 * x.x2, ends=lambda rng, n, k: rng.uniform(1.5, 5, n)),
        horizon=2.5,
        measure=SURVIVAL,
    )


def one_ratio(rng: Generator) -> SurvivalDesign:
    level = rng.normal(-2.2, 0.3, 3)
    return SurvivalDesign(
        [1200, 800, 600],
        with_flags(7, 2),
        lambda t, x, k, a: level[k] + 0.7 * x["x1"] + 0.5 * x["x2"] + 0.6 * x["x6"] - 0.5 * a,
        at_rate(lambda x, k, a: -3 + 0.5 * x.x1, shape=1.5),
        horizon=4,
    )


def proportional(rng: Generator) -> SurvivalDesign:
    """Two linear modifiers of a hazard ratio, and staggered entry."""
    level, shift = rng.normal(-3.6, 0.25, 5), rng.normal(-0.35, 0.08, 5)

    def log_hazard(t, x, k, a):
        prognosis = level[k] + 0.45 * x["x3"] - 0.35 * x["x4"] + 0.3 * x["x1"]
        return prognosis + a * (shift[k] - 0.35 * x["x1"] + 0.25 * x["x2"])

    censoring = at_rate(lambda x, k, a: -5.3 + 0 * a, ends=lambda r, n, k: r.uniform(20, 60, n))
    return SurvivalDesign(
        [800, 600, 500, 400, 300], normal_covariates(10), log_hazard, censoring, 36
    )


def delayed(rng: Generator) -> SurvivalDesign:
    """No effect for six months, and then a large one for people with a marker."""
    level = rng.normal(-2.9, 0.2, 4)

    def log_hazard(t, x, k, a):
        benefit = (t > 6) * (0.15 + 1.3 * logistic(4 * x["x2"]))
        return level[k] + 0.4 * x["x1"] + 0.5 * x["x8"] - a * benefit

    censoring = at_rate(lambda x, k, a: -4.4 + 0.4 * x.x1 - 0.3 * a)
    return SurvivalDesign([750] * 4, with_flags(8, 2), log_hazard, censoring, 30)


def intolerant(rng: Generator) -> SurvivalDesign:
    """Treated people with a poor prognosis drop out, and the effect depends on the same things."""
    level = rng.normal(-1.5, 0.2, 4)

    def log_hazard(t, x, k, a):
        prognosis = level[k] + 0.3 * np.log(t) + 0.7 * x["x1"] + 0.4 * np.abs(x["x2"])
        return prognosis + a * (-0.4 + 0.5 * x["x1"])

    censoring = at_rate(lambda x, k, a: -2.6 + a * (0.6 + 0.8 * x.x1) + 0.4 * np.abs(x.x2))
    return SurvivalDesign([900, 700, 500, 300], normal_covariates(6), log_hazard, censoring, 3)


def corner(rng: Generator) -> SurvivalDesign:
    """Only a quarter of people benefit. Censoring follows a product of covariates."""
    level = rng.normal(-0.9, 0.2, 6)

    def log_hazard(t, x, k, a):
        benefit = 1.2 * (x["x1"] > 0.5) * (x["x2"] < 0.5)
        return level[k] + 0.6 * np.sin(6 * x["x3"]) + x["x4"] - 0.5 - a * benefit

    censoring = at_rate(lambda x, k, a: -2.4 + 2 * x.x1 * x.x4, shape=1.3)
    return SurvivalDesign([450] * 6, uniform_covariates(12), log_hazard, censoring, 2, SURVIVAL)


def crossing(rng: Generator) -> SurvivalDesign:
    """Surgery: early harm that rises with one covariate, and late benefit."""
    level = rng.normal(-2, 0.2, 3)

    def log_hazard(t, x, k, a):
        early = (t < 0.5) * (0.9 + 0.7 * x["x1"])
        return level[k] + 0.4 * x["x1"] + 0.5 * x["x3"] + a * (early - (t >= 0.5) * 0.6)

    censoring = at_rate(lambda x, k, a: -2.8 + 0.5 * x.x3 + 0.5 * x.x7 + 0.2 * k)
    return SurvivalDesign([1100, 800, 500], with_flags(7, 2), log_hazard, censoring, 5)


def useless(rng: Generator) -> SurvivalDesign:
    """No effect, while the two arms lose opposite ends of the prognosis."""
    level = rng.normal(-1.7, 0.3, 5)
    return SurvivalDesign(
        [400] * 5,
        normal_covariates(8),
        lambda t, x, k, a: level[k] + 0.8 * x["x1"] + 0.3 * x["x2"] * x["x3"] + 0 * a,
        at_rate(lambda x, k, a: -2.2 + 0.7 * (2 * a - 1) * x.x1),
        horizon=4,
        measure=SURVIVAL,
    )


def cured(rng: Generator) -> SurvivalDesign:
    """A hazard that fades, one ratio for all, and yearly visits at which people are last seen."""
    level = rng.normal(-1.3, 0.25, 8)

    def log_hazard(t, x, k, a):
        return level[k] - 0.35 * t + 0.9 * x["x1"] + 0.7 * x["x9"] - 0.3 * x["x2"] - 0.65 * a

    def censoring(rng, x, k, a):
        return np.ceil(at_rate(lambda x, k, a: -2.5 - 0.5 * x.x1)(rng, x, k, a))

    sizes = [700, 600, 450, 350, 300, 250, 200, 150]
    return SurvivalDesign(sizes, with_flags(10, 3), log_hazard, censoring, 5.5)


def differing(rng: Generator) -> SurvivalDesign:
    """A curved effect, in trials that differ in its size and in how long they follow people."""
    level, shift = rng.normal(-1.2, 0.3, 5), rng.normal(-0.3, 0.25, 5)

    def log_hazard(t, x, k, a):
        benefit = shift[k] - 0.7 * np.cos(1.5 * x["x1"])
        return level[k] - 0.2 * np.log(t) + 0.5 * x["x2"] + 0.4 * (x["x3"] > 0) + a * benefit

    censoring = at_rate(
        lambda x, k, a: -2.5 + 0.5 * x.x2, ends=lambda r, n, k: r.uniform(1, 4 + k, n)
    )
    return SurvivalDesign([560] * 5, normal_covariates(5), log_hazard, censoring, 3)


def vaccine(rng: Generator) -> SurvivalDesign:
    """Nothing for a year, then a benefit that grows with a marker. The frail leave sooner."""
    level = rng.normal(-1.7, 0.2, 5)

    def log_hazard(t, x, k, a):
        benefit = (t > 1) * (0.6 + 0.55 * x["x3"])
        return level[k] + 0.5 * x["x1"] + 0.3 * x["x2"] - a * benefit

    censoring = at_rate(lambda x, k, a: -2.7 + 0.6 * x.x1 + 0.3 * a)
    return SurvivalDesign([700, 600, 500, 400, 400], normal_covariates(8), log_hazard, censoring, 5)


def mutation(rng: Generator) -> SurvivalDesign:
    """Carriers gain and the others lose a little. Controls with a poor prognosis drop out."""
    level, shift = rng.normal(-1.2, 0.25, 4), rng.normal(0.15, 0.1, 4)

    def log_hazard(t, x, k, a):
        prognosis = level[k] + 0.2 * np.log(t) + 0.6 * x["x2"] + 0.3 * x["x8"]
        return prognosis + a * (shift[k] - 0.9 * x["x9"])

    censoring = at_rate(lambda x, k, a: -2.4 + (1 - a) * (0.4 + 0.6 * x.x2))
    sizes = [900, 650, 500, 350]
    return SurvivalDesign(sizes, with_flags(9, 3), log_hazard, censoring, 2.5, SURVIVAL)


def middling(rng: Generator) -> SurvivalDesign:
    """The benefit peaks in the middle of one covariate. Entry is staggered."""
    level = rng.normal(-1.4, 0.2, 6)

    def log_hazard(t, x, k, a):
        benefit = 1.1 * np.exp(-(((x["x1"] - 0.5) / 0.25) ** 2))
        return level[k] + 1.2 * x["x2"] * x["x3"] + 0.6 * x["x4"] - 0.6 - a * benefit

    censoring = at_rate(lambda x, k, a: -3.3 + 1.2 * x.x4, ends=lambda r, n, k: r.uniform(2, 9, n))
    return SurvivalDesign([450] * 6, uniform_covariates(8), log_hazard, censoring, 4)


def prevention(rng: Generator) -> SurvivalDesign:
    """Few events, and one modest hazard ratio."""
    level = rng.normal(-3.4, 0.3, 3)
    return SurvivalDesign(
        [1400, 1000, 600],
        with_flags(10, 4),
        lambda t, x, k, a: level[k] + 0.6 * x["x1"] + 0.4 * x["x3"] + 0.5 * x["x10"] - 0.35 * a,
        at_rate(lambda x, k, a: -3.2 + 0.4 * x.x3 - 0.4 * x.x9),
        horizon=5,
        measure=SURVIVAL,
    )


def regimens(rng: Generator) -> SurvivalDesign:
    """Three modifiers of a hazard ratio that also differs by trial."""
    level, shift = rng.normal(-2.8, 0.25, 7), rng.normal(-0.3, 0.18, 7)

    def log_hazard(t, x, k, a):
        benefit = shift[k] + 0.25 * x["x1"] - 0.2 * x["x4"] + 0.3 * np.maximum(x["x5"], 0)
        return level[k] + 0.45 * x["x1"] + 0.35 * x["x2"] + a * benefit

    censoring = at_rate(lambda x, k, a: -5 + 0.5 * x.x2 + 0.4 * a * x.x1, shape=1.3)
    sizes = [600, 500, 450, 400, 300, 300, 250]
    return SurvivalDesign(sizes, normal_covariates(7), log_hazard, censoring, 24)


def transplant(rng: Generator) -> SurvivalDesign:
    """Early deaths for all who are treated, and later gains for those at high risk."""
    level = rng.normal(-1.9, 0.2, 4)

    def log_hazard(t, x, k, a):
        late = -1.2 * (x["x2"] > 0) * (1 - 0.6 * x["x6"])
        return level[k] + 0.6 * x["x2"] + 0.3 * x["x1"] + a * np.where(t < 0.4, 0.7, late)

    censoring = at_rate(lambda x, k, a: -2.7 - 0.5 * x.x2 + 0.3 * x.x1)
    return SurvivalDesign([800, 700, 500, 400], with_flags(6, 1), log_hazard, censoring, 6)


_SEEN = plain, frail_leave, waning, one_ratio, proportional, delayed, intolerant, corner
_SEEN += crossing, useless, cured, differing
_UNSEEN = vaccine, mutation, middling, prevention, regimens, transplant
DEVELOPMENT, HELD_OUT = ({build.__name__: build for build in each} for each in (_SEEN, _UNSEEN))
