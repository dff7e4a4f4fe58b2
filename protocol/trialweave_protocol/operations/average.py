"""The average effect over all trials, however small."""

import numpy as np
from pydantic import Field, PositiveFloat

from trialweave_protocol.operations.base import Sum, TotalRequest
from trialweave_protocol.operations.describe import OnAxes
from trialweave_protocol.wire import Floats


class SumAverage(OnAxes[Sum], TotalRequest):
    """Over trials, each of n randomised people: Σ n, Σ n × effect, Σ n² × variance.

    The last two are in units of `part`.
    """

    operation = "sum-average"
    briefly = "The average effect"
    derived = ("axes", "part", "smaller_arm")
    discloses = (
        "Nothing that can be read by itself. Added to the other sites' shares, it gives all "
        "trials' number of people, their average effect and its variance, each blurred by about "
        "one person's part."
    )

    part: PositiveFloat  # one person's, in the outcome
    smaller_arm: float = Field(ge=0.05, le=0.5)  # its share of a typical trial

    def parts(self) -> Floats:
        return np.array([1, 1 / self.smaller_arm, 1 / self.smaller_arm**2])

    def about_outcome(self) -> int:
        return 2
