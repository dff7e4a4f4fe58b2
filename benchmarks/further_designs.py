"""Designs of the project's own, which differ from the published ones as real trials might.

They guided the hierarchical learner.
"""

from collections.abc import Callable

import numpy as np
import pandas as pd
from numpy.random import Generator

from designs import Design, linear_prognosis, logistic, normal_covariates, normal_noise


def clinic_covariates(older: np.ndarray, blank_share: float = 0.0):
    def draw(rng: Generator, n: int, site: int) -> pd.DataFrame:
        frame = pd.DataFrame(
            {
                "age": rng.normal(60 + older[site], 12, n).round(),
                "marker": rng.lognormal(0, 1, n),
                "visits": rng.poisson(2, n),
                "mass": rng.gamma(25, 1.1, n).round(1),
                "smoker": rng.choice(["no", "yes"], n, p=[0.75, 0.25]),
                "region": rng.choice(list("abcdef"), n, p=[0.3, 0.25, 0.2, 0.1, 0.1, 0.05]),
            }
        )
        frame["mass"] = frame.mass.mask(rng.uniform(size=n) < blank_share)
        return frame

    return draw


def uniform_covariates(count: int):
    names = [f"x{j + 1}" for j in range(count)]
    return lambda rng, n, site: pd.DataFrame(rng.uniform(size=(n, count)), columns=names)


def constant(rng: Generator) -> Design:
    """No heterogeneity of any kind."""
    return Design(
        [400] * 6,
        normal_covariates(8),
        lambda x, k: linear_prognosis(x) + np.abs(x.x5),
        lambda x, k: 0.3 + 0 * x.x1,
        normal_noise(1),
    )


def clinic(rng: Generator) -> Design:
    """Skewed, counted, categorical and missing covariates; 2:1 allocation; heavy tails."""
    shift = rng.normal(0, 0.3, 6)
    return Design(
        [900, 700, 500, 400, 300, 200],
        clinic_covariates(rng.normal(0, 6, 6), blank_share=0.2),
        lambda x, k: 0.04 * x.age + np.log(x.marker) + 0.3 * x.visits + x.mass.isna() + shift[k],
        lambda x, k: (
            0.5 * np.log(x.marker)
            + 0.8 * x.region.isin(["b", "d"])
            - 0.9 * (x.age > 65) * (x.smoker == "yes")
            + 0.06 * (x.mass.fillna(27.5) - 27.5)
            + shift[k]
        ),
        lambda rng, n: 0.8 * rng.standard_t(3, n),
        treated_share=2 / 3,
    )


def small_sites(rng: Generator) -> Design:
    """Forty sites of 30 to 150."""
    shift, level = rng.normal(0, 0.25, 40), rng.normal(0, 1, 40)
    return Design(
        rng.integers(30, 151, 40).tolist(),
        normal_covariates(6),
        lambda x, k: level[k] + x.x1 + np.sin(2 * x.x2) + x.x3 * x.x4,
        lambda x, k: shift[k] + 0.4 * x.x1**2 + 0.8 * (x.x2 > 0.4) * (x.x5 < 0),
        normal_noise(1),
    )


def friedman(rng: Generator) -> Design:
    """Smooth, with many terms, on uniform covariates; sites scale the whole effect."""
    scale = rng.normal(1, 0.25, 8)
    return Design(
        [500] * 8,
        uniform_covariates(10),
        lambda x, k: 3 * x.x6 * x.x7 + 2 * np.sqrt(x.x1) + 4 * (x.x8 - 0.5) ** 2,
        lambda x, k: (
            scale[k] * (2 * np.sin(np.pi * x.x1 * x.x2) + 4 * (x.x3 - 0.5) ** 2 + 2 * x.x4 + x.x5)
        ),
        normal_noise(1),
    )


def wide(rng: Generator) -> Design:
    """Fifty covariates, a dense prognosis and a dozen weak moderators."""
    prognosis, slopes = rng.normal(0, 0.2, 50), rng.normal(0, 0.12, 50) * (np.arange(50) < 12)
    shift = rng.normal(0, 0.2, 6)
    return Design(
        [500] * 6,
        normal_covariates(50),
        lambda x, k: x @ prognosis,
        lambda x, k: x @ slopes + 0.6 * (x.x20 > 0.5) + shift[k],
        normal_noise(1),
    )


def two_sites(rng: Generator) -> Design:
    """Too few sites for a masked sum, and a product of three covariates."""
    return Design(
        [900, 600],
        normal_covariates(6),
        lambda x, k: linear_prognosis(x),
        lambda x, k: 0.5 * k + np.tanh(2 * x.x1) + 0.4 * x.x2 * x.x3 * x.x4,
        normal_noise(1),
    )


def odd_site(rng: Generator) -> Design:
    """The first site's effect has nothing in common with the others'."""
    return Design(
        [500] * 8,
        normal_covariates(6),
        lambda x, k: linear_prognosis(x),
        lambda x, k: 1.2 * (x.x4 > 0) - 1 if k == 0 else 0.5 * x.x1 + np.abs(x.x2) + 0.3 * x.x3,
        normal_noise(1),
    )


