"""How well the observational site's arms can be compared, from its blurred counts and means."""

import math

import numpy as np

from trialweave.analyses.fusion.result import Balance, ObservationalSite, Overlap
from trialweave_numerics.fusion.sources import Sources
from trialweave_protocol.operations.observational import Arm
from trialweave_protocol.operations.standing import SURELY_SOMEONE


def observational_site(sources: Sources) -> ObservationalSite:
    models, overlap, balance = sources.models, None, {}
    if models.arms:
        least = SURELY_SOMEONE * sources.observational.policy.guarded
        control, treated = (_shares(arm, least) for arm in models.arms)
        overlap = Overlap(treated=treated, control=control, effective_size=models.effective_size)
        found = (_balance(models.arms, at) for at in range(len(sources.observational.rows.terms)))
        terms = zip(sources.observational.rows.terms, found, strict=True)
        balance = {term: each for term, each in terms if each}
    return ObservationalSite(
        name=sources.name,
        n=sources.observational.people,
        treated=sources.arms[1],
        overlap=overlap,
        balance=balance,
        difference=models.difference,
    )


def _shares(arm: Arm, least: int) -> tuple[float, ...]:
    """A band whose count may be mere noise is shown as empty."""
    counts = np.array([count * (count >= least) for count in arm.bands])
    return tuple((counts / max(counts.sum(), 1)).round(3).tolist())


def _balance(arms: tuple[Arm, ...], term: int) -> Balance | None:
    figures = np.array(
        [
            [
                a.plain.means[term],
                a.plain.sds[term],
                a.weighted.means[1 + term],
                a.weighted.means[0],
            ]
            for a in arms
        ],
        dtype=np.float64,
    )
    means, sds, weighted, weights = figures.T
    sd = math.sqrt(np.mean(sds**2))
    if not (np.isfinite(figures).all() and sd > 0 and weights.min() > 0):
        return None
    before, after = (
        round(float(each[1] - each[0]) / sd, 3) for each in (means, weighted / weights)
    )
    return Balance(before=before, after=after)
