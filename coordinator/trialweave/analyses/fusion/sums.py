"""A regression that a source is asked, and its answer as sums that add over trials."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from trialweave.analyses.cate.pooled_regressions import moments_of
from trialweave_numerics.hierarchical.moments import Averages, Moments
from trialweave_protocol.operations.contrasts import Contrasted
from trialweave_protocol.regressors import Regressors
from trialweave_protocol.wire import Floats

Loss = Literal["residual", "efficient", "arms"]


class Regression(NamedTuple):
    loss: Loss
    columns: Regressors
    centre: float = 0.0


@dataclass(frozen=True)
class Sums:
    """Of one regression, with zeros for the columns that a site withheld."""

    moments: Moments
    totals: Floats  # of the columns
    averages: Averages

    @classmethod
    def of(cls, answer: Contrasted, people: int, width: int) -> "Sums":
        places = np.eye(width)[list(answer.regression.columns)]
        totals = people * answer.means @ places[: len(answer.means)]
        moments = moments_of(answer.regression).combined(places)
        return cls(moments, totals, Averages(*answer.regression.averages))

    @classmethod
    def unpack(cls, values: Floats, width: int) -> "Sums":
        averages, totals, packed = np.split(values, np.cumsum([len(Averages._fields), width]))
        return cls(Moments.unpack(packed, width), totals, Averages(*averages))

    @classmethod
    def added(cls, parts: Sequence["Sums"]) -> "Sums":
        packed = [np.concatenate([p.averages, p.totals, p.moments.pack()]) for p in parts]
        return cls.unpack(np.sum(packed, axis=0), len(parts[0].totals))

    @property
    def means(self) -> Floats:
        """Of columns whose first is the constant."""
        return self.totals / self.totals[0]

    @property
    def shares(self) -> Floats:
        """The means of columns that add up to 1."""
        return self.totals / self.totals.sum()


@dataclass(frozen=True)
class TrialSums:
    alone: dict[str, Sums]
    pooled: Sums | None
    refused: dict[str, str]

    @property
    def parts(self) -> list[Sums]:
        return [*self.alone.values(), *filter(None, [self.pooled])]

    @property
    def total(self) -> Sums:
        return Sums.added(self.parts)
