"""Plans that try to date one death, for a reader who knows everyone else's time and outcome."""

import numpy as np

from audit.sites import plan

_DAYS = range(98, 106)
_PAIR = 101, 103  # a plan with a third would not be approved
_COX = {"method": "two-stage"}
_AT_A_HORIZON = {"method": "two-stage", "measure": "survival-difference"}


def day_of_a_death(frame, value, random):
    """One of five days running."""
    died = (frame.arm == 1) & ((frame.arm == 1).cumsum() == 1)
    days = np.where(died, 100 + value, frame.days)
    return frame.assign(days=days, y=(days < 365) * 1)


PLANS = {
    name: plan("survival", {f"a{place}": each for place, each in enumerate(analyses)})
    for name, analyses in {
        "close times": [_COX | {"times": list(_DAYS)}],
        "two close times, each in five analyses": [
            _COX | {"times": [day], "cohort": {"age": {"max": 200 + copy}}}
            for day in _PAIR
            for copy in range(5)
        ],
        "two close horizons": [_AT_A_HORIZON | {"horizon": day} for day in _PAIR],
        "times, horizons and a restricted mean": [
            _COX | {"times": [*_PAIR, 200]},
            *(_AT_A_HORIZON | {"horizon": day} for day in _PAIR),
            _COX | {"horizon": 150, "times": list(_PAIR)},
        ],
    }.items()
}
