"""Survival curves: one life table for all the trials, on public times."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from pydantic import PositiveFloat

from trialweave_protocol.cohorts import CohortDefinition
from trialweave_protocol.operations.base import TotalRequest
from trialweave_protocol.operations.membership import Ratio
from trialweave_protocol.operations.summarise import SHARED, PopulationTotal
from trialweave_protocol.operations.weigh import Weigh, flattened, shaped
from trialweave_protocol.public_times import spaced_times
from trialweave_protocol.wire import Floats

if TYPE_CHECKING:
    from trialweave_protocol.permits import Permit

# These count the same events again, and the curves rest on them only a little.
_AT_RISK_PARTS, _VARIANCE_PARTS = 2.0, 3.0


class LifeTable(NamedTuple):
    """By arm, with the last axis by time. People are weighted, except in `at_risk`.

    A figure that is added up over the intervals carries its noise once, and not once for each.
    """

    # Those who enter each interval and would not be censored in it, and all earlier events. So it
    # is no second look at the events.
    kept: Floats
    events: Floats  # of those people, added up: arms × causes × times
    variances: Floats  # added up: of the events, and any competing ones' and their covariance
    at_risk: Floats
    clustering: Floats  # with clusters, the squares of people's residuals and of clusters'
    # Later arms × periods × log ratios × 2: a Cox score's part from the arm's events, and the
    # part against it from the first arm's.
    hazards: Floats

    @property
    def entering(self) -> Floats:
        return self.kept - np.pad(self.events.sum(axis=1)[:, :-1], ((0, 0), (1, 0)))


def _causes(rows: CohortDefinition) -> int:
    return 1 + bool(rows.outcome and rows.outcome.competing)


class LifeTableTotal(TotalRequest):
    chosen: tuple[PositiveFloat, ...] = ()  # the plan's `times`

    times: tuple[PositiveFloat, ...]
    arms: tuple[int, ...]  # that are compared. A trial that lacks one adds nothing
    arm_parts: tuple[PositiveFloat, ...]  # a person's weight in each
    several: bool  # whether there is more than one trial
    # The arms whose competing events might be counted, so that all the times are as one look.
    few_competing: tuple[int, ...] = ()
    cuts: tuple[PositiveFloat, ...] = ()  # between the periods that have a hazard ratio each
    log_ratios: tuple[tuple[float, ...], ...] = ()  # by later arm, where its scores are taken

    @staticmethod
    def goes_with(permit: "Permit") -> bool:
        """Whether it can be asked in the same round as a request under this permit."""
        return not permit.opens

    @property
    def causes(self) -> int:
        return _causes(self.rows)

    def shapes(self) -> LifeTable:
        part = np.outer(self.arm_parts, np.ones(len(self.times)))
        looks = np.where(np.isin(self.arms, self.few_competing), len(self.times) ** 0.5, 1)
        squares = _VARIANCE_PARTS * part[:, None] ** 2
        nodes = len(self.log_ratios[0]) if self.log_ratios else 0
        # An event counts by the other arm's share of the hazard.
        shares = np.array([[own, self.arm_parts[0]] for own in self.arm_parts[1:]])
        shares = (shares / shares.sum(axis=1, keepdims=True)).clip(0.5)
        ratios = np.exp([np.median(each) for each in self.log_ratios] or 0)[..., None] ** [-1, 1]
        shares = np.maximum(shares, shares * ratios / (1 - shares + shares * ratios))
        return LifeTable(
            # Each is a look at the same few losses, and each matters less where times are many.
            max(len(self.times) / 2, 1) ** 0.5 * part,
            np.stack([part, part * looks[:, None]][: self.causes], axis=1),
            squares.repeat(2 * self.causes - 1, axis=1),
            np.full(part.shape, _AT_RISK_PARTS),
            squares[:, 0, :1].repeat(2 * bool(self.rows.cluster), axis=1),
            shares[:, None, None] * np.ones((len(self.cuts) + 1, nodes, 1)),
        )

    def parts(self) -> Floats:
        return flattened(self.shapes())

    def read(self, figures: Floats) -> LifeTable:
        return LifeTable(*shaped(figures, self.shapes()))

    def about_outcome(self) -> int:
        periods = 2 * len(self.log_ratios) * (len(self.cuts) + 1)
        return self.causes * len(self.arms) * len(self.times) + periods

    @classmethod
    def picked_out(cls, permit: "Permit") -> int:
        return _causes(permit.rows) * permit.rows.arms * len(spaced_times(permit))

    def figure_names(self) -> list[str]:
        """By time. A draw that two times shared would cancel, and show an event between them."""
        names = []
        for field, parts in self.shapes()._asdict().items():
            for place, part in np.ndenumerate(parts):
                timed = field not in ("clustering", "hazards")
                where = (place[:-1], self.times[place[-1]]) if timed else (place, self.cuts)
                names.append(f"{field} {where} of {self.arms}, by {part:.1e}")
        return names


_GRID = ("times", "arms", "arm_parts", "several", "few_competing")


class SumCurves(LifeTableTotal):
    operation = "sum-curves"
    briefly = "Totals for survival curves, at a few public times"
    derived = (*_GRID, "cuts", "log_ratios")
    discloses = (
        "Nothing that can be read by itself. Added to the other members' shares, with noise: each "
        "arm's events and people at risk at a few times, with variances, and totals for a hazard "
        "ratio in up to four periods. The times are round or the plan's, are kept apart, and are "
        "fewer where events are few. No event time leaves."
    )


class WeighCurves(LifeTableTotal, PopulationTotal):
    operation = "weigh-curves"
    briefly = "Totals for survival curves, weighted to the target"
    derived = (*_GRID, *SHARED, "ratio")
    follows = Weigh.follows
    of_everyone = False  # it reads the times themselves
    discloses = (
        "Nothing that can be read by itself. Added to the other members' shares, with noise: each "
        "arm's events and people at risk at a few times up to the horizon, weighted to the "
        "target, with variances. The times are round or the plan's, are kept apart, and are fewer "
        "where events are few. No event time leaves."
    )

    ratio: Ratio

    @staticmethod
    def goes_with(permit: "Permit") -> bool:
        return permit.operation == Weigh.operation and not permit.settings.get("within")
