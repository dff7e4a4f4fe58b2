"""A cohort as a regression sees it."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from trialweave_numerics.least_squares import LeastSquares
from trialweave_numerics.likelihoods import Outcomes
from trialweave_numerics.local_fits import products_within, usable_among
from trialweave_numerics.missing.filling import centred_and_filled, known_means
from trialweave_protocol.layout import DIFFERENCES, MODERATED, effects_width, has_pseudo_values
from trialweave_protocol.wire import Flags, Floats, Integers
from trialweave_site.cohort.at_the_horizon import at_the_horizon
from trialweave_site.cohort.cohort import Bulky, Cohort


@dataclass(frozen=True)
class Design(Bulky):
    """Terms are centred in the trial, so that in a sum their interactions stay within trials."""

    cohort: Cohort
    columns: Floats  # in the protocol's layout, and then any adjusters of the trial's own
    means: dict[str, float]  # by term, of the people who have it
    outcomes: Outcomes
    added: Floats | None = None  # to each outcome's variance, by weighting for missing ones
    # What follows from the columns alone. A design that is made from this one starts afresh.
    _known: dict[Hashable, Any] = field(default_factory=dict, init=False, compare=False)

    @classmethod
    def of(
        cls, cohort: Cohort, means: dict[str, float] | None = None, centred: Floats | None = None
    ) -> Self:
        """By default about the cohort's own means, and with a missing term filled in."""
        rows, start = cohort.rows, effects_width(cohort.rows)
        usual = means is None and centred is None
        width = len(rows.terms) if centred is None else centred.shape[1]
        columns = np.empty((len(cohort), start + width), order="F")
        terms = columns[:, start : start + len(rows.terms)]
        if means is None or centred is None:
            cohort.columns(terms)
        if means is None:
            known = zip(rows.terms, known_means(terms).tolist(), strict=True)
            means = {term: mean for term, mean in known if not math.isnan(mean)}
        if centred is None:
            centred_and_filled(terms, np.array([means.get(t, np.nan) for t in rows.terms]), terms)
        else:
            columns[:, start:] = centred
        moderating = terms[:, list(map(rows.terms.index, rows.moderating_terms))]
        by_arm = np.vstack([np.ones(len(cohort)), moderating.T])
        for arm, effects in enumerate(np.split(columns.T[:start], rows.arms - 1), 1):
            np.multiply(by_arm, cohort.arm == arm, out=effects)
        values = cohort.outcome
        if has_pseudo_values(rows):
            values = cohort.remember(at_the_horizon)
        outcomes = Outcomes(
            rows.family,
            values,
            cohort.event,
            cohort.cluster if rows.cluster else None,
            rows.model.efron,
            cohort.stratum if rows.strata else None,
            exposure=cohort.exposure,
        )
        design = cls(cohort, columns, means, outcomes)
        if usual:
            vars(design)["_known"] = cohort.of_covariates.setdefault(("design", rows.digest()), {})
        return design

    def outcomes_in(self, model: str) -> Outcomes:
        return replace(self.outcomes, family="linear") if model == DIFFERENCES else self.outcomes

    def usable(self, effects: Flags) -> Flags:
        """The wanted `effects` and the later columns, less any that the others determine."""
        return usable_among(self._products, effects)

    @property
    def _products(self) -> Floats:
        if products_within not in self._known:
            self._known[products_within] = products_within(self.columns, self.outcomes)
        return np.asarray(self._known[products_within])

    def least_squares(self, kept: Flags) -> LeastSquares:
        if (key := kept.tobytes()) not in self._known:
            self._known[key] = LeastSquares.of(self.columns, self.outcomes, kept, self._products)
        model: LeastSquares = self._known[key]
        return model

    def effects_in(self, model: str, comparable: Flags | bool = True) -> Flags:
        """Which of the columns that involve treatment a model has."""
        rows = self.cohort.rows
        terms = np.full(len(rows.moderating_terms), model in (MODERATED, DIFFERENCES)) & comparable
        return np.tile(np.append(True, terms), rows.arms - 1)

    def counts(self) -> Integers:
        """Of the protocol's `cells`, by arm."""
        cohort, rows, counts = self.cohort, self.cohort.rows, []
        for place, (name, each) in enumerate(rows.modelled.items()):
            values = cohort.covariates[:, place]
            if each.levels:
                counts += cohort.level_table(place)[:-1].ravel().tolist()
            elif name in rows.moderators:
                arms = [values[(cohort.arm == a) & ~np.isnan(values)] for a in range(rows.arms)]
                counts += [len(own) and np.sum(own != np.median(own)) for own in arms]
        return np.array(counts, dtype=np.intp)
