"""What one masked total adds to the trials' blurred rows."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from trialweave.analyses.federation import Summed
from trialweave.analyses.network.pooling import RemovedNoise, without_noise
from trialweave_numerics.derivations.arms import score_of
from trialweave_numerics.network_rows import SiteRows
from trialweave_numerics.networks import Contrasts, differences, is_covariance, pieces
from trialweave_protocol.operations.arms import ArmPoint, ArmScores
from trialweave_protocol.wire import Flags, Floats

_LEAST_INFORMATION = 1e-9
_EVIDENT = 3.5  # a pair's information or a further variance, in its noise's standard deviations
_PRIOR_PEOPLE = 20  # what the unit is worth, beside the small trials' own residual variance


class Step(NamedTuple):
    """One piece's effects, one step of Newton's method from a point."""

    effects: Contrasts  # with the variance from sampling alone
    noise: Floats
    explained: float  # of the sum of squares


class Totals:
    def __init__(self, sites: SiteRows, request: ArmScores, total: Summed) -> None:
        self.sites, self.request = sites, request
        ends = np.cumsum(list(map(len, request.blocks())))
        *self._blocks, (further, blur) = map(Summed, *(np.split(each, ends) for each in total))
        self._further = further * (further > _EVIDENT * blur)

    def sharpened(self) -> tuple[dict[str, Contrasts], RemovedNoise]:
        """The total has one trial's noise, and the same sum of the rows has every trial's.

        Their gap therefore measures the rows' noise, and each row loses its expected part of it.
        """
        sites, request, total = self.sites, self.request, self._blocks[0]
        if not request.with_rows:
            return sites.contrasts, ()
        arms, gap, variance, shared = list(request.arms), total.values, np.diag(total.noise**2), {}
        for name in request.with_rows:
            row = sites.contrasts[name]
            # The total weighs a trial by its exact variance, which has none of its row's noise.
            # With few events that noise also moves the variance, and taking it out gives a bias.
            if sites.rows.family == "linear":
                noise = request.overall.unit**2 * sites.noise(name)
                row = replace(row, covariance=without_noise(row.covariance, noise))
            score, slopes, *_ = score_of(request.overall, sites.arms, row, sites.people(name))
            shared[name] = sites.noise(name) @ slopes[arms].T
            gap, variance = gap - score[arms], variance + slopes[arms] @ shared[name]
        whitening = request.overall.unit * np.linalg.inv(np.linalg.cholesky(variance))
        roots = {name: each @ whitening.T for name, each in shared.items()}
        step = whitening @ gap / request.overall.unit
        rows = sites.contrasts | {
            name: replace(sites.contrasts[name], values=sites.contrasts[name].values + root @ step)
            for name, root in roots.items()
        }
        return rows, [(rows[name], root) for name, root in roots.items()]

    def small_trials(self) -> list[Contrasts]:
        """Together. Their average has only a share of τ²."""
        sites, request = self.sites, self.request
        if not request.small:
            return []
        sizes = np.array([sites.sizes[name] for name in request.small])
        steps = list(self._steps(self._blocks[1], request.overall, sizes > 0, evident=0))
        dispersion = 1.0
        if sites.rows.family == "linear":
            squares = self._blocks[1].values[-1] - sum(each.explained for each in steps)
            spare = sizes.sum() - len(sizes) - sum(len(each.effects.values) for each in steps)
            dispersion = (max(squares, 0) + _PRIOR_PEOPLE) / (max(spare, 0) + _PRIOR_PEOPLE)
        together = []
        for effects, noise, _ in steps:
            people = sizes[:, np.isin(sites.arms, effects.arms)].sum(axis=1)
            share = float(people @ people / people.sum() ** 2)
            covariance = dispersion * effects.covariance + noise
            together.append(replace(effects, covariance=covariance, share=share))
        return together

    def with_rare_events(self, rows: dict[str, Contrasts]) -> list[Contrasts]:
        """The rows, with each group that has few events as one estimate from its scores."""
        sites, together, left = self.sites, [], dict(rows)
        for group, block in zip(self.request.rare, self._blocks[2:], strict=False):
            arms = rows[group[0]].arms
            has = np.isin(sites.arms, arms)[None]
            for effects, noise, _ in self._steps(block, self.request.overall, has, evident=0):
                # Noise can take all of an arm's information, and the rows must then do.
                if len(effects.arms) == len(arms):
                    people = np.array([sites.people(name).sum() for name in group])
                    share = float(people @ people / people.sum() ** 2)
                    covariance = effects.covariance + noise
                    together.append(
                        replace(effects, covariance=covariance, share=share, trials=len(group))
                    )
                    left = {name: each for name, each in left.items() if name not in group}
        return [*left.values(), *together]

    def part(self, part: int, reference: str) -> tuple[Step, float] | None:
        """Of the moderated model, for the arms linked to the reference, and its squares left."""
        block, sites = self._blocks[part - len(self.request.points)], self.sites
        further = np.zeros(len(block.noise))
        count = len(self.request.arms)
        # One person moves the arms' scores in opposite ways, which doubles a contrast's variance.
        further[:count] = 2 * self._further[part * count :][:count]
        block = Summed(block.values, np.sqrt(block.noise**2 + further))
        has = [np.isin(sites.arms, sites.contrasts[name].arms) for name in self.request.moderated]
        steps = list(self._steps(block, self.request.points[part], np.array(has), _EVIDENT))
        left = block.values[-1] - sum(each.explained for each in steps)
        return next(((each, left) for each in steps if reference in each.effects.arms), None)

    def _steps(self, block: Summed, point: ArmPoint, has: Flags, evident: float) -> Iterator[Step]:
        """`has` says which arms each trial in the block has."""
        present = list(self.request.arms)
        arms, count = [self.sites.arms[arm] for arm in present], len(present)
        weights, blur = np.zeros((2, count, count))
        for matrix, figures in zip((weights, blur), block, strict=True):
            matrix[np.triu_indices(count, 1)] = figures[count:-1]
        # Only where some trial has both arms is a pair's information more than noise.
        weights = (weights + weights.T) * (has[:, present].T @ has[:, present])
        links = weights > np.maximum(evident * (blur + blur.T), _LEAST_INFORMATION)
        for piece in pieces([arms[a], arms[b]] for a, b in np.argwhere(links)):
            own = [place for place, arm in enumerate(arms) if arm in piece]
            information, to_first = _laplacian(weights[np.ix_(own, own)]), differences(len(own))
            if not is_covariance(information[1:, 1:], len(own) - 1):
                information = _laplacian((weights * links)[np.ix_(own, own)])
            step, scores = to_first @ np.linalg.pinv(information, 1e-12), block.values[own]
            change, covariance = step @ scores, step @ to_first.T
            values = to_first @ np.array(point.effects)[present][own] + change
            yield Step(
                Contrasts(
                    tuple(arms[p] for p in own), point.unit * values, point.unit**2 * covariance
                ),
                point.unit**2 * (step * block.noise[own] ** 2) @ step.T,
                float(change @ information[1:, 1:] @ change),
            )


def _laplacian(weights: Floats) -> Floats:
    return np.diag(weights.sum(axis=1)) - weights
