"""Reversed codes: a trial whose figure is far from the others', and whose mirror image is not."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import combinations

import numpy as np
from scipy.special import ndtri

from trialweave.checks.descriptions import Description
from trialweave.checks.results import Finding
from trialweave_protocol.operations.characterise import Item, items_of
from trialweave_protocol.wire import Floats

Signed = tuple[float, float]  # a figure whose sign a reversal changes, and its variance

_FALSE_ALARMS = 0.001  # for one figure over all trials, were they to vary normally
_CLEAR = 2.5  # standard errors
_CLOSER = 0.4  # the mirror image's distance from the others, as a share of the figure's own
# However alike a few trials happen to be, another may differ by this much: in proportion to the
# figure, and for shares and correlations also outright.
_LEEWAY, _EVENT_LEEWAY, _LEVEL_LEEWAY, _CORRELATION_LEEWAY = 0.25, 0.4, 0.3, 0.05
_SMALL = 40  # people; at this size the variance is doubled, since skew defeats the normal curve
_CURE = (
    "Trials can also really differ so. Check the codes, and `recode` any wrong ones in site.toml"
)


def reversal_findings(described: Sequence[Description]) -> Iterator[Finding]:
    trials = [each for each in described if each.randomised]
    if len(trials) < 2 or not (treatment := trials[0].rows.treatment):
        return
    rows, mirrored = trials[0].rows, partial(_mirrored, trials)
    items = items_of(rows)
    outcome = items[-1]
    pairs = combinations(range(rows.arms), 2)
    effects = {index for pair in pairs for index in mirrored(partial(_effect, outcome, pair), 0)}
    events = mirrored(partial(_log_odds, outcome, None), _EVENT_LEEWAY) if outcome.level else []
    shares, links = {}, {}
    for name in rows.covariates:
        first, *_, last = [item for item in items if item.variable == name] * 2
        if last.level is not None:
            shares[name] = mirrored(partial(_log_odds, last, first), _LEVEL_LEEWAY)
        links[name] = mirrored(partial(_correlation, last), _CORRELATION_LEEWAY)

    found: dict[tuple[str, str], list[str]] = defaultdict(list)
    for index, trial in enumerate(trials):
        own_shares = [name for name in shares if index in shares[name]]
        own_links = [name for name in links if index in links[name] and name not in own_shares]
        signs = [(name, "its levels' shares are") for name in own_shares]
        if index in events:
            signs.append((outcome.variable, "its share of events is"))
        elif len(own_links) + (index in effects) > 1:
            signs.append((outcome.variable, "its links with other variables are"))
        elif index in effects:
            signs.append((treatment.column, f"its effect on {outcome.variable} is"))
        else:
            signs += [(name, f"its link with {outcome.variable} is") for name in own_links]
        for sign in signs:
            found[sign] += trial.trials
    for (variable, evidence), names in found.items():
        place, others = ", ".join(names), "the other trials'"
        if len(trials) == 2:
            place, others = f"one of {place}", "the other's"
        problem = f"The codes of {variable} may be reversed at {place}: {evidence} the mirror image"
        message = f"{problem} of {others}. {_CURE}"
        yield Finding(check="codes", trials=names, variable=variable, message=message)


def _effect(outcome: Item, pair: tuple[int, int], trial: Description) -> Signed | None:
    """In standard deviations, so that a site in another unit is not taken for a reversed one."""
    arms, whole = [trial.arms[arm] for arm in pair], trial.moments(outcome.key)
    if whole is None or not all(arm.n and outcome.key in arm.moments for arm in arms):
        return None
    # A blurred share can lie outside 0 to 1.
    sd = math.sqrt(max(whole.mean * (1 - whole.mean), 0)) if outcome.level else whole.sd
    if not sd or trial.rows.cluster:
        return None
    control, treated = (arm.moments[outcome.key].mean for arm in arms)
    noise = trial.blur * (1 / sd if outcome.level else 2)
    return (treated - control) / sd, sum(1 / arm.n + (noise / arm.n) ** 2 for arm in arms)


def _log_odds(item: Item, against: Item | None, trial: Description) -> Signed | None:
    own, other = trial.moments(item.key), against and trial.moments(against.key)
    if own is None:
        return None
    counts = trial.n * own.mean, trial.n * (other.mean if other else 1 - own.mean)
    # A trial of women alone is by design.
    if min(counts) <= 0:
        return None
    return math.log(counts[0] / counts[1]), sum((1 + trial.blur**2 / n) / n for n in counts)


def _correlation(item: Item, trial: Description) -> Signed | None:
    return trial.correlations.get(item.variable)


def _mirrored(
    trials: Sequence[Description], figure: Callable[[Description], Signed | None], leeway: float
) -> list[int]:
    given = {index: own for index, each in enumerate(trials) if (own := figure(each))}
    if len(given) < 2:
        return []
    values, variances = np.array(list(given.values())).T
    variances *= [1 + _SMALL / trials[index].n for index in given]
    critical = -ndtri(_FALSE_ALARMS / len(given))
    if len(given) == 2:
        pairs = (_mirrors(i, [1 - i], values, variances, leeway, critical) for i in (0, 1))
        return list(given) if any(pairs) else []
    # Several reversed trials would hide each other, so the furthest are set aside in turn.
    order = np.argsort(np.sign(np.median(values)) * values / np.sqrt(variances)).tolist()
    for count in range(min(len(given) // 2, 3), 0, -1):
        suspects, others = order[:count], order[count:]
        if all(_mirrors(each, others, values, variances, leeway, critical) for each in suspects):
            return [list(given)[each] for each in suspects]
    return []


def _mirrors(
    own: int, others: list[int], values: Floats, variances: Floats, leeway: float, critical: float
) -> bool:
    value, variance, rest = values[own], variances[own], values[others]
    weights = 1 / variances[others]
    # DerSimonian and Laird's heterogeneity.
    excess = weights @ (rest - np.average(rest, weights=weights)) ** 2 - (len(rest) - 1)
    between = excess / (weights.sum() - weights @ weights / weights.sum()) if len(rest) > 1 else 0
    between = max(between, 0)
    weights = 1 / (variances[others] + between)
    mean, uncertainty = np.average(rest, weights=weights), 1 / weights.sum()
    spread = math.sqrt(variance + uncertainty + max(between, (_LEEWAY * mean) ** 2, leeway**2))
    return bool(
        abs(value) > _CLEAR * math.sqrt(variance)
        and abs(mean) > _CLEAR * math.sqrt(uncertainty)
        and abs(value - mean) > critical * spread
        and abs(value + mean) < min(_CLEAR * spread, _CLOSER * abs(value - mean))
    )
