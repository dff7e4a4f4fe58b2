"""Each part of a network's moderated model from the masked total, by one step."""

from typing import NamedTuple

import numpy as np

from trialweave.analyses.federation import Summed
from trialweave_numerics.meta.newton import EVIDENT
from trialweave_numerics.network_rows import SiteRows
from trialweave_numerics.networks import Contrasts, differences, is_covariance, pieces
from trialweave_protocol.operations.arms import ArmScores
from trialweave_protocol.wire import Floats


class Totals(NamedTuple):
    sites: SiteRows
    request: ArmScores
    total: Summed

    def part(self, part: int, reference: str) -> tuple[Contrasts, float] | None:
        """The effects of the arms that information links to the reference, and the squares left."""
        sites, point, present = self.sites, self.request.points[part], list(self.request.arms)
        arms, count = [sites.arms[arm] for arm in present], len(present)
        _, _, *blocks, last = self.request.unpack(np.array(self.total))
        (values, noise), (further, blur) = blocks[part], last[:, part * count :][:, :count]
        # One person moves the arms' scores in opposite ways, which doubles a contrast's variance.
        variances = noise[:count] ** 2 + 2 * further * (further > EVIDENT * blur)
        pairs = np.zeros((2, count, count))
        pairs[:, *np.triu_indices(count, 1)] = values[count:-1], noise[count:-1]
        # Unless some trial has both arms, a pair's information is noise.
        has = np.array([np.isin(arms, sites.contrasts[n].arms) for n in self.request.moderated])
        weights, blur = (pairs + pairs.transpose(0, 2, 1)) * (has.T @ has)
        links, left, found = weights > np.maximum(EVIDENT * blur, 1e-9), values[-1], None
        for piece in pieces([arms[a], arms[b]] for a, b in np.argwhere(links)):
            own = [place for place, arm in enumerate(arms) if arm in piece]
            among, to_first = np.ix_(own, own), differences(len(own))
            information = _laplacian(weights[among])
            if not is_covariance(information[1:, 1:], len(own) - 1):
                information = _laplacian((weights * links)[among])
            step = to_first @ np.linalg.pinv(information, 1e-12)
            change = step @ values[own]
            left -= change @ information[1:, 1:] @ change
            if reference in piece:
                effects = to_first @ np.array(point.effects)[present][own] + change
                covariance = step @ to_first.T + step * variances[own] @ step.T
                names = tuple(arms[place] for place in own)
                found = Contrasts(names, point.unit * effects, point.unit**2 * covariance)
        return (found, float(left)) if found else None


def _laplacian(weights: Floats) -> Floats:
    return np.diag(weights.sum(axis=1)) - weights
