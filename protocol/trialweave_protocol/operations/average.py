"""The average effect over all trials, however small."""

import numpy as np
from pydantic import Field, PositiveFloat

from trialweave_protocol.operations.base import Sum, TotalRequest
from trialweave_protocol.operations.describe import OnAxes
from trialweave_protocol.wire import Floats


class SumAverage(OnAxes[Sum], TotalRequest):
    """Over trials, each of n randomised people: Σ n, Σ n × effect, Σ n² × variance.

    The last two are in units of `part`. Then comes the follow-up of any `small` trials.
    """

    operation = "sum-average"
    briefly = "The average effect"
    derived = ("axes", "part", "smaller_arm", "small")
    discloses = (
        "Nothing that can be read by itself. Added to the other sites' shares, it gives all "
        "trials' number of people, their average effect and its variance, each blurred by about "
        "one person's part. With a horizon, how many in the small trials were followed to it."
    )

    part: PositiveFloat  # one person's, in the outcome
    smaller_arm: float = Field(ge=0.05, le=0.5)  # its share of a typical trial
    small: tuple[str, ...] = ()  # with a horizon

    def parts(self) -> Floats:
        return np.append(self.smaller_arm ** -np.arange(3.0), np.ones(4 * bool(self.small)))

    def about_outcome(self) -> int:
        return 2 + 4 * bool(self.small)
