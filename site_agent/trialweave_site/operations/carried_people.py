"""The people whom transport reads: their design, their outcome as one number, and their weights."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from trialweave_numerics.missing.filling import filled
from trialweave_numerics.tall_matrices import take_rows
from trialweave_protocol.features import Features
from trialweave_protocol.operations.membership import Ratio
from trialweave_protocol.operations.summarise import Level, PopulationTotal, Recipe
from trialweave_protocol.wire import Flags, Floats
from trialweave_site.cohort.cohort import Bulky, Cohort

_LARGEST_EXPONENT = 30.0
_UNEVEN = 0.3  # of the usual evenness


@dataclass(frozen=True)
class _Design(Bulky):
    features: str  # their digest
    columns: Floats


@dataclass(frozen=True)
class People:
    """Of a trial, those who could have had either arm."""

    cohort: Cohort
    kept: Flags  # among the whole cohort
    design: Floats
    outcome: Floats

    @classmethod
    def of(cls, cohort: Cohort, features: Features, recipe: Recipe, within: Level | None) -> Self:
        kept = np.ones(len(cohort), dtype=bool)
        if cohort.rows.treatment:
            kept = (cohort.chance > 0) & (cohort.chance < 1) & bool(cohort.sizes.all())
        if within:
            place = list(cohort.rows.covariates).index(within.covariate)
            kept &= cohort.covariates[:, place] == within.level
        # One design at a time is kept, since each subgroup has its own.
        design = cohort.memory.get(People)
        if not design or design.features != features.digest():
            columns = filled(features.design(cohort.columns()), 1 + len(features.centres))
            design = cohort.memory[People] = _Design(features.digest(), columns)
        own = cohort if kept.all() else cohort.take(kept)
        return cls(own, kept, take_rows(design.columns, kept), cohort.outcome[kept])

    @classmethod
    def asked(cls, request: PopulationTotal, cohort: Cohort) -> Self | None:
        """None where there is nobody to add."""
        people = cls.of(cohort, request.features, request.recipe, request.within)
        return people if len(people.cohort) and request.counts.get(cohort.trial, 1) else None

    @cached_property
    def in_arm(self) -> Flags:
        return self.cohort.arm[:, None] == np.arange(2)

    @cached_property
    def own_chance(self) -> Floats:
        return np.where(self.cohort.treated, self.cohort.chance, 1 - self.cohort.chance)

    @cached_property
    def evenness(self) -> Floats:
        """What a person tells of the effect, beside one who was randomised one to one."""
        return 4 * self.cohort.chance * (1 - self.cohort.chance)

    def sampling_weights(self, request: PopulationTotal) -> Floats:
        weight = self.cohort.weight
        return np.ones(len(self.cohort)) if weight is None else weight / request.mean_weight

    def counts(self, request: PopulationTotal) -> Floats:
        """Before the tilt. Logistic weights are the odds alone, unless nearly all had one arm."""
        counts = self.evenness / (4 * request.chance * (1 - request.chance))
        if request.recipe.logistic:
            counts = np.minimum(counts / _UNEVEN, 1)
        return request.counts.get(self.cohort.trial, 1) * counts

    def log_weights(self, ratio: Ratio) -> Floats:
        """People × fits, each by the coefficients of their own group."""
        exponents = self.design @ ratio.coefficients[0].T
        if len(ratio.coefficients) > 1:
            treated = self.design @ ratio.coefficients[1].T
            exponents = np.where(self.cohort.treated[:, None], treated, exponents)
        return np.minimum(exponents, _LARGEST_EXPONENT)

    def weights(self, request: PopulationTotal, ratio: Ratio) -> Floats:
        """People × fits."""
        weights = self.counts(request)[:, None] * np.exp(self.log_weights(ratio))
        if ratio.most is None:
            return weights
        # A weight is later divided by the chance of the person's arm, which may be a rare one.
        usual_chance = np.where(self.cohort.treated, request.chance, 1 - request.chance)
        limits = ratio.most * np.minimum(self.own_chance / usual_chance, 1)
        return np.minimum(weights, limits[:, None])

    def by_cluster(self, values: Floats) -> Floats:
        if not self.cohort.rows.cluster or not len(values):
            return values
        return np.add.reduceat(values, np.flatnonzero(np.diff(self.cohort.cluster, prepend=-1)))
