"""Each group's effect, from a regression on the groups' columns, and a mix of two sources'."""

from typing import NamedTuple

import numpy as np

from trialweave_numerics.fusion.sources import Unsupported
from trialweave_numerics.fusion.sums import Sums
from trialweave_protocol.wire import Floats


class Effects(NamedTuple):
    """By group. One that a source has next to nobody in has an infinite variance."""

    estimates: Floats
    variances: Floats

    @classmethod
    def of(cls, sums: Sums) -> "Effects":
        """Weighted means, for columns that add up to 1: indicators, or kernels."""
        gram, cross = sums.moments.gram, sums.moments.cross
        weight = gram.sum(axis=0)
        seen = (weight > 1e-8 * weight.max()) & (np.diag(gram) > 0)
        weight = np.where(seen, weight, 1)
        return cls(seen * cross / weight, np.where(seen, np.diag(gram) / weight**2, np.inf))

    def widened(self, variance: float) -> "Effects":
        return self._replace(variances=self.variances + variance)

    def average(self) -> float:
        return float(np.average(self.estimates, weights=1 / self.variances))


def mixed(trials: Effects, observational: Effects, shares: Floats) -> tuple[Floats, Floats]:
    """With the observational site's `shares`, where both sources have a group, and those shares.

    A group that the trials lack moves from their average as the observational site's does.
    """
    here, there = np.isfinite(trials.variances), np.isfinite(observational.variances)
    if not (here & there).any():
        raise Unsupported(
            "No group has enough people of each arm in both the trials and the observational "
            'site. Use estimator = "auto".'
        )
    shares = np.where(here & there, shares, there)
    gaps = observational.estimates - trials.estimates
    effects = trials.estimates + shares * gaps
    kept_out = np.average((1 - shares) * gaps, weights=there / trials.variances)
    elsewhere = np.where(there, observational.estimates - kept_out, trials.average())
    return np.where(here, effects, elsewhere), shares
