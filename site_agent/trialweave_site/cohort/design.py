"""A cohort as a regression sees it."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from trialweave_numerics.likelihoods import Outcomes
from trialweave_numerics.survival import pseudo_values_by_arm
from trialweave_protocol.layout import Tally, kept_columns
from trialweave_protocol.operations.standing import Withheld
from trialweave_protocol.wire import Flags, Floats
from trialweave_site.cohort.cohort import Cohort


@dataclass(frozen=True)
class Design:
    """Interactions are centred in the trial, so that in a sum they stay within trials."""

    cohort: Cohort
    withheld: Withheld
    columns: Floats  # all of them, in the protocol's layout
    means: dict[str, float]  # by term
    outcomes: Outcomes

    @classmethod
    def of(cls, cohort: Cohort, withheld: Withheld) -> Self:
        rows, main, treatment = cohort.rows, cohort.columns(), cohort.treatment[:, None]
        means = main.sum(axis=0) / max(len(cohort), 1)
        places = list(map(rows.terms.index, rows.moderating_terms))
        moderating = main[:, places]
        moderating = (moderating - means[places]) * (moderating != moderating[:1]).any(axis=0)
        values = cohort.outcome
        if rows.survival and rows.family == "linear" and rows.model.horizon:
            values = pseudo_values_by_arm(values, cohort.event, cohort.treated, rows.model.horizon)
        cluster = cohort.cluster if rows.cluster else None
        return cls(
            cohort,
            withheld,
            np.vstack([treatment.T, (treatment * moderating).T, main.T]).T,
            dict(zip(rows.terms, means.tolist(), strict=True)),
            Outcomes(rows.family, values, cohort.event, cluster, rows.model.efron),
        )

    @property
    def linear_outcomes(self) -> Outcomes:
        return replace(self.outcomes, family="linear")

    def column(self, term: str) -> Floats:
        terms = self.cohort.rows.terms
        return self.columns[:, terms.index(term) - len(terms)]

    def kept(self, moderated: bool) -> Flags:
        return kept_columns(self.cohort.rows, self.withheld, moderated)

    def flattened(self, moderated: bool) -> Floats:
        """Every column, with those that are not kept made constant."""
        means = [0.0] * (self.columns.shape[1] - len(self.means)) + list(self.means.values())
        return np.where(self.kept(moderated), self.columns, means)

    def tally(self) -> Tally:
        cohort, n = self.cohort, len(self.cohort)
        totals = [
            0 if term in self.withheld.interactions else n * self.means[term]
            for term in cohort.rows.moderating_terms
        ]
        clusters = len(np.unique(cohort.cluster))
        return Tally(n, int(cohort.treatment.sum()), int(n > 0), clusters, np.array(totals))
