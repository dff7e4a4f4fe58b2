"""Trials' blurred rows, less as much of their noise as a masked total reveals.

The total has one trial's noise, and the same sum of the rows has every trial's. Their gap therefore
measures the rows' noise, and each row loses its expected part of it.
"""

from dataclasses import replace

import numpy as np

from trialweave.analyses.federation import Summed
from trialweave.analyses.network.pooling import RemovedNoise, without_noise
from trialweave_numerics.derivations.arms import TrialScore, score_of
from trialweave_numerics.network_rows import LEAST_VARIANCE, SiteRows, of_means
from trialweave_numerics.networks import Contrasts
from trialweave_protocol.operations.arms import ArmScores
from trialweave_protocol.wire import Floats

# A row's noise, in variances of one person's residual: usually two deviations, and up to fifty.
_USUAL_NOISE, _NOISES = 4, 2 ** np.arange(1, 11.3, 1 / 32)
# A row's variance has its noise once, and 81% of it again in the residuals of shifted outcomes.
_STATED_NOISE = 1.81
_VARIANCE_BLUR = 0.8  # in the logarithm of a row's variance, where that is all noise


class Sharpening:
    """All figures are in the request's units."""

    def __init__(self, sites: SiteRows, request: ArmScores, total: Summed) -> None:
        self.sites, self.request, self.point = sites, request, request.overall
        self.figures, self.blur = (request.unpack(each)[0] for each in total)
        self.names, self.arms = request.with_rows, list(request.arms)

    def rows(self) -> tuple[dict[str, Contrasts], RemovedNoise]:
        if not self.names:
            return self.sites.contrasts, ()
        rows, removed = self._measured() if self.request.spread_parts else self._guessed()
        return self.sites.contrasts | dict(zip(self.names, rows, strict=True)), removed

    def _scores(self, rows: list[Contrasts]) -> list[TrialScore]:
        people = map(self.sites.people, self.names)
        return [score_of(self.point, self.sites.arms, *e) for e in zip(rows, people, strict=True)]

    def _moves(self, exact: list[Contrasts], noises: list[Floats]) -> tuple[Floats, list[Floats]]:
        """The gap as standard normal draws, and how far each row moves with them. The total weighs
        a row by its `exact` variance."""
        arms, scores = self.arms, self._scores(exact)
        gap = self.figures[: len(arms)] - sum(each.score[arms] for each in scores)
        shared = [noise @ each.slopes[arms].T for noise, each in zip(noises, scores, strict=True)]
        variance = np.diag(self.blur[: len(arms)] ** 2)
        variance += sum(each.slopes[arms] @ own for each, own in zip(scores, shared, strict=True))
        whitening = np.linalg.inv(np.linalg.cholesky(variance))
        return whitening @ gap, [self.point.unit * each @ whitening.T for each in shared]

    def _guessed(self) -> tuple[list[Contrasts], RemovedNoise]:
        """Of events or levels, whose counts show how much noise a row has."""
        sites, square = self.sites, self.point.unit**2
        exact = given = [sites.contrasts[name] for name in self.names]
        noises = list(map(sites.noise, self.names))
        # With few events the noise also moves the variance, and taking it out gives a bias.
        if sites.rows.family == "linear":
            exact = [
                replace(row, covariance=without_noise(row.covariance, square * noise))
                for row, noise in zip(given, noises, strict=True)
            ]
        draws, roots = self._moves(exact, noises)
        rows = [replace(r, values=r.values + o @ draws) for r, o in zip(given, roots, strict=True)]
        return rows, list(zip(rows, roots, strict=True))

    def _measured(self) -> tuple[list[Contrasts], RemovedNoise]:
        """A row's noise follows the outcome's whole spread, of which covariates or the time at risk
        can explain nearly all. So the rows take the total's variance and heterogeneity too."""
        exact, noises = self._variances()
        draws, roots = self._moves(exact, noises)
        rows = [replace(r, values=r.values + o @ draws) for r, o in zip(exact, roots, strict=True)]
        scores, square = self._scores(rows), self.point.unit**2
        pairs = list(zip(scores, noises, strict=True))
        before = sum(np.vdot(each.slopes @ noise, each.slopes) for each, noise in pairs)
        removed = sum(each.slopes @ root for each, root in zip(scores, roots, strict=True))
        left = 1 - np.square(removed).sum() / square / before
        return [
            replace(row, values=values, covariance=row.covariance + left * square * noise)
            for row, values, noise in zip(
                rows, self._spread(rows, scores, noises, left), noises, strict=True
            )
        ], ()

    def _variances(self) -> tuple[list[Contrasts], list[Floats]]:
        """The rows with their likely exact covariances, and their noise. Its size is that at which
        they have the total's variance, and a rough variance is drawn towards the others'."""
        sites, square = self.sites, self.point.unit**2
        people = list(map(sites.people, self.names))
        sizes, stated = np.array([n.sum() for n in people]), [*map(sites.variance_in, self.names)]
        excess = _STATED_NOISE * np.outer(_NOISES, [np.sum(n**-2) / np.sum(1 / n) for n in people])
        logs = np.log(np.divide(stated, square) / (1 + excess))
        blurs = np.square(_VARIANCE_BLUR * excess / (1 + excess))
        gaps = logs - (logs @ sizes / sizes.sum())[:, None]
        # Their real differences, as far as these are a standard error beyond the blur's.
        chance = 1 + np.sqrt(2 / len(sizes))
        apart = np.mean(gaps**2 - chance * blurs, axis=1, keepdims=True).clip(2 / sizes)
        variances = np.exp(logs - gaps * blurs / (blurs + apart))
        misses = (np.log(variances + LEAST_VARIANCE) @ sizes - self.figures[-2]) / self.blur[-2]
        best = np.argmin(misses**2 + np.log(_NOISES / _USUAL_NOISE) ** 2)
        rows, noises = [], []
        for place, name in enumerate(self.names):
            row, more, usual = sites.contrasts[name], excess[best, place], of_means(people[place])
            exact = (row.covariance / stated[place] + more * usual) / (1 + more)
            rows.append(replace(row, covariance=square * variances[best, place] * exact))
            noises.append(variances[best, place] * exact * more / _STATED_NOISE)
        return rows, noises

    def _spread(
        self, rows: list[Contrasts], scores: list[TrialScore], noises: list[Floats], left: float
    ) -> list[Floats]:
        """Their values, as far about their own fit as the exact ones are likely to be, with the
        share of their noise that is `left`."""
        unit, counts = self.point.unit, [len(row.values) for row in rows]
        ends, roots = np.cumsum(counts)[:-1], [np.linalg.cholesky(e.weights).T for e in scores]
        pairs = list(zip(roots, rows, strict=True))
        values = np.concatenate([root @ row.values / unit for root, row in pairs])
        design = np.vstack([root @ row.design(self.sites.arms) for root, row in pairs])
        hat = np.linalg.pinv(design, 1e-9)
        residuals, spare = values - design @ (hat @ values), 1 - np.sum(design.T * hat, axis=0)
        if (df := spare.sum()) < 0.5:
            return [row.values for row in rows]
        noise, own = np.repeat(
            [
                [np.vdot(each.weights, part) / len(part) for part in (n, row.covariance / unit**2)]
                for each, n, row in zip(scores, noises, rows, strict=True)
            ],
            counts,
            axis=0,
        ).T
        # What the rows alone say of the exact sum of squares, and then the total.
        squares, added = residuals @ residuals, spare @ noise
        real = own + max(squares - added - spare @ own, 0) / df
        kept = real / (real + noise)
        expected = residuals**2 @ kept**2 + spare @ (kept * noise)
        doubt = (2 * spare * kept * noise + 4 * (kept * residuals) ** 2) @ (kept * noise)
        shown = squares + self.figures[-1] - sum(each.squares for each in scores)
        wanted = max(expected + (shown - expected) * doubt / (doubt + self.blur[-1] ** 2), 0)
        shrunk = residuals * np.sqrt(kept)
        shrunk -= design @ (hat @ shrunk)
        shrunk *= np.sqrt((wanted + left * added) / max(shrunk @ shrunk, 1e-100))
        moved = np.split(unit * (values - residuals + shrunk), ends)
        return [np.linalg.solve(root, each) for root, each in zip(roots, moved, strict=True)]
