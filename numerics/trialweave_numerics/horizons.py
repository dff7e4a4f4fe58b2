"""A censored time as one number per person, whose mean is survival to a horizon or its area."""

import numpy as np

from trialweave_numerics.regression import with_intercept
from trialweave_numerics.survival import kaplan_meier, pseudo_values
from trialweave_protocol.wire import Flags, Floats

_SIGNIFICANCE = 0.01  # of the covariates in censoring, short of which there is one stratum
_MOST_STRATA = 8
_FEWEST_FOLLOWED = 5  # to the horizon, in each stratum


def horizon_values(
    time: Floats, event: Flags, columns: Floats, horizon: float, restricted_mean: bool
) -> Floats:
    """One arm's pseudo-values, taken within strata of like risk of being censored.

    Pseudo-values are unbiased only among people who are censored alike.
    """
    values = np.empty(len(time))
    for stratum in _censoring_strata(time, event, columns, horizon):
        own = time[stratum], event[stratum]
        values[stratum] = pseudo_values(*own, horizon)
        if not restricted_mean:
            # Survival is the restricted mean's slope, which is constant up to the next time.
            later = own[0][own[0] > horizon].min(initial=2 * horizon)
            values[stratum] = (pseudo_values(*own, later) - values[stratum]) / (later - horizon)
    # Without censoring these are the outcomes themselves, which rounding error must not hide.
    return values.round(9 - restricted_mean * int(np.log10(horizon)))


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
