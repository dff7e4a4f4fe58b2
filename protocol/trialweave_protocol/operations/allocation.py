"""Where the chance of treatment differs with a covariate, or is nil."""

import numpy as np

from trialweave_protocol.bases import Factor, Levels, Ramp
from trialweave_protocol.cohorts import CohortDefinition
from trialweave_protocol.models import PortableModel
from trialweave_protocol.operations.base import Sum, TotalRequest
from trialweave_protocol.operations.describe import OnAxes
from trialweave_protocol.wire import Floats, Wire

MOST_GROUPS = 4
FEWEST_EXPECTED = 8  # in an arm of a group, for its having nobody to be more than chance


class Chances(Wire):
    """Regressions on an intercept and groups. Each is absent where no group stands out."""

    treated: PortableModel | None = None  # the share treated
    beyond_strata: PortableModel | None = None  # that, less the chance in the person's stratum


class FitAllocation(OnAxes[Chances]):
    operation = "fit-allocation"
    briefly = "Any groups in which more or fewer people were treated"
    answer = Chances
    portion = 0.0
    discloses = (
        f"Up to {MOST_GROUPS} groups, by covariates, in which clearly more or fewer people were "
        "treated, with the blurred share treated in each. Nothing about the outcome."
    )

    @classmethod
    def most_descriptive(cls, rows: CohortDefinition) -> int:
        return 2 * (1 + MOST_GROUPS)

    @classmethod
    def most_about_outcome(cls, rows: CohortDefinition, room: int) -> int:
        return 0


class SumAllocation(OnAxes[Sum], TotalRequest):
    """The people in each arm: of everyone, and then of each of the `groups`."""

    operation = "sum-allocation"
    briefly = "The people in each arm, by level"
    discloses = (
        "Nothing that can be read by itself. Added to the other sites' shares, it gives all "
        "trials' blurred numbers of people in each arm at each level of a covariate."
    )

    def groups(self) -> list[Factor]:
        """Each level, and each value of a number that has only two."""
        found: list[Factor] = []
        for place, axis in enumerate(self.axes):
            found += [Levels(covariate=place, levels=(level,)) for level in range(axis.levels)]
            if len(set(axis.quantiles)) == 2:
                low = axis.quantiles[0]
                found += [
                    Ramp(covariate=place, low=low, high=low, falling=f) for f in (False, True)
                ]
        return found

    def parts(self) -> Floats:
        return np.ones(2 + 2 * len(self.groups()))

    def about_outcome(self) -> int:
        return 0
