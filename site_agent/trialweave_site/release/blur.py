"""The noise on fixed answers: about one person's part in every figure.

It has two layers. The larger is keyed by people's values, so that a filter that excludes nobody
cannot average it away. The smaller is keyed by the cohort's definition too, so that equal answers
do not prove equal people. Titles, analyses' names and the order of rows key nothing.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple, cast

import numpy as np

from trialweave_protocol.wire import Floats, Integers
from trialweave_site.cohort.cohort import Cohort
from trialweave_site.release.draws import Draws

LASTING = 0.9
FRESH = math.sqrt(1 - LASTING**2)
_ONE_OF_SEVERAL = "one of several arms"


class Cells(NamedTuple):
    cell: Integers  # each person's. The arm is its remainder by the number of arms
    sizes: Integers
    totals: Floats  # of the outcome
    draws: Floats  # the lasting layer of each total's noise


class Blur:
    """Standard normal draws for one cohort."""

    def __init__(self, cohort: Cohort, secret: Draws, values: str) -> None:
        """`values` is a digest of everyone's rows."""
        self.cohort = cohort
        self._secret, self._of_people = secret, secret.about("people", values)
        self._sizes = cohort.sizes.tolist()
        self._lasting = secret.about("figures", self._sizes)
        self._of_arms = secret.about("arms")
        self._fresh = self._lasting.about(cohort.rows.definition)

    def figure(self, name: str, exact: float) -> float:
        """Every answer that has this figure shares its draw."""
        key = _key(name, exact)
        return LASTING * self._lasting_for(key) + FRESH * self._fresh.normal_for(key)

    def people(self, of_outcome: bool) -> Floats:
        """One for each person, which all estimates on the cohort share.

        A reader may know the covariates, and so could work out their draws. Hence two sets.
        """
        if of_outcome:
            return self._for_outcomes
        return self._of_people.about("covariates").normal(len(self.cohort))

    def at_visit(self, visit: str) -> "Blur":
        """Each visit has draws of its own, or the gap between two effects would have no noise."""
        cohort, rows = self.cohort, self.cohort.rows
        assert rows.outcome
        assert cohort.visits is not None
        values = cohort.visits[:, list(rows.visits).index(visit)]
        outcome = rows.outcome.model_copy(update={"column": rows.visits[visit], "at": visit})
        rows = rows.model_copy(update={"outcome": outcome})
        there = replace(cohort, rows=rows, outcome=np.nan_to_num(values))
        return Blur(there, self._secret, f"{self._of_people.name} {there.earlier.shape[1]}")

    def searching(self, of_outcome: bool) -> Floats:
        """Another for each person, which all searches for a model's terms share."""
        return self._of_people.about("search", of_outcome).normal(len(self.cohort))

    def of_heavy_people(self) -> Floats:
        return self._of_people.about("heavy").normal(len(self.cohort))

    def of_heavy_totals(self, what: str) -> Floats:
        """One for each arm, which analyses share whichever covariates they read."""
        totals = np.bincount(self.cohort.arm, self.cohort.summands, len(self._sizes)).tolist()
        names = (self.outcome_name(arm, f"heavy {what} ") for arm in range(len(totals)))
        return np.array(list(map(self.figure, names, totals)))

    def part(self) -> float | Floats:
        """Each person's, in the outcome."""
        cohort, rows = self.cohort, self.cohort.rows
        return rows.kind.arm_parts(cohort.summands, cohort.arm, rows.arms)[cohort.arm]

    def fresh(self, *purpose: object) -> Draws:
        return self._of_people.about(self.cohort.rows.definition, *purpose)

    def outcome_name(self, arm: int, level: str = "") -> str:
        outcome, treatment = self.cohort.rows.outcome, self.cohort.rows.treatment
        cell = f"{level}arm {arm}"
        if treatment and (treatment.ignore or len(treatment.codes) > 2):
            cell = f"{level}{_ONE_OF_SEVERAL} {treatment.codes[arm]} of {self._sizes[arm]}"
        sources = [self.cohort.names.get(each, each) for each in outcome.sources] if outcome else []
        return f"total of {' or '.join(sources)} in {cell}"

    def _lasting_for(self, key: str) -> float:
        """An arm's totals keep their draws whichever other arm it is compared with."""
        return (self._of_arms if _ONE_OF_SEVERAL in key else self._lasting).normal_for(key)

    def groupings(self) -> Iterator[Cells]:
        """Each category's levels by arm, and last the arms."""
        cohort, rows = self.cohort, self.cohort.rows
        for place, (name, each) in enumerate(rows.covariates.items()):
            if each.levels:
                labels = [f"{name}[{level}] " for level in [*each.level_names, ""]]
                yield self._cells(cohort.cells(place), cohort.level_table(place).ravel(), labels)
        yield self._cells(cohort.arm, cohort.sizes, [""])

    def _cells(self, cell: Integers, sizes: Integers, labels: Sequence[str]) -> Cells:
        cohort, arms = self.cohort, self.cohort.rows.arms
        names = [self.outcome_name(arm, each) for each in labels for arm in range(arms)]
        totals = cast(Floats, np.bincount(cell, cohort.summands, len(names)))
        draws = np.array([self._lasting_for(key) for key in map(_key, names, totals.tolist())])
        return Cells(cell, sizes, totals, draws)

    @cached_property
    def _for_outcomes(self) -> Floats:
        """Within each arm, and each arm of a level, they add up to the draw of that cell's total.

        So however many analyses rest on a cell's few events, they all have the same error in it.
        Replacing a cell's mean draw by another normal one leaves the draws independent and normal.
        """
        draws = self._of_people.about("outcomes").normal(len(self.cohort))
        for cell, sizes, _, wanted in self.groupings():
            lacking = wanted * np.sqrt(sizes) - np.bincount(cell, draws, len(sizes))
            draws += (lacking / sizes.clip(1)).take(cell)
        return draws


