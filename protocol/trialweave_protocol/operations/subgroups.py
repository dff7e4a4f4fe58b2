"""The treatment's effect at each level of each moderator, from one masked total."""

from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from pydantic import NonNegativeFloat, PositiveFloat, TypeAdapter

from trialweave_protocol.operations.base import TotalRequest
from trialweave_protocol.wire import Floats, Wire

if TYPE_CHECKING:
    from trialweave_protocol.permits import Permit

# Every figure of a level is a look at its events. The estimate needs the score most, so the others
# get more than one person's part: in events, and in the score's own part or its square.
_EVENT_PART, _INTERACTION_PART, _VARIANCE_PART = 1.5, 2.0, 2.5
_MEASURED_VARIANCE_PART = 1.25  # where there are no events to count
_LINEAR_INFORMATION_PART = 0.5
_CLUSTER_MEAT_PART = 2.0
_LOOKS_AT_A_COLUMN = 2  # as a number and in the plan's own bands. More would be averaged
_ROUND_CUTS = 2  # of a number that the plan does not cut


class Grouping(Wire):
    """One moderator's levels, and where each one's likelihood is expanded."""

    moderator: str
    cuts: tuple[float, ...] = ()  # of a number
    effects: tuple[float, ...]
    information: tuple[NonNegativeFloat, ...]  # from the last total, for leverages; at first 0
    sparse: bool  # whether a trial has few people at a level


class LevelSums(NamedTuple):
    """One moderator's figures, by level. Those that a request does not need are empty."""

    people: Floats  # the controls, and then the treated
    events: Floats  # likewise
    clusters: Floats
    scores: Floats
    information: Floats
    meat: Floats  # the scores' robust variances
    interaction_scores: Floats  # beyond each trial's own effect, so they add up to zero
    interaction_covariances: Floats  # below the diagonal, which follows from them


class SubgroupScores(TotalRequest):
    operation = "subgroup-scores"
    briefly = "Totals for the effect in each subgroup"
    derived = "groupings", "overall", "overdispersion", "part", "counts_events", "one_armed"
    follows = "describe", "regress", "gauge", "subgroup-scores"
    discloses = (
        "Nothing that can be read by itself. Added to the other members' shares, it gives blurred "
        "totals over all trials for each level of each moderator: each arm's people and events, "
        "and the scores and information for the treatment's effect and for a test that it differs."
    )

    robust: bool
    cuts: dict[str, tuple[float, ...]] = {}  # that the plan gives
    groupings: tuple[Grouping, ...]
    overall: float  # roughly, the effect in everyone
    overdispersion: NonNegativeFloat = 0.0  # of counts, and as roughly
    part: PositiveFloat  # one person's, in a score
    counts_events: bool
    one_armed: tuple[str, ...] = ()  # trials whose people compare nothing, and are not counted

    def layout(self) -> Iterator[LevelSums]:
        """One person's part in each figure."""
        rows = self.rows
        square = self.part**2 * (
            _VARIANCE_PART if rows.kind.has_events else _MEASURED_VARIANCE_PART
        )
        variance = square * (_CLUSTER_MEAT_PART if rows.cluster else 1)
        information = _LINEAR_INFORMATION_PART if rows.family == "linear" else square
        columns = [
            (rows.covariates[each.moderator].column or each.moderator).casefold()
            for each in self.groupings
        ]
        uses = Counter(columns)
        for grouping, column in zip(self.groupings, columns, strict=True):
            levels, looks = len(grouping.effects), max(uses[column] / _LOOKS_AT_A_COLUMN, 1)
            parts = (
                np.ones(2 * levels),
                np.full(2 * levels * self.counts_events, _EVENT_PART),
                np.ones(levels * bool(rows.cluster)),
                np.full(levels, self.part),
                np.full(levels, information),
                np.full(levels * self.robust, variance),
                np.full(levels, self.part * _INTERACTION_PART),
                np.full(levels * (levels - 1) // 2, variance),
            )
            yield LevelSums(*(looks**0.5 * each for each in parts))

    def parts(self) -> Floats:
        return np.concatenate([figures for each in self.layout() for figures in each])

    def unpack(self, total: Floats) -> list[LevelSums]:
        ends = np.cumsum([len(figures) for each in self.layout() for figures in each])
        pieces, count = np.split(total, ends[:-1]), len(LevelSums._fields)
        return [LevelSums(*pieces[at : at + count]) for at in range(0, len(pieces), count)]

    def about_outcome(self) -> int:
        return figures_about_outcome([len(e.effects) for e in self.groupings], self.counts_events)

    @classmethod
    def picked_out(cls, permit: "Permit") -> int:
        planned = TypeAdapter(dict[str, list[float]]).validate_python(permit.settings["cuts"])
        cuts = {name: len(each) for name, each in planned.items()}
        return permit.rows.arms * sum(
            len(each.levels) - 1 if each.levels else cuts.get(name, _ROUND_CUTS)
            for name, each in permit.rows.modelled.items()
        )


def figures_about_outcome(levels: list[int], counts_events: bool) -> int:
    """A moderator's last level adds nothing to the whole trials' totals."""
    return 1 + sum(count - 1 for count in levels) * (4 if counts_events else 2)
