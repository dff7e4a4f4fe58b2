"""One file at two sites: trials whose figures differ by their noise alone, as no two samples do."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import combinations

import numpy as np
from scipy.special import chdtri, gammaln

from trialweave.checks.descriptions import Description
from trialweave.checks.results import Finding
from trialweave_protocol.operations.characterise import items_of

_FALSE_ALARMS = 0.002  # over all pairs, were the trials all drawn from one population
_MISSED = 1e-3
_EXACT = 0.3  # stands for the noise where there is none, since counts are whole numbers
_SAME_SIZE = 4  # standard deviations of the noise

# By figure: its value, one person's part in it, and its standard error.
_Figures = dict[tuple[str, int], tuple[float, float, float]]


def twin_findings(described: Sequence[Description]) -> Iterator[Finding]:
    single = [each for each in described if each.overview]
    pairs = [(a, b) for a, b in combinations(single, 2) if a.role == b.role and _same_size(a, b)]
    figures = {each.name: _figures(each) for each in single} if pairs else {}
    groups: dict[str, list[str]] = defaultdict(list)
    firsts: dict[str, str] = {}
    for a, b in pairs:
        blur = math.hypot(max(a.blur, _EXACT), max(b.blur, _EXACT))
        if _log_chance(figures[a.name], figures[b.name], blur) < math.log(
            _FALSE_ALARMS / len(pairs)
        ):
            firsts[b.name] = firsts.setdefault(a.name, a.name)
    for name, first in firsts.items():
        groups[first].append(name)
    for trials in groups.values():
        message = (
            f"{' and '.join(trials)} are too alike to be different people: they seem to hold "
            "duplicates of the same rows, which would count twice. Give each file to one site only"
        )
        yield Finding(check="duplicates", trials=trials, message=message)


def _same_size(a: Description, b: Description) -> bool:
    assert a.overview
    assert b.overview
    slack = 0 if a.overview.exact and b.overview.exact else _SAME_SIZE * math.sqrt(2)
    return all(
        abs(x - y) <= slack for x, y in zip(a.overview.people, b.overview.people, strict=True)
    )


def _figures(trial: Description) -> _Figures:
    figures: _Figures = {}
    firsts = {
        (name, each.level_names[0]) for name, each in trial.rows.covariates.items() if each.levels
    }
    for item in items_of(trial.rows):
        whole = trial.moments(item.key)
        for index, arm in enumerate(trial.arms):
            own, n = arm.moments.get(item.key), arm.known(item.variable)
            if own is None or whole is None or n < 1 or item[:2] in firsts:
                continue
            if item.level is None:
                part, sd = 2 * (whole.sd or 0), own.sd or 0
            else:
                part, sd = 1, math.sqrt(max(own.mean * (1 - own.mean), 0))
            figures[item.key, index] = own.mean, part / n, sd / math.sqrt(n)
    for name, (value, variance) in trial.correlations.items():
        people = max(sum(arm.known(name) for arm in trial.arms), 1)
        # The noise in the outcome's SD, by which it was divided, counts too.
        part = math.sqrt(max(variance - 1 / people, 0) + (1 + (4 * value) ** 2) / people**2)
        figures[name, -1] = value, part, 1 / math.sqrt(people)
    return figures


def _log_chance(first: _Figures, second: _Figures, blur: float) -> float:
    """That two samples of one population would be as close as these."""
    shared = [(*first[key], *second[key]) for key in first if key in second]
    a, part, error, b, other_part, other_error = np.reshape(shared, (-1, 6)).T
    noise, errors = blur * np.maximum(part, other_part), np.hypot(error, other_error)
    telling = errors > noise
    if not (count := int(telling.sum())):
        return 0
    distance = np.sum(((a - b)[telling] / noise[telling]) ** 2)
    if distance > chdtri(count, _MISSED):
        return 0
    # The volume of a ball of that radius, times the greatest density of the samples' differences.
    radius = max(distance, count / 2)
    volume = count / 2 * math.log(radius / 2) - gammaln(count / 2 + 1)
    return float(volume - np.log(np.hypot(errors, noise)[telling] / noise[telling]).sum())
