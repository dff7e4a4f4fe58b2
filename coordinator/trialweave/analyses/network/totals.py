"""What one masked total adds to the trials' blurred rows."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from trialweave.analyses.federation import Summed
from trialweave_numerics.derivations.arms import SiteRows, score_of
from trialweave_numerics.networks import Contrasts, differences, pieces
from trialweave_protocol.operations.arms import ArmScores
from trialweave_protocol.wire import Floats

_LEAST_INFORMATION = 1e-9


def with_total(
    sites: SiteRows, request: ArmScores, total: Summed
) -> tuple[dict[str, Contrasts], list[Contrasts]]:
    """The rows with less noise, and the small trials together."""
    ends = np.cumsum(request.layout())[:-1]
    scores, small, pairs = map(Summed, np.split(total.values, ends), np.split(total.noise, ends))
    sharpened = _sharpened(sites, request, scores) if request.with_rows else {}
    together = _small_trials(sites, request, small, pairs.values) if request.small else ()
    return sites.contrasts | sharpened, list(together)


def _sharpened(sites: SiteRows, request: ArmScores, total: Summed) -> dict[str, Contrasts]:
    """The total has one trial's noise, and the same sum of the rows has every trial's.

    Their gap therefore measures the rows' noise, and each row loses its expected part of it.
    """
    arms, gap, variance, shared = list(request.arms), total.values, np.diag(total.noise**2), {}
    for name in request.with_rows:
        score, slopes = score_of(request, sites.contrasts[name], sites.people(name))
        shared[name] = sites.noise(name) @ slopes[arms].T
        gap, variance = gap - score[arms], variance + slopes[arms] @ shared[name]
    step = request.unit * np.linalg.solve(variance, gap)
    return {
        name: replace(sites.contrasts[name], values=sites.contrasts[name].values + each @ step)
        for name, each in shared.items()
    }


def _small_trials(
    sites: SiteRows, request: ArmScores, scores: Summed, pairs: Floats
) -> Iterator[Contrasts]:
    """One step from the pooled effects. Their average has only a share of τ²."""
    arms = [sites.arms[arm] for arm in request.arms]
    sizes = np.array([sites.sizes[name][list(request.arms)] for name in request.small])
    weights = np.zeros((len(arms), len(arms)))
    weights[np.triu_indices(len(arms), 1)] = pairs
    # Only where some trial has both arms is a pair's information more than noise.
    weights = (weights + weights.T) * (sizes.T @ sizes > 0)
    weights[weights < _LEAST_INFORMATION] = 0
    information = np.diag(weights.sum(axis=1)) - weights
    for piece in pieces([arms[a], arms[b]] for a, b in np.argwhere(weights)):
        own = [place for place, arm in enumerate(arms) if arm in piece]
        to_first, inverse = (
            differences(len(own)),
            np.linalg.pinv(information[np.ix_(own, own)], 1e-12),
        )
        step = to_first @ inverse
        values = to_first @ np.array(request.effects)[list(request.arms)][own]
        covariance = step @ to_first.T + (step * scores.noise[own] ** 2) @ step.T
        people = sizes[:, own].sum(axis=1)
        yield Contrasts(
            tuple(arms[place] for place in own),
            request.unit * (values + step @ scores.values[own]),
            request.unit**2 * covariance,
            float(people @ people / people.sum() ** 2),
        )
