"""How closely the weights match each feature and each rare level, once the terms are matched."""

import numpy as np

from trialweave_numerics.transport.noisy_products import inverse_of
from trialweave_numerics.transport.setting import Setting
from trialweave_protocol.wire import Flags, Floats

# The prior variance of the log density ratio beyond its linear part, shared among the features.
_CURVATURE = 0.1
_TUNING_PENALTIES = (30, 3, 1, 0.3, 0.1, 0.03, 0.01, 0.001)


def _beyond(covariance: Floats, firm: Flags, loose: Flags) -> tuple[Floats, Floats]:
    """The loose columns' slopes on the firm ones, and the variances that those leave."""
    between = covariance[firm][:, loose]
    slopes = inverse_of(covariance[firm][:, firm]) @ between
    return slopes, (np.diag(covariance)[loose] - np.sum(slopes * between, axis=0)).clip(1e-8)


def adaptive_penalties(
    gaps: Floats, covariance: Floats, penalties: Floats, loose: Flags, doubt: float, errors: Floats
) -> Floats:
    """Match a column closely where it is plainly out of balance, and loosely otherwise.

    The outcome models catch the columns that matter much, and these weights the columns that
    differ much. Only one that does neither is missed, and its bias is the product of both.
    """
    firm, penalties = penalties == 0, penalties.copy()
    slopes, variances = _beyond(covariance, firm, loose)
    chance = variances * doubt + errors[loose]
    excess = np.maximum((gaps[loose] - gaps[firm] @ slopes) ** 2 - 2 * chance, 0) / variances
    penalties[loose] = chance / (excess + _CURVATURE / loose.sum())
    return penalties


def tuned_penalties(
    setting: Setting, gaps: Floats, covariance: Floats, penalties: Floats, loose: Flags
) -> Floats:
    """The columns and the ridge with the least held-out loss. `gaps` lack one fold each."""
    firm, folds = penalties == 0, len(gaps)
    variances = np.zeros(len(loose))
    variances[loose] = _beyond(covariance, firm, loose)[1]
    held_out = folds * gaps.mean(axis=0) - (folds - 1) * gaps
    waves = [False] * len(setting.rare) + [f.kind != "product" for f in setting.features.listed]

    def loss(candidate: Floats) -> float:
        # Kullback-Leibler's, to the second order.
        used = np.isfinite(candidate)
        own = covariance[used][:, used]
        steps = gaps[:, used] @ inverse_of(own + np.diag(candidate[used]))
        return float(np.sum(steps * (steps @ own / 2 - held_out[:, used])))

    candidates = [
        np.where(columns, ridge * variances, penalties)
        for columns in (loose & ~np.array(waves), loose)
        for ridge in _TUNING_PENALTIES
    ]
    return min([penalties, *candidates], key=loss)
