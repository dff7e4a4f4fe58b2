"""The density ratio of a target to the trials, and how far the two overlap."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from pydantic import PositiveFloat

from trialweave_protocol.operations.summarise import SHARED, PopulationTotal
from trialweave_protocol.wire import Array, Floats, Wire

SCORE_EDGES = (-4, -3, -2, -1.5, -1, -0.5, 0, 0.5, 1, 1.5, 2, 3, 4)


class Ratio(Wire):
    """A person's weight is the exponential of their design times these coefficients."""

    coefficients: Array  # groups × fits × columns. A group is an arm, or everyone
    part: PositiveFloat = 1.0  # of a weight, for the noise
    most: PositiveFloat | None = None  # to which weights are held
    log_sizes: float = 0.0  # the trials' people over the target's: a log weight less its log odds


class Moments(NamedTuple):
    """Of one group, under its weights."""

    sums: Floats  # fits × columns. For logistic weights, the score and the information's first row
    paired: Floats  # the features' `pairs`, averaged over the fits
    squares: Floats  # one figure: the sum of the squared weights


class Tilt(PopulationTotal):
    """One step of Newton's method for the weights."""

    operation = "tilt"
    briefly = "Weighted totals of the covariates"
    derived = (*SHARED, "ratio", "sums_only")
    follows = ("summarise", "weigh-alone", "relate", "tilt")
    discloses = (
        "Nothing that can be read by itself, and nothing about outcomes. Added to the other "
        "sites' shares, with noise: weighted totals of the covariates, of public curves in them "
        "and of their products, from which the weights are fitted. No one's weight leaves."
    )

    ratio: Ratio
    sums_only: bool = False  # in the later steps of a wide design, which reuse earlier products

    @property
    def has_products(self) -> bool:
        return self.recipe.logistic or not (self.of_target or self.sums_only)

    def parts(self) -> Floats:
        reach, (first, second) = self.features.reach, self.features.pairs()
        paired = (reach[first] * reach[second])[: len(first) * self.has_products]
        sums = np.tile(reach, self.recipe.fits + self.recipe.logistic)
        part = self.weight_part if self.of_target else self.ratio.part
        # In a logistic score nobody counts for more than one.
        linear = 1.0 if self.recipe.logistic and not self.of_target else part
        shares = [1 - self.chance, self.chance] if len(self.ratio.coefficients) > 1 else [1]
        own = np.concatenate([linear * sums, linear * paired, [2 * part**2]])
        return np.concatenate([own / share for share in shares])

    def read(self, figures: Floats) -> Iterator[Moments]:
        """A total, or its noise, group by group."""
        count = (self.recipe.fits + self.recipe.logistic) * self.features.width
        for own in np.split(figures, len(self.ratio.coefficients)):
            yield Moments(own[:count].reshape(-1, self.features.width), own[count:-1], own[-1:])


class Relate(PopulationTotal):
    """For each pair of the `relations`' terms: the people who have both, their total of the second,
    and their total product about the site's own means."""

    operation = "relate"
    briefly = "How the covariates go together, for a site that lacks one"
    derived = SHARED
    follows = ("summarise",)
    discloses = (
        "Nothing that can be read by itself, and nothing about outcomes. Added to the other "
        "sites' shares, with noise: counts, totals and products of pairs of covariates. It is "
        "asked only if some site lacks a covariate, or is too small to say."
    )

    def parts(self) -> Floats:
        reach = self.features.reaches[list(self.relations.terms if self.relations else ())]
        # A count is much the same in every pair, a total in every row, and a product comes twice.
        counts, products = np.full((len(reach),) * 2, len(reach)), np.outer(reach, reach)
        return np.ravel([counts, np.sqrt(counts) * reach, np.sqrt(2) * products])

    def read(self, figures: Floats) -> Floats:
        return figures.reshape(3, -1, len(self.relations.terms if self.relations else ()))


class Tally(PopulationTotal):
    """The score is the constant, plus each term times its slope, plus its square times its bend."""

    operation = "tally"
    briefly = "How many people resemble the target, in 14 bands"
    derived = (*SHARED, "constant", "slopes", "bends")
    follows = ("summarise",)
    discloses = (
        "Nothing that can be read by itself. Added to the other sites' shares, with noise: how "
        "many people fall in each of 14 bands of a score for resembling the target."
    )

    constant: float
    slopes: Array
    bends: Array

    def parts(self) -> Floats:
        return np.full(len(SCORE_EDGES) + 1, self.weight_part if self.of_target else 1.0)
