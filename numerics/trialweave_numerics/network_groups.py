"""A network's trials that count by their likelihoods: the small ones, and those with few events.

They are one model, as in two-stage. Each group has its own effects, and all share the covariates'
slopes and any overdispersion.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from scipy.linalg import block_diag

from trialweave_numerics.meta.newton import LONG_STRIDE, newton, stride
from trialweave_numerics.meta.sums import Sums
from trialweave_numerics.network_rows import SiteRows
from trialweave_numerics.networks import Contrasts, differences, pieces
from trialweave_protocol.operations.arms import ArmScores, Group
from trialweave_protocol.wire import Floats

_PRIOR_PEOPLE = 20  # what the unit is worth, beside the small trials' own residual variance
_SLOPE_RIDGE = 0.1  # which matters only where the trials are too few to give the slopes
_LONG_STEP = 0.3  # a log ratio's step squared, in standard errors: over twice what it misses by


class Groups:
    def __init__(self, sites: SiteRows, request: ArmScores, total: Floats, noise: Floats) -> None:
        assert request.together
        self.sites, self.request, point = sites, request, request.together
        sums, blur = (Sums.of(request.unpack(each)[1], point) for each in (total, noise))
        basis, width = point.basis, len(point.basis)
        # No trial is in two groups, so any information between them is noise.
        shared = block_diag(*(np.ones((len(each.arms) - 1,) * 2) for each in request.groups))
        shared = np.pad(shared, (0, len(request.spreads)), constant_values=1)
        spreads = np.append(np.zeros(request.effects), request.spreads) / point.dispersion**0.5
        ridge = _SLOPE_RIDGE * basis.T * spreads**2
        sums = sums._replace(
            score=sums.score - ridge @ point.coefficients,
            information=sums.information * shared + ridge @ basis,
        )
        blur = blur._replace(information=blur.information * shared)
        moments = sites.moments if point.overdispersion_parts else None
        solved = newton(point, sums, blur, width, range(width), moments)

        self.coefficients = point.coefficients + basis @ solved.step
        self.overdispersion, dispersion = solved.overdispersion or 0.0, solved.dispersion
        if point.has_squares:
            dispersion += (1 - dispersion) * _PRIOR_PEOPLE / (solved.spare + _PRIOR_PEOPLE)
        moves, raw = basis @ solved.inverse, np.linalg.inv(basis)
        self._covariance = dispersion * moves @ basis.T + moves * solved.noise @ moves.T
        self._information = raw.T @ solved.information @ raw

        self._stride = 2 * abs(np.log(dispersion)) if moments else 0.0
        # A linear model's step is exact, but for the noise in the information.
        if noise.any() or not point.has_squares:
            ends = point.coefficients * spreads, self.coefficients * spreads
            self._stride = max(self._stride, stride(*ends, point.has_squares))

    def _effects(self, group: Group) -> Iterator[tuple[Floats, Contrasts]]:
        """For each set of its arms that information links, their contrasts and the estimate."""
        every = np.zeros((len(group.arms) - 1, len(self.coefficients)))
        every[:, self.request.columns(group)] = np.eye(len(every))
        to_arms, by_arm = differences(len(group.arms)).T @ every, np.pad(every, ((1, 0), (0, 0)))
        links = np.abs(to_arms @ self._information @ to_arms.T)
        arms = [self.sites.arms[arm] for arm in group.arms]
        linked = np.argwhere(np.triu(links > 1e-9 * max(links.max(), 1e-3), 1))
        for piece in pieces([arms[a], arms[b]] for a, b in linked):
            own = [place for place, arm in enumerate(arms) if arm in piece]
            to = differences(len(own)) @ by_arm[own]
            names = tuple(arms[place] for place in own)
            yield to, Contrasts(names, to @ self.coefficients, to @ self._covariance @ to.T)

    def fell_short(self, further: ArmScores) -> bool:
        """Whether that request starts so far on that its total would matter."""
        point = self.request.together
        assert point
        assert further.together
        step = further.together.coefficients - point.coefficients
        moved = [
            gap**2 > max(_LONG_STEP * variance**0.5, variance)
            for group in (() if point.has_squares else self.request.groups)
            for to, effects in self._effects(group)
            for gap, variance in zip(to @ step, np.diag(effects.covariance), strict=True)
        ]
        # A few tiny trials' slopes are all chance, and the network hardly feels them.
        people = sum(self.sites.sizes[n] for each in self.request.groups for n in each.trials)
        return self._stride * np.max(people / self.sites.in_all.clip(1)) > LONG_STRIDE or any(moved)

    def with_rows(self, rows: dict[str, Contrasts]) -> list[Contrasts]:
        """The rows, with each group as one estimate. An average has only a share of τ²."""
        sites, together, left = self.sites, [], dict(rows)
        for group in self.request.groups:
            sizes = np.array([sites.sizes[name] for name in group.trials])
            for _, effects in self._effects(group):
                people = sizes[:, np.isin(sites.arms, effects.arms)].sum(axis=1)
                average = replace(effects, share=float(people @ people / people.sum() ** 2))
                if not group.rare:
                    together.append(average)
                # Without information on one of their arms, the rows must do.
                elif len(effects.arms) == len(group.arms):
                    together.append(replace(average, trials=len(group.trials)))
                    left = {name: each for name, each in left.items() if name not in group.trials}
        return [*left.values(), *together]
