"""Designs with weak or awkward moderation. They guided the hierarchical learner."""

import numpy as np
import pandas as pd
from numpy.random import Generator

from designs import Design, logistic, normal_covariates, normal_noise
from further_designs import clinic_covariates, named, uniform_covariates


def genotypes(rng: Generator) -> Design:
    """Twenty allele counts and nine tumour types, of which two and three matter."""
    frequency, shift = rng.uniform(0.15, 0.5, 20), rng.normal(0, 0.2, 5)
    prognosis = rng.normal(0, 0.15, 20)
    genes = [f"g{j + 1}" for j in range(20)]

    def covariates(rng: Generator, n: int, site: int) -> pd.DataFrame:
        counts = pd.DataFrame(rng.binomial(2, frequency, (n, 20)), columns=genes)
        return counts.assign(
            age=rng.normal(58, 10, n).round(), tumour=rng.choice(list("abcdefghi"), n)
        )

    return Design(
        [600, 500, 400, 300, 200],
        covariates,
        lambda x, k: x[genes] @ prognosis + 0.03 * x.age + 0.6 * x.tumour.isin(["a", "f"]),
        lambda x, k: (
            shift[k] + 0.9 * (x.g3 > 0) * x.tumour.isin(["b", "e", "h"]) - 0.35 * x.g11 + 0.2
        ),
        normal_noise(1),
    )


def frailty(rng: Generator) -> Design:
    """A binary outcome whose odds ratio fades with a score of several covariates."""
    level = rng.normal(-0.8, 0.3, 4)

    def risk(x: pd.DataFrame, k: int, arm: int) -> pd.Series:
        score = 0.04 * (x.age - 60) + 0.4 * np.log(x.marker) + 0.5 * (x.smoker == "yes")
        return logistic(level[k] + score + 0.1 * x.visits - arm * 1.4 * logistic(-2.5 * score))

    return Design(
        [900, 700, 500, 400],
        clinic_covariates(rng.normal(0, 5, 4), blank_share=0.1),
        lambda x, k: (risk(x, k, 1) + risk(x, k, 0)) / 2,
        lambda x, k: risk(x, k, 1) - risk(x, k, 0),
        None,
    )


def checkerboard(rng: Generator) -> Design:
    """An interaction with no main effects, which two of seven trials have at half strength."""
    shift = rng.normal(0, 0.2, 7)
    return Design(
        [320] * 7,
        uniform_covariates(7),
        lambda x, k: 2 * np.minimum(x.x1, x.x4) + np.exp(x.x5 * x.x6) + 0.3 * k,
        lambda x, k: (
            shift[k] + (0.3 if k < 2 else 0.6) * np.sign((x.x2 - 0.45) * (x.x3 - 0.6)) + 0.5 * x.x7
        ),
        lambda rng, n: rng.laplace(0, 0.7, n),
    )


def offsets(rng: Generator) -> Design:
    """No moderator at all; the trials' averages differ a little, and the prognosis is rough."""
    shift = rng.normal(0, 0.12, 8)
    return Design(
        rng.integers(120, 400, 8).tolist(),
        normal_covariates(10, correlation=0.35),
        lambda x, k: np.tanh(x.x1 * x.x2) + (x.x3 > 0.5) * x.x4 + 0.5 * np.cos(2 * x.x5) + x.x6 / 2,
        lambda x, k: -0.4 + shift[k] + 0 * x.x1,
        normal_noise(1),
        treated_share=0.6,
    )


def saturation(rng: Generator) -> Design:
    """A ratio of two skewed measurements, with diminishing returns, in populations that differ."""
    moved, gain = rng.normal(0, 0.35, (5, 6)), rng.normal(1.8, 0.3, 5)
    return Design(
        [700, 450, 450, 250, 150],
        lambda rng, n, k: np.exp(0.7 * normal_covariates(6, 0.3)(rng, n, k) + moved[k]),
        lambda x, k: np.log(x.x1 + x.x3) + np.sqrt(x.x4 * x.x5),
        lambda x, k: gain[k] * x.x1 / (x.x1 + x.x2) - 0.5 * (x.x6 > 2),
        lambda rng, n: 0.7 * rng.standard_t(5, n),
    )


HARD = named(genotypes, frailty, checkerboard, offsets, saturation)
