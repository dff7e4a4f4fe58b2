"""The people whom an operation reads."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from trialweave_numerics.samples import Sample
from trialweave_numerics.tall_matrices import take_rows
from trialweave_protocol.variables import Rows
from trialweave_protocol.wire import Flags, Floats, Integers


@dataclass(frozen=True)
class Cohort:
    rows: Rows
    people: Integers  # positions in the site's file
    treatment: Floats  # 1 or 0; in a target population it is 0 throughout, as is the outcome
    outcome: Floats  # of a survival outcome, the time
    covariates: Floats
    event: Flags  # of a binary or survival outcome
    cluster: Integers  # each person is their own where the rows name no cluster
    randomised: tuple[int, int] = (0, 0)  # controls and treated, before any exclusion
    altered: tuple[str, ...] = ()

    @classmethod
    def empty(cls, rows: Rows) -> Self:
        nobody, none, covariates = np.arange(0), np.empty(0), np.empty((0, len(rows.covariates)))
        return cls(rows, nobody, none, none, covariates, none > 0, nobody)

    def __len__(self) -> int:
        return len(self.people)

    def take(self, kept: Flags) -> Self:
        if kept.all():
            return self
        return replace(
            self,
            people=self.people[kept],
            treatment=self.treatment[kept],
            outcome=self.outcome[kept],
            covariates=take_rows(self.covariates, kept),
            event=self.event[kept],
            cluster=self.cluster[kept],
        )

    @property
    def treated(self) -> Flags:
        return self.treatment == 1

    @property
    def one_armed(self) -> bool:
        return self.rows.treatment is not None and self.treated.sum() in (0, len(self))

    @property
    def probability(self) -> float:
        given = self.rows.treatment.probability if self.rows.treatment else None
        return given or float(np.mean(self.treatment))

    def varying(self, names: Iterable[str]) -> list[str]:
        """Those of the named covariates that are not the same for everyone."""
        values = dict(zip(self.rows.covariates, self.covariates.T, strict=True))
        return [name for name in names if np.ptp(values[name]) > 0]

    def columns(self) -> Floats:
        """A column per term of the rows."""
        return self.rows.expand(self.covariates)

    def sample(self) -> Sample:
        return Sample(
            self.covariates, self.rows.levels, self.treatment, self.outcome, self.probability
        )
