"""The people whom transport reads: their design, their outcome as one number, and their weights."""

from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Self

import numpy as np

from trialweave_numerics.missing.filling import filled
from trialweave_numerics.tall_matrices import combined, stored, take_rows, weighted_products
from trialweave_numerics.transport.uncollected import borrowed_design
from trialweave_protocol.features import Features
from trialweave_protocol.operations.membership import Ratio
from trialweave_protocol.operations.summarise import Level, PopulationTotal
from trialweave_protocol.operations.weigh import WeighAlone
from trialweave_protocol.wire import Flags, Floats
from trialweave_site.cohort.cohort import Bulky, Cohort

_LARGEST_EXPONENT = 30.0
_UNEVEN = 0.3  # of the usual evenness


@dataclass(frozen=True)
class _Design(Bulky):
    digests: list[str]  # of the features, and of any relations
    columns: Floats
    lent: Floats | None
    # Each arm's cross-products, among the people at a level or among all.
    products: dict[Level | None, dict[int, Floats]] = field(default_factory=dict)


def _written(cohort: Cohort, features: Features, rows: slice) -> Floats:
    covariates = cohort.covariates[rows]
    return features.written_design(len(covariates), partial(cohort.rows.expand, covariates))


@dataclass(frozen=True)
class People:
    """Of a trial, those who could have had either arm."""

    cohort: Cohort
    kept: Flags  # among the whole cohort
    design: Floats  # as `tall_matrices.stored` keeps it, except for a trial that is weighed alone
    outcome: Floats
    lent: Floats | None  # what each value adds to its column's total by filling others' gaps
    _products: dict[int, Floats]

    @classmethod
    def of(
        cls, cohort: Cohort, request: PopulationTotal | WeighAlone, within: Level | None
    ) -> Self:
        kept = np.ones(len(cohort), dtype=bool)
        if cohort.rows.treatment:
            kept = (cohort.chance > 0) & (cohort.chance < 1) & bool(cohort.sizes.all())
        if within:
            place = list(cohort.rows.covariates).index(within.covariate)
            kept &= cohort.covariates[:, place] == within.level
        # One design at a time is kept, since each subgroup has its own.
        features, relations = request.features, request.relations
        memory, key = cohort.of_covariates, (People, cohort.rows.digest())
        whole = isinstance(request, WeighAlone) or cohort.has_gaps
        digests = [features.digest(), str(whole)]
        digests += [relations.digest(), cohort.trial] if relations else []
        if not (design := memory.get(key)) or design.digests != digests:
            design = memory[key] = lent = None
            if relations:
                columns = borrowed_design(features, cohort.columns(), relations, cohort.trial)
            elif whole:
                columns = _written(cohort, features, slice(None))
            else:
                columns = stored(len(cohort), features.width, partial(_written, cohort, features))
            if cohort.has_gaps and np.isnan(columns.sum()):
                columns = filled(columns, 1 + len(features.centres), lent := np.zeros_like(columns))
            design = memory[key] = _Design(digests, columns, lent)
        own = cohort if kept.all() else cohort.take(kept)
        lent = None if design.lent is None else take_rows(design.lent, kept)
        products = design.products.setdefault(within, {})
        return cls(own, kept, take_rows(design.columns, kept), cohort.outcome[kept], lent, products)

    @classmethod
    def asked(cls, request: PopulationTotal, cohort: Cohort) -> Self | None:
        """None where there is nobody to add."""
        people = cls.of(cohort, request, request.within)
        return people if len(people.cohort) else None

    def times(self, slopes: Floats) -> Floats:
        return combined([self.design], slopes)

    def products(self, weights: Floats) -> Floats:
        """X′WX. Requests whose weights follow from the arm alone share the work."""
        arms = [(arm, rows, weights[rows]) for arm, rows in enumerate(self.in_arm.T) if rows.any()]
        if any(np.ptp(own) for _, _, own in arms):
            return weighted_products(self.design, weights)
        total = np.zeros((self.design.shape[1],) * 2)
        for arm, rows, own in arms:
            if arm not in self._products:
                self._products[arm] = weighted_products(self.design, 1.0 * rows)
            total += own[0] * self._products[arm]
        return total

    def through_gaps(self, slopes: Floats) -> Floats:
        """Each person's influence on the totals of design × `slopes`, by the filled values."""
        return np.zeros((len(self.design), 2)) if self.lent is None else self.lent @ slopes

    @cached_property
    def in_arm(self) -> Flags:
        return (self.cohort.arm == np.arange(2)[:, None]).T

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
        exponents = self.times(ratio.coefficients[0].T)
        if len(ratio.coefficients) > 1:
            treated = self.times(ratio.coefficients[1].T)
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
