"""Each term's mean, spread and rough slope, from the trials' released figures or else the gauge."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from trialweave_numerics.meta.gauging import Gauged
from trialweave_protocol.cohorts import CohortDefinition
from trialweave_protocol.layout import number_terms, term_means
from trialweave_protocol.operations.base import BlurredMeans
from trialweave_protocol.wire import Floats

_FARTHEST_MEAN = 10  # from the trials' median, in spreads: a member may lie


class Described(NamedTuple):
    """One trial."""

    counts: Floats  # by cell and arm
    numbers: BlurredMeans
    people: float
    lacked: list[str]  # the covariates that it never collected


@dataclass(frozen=True)
class TermScales:
    rows: CohortDefinition
    trials: Mapping[str, Described]
    gauge: Gauged | None
    guarded: bool

    @cached_property
    def known(self) -> dict[str, dict[str, float]]:
        """By trial, the means of the terms that it has."""
        rows, means = self.rows, {}
        for name, (counts, numbers, people, lacked) in self.trials.items():
            own = term_means(rows, counts.sum(axis=1), numbers.means, people)
            absent = rows.terms_of(lacked)
            means[name] = {term: mean for term, mean in own.items() if term not in absent}
        return means

    @cached_property
    def spreads(self) -> dict[str, float]:
        """Each term's standard deviation within a typical trial. It is never zero."""
        spreads = {}
        for place, term in enumerate(number_terms(self.rows)):
            given = [sd for each in self.trials.values() if (sd := each.numbers.sds[place])]
            spreads[term] = self.gauge.spreads[term] if self.gauge else float(np.median(given or 1))
        for term in self.rows.terms:
            if term not in spreads:
                share = np.clip(self._mean(term, 1), 0.02, 0.98)
                spreads[term] = float(np.sqrt(share * (1 - share)))
        return spreads

    @cached_property
    def means(self) -> dict[str, float]:
        return {term: self._mean(term, self.spreads[term]) for term in self.rows.terms}

    def _mean(self, term: str, spread: float) -> float:
        if self.gauge:
            return self.gauge.means[term]
        known = {name: own[term] for name, own in self.known.items() if term in own}
        if not known:
            return 0.0
        means = np.array(list(known.values()))
        if self.guarded:
            middle = np.median(means)
            reach = _FARTHEST_MEAN * max(spread, np.median(np.abs(means - middle)))
            means = means.clip(middle - reach, middle + reach)
        sizes = [max(self.trials[name].people, 1) for name in known]
        return float(np.average(means, weights=sizes))

    def rough_slopes(self, linear: bool, risks: Floats) -> dict[str, float]:
        """The gauge's, if it has any. `risks` give a difference in them its scale."""
        if not (self.gauge and (rough := self.gauge.regression)):
            return {}
        unit = 1.0
        if linear:
            unit = self.gauge.spreads.get("") or float(np.sqrt(np.mean(risks * (1 - risks))))
        pairs = zip(self.rows.terms, rough.slopes.tolist(), strict=True)
        return {term: unit * slope / self.spreads[term] for term, slope in pairs}
