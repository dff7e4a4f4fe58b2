"""Designs drawn at random: real covariates, with synthetic arms and outcomes.

    python drawn_designs.py SEED FOLDER [uneven]

Each seed is another design, so that no single shape, strength or data set decides a mean. Seeds
from 20,000 are for scoring the default learner, never for guiding it.
"""

import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.random import Generator

from designs import Design, logistic, normal_noise, write
from real_designs import HIV, PANCREAS, SKIN, STROKE, SURVEY, drawn, nhefs, of_risks, people

Shape = Callable[[pd.DataFrame], np.ndarray]
SOURCES = (
    lambda: people("ist/UK.csv", STROKE),
    lambda: nhefs()[SURVEY.split()],
    nhefs,
    lambda: people("psoriasis/[IU]*.csv", SKIN),
    lambda: people("indo_rct/*.csv", f"age {PANCREAS}"),
    lambda: people("breast/rotterdam.csv", "year age meno size grade nodes pgr er chemo"),
    lambda: people("nsw/target/cps.csv", "age educ black hisp marr nodegree re74 re75"),
    lambda: people("actg175/*.csv", HIV),
    lambda: people("colon/*.csv", "sex age obstruct perfor adhere nodes differ extent surg"),
    lambda: people("star/*.csv", "schoolk gender ethnicity lunchk degreek experiencek readk"),
)
NOISES = (
    normal_noise(1),
    normal_noise(1),
    lambda rng, n: rng.standard_t(5, n) / (5 / 3) ** 0.5,
    lambda rng, n: rng.gamma(2, 0.5**0.5, n) - 2**0.5,
)


class Shapes:
    """Random functions of one data set's covariates, each with mean 0 and SD 1 there."""

    def __init__(self, rows: pd.DataFrame, rng: Generator) -> None:
        self.rows, self.rng = rows, rng
        self.numbers = [c for c in rows.select_dtypes("number") if rows[c].nunique() > 6]
        self.others = [c for c in rows if c not in self.numbers]

    def standard(self, shape: Shape) -> Shape:
        values = shape(self.rows)
        return lambda x: (shape(x) - values.mean()) / (values.std() or 1)

    def number(self, name: str | None = None) -> Shape:
        """On its own scale or as its logarithm, within three SDs."""
        values = self.rows[name := name or self.rng.choice(self.numbers)]
        scale = np.log1p if values.min() >= 0 and self.rng.random() < 0.3 else np.asarray
        z = self.standard(lambda x: np.asarray(scale(x[name].fillna(values.median()))))
        return lambda x: z(x).clip(-3, 3)

    def flag(self, name: str | None = None) -> Shape:
        shares = self.rows[name := name or self.rng.choice(self.others)].value_counts(True)
        level = self.rng.choice(shares.index, p=(shares**0.5 / np.sum(shares**0.5)).to_numpy())
        return lambda x: (x[name] == level).to_numpy(float)

    def split(self) -> Shape:
        """Of the people, with at least 15% on each side."""
        while True:
            if self.others and self.rng.random() < 0.4:
                side = self.flag()
            else:
                z, sign = self.number(), self.rng.choice([-1, 1])
                cut = np.quantile(z(self.rows), self.rng.uniform(0.2, 0.8))
                side = lambda x, z=z, sign=sign, cut=cut: 1.0 * (sign * (z(x) - cut) > 0)  # noqa: E731
            if 0.15 < side(self.rows).mean() < 0.85:
                return side

    def part(self) -> Shape:
        z, other, first, second = self.number(), self.number(), self.split(), self.split()
        knot, sign = np.quantile(z(self.rows), self.rng.uniform(0.25, 0.75)), self.sign()
        shapes: list[Shape] = [
            z,
            z,
            first,
            first,
            lambda x: np.maximum(sign * (z(x) - knot), 0),
            lambda x: logistic(3 * (z(x) - knot)),
            lambda x: np.exp(-((z(x) - knot) ** 2)),
            lambda x: np.sin(1.5 * z(x) + knot),
            lambda x: first(x) * second(x),
            lambda x: first(x) * z(x),
            lambda x: z(x) * other(x),
        ]
        return self.standard(shapes[self.rng.integers(len(shapes))])

    def sign(self) -> int:
        return int(self.rng.choice([-1, 1]))

    def total(self, parts: list[Shape], weights: np.ndarray) -> Shape:
        return self.standard(lambda x: np.column_stack([part(x) for part in parts]) @ weights)

    def sparse(self, count: int) -> Shape:
        weights = [self.sign() * self.rng.uniform(0.4, 1) for _ in range(count)]
        return self.total([self.part() for _ in weights], np.array(weights))

    def dense(self) -> Shape:
        names = self.rng.permutation(self.rows.columns)[:15]
        parts = [self.number(c) if c in self.numbers else self.flag(c) for c in names]
        return self.total(parts, self.rng.normal(size=len(parts)))

    def tree(self) -> Shape:
        root, left, right = self.split(), self.split(), self.split()
        leaves = self.rng.normal(size=4)
        return self.standard(
            lambda x: leaves[np.where(root(x), left(x), 2 + right(x)).astype(np.intp)]
        )

    def modifier(self, prognosis: Shape) -> Shape:
        kind = self.rng.random()
        if kind < 0.55:
            return self.sparse(int(self.rng.integers(1, 4)))
        if kind < 0.7:
            return self.tree()
        if kind < 0.8:
            return self.total([self.part(), self.dense()], np.array([1, 0.6]))
        if kind < 0.88:
            return self.dense()
        if kind < 0.93:
            return self.total([self.part(), prognosis], np.array([0.6, 1]))
        return lambda x: np.zeros(len(x))


