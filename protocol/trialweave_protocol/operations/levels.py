"""An ordinal outcome's table of arm by level, over all trials."""

from typing import TYPE_CHECKING

import numpy as np

from trialweave_protocol.operations.base import TotalRequest
from trialweave_protocol.wire import Floats

if TYPE_CHECKING:
    from trialweave_protocol.permits import Permit

# In people. An arm's known size is a second look at each of its levels, and an overlap a third.
_LEVEL_PART, _OVERLAP_PART = 1.25, 2.5


class SumLevels(TotalRequest):
    """Each arm's people at each level, and then any overlap at each cut.

    A person counts for twice the other arm's share of their trial or stratum, which is 1 where the
    arms are equal. Both arms then have one weight, h. With p and q their shares above a cut, the
    overlap is Σ h (p − ½)(q − ½), which completes Mantel and Haenszel's sums.
    """

    operation = "sum-levels"
    briefly = "Each arm's people at each level of the outcome"
    derived = "weights", "stratified"
    discloses = (
        "Nothing that can be read by itself. Added to the other members' shares, it gives each "
        "arm's blurred number of people at each level of the outcome over all trials, and for "
        "each cut between levels one blurred figure of how far the trials differ."
    )

    weights: tuple[float, float]  # the most that a person counts for, by arm
    stratified: bool  # whether there are several trials or strata

    @property
    def cuts(self) -> int:
        assert self.rows.outcome
        return len(self.rows.outcome.levels) - 1

    def parts(self) -> Floats:
        overlaps = np.full(self.cuts * self.stratified, _OVERLAP_PART * max(self.weights))
        return np.append(np.repeat(self.weights, self.cuts + 1) * _LEVEL_PART, overlaps)

    def about_outcome(self) -> int:
        return self.cuts * (2 + self.stratified)

    @classmethod
    def picked_out(cls, permit: "Permit") -> int:
        """An arm's size and mean give two of its levels."""
        assert permit.rows.outcome
        return 2 * (len(permit.rows.outcome.levels) - 2)
