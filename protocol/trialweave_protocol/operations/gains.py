"""The one look at the people who were held out from learning a treatment rule."""

import math
from typing import Self

from pydantic import Field, PositiveFloat, model_validator

from trialweave_protocol.models import PortableModel
from trialweave_protocol.operations.scores import Scores

MOST_GROUPS = 20
# How a person's length is shared out. Their score counts as 1 in their leaf, which the gains need.
GROUP_WEIGHT, COUNT_WEIGHT, SQUARE_WEIGHT = 0.75, 0.25, 0.55
LENGTH = math.sqrt(1 + GROUP_WEIGHT**2 + 2 * COUNT_WEIGHT**2 + SQUARE_WEIGHT**2)


class SumGains(Scores):
    """A person's score is the fitted effect + their residual × contrast ÷ the contrast's variance.

    The columns of `Scores` mark the rule's leaves. The figures are the scores by leaf and by group;
    the people by leaf and by group; and the squared scores of the untreated and treated leaves.
    """

    operation = "sum-gains"
    briefly = "Differentially private totals that judge a treatment rule"
    discloses = (
        "For the third of the people who are held out from learning: their number and the "
        "treatment's effect, summed in each branch of a rule and in groups by predicted effect, "
        "which the coordinator chooses. Which people they are is secret. Each person's part is "
        "capped and the sums get noise, so that they are differentially private with the rest."
    )

    treats: tuple[bool, ...]  # by leaf
    ranking: PortableModel
    edges: tuple[float, ...] = Field(max_length=MOST_GROUPS - 1)  # between groups, in its effects
    centre: float  # scores are taken from this, in this unit, and then held within `clip`
    unit: PositiveFloat
    # A person whose chance of an arm is below this counts for less, or their score would be cut.
    least_chance: float = Field(gt=0, le=0.5)
    # Where a bounded outcome's weighted residual could make a longer score, it is shrunk to fit.
    longest: PositiveFloat | None = None

    @model_validator(mode="after")
    def _a_decision_for_each_leaf(self) -> Self:
        if len(self.treats) != self.columns:
            raise ValueError("each leaf needs a decision")
        return self

    @property
    def cells(self) -> int:
        return self.columns + len(self.edges) + 1

    @property
    def width(self) -> int:
        return 2 * self.cells + 2
