"""How far the large trials differ, once each has been carried to the target by itself."""

from typing import NamedTuple

import numpy as np

from trialweave_numerics.meta_analysis import restricted_maximum_likelihood
from trialweave_numerics.transport.setting import Setting, remembered, setting_of
from trialweave_numerics.transport.uncollected import borrowers_counts
from trialweave_protocol.operations.weigh import Alone, WeighAlone
from trialweave_protocol.wire import Floats

DIFFERENCE = np.array([-1.0, 1.0])
# In standard deviations: the usual limit for trusting a regression to close a gap between groups.
MOST_GAP = 0.25
_LEAST_COUNT = 0.01


class Spread(NamedTuple):
    trials: list[str]  # that reach the target
    effects: Floats
    variances: Floats
    tau2: float


def own_figures(setting: Setting) -> dict[str, Alone]:
    """A lone trial is not asked, since its figures are those of the whole."""
    if len(setting.trials) < 2:
        return {}
    answers = setting.record.answers(WeighAlone)
    return {name: answers[name] for name in setting.large if name in answers}


def reaches(setting: Setting, trial: str, alone: Alone) -> bool:
    if trial in setting.lacking():
        return False
    return 2 * (alone.shortfall[0] - 2 * setting.guarded) <= MOST_GAP * setting.large[trial]


@remembered
def spread_of(setting: Setting) -> Spread:
    if setting.within:
        return spread_of(setting_of(setting.record))
    figures = {
        name: (
            each.means.values[2:4] @ DIFFERENCE,
            DIFFERENCE @ each.means.covariance[2:4, 2:4] @ DIFFERENCE,
            1 / np.sum(1 / np.maximum(each.effective[:2], 1)),
        )
        for name, each in own_figures(setting).items()
        if reaches(setting, name, each) and each.means.covariance[2:4, 2:4].any()
    }
    effects, own, sizes = np.reshape(list(figures.values()), (-1, 3)).T
    if len(figures) < 2:
        return Spread(list(figures), effects, own, 0.0)
    # A trial with few events can have a small variance by luck, and would then seem to disagree.
    variances = np.maximum(own, (own + np.average(own * sizes, weights=sizes) / sizes) / 2)
    tau2 = restricted_maximum_likelihood(effects, variances)
    return Spread(list(figures), effects, variances, float(tau2))


def trial_counts(setting: Setting) -> dict[str, float]:
    """Under random effects, a person in a large trial counts for less than one in a small one."""
    counts = borrowers_counts(setting)
    if setting.recipe.pooling != "reml" or not (spread := spread_of(setting)).tau2:
        return counts
    # By size alone, since a trial's own variance errs together with its estimate.
    noise = np.median(spread.variances * [setting.large[name] for name in spread.trials])
    shares = {
        name: 1 / (1 + spread.tau2 * max(sum(each.people), 0) / noise)
        for name, each in setting.trials.items()
    }
    most = max(shares.values())
    least = {name: min(float(each / most), counts.get(name, 1)) for name, each in shares.items()}
    return {name: max(each, _LEAST_COUNT) for name, each in least.items()}
