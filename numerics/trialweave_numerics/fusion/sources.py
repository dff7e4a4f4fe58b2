"""The two sources as every estimator sees them: only what they have released."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

import numpy as np

from trialweave_numerics.terms.axes import typical_values
from trialweave_numerics.terms.reference import Reference
from trialweave_protocol.axes import Axis
from trialweave_protocol.bases import Term
from trialweave_protocol.cohorts import CohortDefinition
from trialweave_protocol.models import PortableModel
from trialweave_protocol.operations.observational import ObservationalModels
from trialweave_protocol.operations.standing import Overview
from trialweave_protocol.policies import Policy
from trialweave_protocol.wire import Floats

Model = TypeVar("Model")


class Unsupported(Exception):
    """These data cannot support an estimator. The message says why, and what to try."""


@dataclass(frozen=True)
class Source:
    rows: CohortDefinition
    axes: tuple[Axis, ...]
    reference: Reference
    overviews: Mapping[str, Overview]
    policy: Policy

    @cached_property
    def sizes(self) -> dict[str, int]:
        return {n: sum(each.analysed(self.policy.guarded)) for n, each in self.overviews.items()}

    @property
    def people(self) -> int:
        return sum(self.sizes.values())


@dataclass(frozen=True, eq=False)
class Sources:
    trials: Source
    observational: Source
    name: str  # of the observational site
    models: ObservationalModels
    proposed: Sequence[list[Term]]  # each trial's likeliest modifiers

    @property
    def moderators(self) -> int:
        """How many of the leading covariates are."""
        return len(self.observational.rows.moderators)

    @property
    def arms(self) -> tuple[int, ...]:
        """The observational site's people, by arm."""
        return self.observational.overviews[self.name].analysed()

    @property
    def difference(self) -> PortableModel:
        return self.needing(self.models.difference)

    @property
    def resolution(self) -> float:
        """The sampling variance of one standardised coefficient of the observational difference."""
        return 4 * (self.models.residuals.sds[0] or 0) ** 2 / max(self.models.effective_size, 1)

    @property
    def shifts(self) -> Floats:
        """How far each numeric moderator's mean in the trials is from the other site's, in SDs.

        That site's people count by their overlap weights, as they do in its effect.
        """
        rows, shifts, arms = self.observational.rows, np.zeros(self.moderators), self.models.arms
        for at, name in enumerate(rows.moderators if arms else ()):
            here, there = self.trials.axes[at], self.observational.axes[at]
            if here.quantiles and there.quantiles:
                term, values = rows.terms.index(name), typical_values(there)
                weight, moment = (
                    sum(a.weighted.means[j] or 0 for a in arms) for j in (0, 1 + term)
                )
                beyond = rows.covariates[name].scale * moment / weight if weight > 0 else 0
                gap = typical_values(here).mean() - np.median(values) - beyond
                shifts[at] = gap / (values.std() or 1)
        return shifts

    @property
    def why_incomparable(self) -> str:
        if self.models.arms:
            return f"The treated people and the controls of {self.name} hardly overlap"
        most = "treated people" if self.arms[1] > self.arms[0] else "controls"
        return f"{self.name} has {'almost only ' + most if min(self.arms) else most + ' only'}"

    def needing(self, model: Model | None) -> Model:
        """For an estimator that cannot do without a comparison of the observational arms."""
        if model is None:
            raise Unsupported(
                f"{self.why_incomparable}, so this estimator has no effect to combine. Use "
                'estimator = "auto", which borrows its outcome model alone.'
            )
        return model
