"""An ordinal outcome's distribution in each arm, and the odds ratio at each cut."""

import numpy as np
from scipy.special import chdtrc

from trialweave.analyses.federation import Federation, Summed
from trialweave.analyses.results import Estimate
from trialweave.analyses.steps import Steps
from trialweave_numerics.derivations import derive
from trialweave_protocol.operations.levels import SumLevels
from trialweave_protocol.policies import OVERALL_FIGURES
from trialweave_protocol.wire import Floats, Wire

_FEWEST_FOR_THE_TEST = 5  # people of each arm, on each side of a cut
_EVIDENT = 2  # deviations of its noise, by which a blurred count must be above none


class Distribution(Wire):
    """Shares are averages over trials, with the same weights for both arms."""

    names: tuple[str, ...]
    control: tuple[float, ...]
    treated: tuple[float, ...]
    people: tuple[int, int]  # the controls, and the treated
    blurred: bool
    # By level, the unadjusted log odds ratio of being at it or higher. Mantel and Haenszel's.
    cuts: dict[str, Estimate] = {}
    proportional_p: float | None = None  # that those are all the same


def level_table(federation: Federation) -> Steps[Distribution | None]:
    """None for any other outcome, or where the people are too few for so many levels."""
    if not any(each.kind is SumLevels for each in federation.permits):
        return None
    permit, roster = federation.permit(SumLevels), federation.roster
    request, trials = derive(federation, permit), roster.answering(permit)
    policy, people = roster.policy(permit), roster.people(permit.rows, trials)
    if request.about_outcome() > policy.room(people) + OVERALL_FIGURES:
        return None
    summed = yield from federation.add_up(SumLevels)
    sizes = np.array([each.analysed(policy.guarded) for each in trials.values()], dtype=float)
    sizes = sizes[sizes.all(axis=1)]
    assert request.rows.outcome
    names = request.rows.outcome.level_names
    table = summed.values[: 2 * len(names)].reshape(2, -1).clip(0)
    if not (len(sizes) and table.any(axis=1).all()):
        return None
    control, treated = (table / table.sum(axis=1, keepdims=True)).tolist()
    # People of one cluster are alike, which these variances cannot show.
    cuts, p = ({}, None) if request.rows.cluster else _cuts(names, summed, sizes)
    return Distribution(
        names=names,
        control=control,
        treated=treated,
        people=sizes.sum(axis=0).round().tolist(),
        blurred=policy.guarded,
        cuts=cuts,
        proportional_p=p,
    )


def _cuts(
    names: list[str], summed: Summed, sizes: Floats
) -> tuple[dict[str, Estimate], float | None]:
    (table, overlaps), (noise, overlap_noise) = (
        np.split(each, [2 * len(names)]) for each in summed
    )
    table, noise = table.reshape(2, -1), noise.reshape(2, -1)
    lower = np.tri(len(names) - 1, len(names))
    below, above = table @ lower.T, table @ (1 - lower).T
    blurs = np.sqrt([noise**2 @ lower.T, noise**2 @ (1 - lower).T])
    known = (np.array([below, above]) > _EVIDENT * blurs + 1e-9).all(axis=(0, 1))
    lower, below, above = lower[known], below[:, known], above[:, known]
    weight, shares = table.sum() / 2, above / (below + above)

    crude = weight * shares[::-1] * (1 - shares)
    sums = crude
    if len(overlaps):
        # How far the trials' own shares go together, which would dilute a ratio of their averages.
        alike = overlaps[known] - weight * (shares - 0.5).prod(axis=0)
        if overlap_noise.any():
            alike *= alike**2 / (alike**2 + overlap_noise[known] ** 2)
            alike = np.minimum(alike, 0.75 * crude.min(axis=0))
        sums = crude - alike
    finite = (sums > 1e-9 * weight).all(axis=0)
    ratios = np.log(sums[0].clip(1e-300) / sums[1].clip(1e-300))

    # Woolf's covariance, for the number of people that the weighted arms are worth.
    weights = sizes.prod(axis=1) / sizes.sum(axis=1)
    worth, covariance = (
        weights.sum() ** 2 / (weights**2 @ (1 / sizes)),
        np.zeros((known.sum(),) * 2),
    )
    for arm, own in enumerate(shares):
        covariance += 1 / (
            worth[arm] * np.maximum.outer(own, own) * (1 - np.minimum.outer(own, own))
        )
        slopes = ((1 - lower) / above[arm, :, None] - lower / below[arm, :, None]) * noise[arm]
        covariance += slopes @ slopes.T
    widening = np.sqrt(crude.sum(axis=0) / sums.sum(axis=0).clip(1e-300))
    covariance *= np.outer(widening, widening)

    labels = np.array(names[1:])[known].tolist()
    cuts = {labels[k]: Estimate.of(ratios[k], covariance[k, k]) for k in np.flatnonzero(finite)}
    tested = finite & (np.minimum(below, above).min(axis=0) >= _FEWEST_FOR_THE_TEST)
    return cuts, _all_equal(ratios[tested], covariance[np.ix_(tested, tested)])


def _all_equal(values: Floats, covariance: Floats) -> float | None:
    """Wald's test. The two cuts about an empty level are one."""
    steps = np.diff(np.eye(len(values)), axis=0)
    steps = steps[np.diag(steps @ covariance @ steps.T) > 1e-9 * covariance.max(initial=0)]
    if not len(steps):
        return None
    gaps = steps @ values
    return float(chdtrc(len(gaps), gaps @ np.linalg.solve(steps @ covariance @ steps.T, gaps)))
