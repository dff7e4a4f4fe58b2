"""Trials with too few events to answer alone, summed under masks and counted as one trial.

Leaving them out would keep just the trials that happened to have more events.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from trialweave.analyses.federation import Federation
from trialweave.analyses.pools import Pool, masked_sum
from trialweave.analyses.steps import Steps
from trialweave.analyses.transport.populations import Population
from trialweave.analyses.transport.target import Description
from trialweave_protocol.operations.base import Participants
from trialweave_protocol.operations.summarise import Summary
from trialweave_protocol.operations.weigh import Contrast, SumArms, Trend, Weighing
from trialweave_protocol.variables import Rows

# Of everyone. The anchor gives up its own adjustment, which fewer people are not worth.
_LEAST_SHARE = 0.01
_DF_PER_MEMBER = 5  # a variance rests on the events, of which members have few


@dataclass(frozen=True)
class SmallTrials:
    pool: Pool
    federation: Federation
    summary: Summary  # of all the members together

    def weighing(self, rows: Rows, restricted_mean: bool, target: Description) -> Steps[Weighing]:
        """The pool's plain means, as those of a trial that has made no way towards the target."""
        sums = yield from masked_sum(
            SumArms, self.pool, self.federation, rows=rows, restricted_mean=restricted_mean
        )
        counts, totals, squares, spreads = sums.reshape(4, 2)
        n, width = counts.sum(), len(target.means)
        means, sizes = totals / n, n**2 / spreads
        variances = (squares / n - means**2).clip(min=0) / sizes
        contrast = Contrast(
            treated=means[0],
            control=means[1],
            variance=variances.sum(),
            arm_variances=variances,
            df=_DF_PER_MEMBER * len(self.pool.members),
            slopes=np.zeros(width),
            control_slopes=np.zeros(width),
        )
        return Weighing(
            participants=Participants(n=round(n), treated=round(counts[0])),
            unadjusted=contrast,
            weighted=contrast,
            imputed=contrast,
            residual=contrast,
            relayed=False,
            reaches=False,
            reached=(*self.summary.means, *target.means[len(rows.terms) :]),
            trend=Trend(
                slopes=np.zeros((width, 2)), root=np.zeros((1, width)), shift=np.zeros(width)
            ),
            effective_size=round(sizes.sum()),
            effective_arms=(round(sizes[0]), round(sizes[1])),
        )


def small_trials(
    federation: Federation, rows: Rows, summaries: Mapping[str, Summary], small: Sequence[str]
) -> SmallTrials | None:
    """With the smallest anchor, if another trial is left to carry the pool to the target."""
    sizes = {name: summary.participants.n for name, summary in summaries.items()}
    alone, digest = [name for name in sizes if name not in small], rows.digest()
    anchors = [name for name in alone if digest in federation.standings[name].anchors]
    if len(alone) < 2 or not anchors:
        return None
    anchor = min(anchors, key=sizes.__getitem__)
    policy = federation.standings[anchor].policy
    # A site accepts no anchor with a looser policy than its own.
    members = [name for name in small if policy in (federation.standings[name].policy, "strict")]
    gained = sum(sizes[name] for name in members)
    members.append(anchor)
    if gained < max(sizes[anchor] / 2, _LEAST_SHARE * sum(sizes.values())) or any(
        federation.standings[name].smallest_pool > len(members) for name in members
    ):
        return None
    together = Population.of([summaries[name] for name in members])
    summary = Summary(
        participants=Participants(n=together.n),
        means=together.means,
        deviations=together.deviations,
    )
    return SmallTrials(Pool(sorted(members), anchor), federation, summary)
