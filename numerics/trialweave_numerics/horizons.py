"""A censored time as one number per person, whose mean is survival to a horizon or its area."""

import numpy as np

from trialweave_numerics.regression import with_intercept
from trialweave_protocol.outcomes.curves import horizon_values, kaplan_meier
from trialweave_protocol.regression_models import Measure
from trialweave_protocol.wire import Flags, Floats

_SIGNIFICANCE = 0.01  # of the covariates in censoring, short of which there is one stratum
_MOST_STRATA = 8
_FEWEST_FOLLOWED = 5  # to the horizon, in each stratum


def stratified_values(
    time: Floats, event: Flags, competing: Flags, columns: Floats, horizon: float, measure: Measure
) -> Floats:
    """One arm's pseudo-values, taken within strata of like risk of being censored.

    Pseudo-values are unbiased only among people who are censored alike.
    """
    values = np.empty(len(time))
    for own in _censoring_strata(time, event | competing, columns, horizon):
        values[own] = horizon_values(time[own], event[own], competing[own], horizon, measure)
    # Without censoring these are the outcomes themselves, which rounding error must not hide.
    return values.round(9 - int(np.log10(max(np.abs(values).max(), 1))))


def _censoring_strata(time: Floats, event: Flags, columns: Floats, horizon: float) -> list[Flags]:
    from scipy.special import chdtrc

    censored, everyone = ~event & (time < horizon), [np.ones(len(time), dtype=bool)]
    times, uncensored = kaplan_meier(time, censored)
    before = np.append(1, uncensored[:-1]).clip(min=1e-300)
    hazard = np.cumsum(1 - uncensored / before)[np.searchsorted(times, time)]
    # One scoring step from no effect in a proportional hazards model of being censored.
    design = with_intercept(columns - columns.mean(axis=0))
    score = (censored - hazard) @ design
    slopes = np.linalg.lstsq((design.T * hazard) @ design, score, rcond=1e-12)[0]
    if chdtrc(columns.shape[1], max(slopes @ score, 0)) > _SIGNIFICANCE:
        return everyone
    risk = design @ slopes
    for count in range(_MOST_STRATA, 1, -1):
        stratum = np.searchsorted(np.quantile(risk, np.arange(1, count) / count), risk)
        strata = [stratum == each for each in np.unique(stratum)]
        if all(np.count_nonzero(time[rows] >= horizon) >= _FEWEST_FOLLOWED for rows in strata):
            return strata
    return everyone