def rare_events(rng: Generator) -> Design:
    """A constant odds ratio, so that the risk difference follows the baseline risk."""
    level = rng.normal(-2.2, 0.4, 6)

    def risk(x: pd.DataFrame, k: int, arm: int) -> pd.Series:
        return logistic(level[k] + 0.8 * x.x1 + 0.6 * x.x2 - 0.5 * x.x3 + 0.4 * x.x4 - 0.7 * arm)

    return Design(
        [1000] * 6,
        normal_covariates(7),
        lambda x, k: (risk(x, k, 1) + risk(x, k, 0)) / 2,
        lambda x, k: risk(x, k, 1) - risk(x, k, 0),
        None,
    )


def tree(rng: Generator) -> Design:
    """A tree of depth three whose leaves are moderately far apart, in shifted populations."""
    moved, shift = rng.normal(0, 0.6, (8, 8)), rng.normal(0, 0.3, 8)

    def effect(x: pd.DataFrame, k: int) -> pd.Series:
        left = np.where(x.x2 > 0.43, 1.0, np.where(x.x3 > -0.2, 0.3, -0.4))
        right = np.where(x.x4 > -0.55, np.where(x.x5 > 0.1, 1.6, 0.7), 0.0)
        return pd.Series(np.where(x.x1 < 0.17, left, right) + shift[k], index=x.index)

    return Design(
        [500] * 8,
        lambda rng, n, k: normal_covariates(8)(rng, n, k) + moved[k],
        lambda x, k: np.maximum(x.x1, x.x6) + (x.x7 > 0) * x.x8,
        effect,
        normal_noise(1),
    )


def ridge(rng: Generator) -> Design:
    """A bend along no axis, with a quarter of people treated."""
    shift = rng.normal(0, 0.4, 6)
    return Design(
        [700] * 6,
        normal_covariates(8, correlation=0.4),
        lambda x, k: np.log1p(np.exp(x.x1 + x.x4 + x.x5)),
        lambda x, k: np.maximum(x.x1 + x.x2 - x.x3, 0) + shift[k],
        normal_noise(1),
        treated_share=0.25,
    )


def waves(rng: Generator) -> Design:
    """Oscillation and a bump, whose height differs by site."""
    height = rng.normal(2, 0.6, 12)
    return Design(
        [300] * 12,
        uniform_covariates(6),
        lambda x, k: 2 * x.x1 + np.cos(6 * x.x4) + 2 * (x.x5 > 0.5) * x.x6,
        lambda x, k: (
            0.6 * np.sin(9 * x.x1)
            + height[k] * np.exp(-12 * ((x.x2 - 0.4) ** 2 + (x.x3 - 0.6) ** 2))
        ),
        normal_noise(0.7),
    )


def costs(rng: Generator) -> Design:
    """Skewed noise, and an effect that needs three conditions at once."""
    slope = rng.normal(0, 0.15, 5)
    return Design(
        [1200, 800, 600, 250, 150],
        clinic_covariates(rng.normal(0, 8, 5), blank_share=0.3),
        lambda x, k: np.sqrt(x.marker) + 0.001 * (x.age - 55) ** 2 + 0.5 * (x.region == "c"),
        lambda x, k: (
            1.5 * (x.age < 62) * (x.marker > 0.8) * (x.smoker == "no")
            + (0.1 + slope[k]) * x.visits
            - 0.5 * x.mass.isna()
        ),
        lambda rng, n: 0.8 * (rng.lognormal(0, 0.8, n) - np.exp(0.32)),
    )


def one_site(rng: Generator) -> Design:
    """Nobody to borrow from."""
    return Design(
        [1500],
        normal_covariates(10),
        lambda x, k: x.x1 * x.x2 + np.abs(x.x3) + x.x4,
        lambda x, k: 0.5 * x.x1 + 1.2 * (x.x5 > 0.3) * (x.x6 < 0.5),
        normal_noise(1),
    )


def responders(rng: Generator) -> Design:
    """A binary outcome, twenty modest sites, and benefit in one subgroup only."""
    level = rng.normal(-0.5, 0.4, 20)

    def risk(x: pd.DataFrame, k: int, arm: int) -> pd.Series:
        benefit = 1.1 * (x.age > 58) * x.region.isin(["a", "c", "e"]) - 0.1
        return logistic(level[k] + 0.5 * np.log(x.marker) - 0.2 * x.visits + arm * benefit)

    return Design(
        rng.integers(80, 400, 20).tolist(),
        clinic_covariates(rng.normal(0, 4, 20)),
        lambda x, k: (risk(x, k, 1) + risk(x, k, 0)) / 2,
        lambda x, k: risk(x, k, 1) - risk(x, k, 0),
        None,
    )


def faint(rng: Generator) -> Design:
    """Three small trials, and moderation at the edge of what they can show."""
    shift = rng.normal(0, 0.15, 3)
    return Design(
        [350, 300, 250],
        normal_covariates(12, correlation=0.3),
        lambda x, k: 0.5 * x.x1 + 0.3 * x.x2**2,
        lambda x, k: 0.3 + shift[k] + 0.3 * (x.x3 > 0) + 0.12 * x.x4 * x.x5 - 0.1 * x.x6,
        normal_noise(1),
    )


def named(*builders: Callable[[Generator], Design]) -> dict[str, Callable[[Generator], Design]]:
    return {build.__name__.replace("_", "-"): build for build in builders}


DEVELOPMENT = named(
    *(constant, clinic, small_sites, friedman, wide, two_sites, odd_site, rare_events),
    *(tree, ridge, waves, costs, one_site, responders, faint),
)
