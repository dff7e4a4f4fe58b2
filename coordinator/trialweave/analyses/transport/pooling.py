"""Trials with too few events to answer alone, summed under masks and counted with their anchor.

Leaving them out would keep just the trials that happened to have more events.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from trialweave.analyses.federation import Federation
from trialweave.analyses.pools import Pool, masked_sum, sheltering_pool
from trialweave.analyses.steps import Failure, Steps
from trialweave.analyses.transport.populations import Population
from trialweave_protocol.operations.base import Participants
from trialweave_protocol.operations.summarise import Summary
from trialweave_protocol.operations.weigh import Contrast, SumArms, Weighing
from trialweave_protocol.variables import Rows
from trialweave_protocol.wire import Floats


class PlainArms(NamedTuple):
    """The whole pool's, with the treated first."""

    counts: Floats
    means: Floats
    variances: Floats
    sizes: Floats  # effective, as the members' arms have unlike shares


@dataclass(frozen=True)
class SmallTrials:
    pool: Pool
    federation: Federation
    summaries: Mapping[str, Summary]  # of the members, the anchor among them

    def arms(self, rows: Rows, restricted_mean: bool) -> Steps[PlainArms | None]:
        """None if a member fails the sum, and the anchor then counts by itself."""
        try:
            sums = yield from masked_sum(
                SumArms, self.pool, self.federation, rows=rows, restricted_mean=restricted_mean
            )
        except Failure:
            return None
        counts, totals, squares, spreads = sums.reshape(4, 2)
        n = counts.sum()
        means, sizes = totals / n, n**2 / spreads
        return PlainArms(counts, means, (squares / n - means**2).clip(min=0) / sizes, sizes)

    def widened(self, anchor: Weighing, plain: PlainArms, target_means: Floats) -> Weighing:
        """The pool's plain means, plus what the anchor's own weights and models add to its own.

        The pool's people differ from the anchor's, which leaves it that far off the target.
        """
        own = anchor.unadjusted

        def moved(contrast: Contrast) -> Contrast:
            added = (contrast.arm_variances - own.arm_variances).clip(min=0)
            return contrast.model_copy(
                update={
                    "treated": plain.means[0] + contrast.treated - own.treated,
                    "control": plain.means[1] + contrast.control - own.control,
                    "variance": plain.variances.sum() + max(contrast.variance - own.variance, 0),
                    "arm_variances": plain.variances + added,
                }
            )

        reached = np.array(anchor.reached or target_means)
        off = Population.of(self.summaries.values()).means - self.summaries[self.pool.anchor].means
        reached[: len(off)] += off
        treated, n = anchor.participants.treated or 0, anchor.participants.n
        lost = 1 / np.maximum(anchor.effective_arms, 1) - 1 / np.array([treated, n - treated])
        sizes = 1 / (1 / plain.sizes + lost.clip(min=0))
        people = Participants(n=round(plain.counts.sum()), treated=round(plain.counts[0]))
        contrasts = ("unadjusted", "weighted", "imputed", "residual")
        return anchor.model_copy(
            update={
                **{name: moved(getattr(anchor, name)) for name in contrasts},
                "participants": people.model_copy(update={"altered": anchor.participants.altered}),
                "reached": tuple(reached),
                "effective_size": round(sizes.sum()),
                "effective_arms": (round(sizes[0]), round(sizes[1])),
            }
        )


def small_trials(
    federation: Federation, rows: Rows, summaries: Mapping[str, Summary], small: Sequence[str]
) -> SmallTrials | None:
    """The anchor is the smallest that is as large as the others together, or else the largest.

    Its adjustment stands for the whole pool's, so it should not be the lesser part. Sheltering
    every small trial comes first, though, which a strict one needs a strict anchor for.
    """
    sizes = {name: summary.participants.n for name, summary in summaries.items()}

    def cost(anchor: str, sheltered: Sequence[str]) -> tuple[bool, int]:
        shortfall = sum(sizes[name] for name in sheltered) - sizes[anchor]
        return shortfall > 0, abs(shortfall)

    pool = sheltering_pool(federation, rows, small, [n for n in sizes if n not in small], cost)
    if pool is None or pool.members == [pool.anchor]:
        return None
    return SmallTrials(pool, federation, {name: summaries[name] for name in pool.members})
