"""Regressions over all trials: one masked sum, or narrow answers where the trials are too few."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from trialweave.analyses.federation import Federation
from trialweave.analyses.pools import Pool, masked_sum, widest_pool
from trialweave.analyses.results import nobody_left
from trialweave.analyses.steps import Steps, ask
from trialweave_numerics.hierarchical.apart import SiteAnswer
from trialweave_numerics.hierarchical.moments import Averages, Moments
from trialweave_numerics.hierarchical.reference import reference_of
from trialweave_numerics.hierarchical.screening import SCATTER_ROWS, level_scatter
from trialweave_numerics.hierarchical.vocabulary import Vocabulary
from trialweave_protocol.operations.surfaces import (
    CoarseRegression,
    Deviation,
    Question,
    ReportSurface,
    Screen,
    SumSurface,
)
from trialweave_protocol.variables import Rows
from trialweave_protocol.wire import Floats

SMALLEST_ROSTER = 3


class Pooled(NamedTuple):
    moments: Moments
    averages: Averages
    scatters: Floats  # of the effect's terms among trials; from narrow answers, of the first only
    trials: Sequence[str]


@dataclass(frozen=True)
class Trials:
    """Those that take part, and the route by which their statistics are added up."""

    federation: Federation
    rows: Rows
    vocabulary: Vocabulary
    names: Sequence[str]
    pool: Pool | None

    def screen(self) -> Steps[Floats | None]:
        if self.pool is None:
            return None
        total = yield from masked_sum(
            Screen, self.pool, self.federation, rows=self.rows, axes=self.vocabulary.axes
        )
        return total.reshape(2, SCATTER_ROWS, -1)

    def regress(self, question: Question) -> Steps[Pooled]:
        axes, terms = self.vocabulary.axes, question.basis.terms
        if self.pool:
            total = yield from masked_sum(
                SumSurface, self.pool, self.federation, rows=self.rows, axes=axes, question=question
            )
            ends = np.cumsum([len(Averages._fields), SCATTER_ROWS * len(terms)])
            averages, scatters, packed = np.split(total, ends)
            return Pooled(
                Moments.unpack(packed, len(terms)),
                Averages(*averages),
                scatters.reshape(SCATTER_ROWS, -1),
                self.pool.members,
            )
        request = ReportSurface(rows=self.rows, axes=axes, question=question)
        answers = yield from ask(dict.fromkeys(self.names, request))
        if not answers.given:
            raise nobody_left(answers.reasons)
        parts, each_averages = [], [Averages(*each.averages) for each in answers.given.values()]
        for answer in answers.given.values():
            known = np.isin(np.arange(len(terms)), answer.columns)
            # A test must rest on the terms themselves; a fit can do with stand-ins.
            weights = np.eye(len(terms))[known]
            if question.target != "moderation":
                weights = reference_of(self.vocabulary).stand_ins(terms, known)[0]
            parts.append(moments_of(answer).combined(weights).pack())
        levels = [
            level_scatter(a.effect / a.people, a.people**2 / a.variance)
            for a in each_averages
            if a.variance
        ]
        return Pooled(
            Moments.unpack(np.sum(parts, axis=0), len(terms)),
            Averages(*np.sum(each_averages, axis=0)),
            sum(levels, np.zeros(SCATTER_ROWS))[:, None],
            list(answers.given),
        )


def masking_pool(federation: Federation, rows: Rows, present: Sequence[str]) -> Pool | None:
    """The widest pool, if it is large enough to carry wide statistics."""
    pool = widest_pool(federation, rows, present)
    return pool if pool and len(pool.members) >= SMALLEST_ROSTER else None


def moments_of(answer: CoarseRegression) -> Moments:
    root, projection = answer.root, answer.projection
    total = answer.residual_squares + float(projection @ projection)
    return Moments(root.T @ root, projection @ root, total, answer.freedom)


def site_answer(answer: Deviation) -> SiteAnswer:
    """With zeros for the columns that the trial withheld."""
    own = answer.own.terms[1:]
    places = np.eye(answer.shared + len(own))[list(answer.regression.columns)]
    return SiteAnswer(moments_of(answer.regression).combined(places), own)