def draw(rng: Generator) -> Design:
    """Four to ten trials with 2,000 to 5,000 people in all. A third have a binary outcome."""
    rows = SOURCES[rng.integers(len(SOURCES))]()
    shapes, count = Shapes(rows, rng), int(rng.integers(4, 11))
    sizes = (rng.dirichlet(np.full(count, 6)) * rng.uniform(2000, 5000)).astype(int).tolist()
    prognosis = shapes.total([shapes.sparse(3), shapes.dense()], rng.uniform(0.3, 1, 2))
    modifier, odd = shapes.modifier(prognosis), shapes.part()
    # In the noise's SDs, of which a unit of log odds is about a half.
    strength, spread = np.exp(rng.uniform(np.log(0.15), np.log(0.8))), rng.uniform(0.4, 1.2)
    level, shift = rng.normal(0, 0.2, count), rng.normal(0, rng.uniform(0, 0.25), count)
    shift += rng.normal(0, 0.3)
    gain = rng.normal(1, 0.3 * (rng.random() < 0.35), count)
    odd_one = rng.integers(count) if rng.random() < 0.1 else None

    def effect(x: pd.DataFrame, k: int) -> np.ndarray:
        return shift[k] + strength * (odd(x) if k == odd_one else gain[k] * modifier(x))

    def covariates(rng: Generator, n: int, k: int) -> pd.DataFrame:
        return drawn(rows, rng, n)

    if rng.random() < 1 / 3:
        level += rng.uniform(-0.8, 0.2)
        return of_risks(
            sizes,
            covariates,
            lambda x, k, arm: logistic(2 * (level[k] + arm * effect(x, k)) + spread * prognosis(x)),
        )
    noise, share = NOISES[rng.integers(len(NOISES))], rng.choice([1 / 2, 1 / 2, 1 / 2, 2 / 3])
    return Design(
        sizes, covariates, lambda x, k: level[k] + spread * prognosis(x), effect, noise, share
    )


def draw_uneven(rng: Generator) -> Design:
    """As `draw`, with counts, costs, or noise that grows with a covariate or with the mean."""
    while (design := draw(rng)).noise is None:
        pass
    kind, shapes = rng.integers(4), Shapes(design.covariates(rng, 5000, 0), rng)
    if kind < 2:
        slope, size = rng.uniform(0.3, 0.7), shapes.number()
        return replace(
            design,
            outcome=lambda x, mean, noise, rng: (
                mean + noise * np.exp(slope * (mean / 2 if kind else size(x)))
            ),
        )

    def mean(x: pd.DataFrame, k: int, arm: int) -> np.ndarray:
        return np.exp(0.6 * (design.baseline(x, k) + arm * design.effect(x, k)))

    shape, paying = rng.uniform(1, 4), rng.uniform(0.4, 1)

    def outcome(x: pd.DataFrame, mean: np.ndarray, noise: np.ndarray, rng: Generator) -> np.ndarray:
        if kind == 2:
            return rng.poisson(2 * mean * noise) / 2
        return mean * noise * (rng.random(len(x)) < paying) / paying

    return replace(
        design,
        baseline=lambda x, k: (mean(x, k, 1) + mean(x, k, 0)) / 2,
        effect=lambda x, k: mean(x, k, 1) - mean(x, k, 0),
        noise=lambda rng, n: rng.gamma(shape, 1 / shape, n),
        outcome=outcome,
    )


DRAWN = {"drawn": draw, "uneven": draw_uneven}

if __name__ == "__main__":
    write(DRAWN[[*sys.argv, "drawn"][3]], int(sys.argv[1]), Path(sys.argv[2]))
