"""What one masked total adds to the trials' blurred rows."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from trialweave.analyses.federation import Summed
from trialweave.analyses.network.pooling import RemovedNoise, without_noise
from trialweave_numerics.derivations.arms import score_of
from trialweave_numerics.network_rows import SiteRows
from trialweave_numerics.network_scores import Block, Step
from trialweave_numerics.networks import Contrasts
from trialweave_protocol.operations.arms import ArmScores
from trialweave_protocol.wire import Floats

_EVIDENT = 3.5  # a pair's information or a further variance, in its noise's standard deviations
# A row's noise, in variances of one person's residual: two deviations, or up to fifty.
_NOISES = 4 * 2 ** np.arange(0, 9.3, 1 / 32)

# A row's name, score and slopes at the weight that the total gives it, which is for its exact
# variance, and the covariance of its noise.
_Expected = tuple[str, Floats, Floats, Floats]


class Totals:
    def __init__(self, sites: SiteRows, request: ArmScores, total: Summed) -> None:
        self.sites, self.request = sites, request
        *self._blocks, (further, blur) = (Summed(*each) for each in request.unpack(np.array(total)))
        self._further = further * (further > _EVIDENT * blur)

    def sharpened(self) -> tuple[dict[str, Contrasts], RemovedNoise]:
        """The total has one trial's noise, and the same sum of the rows has every trial's.

        Their gap therefore measures the rows' noise, and each row loses its expected part of it.
        """
        sites, request, arms = self.sites, self.request, list(self.request.arms)
        if not request.with_rows:
            return sites.contrasts, ()
        gap, blur = (each[: len(arms)] for each in self._blocks[0])
        variance, shared = np.diag(blur**2), {}
        expected = self._measured if sites.rows.kind.has_scale else self._guessed
        for name, score, slopes, noise in expected():
            shared[name] = noise @ slopes[arms].T
            gap, variance = gap - score[arms], variance + slopes[arms] @ shared[name]
        whitening = request.overall.unit * np.linalg.inv(np.linalg.cholesky(variance))
        roots = {name: each @ whitening.T for name, each in shared.items()}
        step = whitening @ gap / request.overall.unit
        rows = sites.contrasts | {
            name: replace(sites.contrasts[name], values=sites.contrasts[name].values + root @ step)
            for name, root in roots.items()
        }
        return rows, [(rows[name], root) for name, root in roots.items()]

    def _guessed(self) -> Iterator[_Expected]:
        sites, point = self.sites, self.request.overall
        for name in self.request.with_rows:
            row, noise = sites.contrasts[name], sites.noise(name)
            # With few events the noise also moves the variance, and taking it out gives a bias.
            if sites.rows.family == "linear":
                row = replace(row, covariance=without_noise(row.covariance, point.unit**2 * noise))
            yield name, *score_of(point, sites.arms, row, sites.people(name))[:2], noise

    def _measured(self) -> Iterator[_Expected]:
        """A row's noise follows the outcome's whole spread, of which covariates or the time at risk
        can explain most. Its size is that at which the rows have the total's information."""
        sites, point, names = self.sites, self.request.overall, self.request.with_rows
        pairs, blur = (each[len(self.request.arms) :] for each in self._blocks[0])
        scores = [score_of(point, sites.arms, sites.contrasts[n], sites.people(n)) for n in names]
        people = list(map(sites.people, names))
        excess = np.outer(_NOISES, [np.sum(n**-2.0) / np.sum(1 / n) for n in people])
        # By sizes alone. A row's own variance is rough, and would tilt the weights that pool it.
        usual = sites.variance / point.unit**2 * np.array([2 * np.mean(1 / n) for n in people])
        gains = (usual + point.tau2) / (usual / (1 + excess) + point.tau2)
        gaps = gains @ [np.trace(each.information) / 2 for each in scores] - pairs.sum()
        best = np.argmin(gaps**2 / (blur @ blur) + np.log(_NOISES / _NOISES[0]) ** 2)
        for name, own, gain, more in zip(names, scores, gains[best], excess[best], strict=True):
            noise = sites.contrasts[name].covariance / point.unit**2 * more / (1 + more)
            yield name, gain * own.score, gain * own.slopes, noise

    def part(self, part: int, reference: str) -> tuple[Step, float] | None:
        """Of the moderated model, for the arms linked to the reference, and its squares left."""
        sites, point, present = self.sites, self.request.points[part], list(self.request.arms)
        arms = [sites.arms[arm] for arm in present]
        has = [np.isin(arms, sites.contrasts[name].arms) for name in self.request.moderated]
        block = Block.of(*self._blocks[part - len(self.request.points)], np.array(has))
        # One person moves the arms' scores in opposite ways, which doubles a contrast's variance.
        further = 2 * self._further[part * len(arms) :][: len(arms)]
        block = block._replace(noise=block.noise + np.diag(further))
        steps = list(block.steps(arms, np.array(point.effects)[present], point.unit, _EVIDENT))
        left = block.squares - sum(each.explained for each in steps)
        return next(((each, left) for each in steps if reference in each.effects.arms), None)
