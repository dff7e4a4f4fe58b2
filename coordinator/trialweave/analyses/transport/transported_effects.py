"""Carrying all the trials to one population: the whole target, or a subgroup of it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import count

import numpy as np

from trialweave.analyses.federation import Federation
from trialweave.analyses.steps import Steps, together
from trialweave_numerics.transport import regressions, tilting
from trialweave_numerics.transport.averages import weigh_request
from trialweave_numerics.transport.setting import Setting
from trialweave_protocol.operations.base import TotalRequest
from trialweave_protocol.operations.membership import Tilt
from trialweave_protocol.operations.weigh import AverageArms, FitArms, Weigh, Weighed
from trialweave_protocol.permits import Permit
from trialweave_protocol.wire import Floats

# That of a share of 4%. A rare level has further noise, which would be many of its own deviations.
_LEAST_LEVEL_SPREAD = 0.2


@dataclass(frozen=True)
class Carried:
    setting: Setting
    request: Weigh
    totals: Weighed
    noise: Weighed

    @property
    def n(self) -> int:
        return max(round(self.totals.people[0]), 1)

    @property
    def mass(self) -> float:
        return float(max(self.totals.people[1], self.noise.people[1], 1e-100))

    @property
    def effective_size(self) -> int:
        squares = max(self.totals.people[2], self.noise.people[2], 1e-200)
        return min(round(self.mass**2 / squares), self.n)

    @property
    def effective_arms(self) -> Floats:
        return self.totals.arms[0] ** 2 / np.maximum(
            self.totals.arms[1], self.noise.arms[1] + 1e-200
        )

    @cached_property
    def weights(self) -> dict[str, float]:
        """Each large trial's share."""
        own = self.totals.trials.clip(0)
        small = len(self.setting.trials) > len(own)
        shares = own / max(own.sum(), self.mass * small, 1e-100)
        return dict(zip(self.request.sizes, shares.tolist(), strict=True))

    @property
    def concentration(self) -> float:
        """The sum of all the trials' squared shares, with the small ones taken as alike."""
        shares = np.array(list(self.weights.values()))
        small = max(len(self.setting.trials) - len(shares), 1)
        return float(shares @ shares + (1 - shares.sum()) ** 2 / small)

    @property
    def arm_masses(self) -> Floats:
        return np.maximum(self.totals.arms[0], self.noise.arms[0] + 1e-100)

    @property
    def arm_means(self) -> Floats:
        """Arms × terms, under the weights."""
        features = self.request.features
        return features.centres + features.scales * self.totals.terms / self.arm_masses[:, None]

    @property
    def weighted_means(self) -> Floats:
        shares = self.arm_masses * [1 - self.request.chance, self.request.chance]
        return np.average(self.arm_means, axis=0, weights=shares)

    @property
    def target_means(self) -> Floats:
        features, means = self.request.features, tilting.target_of(self.setting).means.mean(axis=0)
        return features.centres + features.scales * means[1 : 1 + len(features.scales)]

    @property
    def gaps(self) -> Floats:
        """What weighting leaves between the two, in standard deviations, beyond any noise."""
        features, noise = self.request.features, tilting.target_of(self.setting).noise
        own = self.noise.terms / self.arm_masses[:, None]
        error = features.scales * np.hypot(own, noise[1 : 1 + len(features.scales)])
        means = self.arm_means if self.setting.recipe.by_arm else self.weighted_means
        gaps = (np.abs(self.target_means - means) - 3 * error).clip(0).max(axis=0)
        spreads, levels = self.setting.comparison.spreads, self.setting.comparison.levels
        return gaps / np.maximum(spreads, levels * _LEAST_LEVEL_SPREAD) * ~self.setting.fixed


def carry(federation: Federation, setting: Setting) -> Steps[Carried]:
    def iterate(
        permits: Callable[[int], list[Permit]], finished: Callable[[Setting, int], bool]
    ) -> Steps[None]:
        for step in count():
            yield from together(*(federation.add_up(TotalRequest, p, step) for p in permits(step)))
            if finished(setting, step + 1):
                return

    def tilts(step: int) -> list[Permit]:
        target = not setting.recipe.table and (not step or setting.recipe.logistic)
        return [setting.permit(Tilt, side) for side in (False, True)[: 1 + target]]

    yield from together(
        iterate(tilts, tilting.finished),
        iterate(lambda _: [setting.permit(FitArms)], regressions.finished),
    )
    if not setting.recipe.table:
        yield from federation.add_up(AverageArms, setting.permit(AverageArms, True))
    summed = yield from federation.add_up(Weigh, setting.permit(Weigh))
    request = weigh_request(setting)
    return Carried(setting, request, *map(request.read, summed))