class EveryoneBlur(Blur):
    """For pseudo-outcomes. They move as if by the draws that the recorded outcomes have."""

    def __init__(self, own: Blur, cohort: Cohort) -> None:
        vars(self).update(vars(own))
        self.cohort, self._own = cohort.everyone(), own
        self._places = cohort.places_in_everyone() if cohort.unobserved else None

    def people(self, of_outcome: bool) -> Floats:
        if not of_outcome:
            return super().people(of_outcome)
        # With the wrong sign, the noise in an estimate would cancel that in the count of events.
        draws = self.cohort.rows.scale.sign * self._own.people(of_outcome)
        if self._places is None:
            return draws
        # Those with an outcome carry the others' share of the noise, as they carry their weight.
        carried = np.append(draws * math.sqrt(self.cohort.weighting), 0)
        return carried[np.minimum(self._places, len(draws))]

    def part(self) -> float:
        cohort = self.cohort
        scores = cohort.rows.kind.steadied(cohort)[cohort.observed]
        return (cohort.rows.scale.part or cohort.part_in(scores)) * cohort.weighting


class SiteBlur(EveryoneBlur):
    """For several trials together. Each person keeps the draws that they have in their own."""

    def __init__(self, cohort: Cohort, secret: Draws, blurs: Sequence[Blur]) -> None:
        Blur.__init__(self, cohort, secret, repr([each._of_people.name for each in blurs]))
        self._blurs = blurs

    def people(self, of_outcome: bool) -> Floats:
        return np.concatenate([each.people(of_outcome) for each in self._blurs])

    def searching(self, of_outcome: bool) -> Floats:
        return np.concatenate([each.searching(of_outcome) for each in self._blurs])


def _key(name: str, exact: float) -> str:
    # Ten digits, since the order of a sum changes the last ones.
    return f"{name.casefold()} {exact + 0.0:.9e}"
