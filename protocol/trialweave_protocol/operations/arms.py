"""A network's trials: each one's contrasts among its arms, and one total for them all."""

from typing import Annotated

import numpy as np
from pydantic import Field, NonNegativeFloat, PositiveFloat

from trialweave_protocol.captions import Caption, arm_names, each_by_arm
from trialweave_protocol.cohorts import CohortDefinition
from trialweave_protocol.layout import (
    MODERATED,
    OVERALL,
    cells,
    effects_width,
    number_terms,
)
from trialweave_protocol.operations.base import (
    MOST_TRIALS,
    BlurredEstimates,
    BlurredMeans,
    FixedRequest,
    TotalRequest,
)
from trialweave_protocol.operations.products import Gauge, Point
from trialweave_protocol.wire import Floats, Wire

FEWEST_IN_AN_ARM = 5  # for a trial's own estimates to be pooled, whatever the policy


def has_rough_sandwich(rows: CohortDefinition) -> bool:
    """Whether a few people's squared residuals can make up most of a robust variance."""
    return rows.family == "linear" or (rows.kind.is_whole and rows.kind.has_scale)


def _effect_names(rows: CohortDefinition, model: str) -> list[str]:
    """They fit a trial that has every arm. Another's effects are numbered."""
    terms = ["", *(f" × {term}" for term in rows.moderating_terms if model == MODERATED)]
    return [arm + term for arm in arm_names(rows)[1:] for term in terms]


class ArmContrasts(Wire):
    """Of the arms that the trial's overview shows. With no variance there is no estimate."""

    # By model: for each later arm, its effect against the first, and then any interactions.
    effects: Annotated[
        dict[str, BlurredEstimates], Caption("Against the first arm", _effect_names)
    ] = {}
    counts: Annotated[
        tuple[int, ...], Caption("People", lambda rows, _: each_by_arm(rows, cells(rows)))
    ] = ()
    numbers: Annotated[
        BlurredMeans, Caption("Centred and scaled", lambda rows, _: number_terms(rows))
    ]


class CompareArms(FixedRequest[ArmContrasts]):
    operation = "compare-arms"
    briefly = "Each arm's effect against the first, with counts and means"
    answer = ArmContrasts
    discloses = (
        "The effect of each arm that is large enough against the first such arm, with their "
        "variances; with 20 people for each, their interactions with the moderators; each arm's "
        "number of people at each level; and each number's mean and standard deviation. All are "
        "blurred."
    )

    robust: bool

    @classmethod
    def most_descriptive(cls, rows: CohortDefinition) -> int:
        return rows.arms * len(cells(rows)) + 2 * len(number_terms(rows))

    @classmethod
    def most_about_outcome(cls, rows: CohortDefinition, room: int) -> int:
        interactions = effects_width(rows) * bool(rows.moderators)
        return min(rows.arms - 2 + interactions, room)

    @staticmethod
    def models(rows: CohortDefinition, room: int) -> list[str]:
        """`rows` have only the arms that are shown."""
        return [OVERALL, *[MODERATED] * bool(rows.moderators and 2 * effects_width(rows) <= room)]


class ArmPoint(Wire):
    """The arms' effects at which one part of the model is scored, with the outcome in `unit`s."""

    effects: tuple[float, ...]  # of every arm of the rows
    tau2: NonNegativeFloat
    unit: PositiveFloat
    part: PositiveFloat  # one person's, in a score
    limit: PositiveFloat  # the most that an arm's residual counts for


class ModeratedPoint(ArmPoint):
    information_part: PositiveFloat
    squares_part: PositiveFloat


class Group(Wire):
    """Trials that count by their likelihoods, with one effect for each later arm."""

    trials: tuple[str, ...] = Field(max_length=MOST_TRIALS)
    arms: tuple[int, ...] = Field(min_length=2)
    rare: bool = False  # whether they have rows and few events, or else are too small for rows


class ArmScores(TotalRequest):
    """First come the overall scores of the trials `with_rows`, by arm. For a measurement or a count
    they have their people's log variances and their squared residuals too. Then come the sums of
    one model for the `groups`. Then, for each of the `points`, the `moderated` trials give their
    scores, their information on each pair of arms and a sum of squares. Last, for each point, is
    the variance of any further noise in its scores.
    """

    operation = "arm-scores"
    briefly = "A total of how far the trials are from each arm's pooled effect"
    derived = (
        *("with_rows", "arms", "overall", "spread_parts", "groups", "together", "spreads"),
        *("moderated", "origin", "points"),
    )
    follows = (CompareArms.operation, Gauge.operation, "arm-scores")
    discloses = (
        "Nothing that can be read by itself. The blurred total says, for each arm, how far all "
        "the trials together are from its pooled effect; and for a measurement or a count, how "
        "much people and trials vary. The trials too small to answer alone, those with the same "
        "arms and few events, and each moderator, have such totals of their own. Those trials "
        "share one for each covariate's slope, and for the overdispersion of counts."
    )

    robust: bool
    random: bool
    with_rows: tuple[str, ...] = Field(max_length=MOST_TRIALS)
    arms: tuple[int, ...]  # that some trial with a row has
    overall: ArmPoint
    spread_parts: tuple[PositiveFloat, ...] = ()  # in the log variances, and in the squares
    groups: tuple[Group, ...] = Field(default=(), max_length=MOST_TRIALS)
    together: Point | None = None  # each group's effects in turn, and then any terms' slopes
    spreads: tuple[PositiveFloat, ...] = ()  # of those terms
    moderated: tuple[str, ...] = Field(default=(), max_length=MOST_TRIALS)
    origin: tuple[float, ...] = ()  # the moderating terms at the centres
    points: tuple[ModeratedPoint, ...] = ()  # the effects there, and then each term's interactions

    @property
    def effects(self) -> int:
        return sum(len(each.arms) - 1 for each in self.groups)

    def columns(self, group: Group) -> slice:
        """Of its effects, among the coefficients."""
        start = sum(len(each.arms) - 1 for each in self.groups[: self.groups.index(group)])
        return slice(start, start + len(group.arms) - 1)

    def blocks(self) -> list[Floats]:
        """One person's part in each figure of each block."""
        count, part = len(self.arms), self.overall.part
        rows = np.append(np.full(count, part), self.spread_parts)
        together = self.together.parts(False) if self.together else [np.zeros(0)] * 2
        # The effects' information is a second look at a few events, so it has the noise of two.
        together[1][: self.effects * (self.effects + 1) // 2] *= max(2 / part**2, 1)
        widths = [count, count * (count - 1) // 2, 1]
        own = (np.repeat([p.part, p.information_part, p.squares_part], widths) for p in self.points)
        return [rows[: len(rows) * bool(self.with_rows)], np.concatenate(together), *own]

    def unpack(self, figures: Floats) -> list[Floats]:
        """By block, and last the further variances."""
        return np.split(figures, np.cumsum([len(each) for each in self.blocks()]), axis=-1)

    def parts(self) -> Floats:
        further = np.repeat([each.part**2 for each in self.points], len(self.arms))
        return np.concatenate([*self.blocks(), further])

    def about_outcome(self) -> int:
        blocks = bool(self.with_rows) + len(self.points)
        return (len(self.arms) - 1) * blocks + self.effects + len(self.spreads)
