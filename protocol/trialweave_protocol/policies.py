"""The release policies, and every threshold that both sides must agree on."""

import math
import sys
from dataclasses import dataclass
from typing import Literal

PolicyName = Literal["open", "standard", "strict"]

# Whoever knows everyone's covariates guesses outcomes better by about √(figures ÷ people).
PEOPLE_PER_FIGURE = 10
# A trial's overall row comes on top: a total for each arm, an effect and its variance.
OVERALL_FIGURES = 4
# Each epoch draws fresh noise, so without a limit a member could average it away.
MOST_EPOCHS = 3
# Of the people, by their lots, from whom a treatment rule is learnt. The rest judge it.
LEARNING_SHARE = 2 / 3


@dataclass(frozen=True)
class Policy:
    name: PolicyName
    smallest_arm: int  # k: with fewer people in an arm, a trial answers only inside masked sums
    mu: float  # of Gaussian differential privacy, for all that one analysis steers

    @property
    def guarded(self) -> bool:
        return self.name != "open"

    def room(self, people: float) -> int:
        """For figures about these people's outcomes in one analysis, beyond their overall row."""
        return int(max(people, 0) // PEOPLE_PER_FIGURE) if self.guarded else sys.maxsize // 2


POLICIES: dict[PolicyName, Policy] = {
    "open": Policy("open", 1, math.inf),
    "standard": Policy("standard", 5, 1.0),
    "strict": Policy("strict", 11, 0.5),
}


def tightest(*names: PolicyName) -> Policy:
    return min((POLICIES[name] for name in names), key=lambda policy: policy.mu)
