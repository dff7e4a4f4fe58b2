"""Moments of a population that is spread over several sites, and how two populations differ."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Self

import numpy as np

from trialweave_protocol.cohorts import CohortDefinition
from trialweave_protocol.operations.summarise import Summary
from trialweave_protocol.wire import Flags, Floats, Integers


def categories_of(rows: CohortDefinition) -> Integers:
    """For each term, the place of the category whose level it is, or -1 for a number."""
    owners = [[place] * (n - 1) if n else [-1] for place, n in enumerate(rows.levels)]
    return np.concatenate(owners).astype(np.intp)


@dataclass(frozen=True)
class Population:
    """Each term's mean and standard deviation. NaN is for not known."""

    n: int
    means: Floats
    deviations: Floats
    varied: Floats  # the share of people who are not at a number's median

    @classmethod
    def of(cls, summary: Summary, rows: CohortDefinition, n: int, lacked: Sequence[str]) -> Self:
        numbers = zip(summary.numbers.means, summary.numbers.sds, summary.varied, strict=True)
        counts, figures = iter(summary.levels), []
        for covariate, missing in zip(rows.covariates.values(), summary.missing, strict=True):
            if covariate.levels:
                own = list(islice(counts, len(covariate.levels)))
                people = max(sum(own), 1)
                figures += [(count / people, np.nan, 1.0) for count in own[1:]]
            else:
                mean, sd, varied = (np.nan if each is None else each for each in next(numbers))
                share = min(max(varied, 1), people := max(n - missing, 1)) / people
                scale = covariate.scale
                figures.append(((mean - (covariate.center or 0)) / scale, sd / scale, share))
        known = ~np.isin(rows.terms, rows.terms_of(lacked))
        return cls(n, *np.where(known, np.array(figures, dtype=np.float64).T, np.nan))

    @classmethod
    def merged(cls, parts: Sequence[Self], rows: CohortDefinition, sizes: Sequence[float]) -> Self:
        """`sizes` are what the parts stand for. With no parts, nothing is known."""
        shape, levels = (len(parts), len(rows.terms)), categories_of(rows) >= 0
        means = np.reshape([each.means for each in parts], shape)
        weights = np.reshape(sizes, (-1, 1)) * ~np.isnan(means)
        totals = np.where(weights.any(axis=0), weights.sum(axis=0), np.nan)

        def average(values: Sequence[Floats]) -> Floats:
            return np.nansum(weights * np.reshape(values, shape), axis=0) / totals

        mean = average(list(means))
        mean[levels] = mean[levels].clip(0, 1)
        variance = average([each.deviations**2 + (each.means - mean) ** 2 for each in parts])
        deviations = np.sqrt(np.where(levels, mean * (1 - mean), variance))
        return cls(
            sum(each.n for each in parts), mean, deviations, average([p.varied for p in parts])
        )


@dataclass(frozen=True)
class Comparison:
    rows: CohortDefinition
    trials: Population
    target: Population

    @cached_property
    def levels(self) -> Flags:
        return categories_of(self.rows) >= 0

    @property
    def target_deviations(self) -> Floats:
        """The trials' stand in for those that are not known."""
        known = self.target.deviations
        return np.where(np.isnan(known), self.trials.deviations, known)

    @cached_property
    def spreads(self) -> Floats:
        """What differences are standardised by. A term that is constant throughout has 1."""
        there = self.target_deviations
        here = np.where(np.isnan(self.trials.deviations), there, self.trials.deviations)
        spreads = np.sqrt((here**2 + there**2) / 2)
        return np.where(spreads > 1e-9 * np.abs(self.target.means), spreads, 1)

    @property
    def differences(self) -> Floats:
        return np.nan_to_num((self.target.means - self.trials.means) / self.spreads)

    def in_own_units(self, values: Floats, centred: bool = True) -> Floats:
        numbers = [self.rows.covariates.get(term) for term in self.rows.terms]
        scales = [number.scale if number else 1 for number in numbers]
        centres = [(number.center or 0) if number and centred else 0 for number in numbers]
        return values * scales + centres

    @cached_property
    def measured(self) -> Flags:
        """The terms that are not indicators. A number coded 0 and 1 gives itself away."""
        means = self.in_own_units(self.trials.means)
        variances = np.square(self.in_own_units(self.trials.deviations, centred=False))
        spike = np.abs(np.minimum(means, 1 - means) - self.trials.varied) < 0.1
        return ~(self.levels | (spike & (np.abs(variances - means * (1 - means)) < 0.03)))
