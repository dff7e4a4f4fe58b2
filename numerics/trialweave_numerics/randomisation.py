"""Whether two arms are further apart than randomisation would have left them."""

import math
from collections.abc import Sequence

from scipy.special import ndtri

FEWEST_FOR_A_TEST = 11  # people, under whom a mean is no normal sample
UNEVEN_ALLOCATION = (
    0.1  # between strata's chances of treatment, past which the arms differ by design
)
_FALSE_ALARMS = 1e-4  # in a trial, so that a hundred trials raise one in a hundred plans
_LEAST_IMBALANCE = 0.2  # standard deviations
_LEAST_MISALLOCATION = 0.05


def is_imbalance(difference: float, units: Sequence[float], tests: int, noise: float = 0) -> bool:
    """Both clear and large enough to matter. `units` are the people or clusters in each arm.

    The difference and its noise are in standard deviations.
    """
    error = math.sqrt(sum(1 / max(each, 1) for each in units) + noise**2)
    return bool(abs(difference) > max(-ndtri(_FALSE_ALARMS / 2 / tests) * error, _LEAST_IMBALANCE))


def is_misallocation(share: float, planned: float, units: float, noise: float = 0) -> bool:
    """Whether the treated share is far from the plan's `probability`."""
    error = math.sqrt(planned * (1 - planned) / max(units, 1) + noise**2)
    return bool(abs(share - planned) > max(-ndtri(_FALSE_ALARMS / 2) * error, _LEAST_MISALLOCATION))
